"""The upper tail of non-mated scores, which gives an identification threshold for any FPIR and gallery size.

A search of N subjects at an FPIR of 1 % needs an FMR of about 0.01 / N. The pairs among those N subjects contain only
N / 200 false matches at that FMR, so the threshold is extrapolated from higher FMRs. The model is Tukey's h
distribution:

    arctanh(threshold) − arctanh(median) = scale · z · exp(shape · z² / 2),    z = Φ⁻¹(1 − FMR).

`shape` is 0 for a Gaussian tail, and positive for the heavier tail of real faces. `scale` is set by the lowest FMR that
is measured. `shape` starts from a prior, which the auxiliary data and then the store update.
"""

from itertools import combinations_with_replacement
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from faceveil.core.errors import FaceveilError
from faceveil.core.records import Record
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.results import GalleryThreshold
from faceveil.metrics.verification import MIN_ERROR_COUNT

DEFAULT_FPIR = 0.01
# Subjects are divided into this many groups, and the jackknife omits one group at a time.
GROUP_COUNT = 12
BIN_EDGES = np.linspace(-1, 1, 4097)
# Thresholds are measured at these FMRs, down to the lowest with `MIN_FALSE_MATCH_COUNT` false matches.
MEASURED_FMRS, MIN_FALSE_MATCH_COUNT = 0.5 * 10 ** -np.arange(0, 8, 0.25), 50
# The shape is estimated between the lowest measured FMR and one that is higher by this factor.
SHAPE_FMR_FACTOR, MAX_SHAPE_FMR = 100, 0.03
# Auxiliary data without identities contains mated pairs, which distort its tail below this FMR.
MIN_AUXILIARY_FMR = 1e-3
# The mean and std of the shape before any data is seen, and the std of its difference between two populations.
PRIOR_SHAPE, PRIOR_SHAPE_STD, POPULATION_SHAPE_STD = 0.025, 0.008, 0.008
# The std of the shape's change between the measured FMRs and the extrapolated one.
MODEL_SHAPE_STD = 0.004
MAX_SHAPE, MAX_SCORE = 0.06, 1 - 1e-7


class NonMatedTail(Record):
    """Thresholds at measured FMRs, in descending order of FMR, and the parameters that extrapolate them."""

    fmrs: list[float]
    thresholds: list[float]
    log_fmr_stds: list[float]
    """The standard error of the natural logarithm of the FMR at each threshold."""
    median: float
    shape: float = PRIOR_SHAPE
    shape_std: float = PRIOR_SHAPE_STD

    def compute_gallery_threshold(self, fpir: float, gallery_size: int) -> GalleryThreshold:
        """Return the threshold for `fpir` and `gallery_size` subjects, with the 95 % interval of the FPIR at it."""
        from scipy.special import stdtrit

        validate_fpir(fpir)
        if not gallery_size >= 1:
            raise FaceveilError(f"gallery_size must be at least 1, and is {gallery_size}.")
        expected_match_count = -np.log1p(-fpir)
        z, measured_z = _convert_to_z(-np.expm1(-expected_match_count / gallery_size)), _convert_to_z(self.fmrs)
        threshold, std = (np.interp(z, measured_z, values) for values in (self.thresholds, self.log_fmr_stds))
        if z > measured_z[-1]:
            centre, distance = _apply_fisher_transform(self.median), (z**2 - measured_z[-1] ** 2) / 2
            growth = z / measured_z[-1] * np.exp(self.shape * distance)
            threshold = np.tanh(centre + (_apply_fisher_transform(threshold) - centre) * growth)
            # An error in log(threshold) is propagated to log(FMR), whose derivative with respect to z is −(z + 1 / z).
            sensitivity, measured_sensitivity = (
                (value + 1 / value) / (1 / value + self.shape * value) for value in (z, measured_z[-1])
            )
            shape_std = np.hypot(self.shape_std, MODEL_SHAPE_STD)
            std = sensitivity * np.hypot(std / measured_sensitivity, shape_std * distance)
        low, high = -np.expm1(-expected_match_count * np.exp(np.array([-1, 1]) * stdtrit(GROUP_COUNT - 1, 0.975) * std))
        return GalleryThreshold(
            gallery_size=gallery_size, false_alarm_rate=fpir, threshold=threshold, false_alarm_interval=(low, high)
        )


def validate_fpir(fpir: float) -> None:
    """Raise FaceveilError unless `fpir` is strictly between 0 and 1."""
    if not (isinstance(fpir, Real) and 0 < fpir < 1):
        raise FaceveilError(f"The FPIR must be a fraction between 0 and 1, such as 0.01 for 1 %, and is {fpir!r}.")


def count_non_mated_scores(
    embeddings: np.ndarray, subject_ids: np.ndarray, comparator: CosineComparator, references: np.ndarray | None = None
) -> np.ndarray:
    """Return histograms of all non-mated scores, over `BIN_EDGES`.

    Args:
        embeddings: Shape (N, D).
        subject_ids: Shape (N,). Each row's subject, numbered from 0 without gaps.
        comparator: Scores the pairs.
        references: Shape (N, D). The form that each row takes as the second template of a pair, if that differs.

    Returns:
        Shape (1 + GROUP_COUNT, bins). Row 0 counts all pairs, and each other row omits the pairs of one subject group.
    """
    bin_count, references = len(BIN_EDGES) - 1, embeddings if references is None else references
    groups = [np.flatnonzero(subject_ids % GROUP_COUNT == group) for group in range(GROUP_COUNT)]
    counts = np.zeros((1 + GROUP_COUNT, bin_count), int)
    for first, second in combinations_with_replacement([group for group, rows in enumerate(groups) if len(rows)], 2):
        scores = comparator.matrix(embeddings[groups[first]], references[groups[second]])
        if first == second:
            scores = scores[np.less.outer(subject_ids[groups[first]], subject_ids[groups[first]])]
        bin_indices = ((scores.ravel() + 1) * (bin_count / 2)).astype(np.intp).clip(0, bin_count - 1)
        counts[~np.isin(np.arange(-1, GROUP_COUNT), (first, second))] += np.bincount(bin_indices, minlength=bin_count)
    return counts


def fit_non_mated_tail(counts: np.ndarray, auxiliary_counts: np.ndarray | None = None) -> NonMatedTail | None:
    """Fit the tail to the results of `count_non_mated_scores`, or return None if the store has too few pairs.

    Args:
        counts: The histograms of the store.
        auxiliary_counts: The histograms of other subjects under the same protection. Only their shape is used.
    """
    fmrs = _select_fmrs(counts)
    if len(fmrs) < 3 or not counts.sum(axis=1).all():
        return None
    thresholds = _compute_thresholds(counts, fmrs)
    replicate_fmrs = np.array([np.interp(thresholds[0], BIN_EDGES, _compute_survival(row)) for row in counts[1:]])
    shape, shape_std = PRIOR_SHAPE, PRIOR_SHAPE_STD
    if auxiliary_counts is not None and (estimate := _estimate_shape(auxiliary_counts, MIN_AUXILIARY_FMR)):
        shape, shape_std = _update_shape(shape, shape_std, estimate[0], np.hypot(estimate[1], POPULATION_SHAPE_STD))
    if estimate := _estimate_shape(counts):
        shape, shape_std = _update_shape(shape, shape_std, *estimate)
    return NonMatedTail(
        fmrs=fmrs.tolist(),
        thresholds=thresholds[0].tolist(),
        log_fmr_stds=(_compute_jackknife_std(replicate_fmrs) / fmrs).tolist(),
        median=thresholds[0, 0],
        shape=np.clip(shape, 0, MAX_SHAPE),
        shape_std=shape_std,
    )


def fit_tail_to_thresholds(fmrs: np.ndarray, thresholds: np.ndarray) -> NonMatedTail | None:
    """Fit the tail to the thresholds in an older head's record, or return None if there are fewer than two.

    Args:
        fmrs: Shape (K,), in descending order. The last one was measured on at least `MIN_ERROR_COUNT` false matches.
        thresholds: Shape (K,). The threshold for each FMR.
    """
    if len(fmrs) < 2:
        return None
    match_counts, z = MIN_ERROR_COUNT * fmrs / fmrs[-1], _convert_to_z(fmrs)
    centre = np.polyfit(
        z * np.exp(PRIOR_SHAPE * z**2 / 2), _apply_fisher_transform(thresholds), 1, w=np.sqrt(match_counts)
    )[1]
    is_reliable = match_counts >= min(MIN_FALSE_MATCH_COUNT, match_counts[0])
    median = min(np.tanh(centre), thresholds[0])
    return NonMatedTail(
        fmrs=[0.5, *fmrs[is_reliable]],
        thresholds=[median, *thresholds[is_reliable]],
        # Each false match involves two subjects, which doubles the variance of a Poisson count.
        log_fmr_stds=np.sqrt(2 / np.r_[match_counts[0], match_counts[is_reliable]]).tolist(),
        median=median,
    )


def _select_fmrs(counts: np.ndarray, min_fmr: float = 0) -> np.ndarray:
    return MEASURED_FMRS[(MEASURED_FMRS * counts[0].sum() >= MIN_FALSE_MATCH_COUNT) & (min_fmr <= MEASURED_FMRS)]


def _compute_survival(histogram: np.ndarray) -> np.ndarray:
    """Return the fraction of scores above each of `BIN_EDGES`."""
    return np.r_[histogram[::-1].cumsum()[::-1], 0] / histogram.sum()


def _compute_thresholds(counts: np.ndarray, fmrs: np.ndarray) -> np.ndarray:
    """Return the threshold for each histogram in `counts` (rows) and each of `fmrs` (columns)."""
    return np.array([np.interp(-fmrs, -_compute_survival(histogram), BIN_EDGES) for histogram in counts])


def _estimate_shape(counts: np.ndarray, min_fmr: float = 0) -> tuple[float, float] | None:
    """Return the shape and its standard error, or None if fewer than 3 FMRs of the tail are measured."""
    fmrs = _select_fmrs(counts, min_fmr)
    fmrs = fmrs[fmrs <= min(MAX_SHAPE_FMR, SHAPE_FMR_FACTOR * fmrs.min(initial=1))]
    if len(fmrs) < 3:
        return None
    thresholds, z = _apply_fisher_transform(_compute_thresholds(counts, np.r_[0.5, fmrs])), _convert_to_z(fmrs)
    shapes = np.polyfit(z**2 / 2, np.log((thresholds[:, 1:] - thresholds[:, :1]) / z).T, 1)[0]
    return float(shapes[0]), float(_compute_jackknife_std(shapes[1:]))


def _update_shape(prior: float, prior_std: float, estimate: float, std: float) -> tuple[float, float]:
    """Return the precision-weighted mean of `prior` and `estimate`, and its std.

    A prior that the estimate contradicts is widened, so that it cannot bias a population that is unlike it.
    """
    prior_variance = max(prior_std, abs(estimate - prior) - std, 1e-6) ** 2
    weight = prior_variance / (prior_variance + std**2)
    return prior + weight * (estimate - prior), float(np.sqrt(weight) * std)


def _compute_jackknife_std(replicates: np.ndarray) -> np.ndarray:
    return np.sqrt(len(replicates) - 1) * replicates.std(axis=0)


def _convert_to_z(fmrs: ArrayLike) -> np.ndarray:
    # Loading a head imports this module, and importing scipy takes longer than protecting thousands of templates.
    from scipy.special import ndtri

    return -ndtri(fmrs)


def _apply_fisher_transform(scores: np.ndarray | float) -> np.ndarray:
    return np.arctanh(np.clip(scores, -MAX_SCORE, MAX_SCORE))
