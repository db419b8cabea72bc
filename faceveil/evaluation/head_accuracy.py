"""A head's accuracy and thresholds, from pairs that are not in its training set."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from faceveil.core.attributes import GENDER
from faceveil.core.templates import Templates
from faceveil.evaluation.accuracy import AccuracyEvaluation
from faceveil.evaluation.fairness import SHARED_FMRS, OperatingPoint
from faceveil.evaluation.store_audit import AuditOptions, evaluate_store
from faceveil.evaluation.stores import Store
from faceveil.evaluation.verification import format_fmr_key
from faceveil.methods import get_score_name
from faceveil.methods.head import Head
from faceveil.methods.record import Thresholds
from faceveil.metrics.results import (
    Accuracy,
    Fairness,
    GalleryThreshold,
    HeldOutAccuracy,
    Identification,
    PairSource,
    Verification,
)
from faceveil.metrics.tail import DEFAULT_FPIR
from faceveil.metrics.verification import TARGET_FMRS

# With fewer held-out subjects that have a mated pair, the head's record estimates the FNMR more precisely.
MIN_HELD_OUT_SUBJECT_COUNT = 240


def get_operating_point(recorded: Thresholds) -> OperatingPoint | None:
    """Return the first of `SHARED_FMRS` for which the head has a threshold, with that threshold."""
    thresholds = recorded.threshold_at_far or {}
    return next(
        (
            OperatingPoint(fmr, thresholds[format_fmr_key(fmr)])
            for fmr in SHARED_FMRS
            if format_fmr_key(fmr) in thresholds
        ),
        None,
    )


def apply_head_thresholds(accuracy: Accuracy, head: Head) -> Accuracy:
    """Replace each threshold in `accuracy` by that of `head`, where it has one for the same error rate."""
    recorded = head.record.get_thresholds()
    verification, search = accuracy.verification, accuracy.identification
    verification = verification.copy_with(
        threshold=verification.threshold if recorded.threshold is None else recorded.threshold,
        threshold_at_far=verification.threshold_at_far | (recorded.threshold_at_far or {}),
    )
    if search and head.non_mated_tail:
        target = search.for_gallery
        search = search.copy_with(
            for_gallery=head.estimate_search_threshold(target.false_alarm_rate, target.gallery_size)
        )
    return accuracy.copy_with(verification=verification, identification=search)


def read_recorded_accuracy(
    head: Head, attributes: Collection[str], gallery_size: int, fpir: float | None = None
) -> HeldOutAccuracy:
    """Return the accuracy that was measured on held-out pairs when `head` was fitted.

    Args:
        head: A head of any release. The source of the result is `PairSource.NONE` if it records no accuracy.
        attributes: The attributes whose breakdowns are returned, unless they were model-labelled.
        gallery_size: The number of subjects for which to give an identification threshold.
        fpir: The FPIR of that threshold, by default `DEFAULT_FPIR`.
    """
    recorded, held_out = head.record.get_thresholds(), head.record.held_out
    if recorded.accuracy is None:
        return _convert_summary_fields(head)
    recorded_leakage = (held_out and held_out.attributes) or {}
    included = {
        name for name in attributes if name not in recorded_leakage or not recorded_leakage[name].model_labelled
    }

    target = GalleryThreshold(gallery_size=gallery_size, false_alarm_rate=fpir or DEFAULT_FPIR, threshold=None)

    def restrict_results(accuracy: Accuracy) -> Accuracy:
        fairness = _restrict_fairness(accuracy.fairness, included)
        search = accuracy.identification and _restrict_search(accuracy.identification, included, target)
        return accuracy.copy_with(fairness=fairness, identification=search)

    return HeldOutAccuracy(
        protected=apply_head_thresholds(restrict_results(recorded.accuracy.protected), head),
        unprotected=restrict_results(recorded.accuracy.unprotected),
    )


def _restrict_fairness(fairness: Fairness, attributes: Collection[str]) -> Fairness:
    by_attribute = {name: rates for name, rates in fairness.by_attribute.items() if name in attributes}
    if GENDER in attributes:
        return fairness.copy_with(by_attribute=by_attribute)
    overall = fairness.model_dump(exclude={*fairness.classes, "fdr", "ir", "garbe", "by_group", "by_attribute"})
    return Fairness.model_validate(overall | {"by_group": {}, "by_attribute": by_attribute})


def _restrict_search(search: Identification, attributes: Collection[str], target: GalleryThreshold) -> Identification:
    return search.copy_with(
        by_attribute={name: rates for name, rates in search.by_attribute.items() if name in attributes},
        target_false_alarm_rate=search.for_gallery.false_alarm_rate,
        for_gallery=target,
    )


def _convert_summary_fields(head: Head) -> HeldOutAccuracy:
    """Convert the record of an older head, which has at most the EER, thresholds and FNMRs, and no intervals."""
    recorded, held_out = head.record.get_thresholds(), head.record.held_out
    point = get_operating_point(recorded)

    def build_accuracy(eer: float | None, fnmrs: dict[str, float], is_protected: bool) -> Accuracy:
        verification = Verification(
            genuine_pairs=0,
            impostor_pairs=0,
            eer=eer,
            tar_at_far=dict.fromkeys(map(format_fmr_key, TARGET_FMRS)) | {key: 1 - fnmr for key, fnmr in fnmrs.items()},
            sampled=False,
            copies=0,
            score_name=get_score_name(head.protection if is_protected else None),
            source=PairSource.HEAD_RECORD if held_out or recorded.fnmr_at_far else PairSource.NONE,
        )
        fairness = Fairness(
            shared_fmr=point.fmr if point else None,
            shared_threshold=point.threshold if point and is_protected else None,
            threshold_from_head=is_protected and point is not None,
            fnmr=fnmrs.get(format_fmr_key(point.fmr)) if point else None,
            by_group={},
            by_attribute={},
        )
        return Accuracy(verification=verification, fairness=fairness, identification=None)

    eer, unprotected_eer = (held_out.eer, held_out.unprotected_eer) if held_out else (None, None)
    return HeldOutAccuracy(
        protected=apply_head_thresholds(build_accuracy(eer, recorded.fnmr_at_far or {}, True), head),
        unprotected=build_accuracy(unprotected_eer, recorded.unprotected_fnmr_at_far or {}, False),
    )


def evaluate_head(
    head: Head, unprotected: Templates, protected: Store, training_rows: np.ndarray, options: AuditOptions
) -> tuple[AccuracyEvaluation, AccuracyEvaluation]:
    """Evaluate `head` at its own threshold, on the held-out subjects of a store or from the head's record.

    Args:
        head: The head that made `protected` from `unprotected`.
        unprotected: The N audited templates.
        protected: The same N rows after protection.
        training_rows: Shape (N,). True for each row of a subject in the head's training set.
        options: The breakdowns and the gallery size.

    Returns:
        The results after and before protection. Both are of the same pairs, and at the same measured FMR.
    """
    if training_rows.any():
        labelled = [name for name in (*options.attributes, options.group) if name in unprotected.attributes]
        stored = read_recorded_accuracy(head, labelled, options.gallery_size or unprotected.person_count, options.fpir)
        held_out_count = _count_mated_subjects(unprotected, ~training_rows)
        required_count = min(MIN_HELD_OUT_SUBJECT_COUNT, sum(head.record.people.values()))
        if stored.protected.verification.source == PairSource.NONE:
            required_count = 0
        if held_out_count < max(2, required_count):
            return AccuracyEvaluation(stored.protected), AccuracyEvaluation(stored.unprotected)
    recorded = head.record.get_thresholds()
    source = PairSource.HELD_OUT_SUBJECTS if training_rows.any() else PairSource.STORE
    after = evaluate_store(protected.select(~training_rows), options, get_operating_point(recorded), source)
    # At a lower FMR than the head's threshold gives here, the unprotected templates would seem the less accurate.
    rates = after.accuracy.fairness
    matched_point = OperatingPoint(rates.fmr) if rates.threshold_from_head and rates.fmr is not None else None
    before = evaluate_store(Store(unprotected.select(~training_rows)), options, matched_point, source)
    return replace(after, accuracy=apply_head_thresholds(after.accuracy, head)), before


def _count_mated_subjects(templates: Templates, rows: np.ndarray) -> int:
    return int((np.bincount(templates.person[rows]) > 1).sum())
