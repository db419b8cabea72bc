"""Unlinkability (ISO/IEC 24745) of two stores under different keys, by Gomez-Barrero et al.'s D_sys (2018)."""

import numpy as np

from faceveil.attacks.linkage import link_by_structure
from faceveil.core.arrays import compute_sample_ranks, l2_normalize
from faceveil.core.templates import Templates
from faceveil.evaluation.input_validation import find_duplicate_samples
from faceveil.evaluation.results import Linkage, Unlinkability
from faceveil.methods.head import Head

# The structure attack's cost is quadratic in the number of subjects.
MIN_SUBJECT_COUNT, MAX_SUBJECT_COUNT = 100, 1000
# Finer bins resolve the likelihood ratio better, and raise the D_sys that sampling noise alone gives.
MATED_SCORES_PER_BIN, MIN_BIN_COUNT = 50, 5
MAX_EDGE_SCORE_COUNT, FLOOR_DRAW_COUNT = 50_000, 20


def evaluate_unlinkability(head: Head, templates: Templates) -> Unlinkability | None:
    """Link two stores that hold the first and the second sample of each subject, under two seeded keys.

    Args:
        head: The head that protected `templates`.
        templates: Protected templates without the key.

    Returns:
        None if the head takes no key, or if too few subjects have two samples.
    """
    if not head.can_be_keyed:
        return None
    pairs, rng = select_sample_pairs(templates.embeddings, templates.person), np.random.default_rng(0)
    if len(pairs) < MIN_SUBJECT_COUNT:
        return None
    first, second = (l2_normalize(templates.embeddings[rows]) for rows in rng.permutation(pairs)[:MAX_SUBJECT_COUNT].T)
    first_store, second_store = apply_seeded_key(first, 1), apply_seeded_key(second, 2)
    direct_scores = first_store @ second_store.T
    direct = measure_linkage(direct_scores)
    structure = max(map(measure_linkage, link_by_structure(first_store, second_store)), key=lambda result: result.d_sys)
    non_mated_scores = rng.choice(direct_scores.ravel(), MAX_EDGE_SCORE_COUNT)
    noise = [compute_d_sys(rng.choice(non_mated_scores, len(first)), non_mated_scores) for _ in range(FLOOR_DRAW_COUNT)]
    return Unlinkability(
        d_sys=max(direct.d_sys, structure.d_sys),
        direct=direct,
        structure=structure,
        same_key=measure_linkage(first @ second.T),
        floor=float(np.mean(noise)),
        people=len(first),
    )


def measure_linkage(scores: np.ndarray) -> Linkage:
    """Return the linkability that `scores` give. They have shape (N, N), with the mated scores on the diagonal."""
    non_mated_scores = scores[~np.eye(len(scores), dtype=bool)]
    sample = np.random.default_rng(0).choice(non_mated_scores, MAX_EDGE_SCORE_COUNT)
    is_linked = scores.argmax(axis=1) == np.arange(len(scores))
    return Linkage(d_sys=compute_d_sys(scores.diagonal(), sample), linked=float(is_linked.mean()))


def compute_d_sys(mated_scores: np.ndarray, non_mated_scores: np.ndarray) -> float:
    """Return D_sys at equal priors: the mean over mated scores of max(0, P(mated | score) − P(non-mated | score)).

    The densities are estimated in bins that hold equal numbers of mated scores.
    """
    bin_count = max(MIN_BIN_COUNT, len(mated_scores) // MATED_SCORES_PER_BIN)
    edges = np.quantile(mated_scores, np.arange(bin_count) / bin_count, method="lower")
    mated, non_mated = (
        np.bincount(np.searchsorted(edges, scores, "right"), minlength=bin_count + 1) / len(scores)
        for scores in (mated_scores, non_mated_scores)
    )
    return float(mated @ np.maximum(0, (mated - non_mated) / (mated + non_mated + 1e-12)))


def select_sample_pairs(embeddings: np.ndarray, subject_indices: np.ndarray) -> np.ndarray:
    """Return the row indices, shape (subjects, 2), of the first two distinct samples of each subject who has two."""
    rows = np.flatnonzero(~find_duplicate_samples(embeddings, subject_indices))
    rows = rows[np.argsort(subject_indices[rows], kind="stable")]
    second_indices = np.flatnonzero(compute_sample_ranks(subject_indices[rows]) == 1)
    return np.column_stack([rows[second_indices - 1], rows[second_indices]])


def apply_seeded_key(templates: np.ndarray, seed: int) -> np.ndarray:
    """Return `templates` under a uniformly random rotation. It is reproducible, and so must never protect a store."""
    axes, triangular = np.linalg.qr(np.random.default_rng(seed).standard_normal((templates.shape[1],) * 2))
    return templates @ (axes * np.sign(triangular.diagonal())).astype(np.float32)
