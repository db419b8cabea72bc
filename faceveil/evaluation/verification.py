"""Verification results of templates, over all pairs and over the pairs of a protocol."""

from collections.abc import Sequence

import numpy as np

from faceveil.core.sampling import sample_templates
from faceveil.core.templates import Templates
from faceveil.datasets.pairs import Pairs
from faceveil.methods import get_comparator
from faceveil.metrics.intervals import compute_eer_interval
from faceveil.metrics.results import DetPoint, Histogram, PairProtocolResult, VerificationRates
from faceveil.metrics.scores import PairComparison, ScoreSet, compare_all_pairs, score_pairs
from faceveil.metrics.verification import (
    MAX_SAMPLES_PER_SUBJECT,
    TARGET_FMRS,
    compute_d_prime,
    compute_det_curve,
    compute_eer_and_threshold,
    compute_fold_accuracy,
    compute_score_histogram,
    compute_threshold_at_fmr,
    compute_tmr_at_fmr,
    get_min_pair_count,
)

MAX_SAMPLE_COUNT = 50_000
# A pair with an undetected face gets this score, which is below every threshold.
UNDETECTED_SCORE = -2.0


def compare_subjects(templates: Templates, threshold: float | None = None) -> tuple[Templates, PairComparison]:
    """Compare all pairs among each subject's first samples, so that no subject dominates.

    Args:
        templates: The templates, which are compared with their method's comparator.
        threshold: If given, each subject's false matches are counted at this threshold.

    Returns:
        The compared templates and their scores.
    """
    compared = sample_templates(templates.select_first_samples(MAX_SAMPLES_PER_SUBJECT), MAX_SAMPLE_COUNT)
    return compared, compare_all_pairs(
        compared.embeddings, compared.person, get_comparator(templates.record), threshold
    )


def compare_folds(folds: Sequence[Templates], threshold: float | None = None) -> tuple[list[Templates], PairComparison]:
    """Return the compared rows of each subject-disjoint fold, and the pooled pairs within the folds."""
    compared, comparisons = zip(*(compare_subjects(fold, threshold) for fold in folds), strict=True)
    return list(compared), PairComparison.pool_folds(comparisons)


def summarize_comparison(comparison: PairComparison) -> VerificationRates:
    """Return the pair counts of `comparison` and, if it has both mated and non-mated pairs, its error rates."""
    scores = comparison.scores
    pairs = VerificationRates(
        genuine_pairs=len(scores.genuine),
        impostor_pairs=len(scores.impostor),
        tar_at_far=compute_tmr_at_target_fmrs(scores),
    )
    if not (len(scores.genuine) and len(scores.impostor)):
        return pairs
    eer, threshold = compute_eer_and_threshold(scores)
    return pairs.copy_with(
        eer=eer,
        eer_interval=compute_eer_interval(comparison, eer),
        threshold=threshold,
        d_prime=compute_d_prime(scores),
        threshold_at_far=compute_target_thresholds(scores),
        det=[DetPoint(fmr=fmr, fnmr=fnmr) for fmr, fnmr in compute_det_curve(scores)],
        histogram=Histogram(
            genuine=compute_score_histogram(scores.genuine), impostor=compute_score_histogram(scores.impostor)
        ),
    )


def compute_tmr_at_target_fmrs(scores: ScoreSet) -> dict[str, float | None]:
    """Return the true match rate at each of `TARGET_FMRS`, or None where there are too few pairs."""
    return {
        format_fmr_key(fmr): compute_tmr_at_fmr(scores, fmr) if len(scores.genuine) else None for fmr in TARGET_FMRS
    }


def compute_target_thresholds(scores: ScoreSet) -> dict[str, float]:
    """Return the threshold for each of `TARGET_FMRS` that the number of non-mated pairs supports."""
    supported = (fmr for fmr in TARGET_FMRS if len(scores.impostor) >= get_min_pair_count(fmr))
    return {format_fmr_key(fmr): compute_threshold_at_fmr(scores, fmr) for fmr in supported}


def format_fmr_key(fmr: float) -> str:
    """Return `fmr` as a JSON key in positional notation, such as "0.00001"."""
    return np.format_float_positional(fmr)


def evaluate_pair_protocol(templates: Templates, paths: np.ndarray, pairs: Pairs) -> PairProtocolResult:
    """Return the cross-validated verification accuracy on the pairs of a protocol.

    Args:
        templates: The templates of the images in which a face was detected.
        paths: The path of each image in the dataset.
        pairs: Indices into `paths`, with −1 for an image that the dataset lacks.
    """
    row_by_path = {path: row for row, path in enumerate(templates.column("path").tolist())}
    rows = np.array([row_by_path.get(path, -1) for path in paths.tolist()] + [-1])
    first, second = rows[pairs.first], rows[pairs.second]
    detected = (first >= 0) & (second >= 0)
    pair_scores = np.full(len(first), UNDETECTED_SCORE, np.float32)
    pair_scores[detected] = score_pairs(
        templates.embeddings, first[detected], second[detected], get_comparator(templates.record)
    )
    accuracy, std = compute_fold_accuracy(pair_scores, pairs.genuine, pairs.fold)
    scores = ScoreSet.from_unsorted(pair_scores[pairs.genuine], pair_scores[~pairs.genuine])
    return PairProtocolResult(
        source=pairs.source,
        pairs=len(pair_scores),
        undetected_pairs=int((~detected).sum()),
        accuracy=accuracy,
        deviation=std,
        eer=compute_eer_and_threshold(scores)[0] if pairs.genuine.any() and not pairs.genuine.all() else None,
        tar_at_far=compute_tmr_at_target_fmrs(scores),
    )
