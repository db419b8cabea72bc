"""Sentences that describe the leakage and the verdict of each audited attribute."""

from collections.abc import Sequence
from dataclasses import dataclass

from faceveil.core.errors import describe_rows
from faceveil.evaluation.results import Audit, InconclusiveReason, Leakage, Verdict
from faceveil.evaluation.verdicts import (
    LEAK_THRESHOLD,
    MIN_VERDICT_SUBJECT_COUNT,
    compute_upper_bound,
    get_hidden_attributes,
    rescale_accuracy,
)
from faceveil.report.estimates import Estimate, get_threat_label, get_unprotected_leakage, list_estimates
from faceveil.report.formatting import format_chance_level, format_counts, format_interval, format_list, format_percent

VERDICTS_BY_SEVERITY = (Verdict.LEAKS, Verdict.WEAK_LEAK, Verdict.INCONCLUSIVE, Verdict.NO_LEAK_FOUND)
MAX_LISTED_ROW_COUNT = 5
INCONCLUSIVE_EXPLANATIONS = {
    InconclusiveReason.TOO_FEW_SUBJECTS: (
        f"A class has fewer than {MIN_VERDICT_SUBJECT_COUNT} subjects, so the attackers had too little training data."
    ),
    InconclusiveReason.NO_POWER: "There are too few subjects to show or to exclude a leak.",
    InconclusiveReason.INVALID_EER: (
        "Mated pairs score little better than non-mated pairs, so the rows and labels may be misaligned."
    ),
    InconclusiveReason.HEAD_NEEDED: (
        "An attacker with the head can partly invert this method, and the audit did not have the head."
    ),
    InconclusiveReason.WEAK_LABELS: "The model's labels are wrong often enough to hide a leak.",
    InconclusiveReason.TRAINING_SUBJECTS_ONLY: (
        "No audited subject is known to be outside the head's training data, so the leakage of such "
        "subjects is unknown."
    ),
    InconclusiveReason.CONTROL_FAILED: (
        "The positive control failed: unprotected face templates reveal gender, and the audited file reveals too "
        "little. Its labels may belong to other rows, or it may be protected already."
    ),
    InconclusiveReason.CONTROL_UNAVAILABLE: (
        "The positive control needs the unprotected templates, so nothing shows that the labels belong to these rows."
    ),
    InconclusiveReason.ROWS_NOT_PAIRED: (
        "The similarities between the protected rows are unrelated to those before protection."
    ),
    InconclusiveReason.MIXED_BACKBONES: (
        "The excluded templates of another backbone were not examined, and may reveal more."
    ),
    InconclusiveReason.LABELS_CONTRADICT_RECORD: (
        "The labels show none of the leakage that was measured when the head was fitted, so they may be wrong."
    ),
    InconclusiveReason.LABELS_NOT_VERIFIED: (
        "Without the unprotected templates, nothing shows that the store's labels are right, so the result rests on "
        "the leakage that was measured when the head was fitted."
    ),
}


@dataclass(frozen=True)
class Finding:
    """The text that reports one attribute: a headline, a summary, a line for each result, and caveats."""

    verdict: Verdict
    headline: str
    summary: str
    lines: list[Estimate]
    notes: list[str]


def build_findings(audit: Audit) -> dict[str, Finding]:
    """Return the finding of each audited attribute, by attribute name."""
    return {
        name: Finding(
            leakage.verdict,
            _describe_headline(audit, name),
            _describe_leakage(audit, name),
            list_estimates(audit, name),
            _list_caveats(audit, leakage),
        )
        for name, leakage in audit.attributes.items()
    }


def list_judged_attributes(audit: Audit) -> list[str]:
    """Return the audited attributes that the head hides, or all of them if no head says which it hides."""
    hidden_attributes = get_hidden_attributes(audit.head) if audit.head else []
    return [name for name in audit.attributes if name in hidden_attributes or not hidden_attributes]


def get_worst_verdict(audit: Audit) -> Verdict:
    """Return the most severe verdict among the judged attributes, or INCONCLUSIVE if there is none."""
    verdicts = (audit.attributes[name].verdict for name in list_judged_attributes(audit))
    return min(verdicts, key=VERDICTS_BY_SEVERITY.index, default=Verdict.INCONCLUSIVE)


def describe_verdict(audit: Audit) -> str:
    """Return one sentence that states the most severe verdict and names the judged attributes that have it."""
    verdict = get_worst_verdict(audit)
    if names := [name for name in list_judged_attributes(audit) if audit.attributes[name].verdict == verdict]:
        return _describe_headline(audit, *names)
    if audit.attributes:
        return "No attribute that the head hides was examined, so this says nothing about its protection."
    return "No attribute was examined, so this says nothing about privacy."


def describe_unhidden_attributes(audit: Audit) -> list[str]:
    """Return a sentence with the leakage and the verdict of each attribute that the head was not fitted to hide."""
    sentences = []
    for name, leakage in audit.attributes.items():
        if name not in list_judged_attributes(audit):
            unprotected = get_unprotected_leakage(audit, name)
            before = f"{format_percent(unprotected.worst)} before, " if unprotected else ""
            estimate = "leakage" if leakage.labeller_accuracy is None else "model-labelled leakage"
            sentences.append(
                f"The head was not fitted to hide {name}, whose {estimate} is {format_percent(leakage.worst)} "
                f"({before}chance level {format_chance_level(leakage.chance)}, verdict: {leakage.verdict})."
            )
    return sentences


def list_distinct_caveats(audit: Audit) -> list[str]:
    """Return the caveats of all attributes. One that not all of them share starts with its attributes' names."""
    caveats = {name: _list_caveats(audit, leakage) for name, leakage in audit.attributes.items()}
    sentences = []
    for text in dict.fromkeys(text for texts in caveats.values() for text in texts):
        names = [name for name, texts in caveats.items() if text in texts]
        prefix = f"For {format_list(names)}, {text[0].lower()}" if len(names) < len(caveats) else text[0]
        sentences.append(prefix + text[1:])
    return sentences


def list_shared_caveats(audits: Sequence[Audit]) -> list[str]:
    """Return, once each, the reasons for doubt in the judged attributes of `audits`, and what they did not examine."""
    reasons = (
        reason for audit in audits for name in list_judged_attributes(audit) for reason in audit.attributes[name].doubts
    )
    sentences = [
        *(INCONCLUSIVE_EXPLANATIONS[reason] for reason in reasons),
        *map(describe_unexamined_attributes, audits),
    ]
    return list(filter(None, dict.fromkeys(sentences)))


def describe_unexamined_attributes(audit: Audit) -> str:
    """Return a warning that names the attributes that were not audited, or "" if there are none."""
    if not audit.not_examined:
        return ""
    return f"Not examined: {format_list(audit.not_examined)}. The templates may reveal what was not examined."


def describe_omissions(audit: Audit) -> list[str]:
    """Return one sentence for each threat model that was skipped, and for each group of excluded subjects or rows."""
    skipped_threats = dict.fromkeys(
        threat_model for leakage in audit.attributes.values() for threat_model in leakage.skipped_threats
    )
    sentences = [
        f"Threat model not evaluated: an attacker {get_threat_label(audit, threat_model).lower()}."
        for threat_model in skipped_threats
    ]
    for exclusion in audit.exclusions:
        rows = describe_rows(row_number - 1 for row_number in exclusion.rows[:MAX_LISTED_ROW_COUNT])
        remainder = (
            f" and {unlisted_count:,} more"
            if (unlisted_count := exclusion.templates - MAX_LISTED_ROW_COUNT) > 0
            else ""
        )
        sentences.append(
            f"Excluded: {exclusion.templates:,} templates ({rows}{remainder}), because {exclusion.reason}."
        )
    for name, leakage in audit.attributes.items():
        if leakage.left_out:
            sentences.append(
                f"Excluded from {name}: classes with too few subjects ({format_counts(leakage.left_out)})."
            )
        if leakage.unlabelled_people:
            sentences.append(
                f"Excluded from {name}: subjects whose label is missing or contradictory "
                f"({leakage.unlabelled_people:,})."
            )
    return sentences


def _describe_headline(audit: Audit, *names: str) -> str:
    attribute_list = format_list(names)
    if not set(names) <= set(list_judged_attributes(audit)):
        return f"The head was not fitted to hide {attribute_list} (verdict: {audit.attributes[names[0]].verdict})."
    opening = "After protection, these templates still" if audit.method else "These templates"
    return {
        Verdict.LEAKS: f"{opening} reveal {attribute_list}.",
        Verdict.WEAK_LEAK: f"{opening} leak {attribute_list}, though weakly.",
        Verdict.NO_LEAK_FOUND: f"No leak of {attribute_list} was found{' after protection' if audit.method else ''}.",
        Verdict.INCONCLUSIVE: f"The audit of {attribute_list} is inconclusive.",
    }[audit.attributes[names[0]].verdict]


def _describe_leakage(audit: Audit, name: str) -> str:
    leakage, unprotected = audit.attributes[name], get_unprotected_leakage(audit, name)
    estimate = "" if leakage.labeller_accuracy is None else "model-labelled estimate; "
    return (
        f"The leakage of {name} is {format_percent(leakage.worst)} balanced accuracy ({estimate}95 % "
        f"interval {format_interval(leakage.worst_interval)}), the highest of the estimates below. The chance level is "
        f"{format_chance_level(leakage.chance)}."
        + (f" Before protection it was {format_percent(unprotected.worst)}." if unprotected else "")
    )


def _list_caveats(audit: Audit, leakage: Leakage) -> list[str]:
    notes = []
    if leakage.from_auxiliary_data:
        notes.append("The store has no labels, so the leakage is that of other people's faces under the same head.")
    if leakage.labeller_accuracy is not None:
        notes.append(
            "These subjects are model-labelled. On the auxiliary data, the labelling model's accuracy is "
            f"{format_percent(leakage.labeller_accuracy)}. Each result is an estimate that discounts its errors, "
            "and cannot exceed that accuracy."
        )
    if leakage.label_reliability < 1 and (audit.unprotected or audit.deployed):
        cause = (
            ""
            if leakage.control_accuracy is None
            else f"The positive control reached {format_percent(leakage.control_accuracy)}. "
        )
        notes.append(
            f"{cause}If label errors hide part of the leakage, it may reach "
            f"{format_percent(compute_upper_bound(leakage))}, "
            "which is the value that a release gate compares with its limit."
        )
    notes += [INCONCLUSIVE_EXPLANATIONS[reason] for reason in leakage.doubts]
    if leakage.verdict == Verdict.INCONCLUSIVE and {
        InconclusiveReason.TOO_FEW_SUBJECTS,
        InconclusiveReason.NO_POWER,
    } & {*leakage.doubts}:
        notes.append(
            f"Excluding a leak needs about {leakage.people_needed:,} subjects in each class, and the smallest class "
            "has "
            f"{min(leakage.people.values()):,}."
        )
    if leakage.verdict == Verdict.NO_LEAK_FOUND:
        notes.append(
            "There were enough subjects to exclude a leakage of "
            f"{format_percent(rescale_accuracy(LEAK_THRESHOLD, leakage.chance), 0)}."
        )
    return notes
