"""Paired significance tests on per-subject outcomes."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from faceveil.core.records import Record
from faceveil.metrics.scores import PairComparison


class SubjectOutcomes(Record):
    """One audit's outcomes, with one entry per subject. A list is empty if the audit could not measure it."""

    strongest: list[float] = []
    """The strongest attacker's accuracy on each subject's templates, for the first attribute."""
    classes: list[int] = []
    false_non_matches: list[int] = []
    """At `fairness.shared_threshold`."""
    genuine_pairs: list[int] = []


def count_errors_by_subject(comparison: PairComparison, threshold: float | None) -> dict[str, list[float]]:
    """Return the fields of `SubjectOutcomes` for false non-matches at `threshold`, or none without a threshold."""
    if threshold is None:
        return {}
    pair_counts = np.bincount(comparison.mated_subject)
    error_counts = np.bincount(comparison.mated_subject, comparison.scores.genuine < np.float32(threshold))
    outcomes = SubjectOutcomes(
        false_non_matches=error_counts[pair_counts > 0].tolist(), genuine_pairs=pair_counts[pair_counts > 0].tolist()
    )
    return outcomes.model_dump(exclude_unset=True)


def compute_sign_flip_p_value(differences: np.ndarray, inflation: float = 1) -> float:
    """Return the two-sided p-value of a sign-flip test of the sum of `differences`.

    It uses the normal approximation, with the continuity correction that gives McNemar's test for 0 and ±1.

    Args:
        differences: Shape (S,). The paired difference of each subject.
        inflation: A factor on the std, for outcomes that are correlated between subjects.
    """
    magnitudes = np.abs(differences[differences != 0])
    if not len(magnitudes):
        return 1.0
    excess = max(0.0, abs(differences.sum()) - magnitudes.mean())
    return float(2 * ndtr(-excess / (inflation * np.linalg.norm(magnitudes))))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted by Holm's method, which controls the family-wise error rate."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected.tolist()


def compute_trend_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the two-sided p-value of Kendall's test, by the normal approximation. Ties make it conservative.

    `scipy.stats` has this test, and importing it takes longer than writing a report.
    """
    count, signs = len(first), (np.sign(np.subtract.outer(values, values)) for values in (first, second))
    concordance = np.multiply(*signs).sum() / 2
    return float(2 * ndtr(-abs(concordance) / np.sqrt(count * (count - 1) * (2 * count + 5) / 18)))
