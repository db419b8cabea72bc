"""Verification results of templates by demographic group (after Albiero et al. 2020)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from faceveil.core.attributes import GENDER, GROUP
from faceveil.core.errors import FaceveilError
from faceveil.core.templates import Templates
from faceveil.evaluation.attribute_preprocessing import MIN_CLASS_SUBJECT_COUNT
from faceveil.evaluation.results import DetectionFailures
from faceveil.evaluation.verification import compare_folds, summarize_comparison
from faceveil.io.genders import GENDERS
from faceveil.metrics.fairness import compute_differentials, compute_sample_limit
from faceveil.metrics.intervals import compute_fnmr_interval, compute_rate_interval
from faceveil.metrics.results import Breakdown, Differentials, Fairness, GenderBreakdown, GroupRates
from faceveil.metrics.scores import PairComparison
from faceveil.metrics.verification import (
    MAX_SAMPLES_PER_SUBJECT,
    compute_fmr,
    compute_fnmr,
    compute_threshold_at_fmr,
    get_min_pair_count,
)

# The shared threshold is set at the first of these that the pairs support.
SHARED_FMRS = (1e-3, 1e-2, 1e-1)
MAX_GROUP_COUNT = 50


@dataclass(frozen=True)
class OperatingPoint:
    """A target FMR, and the head's threshold for it. Without `threshold`, it is set on the measured pairs."""

    fmr: float
    threshold: float | None = None


def evaluate_fairness(
    folds: Sequence[Templates],
    overall: PairComparison,
    attributes: Sequence[str] = (),
    group: str = GROUP,
    operating_point: OperatingPoint | None = None,
) -> Fairness:
    """Measure error rates at one threshold, overall and by class.

    Args:
        folds: Subject-disjoint sets of templates. Pairs are formed within each.
        overall: The pooled pairs of `folds`.
        attributes: The attributes, beside gender, by whose classes the rates are broken down.
        group: The attribute whose classes are also broken down by gender.
        operating_point: By default, the first of `SHARED_FMRS` that the pairs support.
    """
    scores, labels, genders = overall.scores, folds[0].attributes, _list_gender_classes(folds)
    fmr = next((fmr for fmr in SHARED_FMRS if len(scores.impostor) >= get_min_pair_count(fmr)), None)
    fmr, head_threshold = (operating_point.fmr, operating_point.threshold) if operating_point else (fmr, None)
    threshold = head_threshold
    if threshold is None and fmr is not None:
        threshold = compute_threshold_at_fmr(scores, fmr)

    def select_class(subsets: Sequence[Templates], name: str, key: str) -> list[Templates]:
        return [subset.select(subset.column(name) == key) for subset in subsets]

    def evaluate_classes(subsets: Sequence[Templates], name: str, classes: Sequence[str]) -> dict[str, GroupRates]:
        if len(classes) > MAX_GROUP_COUNT:
            raise FaceveilError(f"The attribute '{name}' has {len(classes):,} classes. The limit is {MAX_GROUP_COUNT}.")
        return {key: evaluate_group_rates(select_class(subsets, name, key), threshold) for key in classes}

    def evaluate_genders(subsets: Sequence[Templates]) -> GenderBreakdown:
        classes = evaluate_classes(subsets, GENDER, genders)
        return GenderBreakdown.model_validate(dict(_summarize_differentials(classes)) | classes)

    by_attribute = {}
    for name in (name for name in attributes if name != GENDER and name in labels):
        classes = evaluate_classes(folds, name, labels[name].classes)
        by_attribute[name] = Breakdown(**dict(_summarize_differentials(classes)), classes=classes)
    groups = by_attribute[group].classes if group in by_attribute else ()
    result = Fairness(
        **dict(evaluate_genders(folds)),
        shared_fmr=fmr,
        shared_threshold=threshold,
        threshold_from_head=head_threshold is not None,
        fnmr=None,
        by_group={key: evaluate_genders(select_class(folds, group, key)) for key in groups},
        by_attribute=by_attribute,
    )
    if threshold is None or not len(scores.impostor):
        return result
    result = result.copy_with(fmr=compute_fmr(scores, threshold))
    if not len(scores.genuine):
        return result
    return result.copy_with(
        fnmr=compute_fnmr(scores, threshold), fnmr_interval=compute_fnmr_interval(overall, threshold)
    )


def _list_gender_classes(folds: Sequence[Templates]) -> list[str]:
    """Return `GENDERS` and each further class with enough subjects. The list is empty without gender labels."""
    if GENDER not in folds[0].attributes:
        return []
    subject_counts: Counter[str] = Counter()
    for fold in folds:
        subject_counts.update(fold.attributes[GENDER].count_subjects_by_class(fold.person))
    # A class's rates are stored under its name, beside the fields of `Fairness`.
    reserved = {*GENDERS, *Fairness.model_fields}
    extra_classes = [
        key for key, count in subject_counts.items() if count >= MIN_CLASS_SUBJECT_COUNT and key not in reserved
    ]
    return [*GENDERS, *extra_classes]


def evaluate_group_rates(folds: Sequence[Templates], threshold: float | None) -> GroupRates:
    """Measure the error rates of one class, whose members are in subject-disjoint `folds`."""
    sample_counts = np.concatenate([np.bincount(fold.person) for fold in folds])
    sample_limit = compute_sample_limit(sample_counts, MAX_SAMPLES_PER_SUBJECT)
    compared, comparison = compare_folds([fold.select_first_samples(sample_limit) for fold in folds], threshold)
    rates = GroupRates(
        **dict(summarize_comparison(comparison)),
        photos=sum(map(len, compared)),
        people=sum(len(np.unique(fold.person)) for fold in compared),
    )
    if threshold is None or rates.eer is None:
        return rates
    return rates.copy_with(
        fmr=compute_fmr(comparison.scores, threshold),
        fmr_interval=compute_rate_interval(
            comparison.false_matches[0], comparison.false_matches[1], subjects_per_trial=2
        ),
        fnmr=compute_fnmr(comparison.scores, threshold),
        fnmr_interval=compute_fnmr_interval(comparison, threshold),
    )


def _summarize_differentials(groups: Mapping[str, GroupRates]) -> Differentials:
    """Return the differentials among the groups that have both an FMR and an FNMR."""
    measured = [
        (rates.fmr, rates.fnmr) for rates in groups.values() if rates.fmr is not None and rates.fnmr is not None
    ]
    return compute_differentials([fmr for fmr, _ in measured], [fnmr for _, fnmr in measured])


def count_detection_failures(templates: Templates) -> dict[str, DetectionFailures] | None:
    """Count the images that gave no template, by gender and cause. Return None if no failures are recorded."""
    if "status" not in templates.failures:
        return None
    status = templates.failures["status"]
    failed_gender = templates.failures.get(GENDER, np.full(len(status), ""))
    result = {}
    for gender in dict.fromkeys([*GENDERS, *_list_gender_classes([templates]), ""]):
        causes = Counter(status[failed_gender == gender].tolist())
        if image_count := int((templates.column(GENDER) == gender).sum()) + causes.total():
            result[gender or "unknown"] = DetectionFailures(
                photos=image_count, failed=causes.total(), causes=dict(causes)
            )
    return result
