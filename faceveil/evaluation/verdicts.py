"""Verdicts and the release gate, from measured leakage and the reliability of its labels.

If label errors are independent of the attacker's errors, they multiply the accuracy's margin over the chance level by
a factor from 0 to 1, the label reliability.
"""

from typing import Any, TypeVar

from faceveil.core.attributes import GENDER
from faceveil.evaluation.results import Audit, InconclusiveReason, Leakage, Verdict
from faceveil.methods import METHODS
from faceveil.methods.record import AttributeLeakage, HeadRecord

# With fewer subjects in a class, an attacker has too little training data for its failure to be evidence.
MIN_VERDICT_SUBJECT_COUNT = 100
# Balanced accuracies for two classes. "no leak found" excludes the first. Above the second, the verdict is "leaks"
# despite any doubt.
LEAK_THRESHOLD, STRONG_LEAK_THRESHOLD = 0.6, 0.7
# These doubts invalidate the metrics themselves. All others only prevent the verdict "no leak found".
INVALIDATING_DOUBTS = (
    InconclusiveReason.TOO_FEW_SUBJECTS,
    InconclusiveReason.INVALID_EER,
    InconclusiveReason.ROWS_NOT_PAIRED,
)
# With these doubts the true leakage can be far above the measured one, so the verdict cannot be "weak leak".
UNDERESTIMATION_DOUBTS = (
    InconclusiveReason.CONTROL_FAILED,
    InconclusiveReason.CONTROL_UNAVAILABLE,
    InconclusiveReason.MIXED_BACKBONES,
    InconclusiveReason.WEAK_LABELS,
    InconclusiveReason.LABELS_CONTRADICT_RECORD,
)
# The gate has its own limit, so it does not need the statistical power to exclude `LEAK_THRESHOLD`.
GATE_FAILING_DOUBTS = (
    *INVALIDATING_DOUBTS,
    *UNDERESTIMATION_DOUBTS,
    InconclusiveReason.HEAD_NEEDED,
    InconclusiveReason.TRAINING_SUBJECTS_ONLY,
)

LeakageRecord = TypeVar("LeakageRecord", Leakage, AttributeLeakage)


def compute_normalized_margin(accuracy: float, chance: float) -> float:
    """Return `accuracy` on a scale on which the chance level is 0 and a perfect classifier is 1."""
    return max(0.0, (accuracy - chance) / (1 - chance))


def discount_labeller_errors(record: LeakageRecord, labeller_accuracy: float) -> LeakageRecord:
    """Convert accuracies against a model's labels into estimates of the accuracies against true labels.

    Args:
        record: A result in which every float is a balanced accuracy against model-labelled classes.
        labeller_accuracy: The balanced accuracy of the labelling model against true labels.

    Returns:
        The record with each accuracy rescaled. Perfect agreement with the model becomes `labeller_accuracy`.
    """
    reliability = compute_normalized_margin(labeller_accuracy, record.chance)

    def rescale_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: rescale_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [rescale_value(item) for item in value]
        return record.chance + (value - record.chance) * reliability if isinstance(value, float) else value

    return record.model_validate(rescale_value(record.model_dump()))


def compute_upper_bound(leakage: Leakage) -> float:
    """Return the upper end of `leakage.worst_interval`, raised by the margin that label errors may have hidden."""
    if leakage.label_reliability == 0:
        return 1.0
    return min(1.0, leakage.chance + (leakage.worst_interval[1] - leakage.chance) / leakage.label_reliability)


def rescale_accuracy(accuracy: float, chance: float) -> float:
    """Convert a two-class balanced accuracy into the one with the same normalized margin over `chance`."""
    return chance + (2 * accuracy - 1) * (1 - chance)


def get_hidden_attributes(head: HeadRecord) -> list[str]:
    """Return the attributes that `head` hides, or an empty list if its method is unknown.

    Heads of release 0.1 hide gender and do not record that.
    """
    return head.options.get("hide") or ([GENDER] if head.method in METHODS else [])


def update_verdict(leakage: Leakage) -> Leakage:
    """Return `leakage` with the verdict that its metrics and doubts allow, and with `NO_POWER` if that applies."""
    chance, lower_bound, leakage_limit = (
        leakage.chance,
        leakage.worst_interval[0],
        rescale_accuracy(LEAK_THRESHOLD, leakage.chance),
    )
    is_significant = lower_bound > chance + 1e-9
    doubts: list[InconclusiveReason] = [doubt for doubt in leakage.doubts if doubt != InconclusiveReason.NO_POWER]
    if (
        not is_significant
        and InconclusiveReason.CONTROL_FAILED not in doubts
        and compute_upper_bound(leakage) > leakage_limit
    ):
        doubts.append(InconclusiveReason.NO_POWER)
    if any(doubt in INVALIDATING_DOUBTS for doubt in doubts):
        verdict = (
            Verdict.LEAKS if lower_bound > rescale_accuracy(STRONG_LEAK_THRESHOLD, chance) else Verdict.INCONCLUSIVE
        )
    elif not is_significant:
        verdict = Verdict.INCONCLUSIVE if doubts else Verdict.NO_LEAK_FOUND
    elif leakage.worst - chance >= (leakage_limit - chance) * leakage.label_reliability:
        verdict = Verdict.LEAKS
    else:
        verdict = (
            Verdict.INCONCLUSIVE if any(doubt in UNDERESTIMATION_DOUBTS for doubt in doubts) else Verdict.WEAK_LEAK
        )
    return leakage.copy_with(verdict=verdict, doubts=doubts)


def add_doubt(result: Audit, doubt: InconclusiveReason) -> Audit:
    """Return `result` with `doubt` added to every attribute, and with the verdicts that follow."""
    attributes = {
        name: update_verdict(leakage.copy_with(doubts=list(dict.fromkeys([*leakage.doubts, doubt]))))
        for name, leakage in result.attributes.items()
    }
    return result.copy_with(attributes=attributes)


def find_gate_failure(result: Audit, max_leakage: float) -> str | None:
    """Return the reason why `result` fails the release gate, or None if it passes.

    Args:
        result: The audit of a deployed store, or of a head or protected templates with its unprotected baseline.
        max_leakage: The highest acceptable balanced accuracy for two classes. It is rescaled for more classes.
    """
    if not result.attributes:
        return "No attribute could be audited, so nothing shows that leakage is within the limit."
    for name, leakage in result.attributes.items():
        if failing_doubts := [doubt for doubt in leakage.doubts if doubt in GATE_FAILING_DOUBTS]:
            return f"The audit of {name} is inconclusive ({'; '.join(failing_doubts)}), so it cannot confirm the limit."
        if (upper_bound := compute_upper_bound(leakage)) > (limit := rescale_accuracy(max_leakage, leakage.chance)):
            correction = " once label errors are allowed for" if leakage.label_reliability < 1 else ""
            return (
                f"Leakage of {name} may be as high as {upper_bound:.1%}{correction}, "
                f"which is above the limit of {limit:.1%}."
            )
    if result.head and (
        unexamined := [name for name in get_hidden_attributes(result.head) if name not in result.attributes]
    ):
        return (
            f"The head hides {', '.join(unexamined)}, which was not examined. Give --labels or --attacker-data for it."
        )
    if result.unprotected is None and not result.deployed:
        return (
            "No protection was evaluated, so the audit cannot confirm the limit. Give the head that protects the "
            "templates with --head, or audit the unprotected templates with --protected."
        )
    return None
