"""Sentences that describe the verification and identification error rates, overall and by group."""

import math

from faceveil.core.attributes import GENDER
from faceveil.core.records import Interval
from faceveil.evaluation.results import Audit
from faceveil.evaluation.verification import format_fmr_key
from faceveil.methods.record import HeadRecord, ModelledAccuracy
from faceveil.metrics.results import GroupRates, Identification, PairSource
from faceveil.report.formatting import format_estimate, format_list, format_number, format_percent, format_rate


def get_group_rates(audit: Audit) -> dict[str, dict[str, GroupRates]]:
    """Return the error rates by attribute and class, for the classes that have samples."""
    rates_by_attribute = {GENDER: audit.fairness.classes} | {
        name: fairness.classes for name, fairness in audit.fairness.by_attribute.items()
    }
    non_empty_rates = {
        name: {class_name: rates for class_name, rates in classes.items() if rates.photos}
        for name, classes in rates_by_attribute.items()
    }
    return {name: classes for name, classes in non_empty_rates.items() if classes}


def get_modelled_accuracy(audit: Audit) -> ModelledAccuracy | None:
    """Return the head's modelled FNMR, if no error rate was measured or the head assumes averaged references."""
    if audit.head is None or (modelled := audit.head.get_thresholds().modelled) is None:
        return None
    is_measured = audit.fairness.fnmr is not None or audit.verification.eer is not None
    return None if is_measured and modelled.enrollment_samples == 1 else modelled


def describe_modelled_fnmr(audit: Audit) -> str:
    """Describe the modelled FNMR and its assumptions. The text is empty if the measured rates suffice."""
    if (modelled := get_modelled_accuracy(audit)) is None:
        return ""
    text = f"The modelled FNMR is {format_percent(modelled.fnmr)} at an FMR of {format_rate(modelled.fmr)}"
    if modelled.enrollment_samples > 1:
        text += f", if each subject enrols with {modelled.enrollment_samples} samples"
    assumption = "" if modelled.has_mated_pairs else ", and assumes photos like those of the public dataset LFW"
    return f"{text}. It is not measured{assumption}."


def describe_fnmr(audit: Audit) -> str:
    """Describe the error rate at the operating threshold, or the EER without one, and the pairs that it comes from."""
    fairness, verification, unprotected = audit.fairness, audit.verification, audit.unprotected
    if fairness.shared_fmr is not None and fairness.fnmr is not None:
        return " ".join(
            filter(
                None,
                [_describe_operating_point(audit, fairness.shared_fmr, fairness.fnmr), describe_pair_source(audit)],
            )
        )
    if verification.eer is None:
        return f"Recognition accuracy could not be measured, since {_describe_missing_pairs(audit)}."
    text = f"The equal error rate (EER) is {format_percent(verification.eer, 2)}"
    text += f", against {format_percent(unprotected.verification.eer, 2)} before protection." if unprotected else "."
    return f"{text} {describe_pair_source(audit)}".rstrip()


def _describe_missing_pairs(audit: Audit) -> str:
    if (modelled := get_modelled_accuracy(audit)) and not modelled.has_mated_pairs:
        return "too few subjects have two distinct samples"
    if audit.verification.source == PairSource.NONE:
        return "the head was fitted on the audited pairs and records no held-out accuracy. Audit other subjects"
    if audit.verification.genuine_pairs:
        return "all templates belong to one subject, so there is no non-mated pair"
    return "no subject has two distinct samples"


def _describe_operating_point(audit: Audit, target_fmr: float, fnmr: float) -> str:
    fairness, unprotected = audit.fairness, audit.unprotected
    determiner = "the head's" if fairness.threshold_from_head else "the"
    text = (
        f"At {determiner} threshold {format_number(fairness.shared_threshold, 3)} ({audit.verification.score_name}), "
        "which is "
        "set for "
        f"a false match rate (FMR) of {format_rate(target_fmr)}, the false non-match rate (FNMR) is "
        f"{format_estimate(fnmr, fairness.fnmr_interval, 2)}"
    )
    if unprotected is None or (unprotected_fnmr := unprotected.fairness.fnmr) is None:
        text += "."
    else:
        text += f", against {format_percent(unprotected_fnmr, 2)} before protection at the same FMR."
        if (increase_per_thousand := round(1000 * (fnmr - unprotected_fnmr))) > 0:
            text += f" That is about {increase_per_thousand:,} more false non-matches in every 1,000 mated comparisons."
    if not fairness.threshold_from_head:
        return text + _describe_head_threshold(audit.head, target_fmr)
    if audit.verification.source != PairSource.HEAD_RECORD:
        text += f" On the audited pairs, that threshold gives an FMR of {format_percent(fairness.fmr, 3)}."
    return text


def _describe_head_threshold(head: HeadRecord | None, fmr: float) -> str:
    if head is None or (threshold := (head.get_thresholds().threshold_at_far or {}).get(format_fmr_key(fmr))) is None:
        return ""
    return f" That threshold compares methods at equal FMR on the tested pairs. The head itself uses {threshold:.3f}."


def describe_pair_source(audit: Audit) -> str:
    """Describe the pairs behind the accuracy results. The text is empty if they are all audited pairs."""
    source, subject_count = audit.verification.source, audit.verification.subject_count
    if source == PairSource.HELD_OUT_SUBJECTS:
        return f"Accuracy is measured on the {subject_count:,} audited subjects that the head was not fitted on."
    if source != PairSource.HEAD_RECORD:
        return ""
    text = "The head may have been fitted on audited subjects, so accuracy comes from its record of held-out pairs"
    if subject_count is None:
        return f"{text}. This older head records no intervals and no rates by group. Fit it again to get them."
    return (
        f"{text} ({audit.verification.genuine_pairs:,} mated pairs among {subject_count:,} subjects). Rates by group "
        "cover only labelled attributes that the head hides. For others, audit subjects that it was not fitted on."
    )


def describe_eer(audit: Audit) -> str:
    """Describe the EER and list the thresholds. The text is empty if the EER was not measured."""
    rates, unprotected = audit.verification, audit.unprotected
    if rates.eer is None:
        return ""
    text = f"The EER is {format_percent(rates.eer, 2)}"
    text += f", against {format_percent(unprotected.verification.eer, 2)} before protection." if unprotected else "."
    thresholds = format_thresholds(rates.threshold, rates.threshold_at_far)
    return f"{text} Thresholds ({rates.score_name}): {thresholds}." if thresholds else text


def describe_fnmr_by_group(audit: Audit, significant_only: bool = False) -> list[str]:
    """Return a sentence for each attribute that names the class whose FNMR rises most under protection.

    Without unprotected results, the sentence names the class with the highest FNMR. With `significant_only`, an
    attribute has a sentence only if that class's FNMR is significantly higher than another's.
    """
    unprotected_rates = get_group_rates(audit.unprotected) if audit.unprotected else {}
    sentences = (
        _describe_worst_class(name, classes, unprotected_rates.get(name, {}), significant_only)
        for name, classes in get_group_rates(audit).items()
    )
    return list(filter(None, sentences))


def _describe_worst_class(
    attribute: str, classes: dict[str, GroupRates], unprotected_classes: dict[str, GroupRates], significant_only: bool
) -> str:
    estimates = {
        class_name: (rates.fnmr, rates.fnmr_interval)
        for class_name, rates in classes.items()
        if rates.fnmr is not None and rates.fnmr_interval
    }
    if len(estimates) < 2:
        return ""
    unprotected_fnmrs = {
        class_name: rates.fnmr for class_name, rates in unprotected_classes.items() if rates.fnmr is not None
    }
    increases = {class_name: fnmr - unprotected_fnmrs.get(class_name, 0) for class_name, (fnmr, _) in estimates.items()}
    worst_class = max(increases, key=increases.__getitem__)
    if increases[worst_class] <= 0:
        return (
            ""
            if significant_only
            else (
                f"By {attribute}, no class has "
                f"{'a higher FNMR than before protection' if unprotected_fnmrs else 'a false non-match'}."
            )
        )
    worst_estimate = format_estimate(*estimates[worst_class], 2)
    if worst_class in unprotected_fnmrs:
        text = (
            f"By {attribute}, the FNMR rises most for “{worst_class}”, from "
            f"{format_percent(unprotected_fnmrs[worst_class], 2)} to {worst_estimate}."
        )
    else:
        text = f"By {attribute}, the FNMR is highest for “{worst_class}”, at {worst_estimate}."
    lower_classes = [
        f"“{class_name}” ({format_percent(estimate[0], 2)})"
        for class_name, estimate in estimates.items()
        if _is_significantly_higher(estimates[worst_class], estimate, len(estimates))
    ]
    if lower_classes:
        return f"{text} That is significantly higher than for {format_list(lower_classes)}."
    if significant_only:
        return ""
    return f"{text} That is not significantly higher than for any other class, so the difference may be chance."


def _is_significantly_higher(first: tuple[float, Interval], second: tuple[float, Interval], class_count: int) -> bool:
    """Return whether the (rate, interval) estimate `first` is significantly higher than `second`.

    Two classes are compared by Newcombe's interval for a difference. The highest of more classes is partly a
    selection effect, so there the two intervals must not overlap.
    """
    lower_margin, upper_margin = first[0] - first[1][0], second[1][1] - second[0]
    return first[0] - second[0] > (
        math.hypot(lower_margin, upper_margin) if class_count == 2 else lower_margin + upper_margin
    )


def describe_identification(audit: Audit) -> list[str]:
    """Return sentences on rank-1, FNIR, FPIR and the gallery's threshold, or none without identification results."""
    if (rates := audit.identification) is None:
        return []
    unprotected = audit.unprotected.identification if audit.unprotected else None
    text = f"In a gallery of {rates.gallery_size:,} subjects, the rank-1 rate is {format_percent(rates.rank_1)}"
    sentences = [text + (f", against {format_percent(unprotected.rank_1)} before protection." if unprotected else ".")]
    operating_point = rates.for_gallery
    if rates.miss_rate is not None:
        sentences.append(
            f"At a false positive identification rate (FPIR) of {format_rate(get_measured_fpir(rates))}, the false "
            f"negative identification rate (FNIR) is {format_percent(rates.miss_rate)}"
            + (f", against {format_percent(unprotected.miss_rate)} before protection." if unprotected else ".")
        )
    if rates.false_alarms_at_verification_threshold is not None:
        sentences.append(
            "At the verification threshold, the FPIR would be "
            f"{format_percent(rates.false_alarms_at_verification_threshold)}."
        )
    gallery = (
        f"a gallery of {operating_point.gallery_size:,} subjects at an FPIR of "
        f"{format_rate(operating_point.false_alarm_rate)}"
    )
    if operating_point.threshold is None:
        return [*sentences, f"There are too few non-mated pairs to set a threshold for {gallery}."]
    sentences.append(
        f"For {gallery}, use the threshold {operating_point.threshold:.3f} ({audit.verification.score_name})."
    )
    if interval := operating_point.false_alarm_interval:
        low, high = (format_rate(f"{bound:.2g}") for bound in interval)
        sentences.append(f"The FPIR at that threshold is between {low} and {high} (95 % interval).")
    return sentences


def get_measured_fpir(rates: Identification) -> float:
    """Return the FPIR at which the FNIR of `rates` was measured. A head's record has its own."""
    return rates.target_false_alarm_rate or rates.for_gallery.false_alarm_rate


def format_thresholds(eer_threshold: float | None, threshold_by_fmr: dict[str, float] | None) -> str:
    """Return the thresholds at the EER and at each FMR as a list in text, or "" if none was measured."""
    parts = [] if eer_threshold is None else [f"{eer_threshold:.3f} at the EER"]
    return ", ".join(
        parts
        + [f"{threshold:.3f} for {format_rate(fmr)} FMR" for fmr, threshold in sort_by_descending_fmr(threshold_by_fmr)]
    )


def sort_by_descending_fmr(value_by_fmr: dict[str, float] | None) -> list[tuple[str, float]]:
    """Return the (FMR key, value) items of `value_by_fmr`, from the highest FMR to the lowest."""
    return sorted((value_by_fmr or {}).items(), key=lambda item: -float(item[0]))
