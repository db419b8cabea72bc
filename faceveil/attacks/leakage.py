"""The public leakage measure for arrays of embeddings and labels."""

import numpy as np
from numpy.typing import ArrayLike

from faceveil.attacks.cross_validation import AttackCrossValidation, select_attack_rows
from faceveil.attacks.outcomes import ATTACK_FOLD_COUNT, AttackAccuracy
from faceveil.core.arrays import validate_embeddings
from faceveil.core.errors import FaceveilError
from faceveil.metrics.comparators import CosineComparator


def measure_leakage(embeddings: ArrayLike, labels: ArrayLike, groups: ArrayLike) -> AttackAccuracy:
    """Return how accurately the strongest attacker infers `labels` from `embeddings`, in subject-disjoint folds.

    The result is a lower bound on the leakage. Unlike `faceveil.audit`, this function uses no head and no auxiliary
    data, does not extrapolate to larger attackers, and does not detect one subject under two values of `groups`.

    Args:
        embeddings: Shape (N, D). One template per row.
        labels: Shape (N,). Each row's class. There must be at least 2 classes, each with at least 3 subjects.
        groups: Shape (N,). Each row's subject.

    Returns:
        The highest balanced accuracy as `strongest`, its 95 % `interval`, and the name of that `attacker`.
        The chance level is 1 divided by the number of classes.

    Raises:
        FaceveilError: If an array has the wrong shape or a missing value, or a class has too few subjects.
    """
    embeddings = validate_embeddings(np.asarray(embeddings))
    classes, codes = _encode_values(labels, "labels", len(embeddings))
    subject_ids = _encode_values(groups, "groups", len(embeddings))[1]
    if len(classes) < 2:
        raise FaceveilError(f"labels must have at least 2 classes, but has {len(classes)}.")
    for code, name in enumerate(classes.tolist()):
        if (subject_count := len(np.unique(subject_ids[codes == code]))) < ATTACK_FOLD_COUNT:
            raise FaceveilError(
                f"Each class in labels needs at least {ATTACK_FOLD_COUNT} subjects; {name!r} has {subject_count}."
            )
    rows = select_attack_rows(subject_ids, codes, len(classes))
    subject_ids = np.unique(subject_ids[rows], return_inverse=True)[1]
    validation = AttackCrossValidation(embeddings[rows], subject_ids, codes[rows], len(classes), CosineComparator())
    attackers = [*validation.create_known_subject_attackers(), validation.create_clustering_attacker()]
    return validation.run(attackers).summarize_strongest()


def _encode_values(values: ArrayLike, name: str, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of the parameter `name`, and each row's index among them."""
    # Without dtype=object, numpy converts a NaN among strings to the string "nan".
    objects = np.asarray(values, dtype=object)
    if objects.shape != (row_count,):
        raise FaceveilError(f"{name} must have shape ({row_count},), one value per embedding, not {objects.shape}.")
    try:
        if missing_count := sum(value is None or value != value or value == "" for value in objects):
            raise FaceveilError(f"{name} has {missing_count:,} missing values. Remove those rows.")
        return np.unique(objects, return_inverse=True)
    except TypeError as error:
        raise FaceveilError(f"{name} must be all strings or all numbers, with no missing values: {error}") from error
