"""Averaging the protected templates of a subject into one enrolled template."""

import numpy as np

from faceveil.core.arrays import allocate_array, iterate_blocks, l2_normalize


def aggregate_by_subject(protected: np.ndarray, subject_indices: np.ndarray) -> np.ndarray:
    """Return the L2-normalised mean of each subject's L2-normalised protected templates.

    The mean is taken after the head, because a head is not linear. It commutes with a key, and so with key renewal.

    Args:
        protected: Shape (N, E). Templates under one head and key, which are compared by cosine similarity.
        subject_indices: Shape (N,). Each row's subject, where every index from 0 to S - 1 occurs.

    Returns:
        Shape (S, E), float32, in the order of the subject indices.
    """
    sums = allocate_array(int(subject_indices.max()) + 1, protected.shape[1])
    for block in iterate_blocks(sums):
        sums[block] = 0
    for block in iterate_blocks(protected, sums):
        order = np.argsort(subject_indices[block], kind="stable")
        subjects, starts = np.unique(subject_indices[block][order], return_index=True)
        sums[subjects] += np.add.reduceat(l2_normalize(protected[block][order]), starts)
    for block in iterate_blocks(sums):
        sums[block] = l2_normalize(sums[block])
    return sums


def aggregate_templates(protected: np.ndarray) -> np.ndarray:
    """Return the result of `aggregate_by_subject`, of shape (E,), for the (N, E) templates of one subject."""
    return aggregate_by_subject(protected, np.zeros(len(protected), int))[0]
