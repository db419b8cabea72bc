"""The public verification metrics, which validate and sort arrays of similarity scores.

A pair matches if its score is at or above the threshold, so tied scores are accepted or rejected together. Scores are
one-dimensional, non-empty and finite, in any order; other input raises `FaceveilError`. Every rate is a fraction.
"""

import numpy as np
from numpy.typing import ArrayLike

from faceveil.core.errors import FaceveilError
from faceveil.metrics import verification
from faceveil.metrics.scores import ScoreSet
from faceveil.metrics.validation import validate_vector


def compute_eer(mated_scores: ArrayLike, non_mated_scores: ArrayLike) -> float:
    """Return the equal error rate (EER), as FVC2000 defines it.

    Nothing is interpolated. Of the two scores around the crossing of the FMR and the FNMR, the threshold is the one
    with the lower sum of both rates, and the EER is their mean at that threshold.

    Args:
        mated_scores: Shape (M,). Similarities of samples of the same subject.
        non_mated_scores: Shape (N,). Similarities of samples of different subjects.
    """
    return verification.compute_eer_and_threshold(_create_score_set(mated_scores, non_mated_scores))[0]


def compute_fmr(non_mated_scores: ArrayLike, threshold: float) -> float:
    """Return the false match rate: the fraction of `non_mated_scores`, shape (N,), at or above `threshold`."""
    scores = ScoreSet(np.empty(0), _sort_scores(non_mated_scores, "non_mated_scores"))
    return verification.compute_fmr(scores, _validate_threshold(threshold))


def compute_fnmr(mated_scores: ArrayLike, threshold: float) -> float:
    """Return the false non-match rate: the fraction of `mated_scores`, shape (M,), below `threshold`."""
    scores = ScoreSet(_sort_scores(mated_scores, "mated_scores"), np.empty(0))
    return verification.compute_fnmr(scores, _validate_threshold(threshold))


def compute_threshold_at_fmr(non_mated_scores: ArrayLike, fmr: float) -> float:
    """Return the lowest threshold whose FMR is at most `fmr`.

    Scores that are tied at the limit are all rejected, so the FMR at the threshold can be lower than `fmr`.

    Args:
        non_mated_scores: Shape (N,). The threshold is a reliable estimate only if N is at least 10 / `fmr`.
        fmr: The target false match rate, at least 0 and below 1.
    """
    if not 0 <= fmr < 1:
        raise FaceveilError(f"fmr must be at least 0 and below 1, not {fmr}.")
    scores = ScoreSet(np.empty(0), _sort_scores(non_mated_scores, "non_mated_scores"))
    return verification.compute_threshold_at_fmr(scores, fmr)


def compute_det_curve(
    mated_scores: ArrayLike, non_mated_scores: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the detection error trade-off (DET) curve of mated scores, shape (M,), and non-mated scores, shape (N,).

    Returns:
        The FMRs, the FNMRs and their ascending thresholds, with one entry per distinct score.
    """
    scores = _create_score_set(mated_scores, non_mated_scores)
    thresholds = np.union1d(scores.genuine, scores.impostor)
    fmrs = 1 - scores.impostor.searchsorted(thresholds) / len(scores.impostor)
    return fmrs, scores.genuine.searchsorted(thresholds) / len(scores.genuine), thresholds


def compute_d_prime(mated_scores: ArrayLike, non_mated_scores: ArrayLike) -> float | None:
    """Return the decidability index d′ of mated scores, shape (M,), and non-mated scores, shape (N,).

    Returns:
        The absolute difference of the means over the root of the mean variance, or None if both variances are 0.
    """
    return verification.compute_d_prime(_create_score_set(mated_scores, non_mated_scores))


def _create_score_set(mated_scores: ArrayLike, non_mated_scores: ArrayLike) -> ScoreSet:
    return ScoreSet(_sort_scores(mated_scores, "mated_scores"), _sort_scores(non_mated_scores, "non_mated_scores"))


def _sort_scores(scores: ArrayLike, name: str) -> np.ndarray:
    vector = validate_vector(scores, name)
    if not len(vector):
        raise FaceveilError(f"{name} is empty. An error rate needs at least 1 score.")
    return np.sort(vector)


def _validate_threshold(threshold: float) -> float:
    if np.isnan(threshold):
        raise FaceveilError("threshold must be a number, not NaN.")
    return threshold
