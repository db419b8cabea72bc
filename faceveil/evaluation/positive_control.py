"""The positive control: unprotected face templates reveal gender.

Labels that are joined to the wrong templates give the same low leakage as a perfect head. Low leakage therefore
counts only if the same attackers, with the same labels, succeed on the unprotected templates.
"""

from collections.abc import Mapping

from faceveil.attacks.protocol import ThreatModel
from faceveil.attacks.suites import create_kernel_attacker
from faceveil.core.attributes import GENDER
from faceveil.core.errors import FaceveilError
from faceveil.core.sampling import sample_rows
from faceveil.evaluation.attack import StoreAttack
from faceveil.evaluation.attribute_preprocessing import HELD_OUT_COHORT, AttributeAuditData
from faceveil.evaluation.results import Audit, InconclusiveReason, Leakage
from faceveil.evaluation.stores import Store
from faceveil.evaluation.verdicts import (
    compute_normalized_margin,
    get_hidden_attributes,
    rescale_accuracy,
    update_verdict,
)

# Both are balanced accuracies for two classes. Below the first, the control fails. Below the second, the deficit is
# attributed to label errors, and the gate scales the measured leakage up by the same factor.
MIN_CONTROL_ACCURACY, EXPECTED_CONTROL_ACCURACY = 0.7, 0.9
MAX_PROBE_ROW_COUNT = 2000
CONTROL_DOUBTS = (InconclusiveReason.CONTROL_FAILED, InconclusiveReason.CONTROL_UNAVAILABLE)


def apply_positive_control(result: Audit) -> Audit:
    """Return `result` with verdicts that account for the positive control, and with its skipped threat models.

    The control is read from `result.unprotected`, or from `result` itself if that has no protection on record. No
    attacker runs again, and the function is idempotent.
    """
    if result.deployed:
        return result
    unprotected = result.unprotected and apply_positive_control(result.unprotected)
    baseline = unprotected or (None if result.method else result)
    hidden_attributes = get_hidden_attributes(result.head) if result.head else []
    lacks_head = result.head is None and (result.method is not None or result.protection_unknown)
    attributes = {}
    for name, leakage in result.attributes.items():
        doubts = [doubt for doubt in leakage.doubts if doubt not in CONTROL_DOUBTS]
        if baseline is None or name not in baseline.attributes:
            doubts.append(InconclusiveReason.CONTROL_UNAVAILABLE)
        elif leakage.labeller_accuracy is None:
            control = _select_control(baseline, name)
            leakage = leakage.copy_with(control_accuracy=_get_demonstrated_accuracy(control))
            # A hidden attribute can come from another label file than gender, so its own join needs evidence too.
            is_at_chance = baseline.attributes[name].worst_interval[0] <= leakage.chance + 1e-9
            if passes_control(control) and not (name in hidden_attributes and is_at_chance):
                leakage = leakage.copy_with(
                    label_reliability=estimate_label_reliability(_get_demonstrated_accuracy(control), control.chance)
                )
            else:
                doubts.append(InconclusiveReason.CONTROL_FAILED)
        is_skipped = lacks_head or leakage.by_threat[ThreatModel.WITH_HEAD].strongest is None
        leakage = leakage.copy_with(doubts=doubts, skipped_threats=[ThreatModel.WITH_HEAD] if is_skipped else [])
        attributes[name] = update_verdict(leakage)
    return result.copy_with(attributes=attributes, unprotected=unprotected)


def passes_control(unprotected: Leakage) -> bool:
    """Return whether the attackers infer the attribute from unprotected templates well enough to trust the labels."""
    # A third gender class need not be separable, so the classifiers of female against male count on their own.
    return (
        _get_demonstrated_accuracy(unprotected) >= rescale_accuracy(MIN_CONTROL_ACCURACY, unprotected.chance)
        or (unprotected.paper or 0) >= MIN_CONTROL_ACCURACY
    )


def require_positive_control(store: Store, name: str, auxiliary_data: Mapping[str, Store]) -> None:
    """Raise FaceveilError unless the unprotected templates in `store` reveal the attribute `name`.

    Args:
        store: Unprotected templates, each of which has a class of the attribute.
        name: The attribute that serves as the control.
        auxiliary_data: Other subjects' templates with the same classes, by name, for the attackers to train on.
    """
    templates = store.templates
    subset = store.select(sample_rows(templates.person, MAX_PROBE_ROW_COUNT, templates.attributes[name].codes))
    # One attacker settles the usual case. Only a failure is worth the cost of all the attackers.
    probe_attack = StoreAttack(subset, name)
    probe = probe_attack.run([create_kernel_attacker(probe_attack.centred_cosines)])
    if probe.summarize_strongest().strongest >= rescale_accuracy(MIN_CONTROL_ACCURACY, probe.chance):
        return
    from faceveil.evaluation.leakage import evaluate_leakage  # It imports scikit-learn, which is slow.

    leakage = evaluate_leakage(AttributeAuditData(name, {HELD_OUT_COHORT: subset}, auxiliary_data))[0]
    if not passes_control(leakage):
        raise FaceveilError(
            f"The positive control failed: attackers infer {name} from the unprotected templates with a balanced "
            f"accuracy of only {leakage.strongest:.1%}, and at least "
            f"{rescale_accuracy(MIN_CONTROL_ACCURACY, leakage.chance):.0%} is required. Check that the labels are "
            "joined on the right column and are in the templates' order, and that the templates are not protected "
            f"already. If they are correct, add subjects (there are {templates.person_count:,}) or --reference."
        )


def _select_control(baseline: Audit, name: str) -> Leakage:
    """Return the leakage of gender if its labels come from the user, and otherwise that of the attribute itself."""
    gender = baseline.attributes.get(GENDER)
    return gender if gender and gender.labeller_accuracy is None else baseline.attributes[name]


def _get_demonstrated_accuracy(leakage: Leakage) -> float:
    return max(leakage.strongest, leakage.worst_interval[0])


def estimate_label_reliability(control_accuracy: float, chance: float) -> float:
    """Return the share of the margin over `chance` that survives the label errors which `control_accuracy` implies."""
    margin = compute_normalized_margin(control_accuracy, chance)
    return min(1.0, margin / compute_normalized_margin(EXPECTED_CONTROL_ACCURACY, 0.5))
