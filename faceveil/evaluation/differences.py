"""Significance tests of the difference between two methods, over test subjects and training seeds."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import combinations

import numpy as np
from scipy.special import stdtr

from faceveil.attacks.outcomes import FOLD_DEPENDENCE
from faceveil.core.records import Record
from faceveil.evaluation.results import Audit
from faceveil.methods import is_stochastic
from faceveil.metrics.significance import SubjectOutcomes, apply_holm_correction, compute_sign_flip_p_value

SIGNIFICANCE_LEVEL = 0.05


class Measure(StrEnum):
    """The metric of a paired test."""

    LEAKAGE = "leakage"
    """The strongest attacker's balanced accuracy for the first attribute, on the audited subjects."""
    FNMR = "fnmr"
    """The FNMR of each method at its own threshold for `fairness.shared_fmr`."""


class Difference(Record):
    """A paired test of one metric between two methods."""

    measure: Measure
    first: str
    second: str
    difference: float
    """First minus second, each averaged over its seeds."""
    p: float | None
    """None if one of the methods is stochastic and has one seed, so that its variance over seeds is unknown."""
    corrected_p: float | None
    """The p-value after Holm's correction over all the tested differences of this comparison."""
    real: bool


def compute_differences(audits: Mapping[str, Sequence[Audit]]) -> list[Difference]:
    """Return the tests of leakage and FNMR between all pairs of methods, with Holm's correction.

    Args:
        audits: By method name, one audit for each seed. All are of the same subjects, and include their `answers`.
    """
    outcomes = {
        name: [SubjectOutcomes.model_validate(audit.answers or {}) for audit in runs] for name, runs in audits.items()
    }
    untestable = {name for name, runs in audits.items() if needs_more_seeds(runs)}
    tests = {
        (measure, first, second): result
        for measure, test in ((Measure.LEAKAGE, compare_leakage), (Measure.FNMR, compare_fnmr))
        for first, second in combinations(audits, 2)
        if (result := test(outcomes[first], outcomes[second]))
    }
    p_values = {key: p_value for key, (_, p_value) in tests.items() if untestable.isdisjoint(key[1:])}
    corrected = dict(zip(p_values, apply_holm_correction(list(p_values.values())), strict=True))
    return [
        Difference(
            measure=key[0],
            first=key[1],
            second=key[2],
            difference=difference,
            p=p_values.get(key),
            corrected_p=corrected.get(key),
            real=corrected.get(key, 1) < SIGNIFICANCE_LEVEL,
        )
        for key, (difference, _) in tests.items()
    ]


def needs_more_seeds(audits: Sequence[Audit]) -> bool:
    """Return whether `audits`, one for each seed, are a single run of a stochastic method."""
    audit, *others = audits
    return not others and is_stochastic(audit.method, audit.head.options if audit.head else {})


def compare_leakage(first: Sequence[SubjectOutcomes], second: Sequence[SubjectOutcomes]) -> tuple[float, float] | None:
    """Return the balanced accuracy of `first` minus `second` and its p-value, or None if their subjects differ."""
    if not (classes := first[0].classes) or any(run.classes != classes for run in (*first, *second)):
        return None
    class_sizes = np.bincount(classes)
    first_terms, second_terms = (
        np.array([run.strongest for run in runs]) / (class_sizes[classes] * len(class_sizes))
        for runs in (first, second)
    )
    return compare_sums(first_terms, second_terms, FOLD_DEPENDENCE)


def compare_fnmr(first: Sequence[SubjectOutcomes], second: Sequence[SubjectOutcomes]) -> tuple[float, float] | None:
    """Return the FNMR of `first` minus `second` and its p-value, or None if their mated pairs differ."""
    if not (pair_counts := first[0].genuine_pairs) or any(
        run.genuine_pairs != pair_counts for run in (*first, *second)
    ):
        return None
    first_terms, second_terms = (
        np.array([run.false_non_matches for run in runs]) / sum(pair_counts) for runs in (first, second)
    )
    return compare_sums(first_terms, second_terms)


def compare_sums(first: np.ndarray, second: np.ndarray, inflation: float = 1) -> tuple[float, float]:
    """Return the difference between two methods' metrics, averaged over seeds, and its two-sided p-value.

    The p-value is the larger of two. The sign-flip test adds the variances over subjects and over seeds. Welch's test
    on the seeds alone allows for the error of a variance that is estimated from a few seeds.

    Args:
        first: Shape (seeds, subjects). Each subject's contribution to the metric, which is the sum of a row.
        second: The same for the other method, on the same subjects. The number of seeds may differ.
        inflation: A factor on the std over subjects, for outcomes that are correlated between subjects.
    """
    subject_differences = first.mean(axis=0) - second.mean(axis=0)
    # Rounding in the means must not count as a difference.
    subject_differences[np.isclose(subject_differences, 0, atol=1e-15)] = 0
    difference = float(subject_differences.sum())
    seed_metrics = [terms.sum(axis=1) for terms in (first, second) if len(terms) > 1]
    variances = np.array([metrics.var(ddof=1) / len(metrics) for metrics in seed_metrics])
    if not (seed_variance := variances.sum()) or not subject_differences.any():
        return difference, compute_sign_flip_p_value(subject_differences, inflation)
    total_inflation = np.sqrt(inflation**2 + seed_variance / np.square(subject_differences).sum())
    degrees_of_freedom = seed_variance**2 / (variances**2 / [len(metrics) - 1 for metrics in seed_metrics]).sum()
    welch_p_value = float(2 * stdtr(degrees_of_freedom, -abs(difference) / np.sqrt(seed_variance)))
    return difference, max(compute_sign_flip_p_value(subject_differences, total_inflation), welch_p_value)
