"""95 % intervals for error rates. Subjects are the sampling units, since one subject's pairs are correlated."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from faceveil.core.errors import FaceveilError
from faceveil.core.records import Interval
from faceveil.metrics.scores import PairComparison
from faceveil.metrics.validation import validate_vector

# The EER's interval searches this many thresholds, whose FMRs are within this factor of the EER.
THRESHOLD_COUNT, FMR_RANGE_FACTOR = 48, 8


def compute_rate_interval(error_counts: ArrayLike, trial_counts: ArrayLike, subjects_per_trial: int = 1) -> Interval:
    """Return the 95 % interval of the rate `sum(error_counts) / sum(trial_counts)`.

    It is the Clopper-Pearson interval at the effective number of independent trials (Korn and Graubard 1998).

    Args:
        error_counts: Shape (S,). The errors of each subject.
        trial_counts: Shape (S,). The trials of each subject.
        subjects_per_trial: The number of subjects under which each trial is counted: 2 for non-mated pairs.
    """
    error_counts, trial_counts = (
        validate_vector(error_counts, "error_counts"),
        validate_vector(trial_counts, "trial_counts"),
    )
    if (
        len(error_counts) != len(trial_counts)
        or not trial_counts.any()
        or ((error_counts < 0) | (error_counts > trial_counts)).any()
    ):
        raise FaceveilError(
            "error_counts and trial_counts must have one entry per subject and at least 1 trial in total, "
            "and each error count must be between 0 and its trial count."
        )
    rate, subject_count = error_counts.sum() / trial_counts.sum(), np.count_nonzero(trial_counts)
    variance = subjects_per_trial**2 * np.square(error_counts - rate * trial_counts).sum() / trial_counts.sum() ** 2
    effective_trial_count = (
        min(rate * (1 - rate) / variance, trial_counts.sum() / subjects_per_trial)
        if variance > 1e-18
        else subject_count
    )
    low = betaincinv(rate * effective_trial_count, (1 - rate) * effective_trial_count + 1, 0.025) if rate > 0 else 0
    high = betaincinv(rate * effective_trial_count + 1, (1 - rate) * effective_trial_count, 0.975) if rate < 1 else 1
    return float(low), float(high)


def compute_fnmr_interval(comparison: PairComparison, threshold: float) -> Interval:
    """Return the 95 % interval of the FNMR of `comparison` at `threshold`."""
    rejected = comparison.scores.genuine < np.float32(threshold)
    return compute_rate_interval(np.bincount(comparison.mated_subject, rejected), np.bincount(comparison.mated_subject))


def compute_eer_interval(comparison: PairComparison, eer: float) -> Interval:
    """Return the 95 % interval of `eer`: where each bound of the FNMR crosses the far more precise FMR."""
    non_mated, min_rate = comparison.scores.impostor, 1 / len(comparison.scores.genuine)
    fmrs = np.geomspace(
        max(eer, min_rate) / FMR_RANGE_FACTOR,
        min(0.999, max(eer, min_rate, 1 / len(np.unique(comparison.mated_subject))) * FMR_RANGE_FACTOR),
        THRESHOLD_COUNT,
    )
    fnmr_bounds = np.array(
        [compute_fnmr_interval(comparison, non_mated[-1 - int(rate * len(non_mated))]) for rate in fmrs]
    )
    low, high = (np.interp(0, np.maximum.accumulate(fmrs - bound), fmrs) for bound in fnmr_bounds.T)
    return (min(eer, float(low)) if fnmr_bounds[0, 0] > fmrs[0] else 0.0), max(eer, float(high))
