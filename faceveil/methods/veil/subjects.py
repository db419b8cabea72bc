"""Counts and pairs of subjects, from an array of shape (N,) with each row's subject index."""

import numpy as np


def count_subjects(subjects: np.ndarray) -> int:
    """Return the number of distinct values in `subjects`."""
    return len(np.unique(subjects))


def list_mated_pairs(subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two row indices of every unordered pair of samples of one subject."""
    order = np.argsort(subjects, kind="stable")
    pairs = [np.zeros((2, 0), int)]
    for gap in range(1, np.bincount(subjects).max()):
        starts = np.flatnonzero(subjects[order[gap:]] == subjects[order[:-gap]])
        pairs.append(order[np.stack([starts, starts + gap])])
    first, second = np.hstack(pairs)
    return first, second
