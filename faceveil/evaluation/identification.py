"""Identification results of templates, overall and by class."""

from collections.abc import Sequence

import numpy as np

from faceveil.core.aggregation import aggregate_by_subject
from faceveil.core.sampling import sample_templates
from faceveil.core.templates import Templates
from faceveil.methods import get_comparator
from faceveil.metrics.identification import SearchScores, compute_search_scores
from faceveil.metrics.results import GalleryThreshold, Identification
from faceveil.metrics.scores import SAMPLED_PAIR_COUNT
from faceveil.metrics.tail import DEFAULT_FPIR, NonMatedTail, count_non_mated_scores, fit_non_mated_tail
from faceveil.metrics.verification import MAX_SAMPLES_PER_SUBJECT

MAX_SEARCH_SAMPLE_COUNT = 30_000
MAX_TAIL_SAMPLE_COUNT, MAX_AUXILIARY_TAIL_SAMPLE_COUNT, MAX_TAIL_SAMPLES_PER_SUBJECT = 8_000, 3_000, 3
# The final head is not one of the folds' heads. This is the typical difference of its log FMR at the same threshold.
FINAL_HEAD_LOG_FMR_STD = 0.25


def search_gallery(templates: Templates) -> SearchScores:
    """Search a gallery of each subject's first sample with all `templates`, using their method's comparator."""
    return compute_search_scores(templates.embeddings, templates.person, get_comparator(templates.record))


def sample_search_set(templates: Templates, max_sample_count: int = MAX_SEARCH_SAMPLE_COUNT) -> Templates:
    """Return at most `max_sample_count` of `templates` to search, and fewer if the comparator is slow."""
    if get_comparator(templates.record).slow:
        max_sample_count = int((2 * SAMPLED_PAIR_COUNT) ** 0.5)
    return sample_templates(templates.select_first_samples(MAX_SAMPLES_PER_SUBJECT), max_sample_count)


def estimate_non_mated_tail(
    folds: Sequence[Templates], auxiliary: Templates | None = None, enrollment_samples: int = 1
) -> NonMatedTail | None:
    """Estimate the tail of the non-mated scores within `folds`. It needs no mated pair.

    Args:
        folds: Subject-disjoint templates. Each fold can have been protected by a different head.
        auxiliary: Templates of other subjects, protected by any one of those heads.
        enrollment_samples: The number of samples that each enrolled template averages, as far as a subject has them.
            Averaged templates have higher non-mated scores.

    Returns:
        The tail, or None if there are fewer than about 300 non-mated pairs.
    """

    def count_scores(templates: Templates, max_sample_count: int) -> np.ndarray:
        # Another subject tells more about the tail than another sample of the same subject.
        sample_count = min(max(1, max_sample_count // templates.person_count), MAX_TAIL_SAMPLES_PER_SUBJECT)
        sample = sample_search_set(
            templates.select_first_samples(enrollment_samples if enrollment_samples > 1 else sample_count),
            max_sample_count,
        )
        rows, subjects = sample.embeddings, sample.person
        references = aggregate_by_subject(rows, subjects)[subjects] if enrollment_samples > 1 else None
        return count_non_mated_scores(rows, subjects, get_comparator(sample.record), references)

    tail = fit_non_mated_tail(
        np.sum([count_scores(fold, MAX_TAIL_SAMPLE_COUNT) for fold in folds], axis=0),
        count_scores(auxiliary, MAX_AUXILIARY_TAIL_SAMPLE_COUNT) if auxiliary else None,
    )
    if tail is None or len(folds) == 1:
        return tail
    return tail.copy_with(log_fmr_stds=np.hypot(tail.log_fmr_stds, FINAL_HEAD_LOG_FMR_STD).tolist())


def compute_gallery_threshold(tail: NonMatedTail | None, fpir: float, gallery_size: int) -> GalleryThreshold:
    """Return the threshold for `fpir` and `gallery_size` subjects. Its value is None if `tail` is."""
    if tail is None:
        return GalleryThreshold(gallery_size=gallery_size, false_alarm_rate=fpir, threshold=None)
    return tail.compute_gallery_threshold(fpir, gallery_size)


def evaluate_identification(
    folds: Sequence[Templates],
    attributes: Sequence[str],
    verification_threshold: float | None,
    gallery_size: int | None,
    fpir: float | None = None,
    auxiliary: Templates | None = None,
) -> Identification | None:
    """Search within each of the subject-disjoint `folds`.

    Args:
        folds: Templates without duplicate samples.
        attributes: The attributes by whose classes the rates are broken down.
        verification_threshold: The threshold whose FPIR is reported for comparison.
        gallery_size: The number of subjects for which to give a threshold. By default, all subjects of `folds`.
        fpir: The target FPIR, by default `DEFAULT_FPIR`.
        auxiliary: Other subjects' templates, for `estimate_non_mated_tail`.

    Returns:
        The pooled rates, or None without two subjects and one mated pair.
    """
    searched = [sample_search_set(fold) for fold in folds]
    row_count, subject_counts = sum(map(len, searched)), [fold.person_count for fold in searched]
    if min(subject_counts) < 2 or sum(subject_counts) == row_count:
        return None
    searches, all_probes = SearchScores.pool_folds(list(map(search_gallery, searched))), np.ones(row_count, bool)
    tail, searched_size = estimate_non_mated_tail(folds, auxiliary), round(searches.gallery_size)
    fpir = DEFAULT_FPIR if fpir is None else fpir
    if (threshold := searches.compute_threshold(fpir)) is None:
        threshold = compute_gallery_threshold(tail, fpir, searched_size).threshold
    by_attribute = {}
    for name in (name for name in folds[0].attributes if name in attributes):
        labels = np.concatenate([fold.column(name) for fold in searched])
        classes = searched[0].attributes[name].classes
        by_class = {key: searches.compute_rates(threshold, labels == key) for key in classes}
        by_attribute[name] = {key: class_rates for key, class_rates in by_class.items() if class_rates}
    overall, verification_rates = (
        searches.compute_rates(value, all_probes) for value in (threshold, verification_threshold)
    )
    assert overall is not None and verification_rates is not None
    return Identification(
        **dict(overall),
        gallery_size=searched_size,
        threshold=threshold,
        target_false_alarm_rate=fpir,
        false_alarms_at_verification_threshold=verification_rates.false_alarm_rate,
        for_gallery=compute_gallery_threshold(tail, fpir, gallery_size or sum(fold.person_count for fold in folds)),
        by_attribute=by_attribute,
    )
