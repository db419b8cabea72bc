"""Verification error rates of sorted scores. A pair matches if its score is at or above the threshold."""

import math
from bisect import bisect_left

import numpy as np

from faceveil.metrics.scores import ScoreHistogram, ScoreSet

MAX_SAMPLES_PER_SUBJECT = 10
TARGET_FMRS = (1e-2, 1e-3, 1e-4, 1e-5)

# An FMR is reported only if it corresponds to at least this many false matches.
MIN_ERROR_COUNT = 10


def compute_fmr(scores: ScoreSet, threshold: float) -> float:
    """Return the fraction of non-mated scores at or above `threshold`."""
    return 1 - _count_scores_below(scores.impostor, threshold) / len(scores.impostor)


def compute_fnmr(scores: ScoreSet, threshold: float) -> float:
    """Return the fraction of mated scores below `threshold`."""
    return _count_scores_below(scores.genuine, threshold) / len(scores.genuine)


def compute_eer_and_threshold(scores: ScoreSet) -> tuple[float, float]:
    """Return the EER and its threshold, which by FVC2000 is the better of the two scores around the crossing."""

    def compute_error_rates(threshold: float) -> tuple[float, float]:
        return compute_fmr(scores, threshold), compute_fnmr(scores, threshold)

    def is_past_crossing(threshold: float) -> bool:
        false_matches = len(scores.impostor) - _count_scores_below(scores.impostor, threshold)
        return false_matches * len(scores.genuine) <= _count_scores_below(scores.genuine, threshold) * len(
            scores.impostor
        )

    before, after = -math.inf, math.inf
    for values in (scores.genuine, scores.impostor):
        index = bisect_left(values, True, key=is_past_crossing)
        before = max(before, float(values[index - 1])) if index else before
        after = min(after, float(values[index])) if index < len(values) else after
    is_exact = math.isclose(*compute_error_rates(after), abs_tol=1e-15)
    threshold = after if is_exact else min(before, after, key=lambda candidate: sum(compute_error_rates(candidate)))
    return sum(compute_error_rates(threshold)) / 2, threshold


def get_min_pair_count(fmr: float) -> int:
    """Return the number of non-mated pairs that is needed to estimate a threshold for `fmr`."""
    return round(MIN_ERROR_COUNT / fmr)


def compute_threshold_at_fmr(scores: ScoreSet, fmr: float) -> float:
    """Return the lowest threshold whose FMR is at most `fmr`. Scores tied at the limit are all rejected."""
    max_false_matches = min(math.floor(fmr * len(scores.impostor) + 1e-6), len(scores.impostor) - 1)
    return float(np.nextafter(scores.impostor[-max_false_matches - 1], np.inf, dtype=scores.impostor.dtype))


def compute_tmr_at_fmr(scores: ScoreSet, fmr: float) -> float | None:
    """Return the true match rate at `fmr`, or None if there are too few non-mated pairs."""
    if len(scores.impostor) < get_min_pair_count(fmr):
        return None
    return 1 - compute_fnmr(scores, compute_threshold_at_fmr(scores, fmr))


def compute_d_prime(scores: ScoreSet) -> float | None:
    """Return the decidability index d′, or None if both variances are 0."""
    (mated_mean, mated_variance), (non_mated_mean, non_mated_variance) = map(
        _compute_mean_and_variance, (scores.genuine, scores.impostor)
    )
    return (
        abs(mated_mean - non_mated_mean) / math.sqrt((mated_variance + non_mated_variance) / 2)
        if mated_variance + non_mated_variance
        else None
    )


def compute_det_curve(scores: ScoreSet, point_count: int = 40) -> list[tuple[float, float]]:
    """Return up to `point_count` (FMR, FNMR) points for a plot, at logarithmically spaced FMRs."""
    targets = np.geomspace(max(1e-6, min(0.1, MIN_ERROR_COUNT / len(scores.impostor))), 0.5, point_count)
    thresholds = sorted({compute_threshold_at_fmr(scores, fmr) for fmr in targets}, reverse=True)
    return [(compute_fmr(scores, threshold), compute_fnmr(scores, threshold)) for threshold in thresholds]


def compute_score_histogram(sorted_scores: np.ndarray, bins: int = 100) -> list[float]:
    """Return the fraction of `sorted_scores` in each of `bins` equal bins from −1 to 1."""
    inner_edges = np.linspace(-1, 1, bins + 1, dtype=sorted_scores.dtype)[1:-1]
    counts = np.diff(np.r_[0, sorted_scores.searchsorted(inner_edges), len(sorted_scores)])
    return (counts / len(sorted_scores)).round(6).tolist()


def compute_fold_accuracy(pair_scores: np.ndarray, is_mated: np.ndarray, folds: np.ndarray) -> tuple[float, float]:
    """Return the mean and std of each fold's accuracy, at the threshold that is best on the other folds.

    Args:
        pair_scores: Shape (P,). The score of each pair.
        is_mated: Shape (P,). True for a mated pair.
        folds: Shape (P,). The fold of each pair.
    """
    accuracies = []
    for held_out in np.unique(folds):
        train_mask, test_mask = folds != held_out, folds == held_out
        scores = ScoreSet.from_unsorted(pair_scores[train_mask & is_mated], pair_scores[train_mask & ~is_mated])
        values = np.unique(pair_scores[train_mask])
        thresholds = np.r_[values[0], (values[:-1] + values[1:]) / 2, np.inf]
        correct_counts = np.searchsorted(scores.impostor, thresholds) - np.searchsorted(scores.genuine, thresholds)
        accuracies.append(
            np.mean((pair_scores[test_mask] >= thresholds[correct_counts.argmax()]) == is_mated[test_mask])
        )
    return float(np.mean(accuracies)), float(np.std(accuracies))


def _count_scores_below(sorted_scores: np.ndarray, threshold: float) -> int:
    # A float64 threshold would make numpy copy all the scores to float64.
    return int(sorted_scores.searchsorted(sorted_scores.dtype.type(threshold)))


def _compute_mean_and_variance(values: np.ndarray | ScoreHistogram) -> tuple[float, float]:
    if isinstance(values, ScoreHistogram):
        mean = float(np.average(values.values, weights=values.counts))
        return mean, float(np.average((values.values - mean) ** 2, weights=values.counts))
    mean = float(values.mean(dtype=float))
    blocks = np.array_split(values, 1 + len(values) // (1 << 20))
    return mean, sum(float(np.square(block - mean).sum(dtype=float)) for block in blocks) / len(values)
