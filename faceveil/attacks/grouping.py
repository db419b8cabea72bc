"""Groups of templates as sparse averaging matrices, and grouping by score for an attacker who has no identities."""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from faceveil.core.arrays import l2_normalize
from faceveil.core.similarity import estimate_non_mated_std

# The threshold admits this many non-mated templates into a group, if their scores are normally distributed.
FALSE_MEMBER_COUNT = 0.25
BLOCK_ROW_COUNT, CALIBRATION_ROW_COUNT = 512, 256


def group_by_score(templates: np.ndarray, folds: np.ndarray, anchor_count: int) -> csr_array:
    """Find the templates that match each of the first `anchor_count` rows, without any label.

    Args:
        templates: Shape (N, D). Stored templates that are compared by cosine similarity.
        folds: Shape (N,). Each row's test fold. A group stays within its fold: the attacker knows the subjects of the
            other folds, and their scores come from models that were trained on the anchor's label.
        anchor_count: The number of leading rows that get a group.

    Returns:
        A sparse matrix of shape (anchor_count, N), whose product with any N rows is their mean over each group. An
        anchor is a member of its own group.
    """
    vectors = l2_normalize(templates)
    vectors = l2_normalize(vectors - vectors.mean(axis=0))
    std = estimate_non_mated_std(vectors[:CALIBRATION_ROW_COUNT] @ vectors[:: 1 + len(vectors) // 2048].T)
    # A cosine similarity is close to normal after Fisher's transformation.
    threshold = np.float32(np.tanh(-std * ndtri(FALSE_MEMBER_COUNT / np.bincount(folds).max())))
    pairs = []
    for start in range(0, anchor_count, BLOCK_ROW_COUNT):
        block = slice(start, min(start + BLOCK_ROW_COUNT, anchor_count))
        is_member = (vectors[block] @ vectors.T > threshold) & (folds[block, None] == folds)
        np.fill_diagonal(is_member[:, start:], True)
        pairs.append(np.flatnonzero(is_member) + start * len(vectors))
    anchors, members = np.divmod(np.concatenate(pairs), len(vectors))
    weights = (1 / np.bincount(anchors)[anchors]).astype(np.float32)
    return csr_array((weights, (anchors, members)), shape=(anchor_count, len(vectors)))


def build_mean_matrix(groups: np.ndarray, row_count: int) -> csr_array:
    """Return the sparse matrix that averages the rows of each of `groups`, which has shape (subjects, count)."""
    weights = np.full(groups.size, 1 / groups.shape[1], np.float32)
    return csr_array(
        (weights, groups.ravel(), np.arange(0, groups.size + 1, groups.shape[1])), (len(groups), row_count)
    )


def average_templates(templates: np.ndarray, mean_matrix: csr_array) -> np.ndarray:
    """Return the mean of each group of `templates`, scaled to the group's mean norm."""
    return l2_normalize(mean_matrix @ templates) * (mean_matrix @ np.linalg.norm(templates, axis=1, keepdims=True))


def find_distinct_rows(matrix: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending index of each distinct row's first occurrence, and each row's position among those."""
    keys = matrix @ np.random.default_rng(0).random(matrix.shape[1])
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(first_rows), np.searchsorted(np.sort(first_rows), first_rows[inverse])
