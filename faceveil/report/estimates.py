"""The estimates of one attribute's leakage, with their names and descriptions. The leakage is the highest of them."""

from dataclasses import dataclass

from faceveil.attacks.protocol import ThreatModel
from faceveil.core.records import Interval
from faceveil.evaluation.results import Audit, Leakage
from faceveil.report.formatting import (
    EXTRAPOLATED_LEAKAGE,
    MULTI_TEMPLATE_LEAKAGE,
    RECORDED_LEAKAGE,
    TRAINING_LEAKAGE,
    format_percent,
)

# The label and the description of each threat model.
THREAT_MODEL_DESCRIPTIONS = {
    ThreatModel.STORE_ONLY: ("With the store alone", "The attacker has no labels, and clusters the templates."),
    ThreatModel.KNOWN_PEOPLE: ("With known subjects", "The attacker also knows the attribute of some subjects."),
    ThreatModel.WITH_HEAD: ("With the head", "The attacker also has {}."),
}


@dataclass(frozen=True)
class Estimate:
    """One balanced accuracy. If it was not evaluated, `accuracy` is None and `instruction` names the missing input."""

    label: str
    description: str
    accuracy: float | None = None
    interval: Interval | None = None
    unprotected_accuracy: float | None = None
    instruction: str = ""


def get_unprotected_leakage(audit: Audit, name: str) -> Leakage | None:
    """Return the leakage of the attribute `name` before protection, or None if it was not measured."""
    return audit.unprotected.attributes.get(name) if audit.unprotected else None


def get_threat_label(audit: Audit, threat_model: ThreatModel) -> str:
    """Return the name of `threat_model`. Unprotected templates have no head, so their attacker has auxiliary data."""
    if threat_model == ThreatModel.WITH_HEAD and not _may_be_protected(audit):
        return "With auxiliary data"
    return THREAT_MODEL_DESCRIPTIONS[threat_model][0]


def list_estimates(audit: Audit, name: str) -> list[Estimate]:
    """Return the estimates for the attribute `name`, starting with one for each threat model."""
    leakage, unprotected = audit.attributes[name], get_unprotected_leakage(audit, name)
    estimates = [_build_threat_estimate(audit, name, threat_model) for threat_model in THREAT_MODEL_DESCRIPTIONS]
    if attack := leakage.multi_template:
        before = unprotected.multi_template.strongest if unprotected and unprotected.multi_template else None
        description = "The attacker also groups the stored templates by subject, and combines them."
        estimates.append(Estimate(MULTI_TEMPLATE_LEAKAGE, description, attack.strongest, attack.interval, before))
    # Without held-out subjects, the threat models already describe this cohort.
    if (cohort := leakage.fitted) and leakage.new:
        description = f"This is the strongest attack on the head's {sum(cohort.people.values()):,} training subjects."
        estimates.append(Estimate(TRAINING_LEAKAGE, description, cohort.strongest, cohort.interval))
    description = "This estimates an attack with far more labels. It is no upper bound."
    before = unprotected.projected if unprotected else None
    estimates.append(Estimate(EXTRAPOLATED_LEAKAGE, description, leakage.projected, leakage.projected_interval, before))
    if leakage.recorded is not None:
        estimates.append(Estimate(RECORDED_LEAKAGE, "This was measured when the head was fitted.", leakage.recorded))
    return estimates


def build_threat_rows(audit: Audit) -> list[tuple[str, str, list[tuple[str, bool]]]]:
    """Return the estimates of all attributes side by side.

    Returns:
        A (label, description, cells) row for each estimate but that of the training subjects, which the threat models
        include. A cell has the text for one attribute, and whether the estimate equals that attribute's leakage.
    """
    columns = {name: {item.label: item for item in list_estimates(audit, name)} for name in audit.attributes}
    descriptions: dict[str, str] = {}
    for column in columns.values():
        for label, estimate in column.items():
            descriptions.setdefault(label, estimate.description)

    def build_cell(name: str, estimate: Estimate | None) -> tuple[str, bool]:
        if estimate is None or estimate.accuracy is None:
            return "not evaluated" if estimate else "n/a", False
        before = f"{format_percent(estimate.unprotected_accuracy)} → " if audit.unprotected else ""
        return before + format_percent(estimate.accuracy), estimate.accuracy == audit.attributes[name].worst

    return [
        (label, description, [build_cell(name, column.get(label)) for name, column in columns.items()])
        for label, description in descriptions.items()
        if label != TRAINING_LEAKAGE
    ]


def _may_be_protected(audit: Audit) -> bool:
    return audit.method is not None or audit.protection_unknown


def _build_threat_estimate(audit: Audit, name: str, threat_model: ThreatModel) -> Estimate:
    leakage, unprotected = audit.attributes[name], get_unprotected_leakage(audit, name)
    label, description = get_threat_label(audit, threat_model), THREAT_MODEL_DESCRIPTIONS[threat_model][1]
    if (attack := leakage.by_threat[threat_model]).strongest is None:
        knowledge = "the head" if _may_be_protected(audit) else "labelled faces of other people"
        return Estimate(label, description.format(knowledge), instruction=_describe_missing_input(audit))
    before = unprotected.by_threat[threat_model].strongest if unprotected else None
    description = description.format(_describe_attacker_knowledge(audit, leakage))
    return Estimate(label, description, attack.strongest, attack.interval, before)


def _describe_attacker_knowledge(audit: Audit, leakage: Leakage) -> str:
    """Describe what the WITH_HEAD threat model had in this audit, which can be less than a real attacker has."""
    subject_count = sum(dataset.attacker_people for dataset in leakage.other_datasets.values())
    auxiliary_data = f"labelled faces of {subject_count:,} other people" if subject_count else "no other labelled faces"
    if audit.head:
        return (
            f"the head{' and its key' if audit.head.key else ''}, {'and' if subject_count else 'but'} {auxiliary_data}"
        )
    return f"{auxiliary_data}, but not the head" if _may_be_protected(audit) else auxiliary_data


def _describe_missing_input(audit: Audit) -> str:
    """Name the input that the WITH_HEAD threat model needs in order to be evaluated."""
    if audit.tested_on is not None:
        return "It needs a second dataset, or auxiliary data (reference), in `params.yaml`."
    if _may_be_protected(audit):
        return "It needs the head: give it as `--head`."
    return "It needs labelled auxiliary data: give `--attacker-data`."
