"""Seeded subsampling, cross-validation folds and sample weights, all grouped by subject.

`subject_indices` has shape (N,) and gives each row's subject. `codes` has shape (N,) and gives each row's class.
"""

import numpy as np

from faceveil.core.arrays import compute_sample_ranks
from faceveil.core.templates import Templates

# The maximum fraction of a subsample's rows that one subject contributes.
MAX_SUBJECT_FRACTION = 1 / 20


def sample_templates(templates: Templates, max_row_count: int, codes: np.ndarray | None = None) -> Templates:
    """Return the rows of `templates` that `sample_rows` selects."""
    return templates.select(sample_rows(templates.person, max_row_count, codes))


def sample_rows(subject_indices: np.ndarray, max_row_count: int, codes: np.ndarray | None = None) -> np.ndarray:
    """Return the mask of a seeded sample of subjects that has at most `max_row_count` rows.

    Without `codes`, subjects are drawn uniformly. With `codes`, they are drawn from the classes in round-robin order,
    so that a rare class is retained.
    """
    if len(subject_indices) <= max_row_count:
        return np.ones(len(subject_indices), bool)
    is_eligible = compute_sample_ranks(subject_indices) < max(2, int(max_row_count * MAX_SUBJECT_FRACTION))
    subject_indices = np.unique(subject_indices, return_inverse=True)[1]
    order = np.argsort(compute_stratified_ranks(get_subject_classes(subject_indices, codes), 0), kind="stable")
    selected_subjects = order[np.bincount(subject_indices, is_eligible)[order].cumsum() <= max_row_count]
    return is_eligible & np.isin(subject_indices, selected_subjects)


def get_subject_classes(subject_indices: np.ndarray, codes: np.ndarray | None) -> np.ndarray:
    """Return the class of each subject's first row. If `codes` is None, every subject has class 0."""
    first_rows = np.unique(subject_indices, return_index=True)[1]
    return np.zeros(len(first_rows), int) if codes is None else codes[first_rows]


def find_rarest_classes(subject_indices: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return, for each subject, the class with the fewest subjects among the classes of that subject's samples.

    Args:
        subject_indices: Shape (N,). Each row's subject, numbered from 0 without gaps.
        codes: Shape (N,). Each row's class.
    """
    classes, class_index = np.unique(codes, return_inverse=True)
    member_rows = np.unique(index_subject_class_pairs(subject_indices, class_index), return_index=True)[1]
    rarest_first = np.argsort(np.bincount(class_index[member_rows]), kind="stable")
    rank = np.full(subject_indices.max() + 1, len(classes))
    np.minimum.at(rank, subject_indices, np.argsort(rarest_first)[class_index])
    return classes[rarest_first[rank]]


def assign_folds(subject_indices: np.ndarray, codes: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's fold index. A subject is in one fold, and folds are stratified by each subject's rarest class.

    scikit-learn's StratifiedGroupKFold is not equivalent: it balances sample counts, whereas this balances subject
    counts, which is the unit that `compute_balanced_weights` weights equally.
    """
    subject_indices = np.unique(subject_indices, return_inverse=True)[1]
    return (compute_stratified_ranks(find_rarest_classes(subject_indices, codes), seed) % fold_count)[subject_indices]


def compute_stratified_ranks(classes: np.ndarray, seed: int) -> np.ndarray:
    """Return each subject's index in a seeded permutation of its class. `classes` has one entry per subject."""
    rng, ranks = np.random.default_rng(seed), np.empty(len(classes), int)
    for code in np.unique(classes):
        ranks[classes == code] = rng.permutation((classes == code).sum())
    return ranks


def index_subject_class_pairs(subject_indices: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the index of each row's (subject, class) pair. A subject can have several classes, as with age bins."""
    return np.unique(subject_indices.astype(np.int64) * (codes.max() + 1) + codes, return_inverse=True)[1]


def compute_balanced_weights(subject_indices: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return row weights with sum 1 that weight all classes equally, and all subjects equally within a class."""
    pair_indices = index_subject_class_pairs(subject_indices, codes)
    weights = 1 / np.bincount(pair_indices)[pair_indices]
    class_totals = np.bincount(codes, weights)
    return weights / class_totals[codes] / np.count_nonzero(class_totals)
