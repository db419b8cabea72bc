"""Advice on a fitted head's remaining leakage. Every suggestion states its cost."""

from faceveil.evaluation.verdicts import (
    LEAK_THRESHOLD,
    MIN_VERDICT_SUBJECT_COUNT,
    get_hidden_attributes,
    rescale_accuracy,
)
from faceveil.methods.record import AttributeLeakage, HeadRecord, Selection, Trial
from faceveil.metrics.tradeoff import MIN_EER
from faceveil.report.advice import REFIT_ADVICE, is_folded
from faceveil.report.formatting import format_list, format_percent, format_rate

# A balanced accuracy for two classes. `fit` refuses a veil head that it measured above this.
MAX_PROTECTED_LEAKAGE = 0.85
# A suggested dimension is at most this share of the head's, and has at most this modelled FNMR.
MAX_SUGGESTED_SHARE, MAX_SUGGESTED_FNMR = 0.75, 0.3
REFERENCE_ADVICE = (
    "Add auxiliary data, such as `--reference fairface --backbone MODEL`, to lower the leakage at about the same "
    "error rates. That costs a download, and the time to embed its photos once."
)
ENROLLMENT_ADVICE = (
    "`-S enrollment_samples=3` lowers the leakage at about the same FNMR, but each subject must then enrol with three "
    "samples, which `protect --aggregate` averages."
)


def describe_failed_protection(record: HeadRecord) -> str | None:
    """Return the reason to refuse the head if a measured leakage is above MAX_PROTECTED_LEAKAGE, and otherwise None."""
    for name, leakage in ((record.held_out and record.held_out.attributes) or {}).items():
        measured = max(leakage.leakage, leakage.fitted or 0)
        if measured > (limit := rescale_accuracy(MAX_PROTECTED_LEAKAGE, leakage.chance)):
            advice = (
                "Give --reference more subjects or subjects like the store's, or lower `-S dimension=` from "
                f"{record.strength['direct']}, which raises the FNMR."
                if record.reference_people
                else REFERENCE_ADVICE
            )
            return (
                f"No head was written: attackers infer {name} from its templates with a balanced accuracy of "
                f"{format_percent(measured)}, and above {format_percent(limit)} a head is no protection. {advice} "
                "To keep this head regardless, give --allow-leakage (allow_leakage=True)."
            )
    return None


def list_tuning_advice(record: HeadRecord) -> list[str]:
    """Return the sentences on what the head still leaks, on a limit that it misses, and on how to leak less."""
    if is_folded(record):
        return [REFIT_ADVICE]
    if record.held_out is None or not (leakage_by_attribute := record.held_out.attributes):
        return []
    advice = [
        f"The leakage of {name} is inconclusive: at least {MIN_VERDICT_SUBJECT_COUNT} subjects of each class are "
        "needed."
        for name, leakage in leakage_by_attribute.items()
        if min(leakage.people.values()) < MIN_VERDICT_SUBJECT_COUNT
    ]
    leaks = [
        f"{name} ({format_percent(_get_max_leakage(leakage))})"
        for name, leakage in leakage_by_attribute.items()
        if _get_max_leakage(leakage) >= rescale_accuracy(LEAK_THRESHOLD, leakage.chance)
    ]
    if leaks:
        advice.append(f"Its templates still reveal {format_list(leaks)}.")
    if (selection := record.selection) is None or selection.within_budget is None:
        return advice
    leakage = leakage_by_attribute[get_hidden_attributes(record)[0]]
    if max_leakage := record.options.get("max_leakage"):
        if not selection.within_budget:
            return [
                *advice,
                f"No head leaks as little as {format_rate(max_leakage)}. This one leaks least.",
                *_list_data_advice(record),
            ]
        if _get_max_leakage(leakage) <= max_leakage:
            return advice
        advice.append(
            f"It was tuned for {format_rate(max_leakage)}, but {format_percent(_get_max_leakage(leakage))} was found."
        )
    elif not selection.within_budget:
        advice.append(f"No head keeps within {_describe_budget(record)}. This is the most accurate one.")
    if not (leaks or max_leakage):
        return advice
    return [*advice, *_list_data_advice(record), *_list_dimension_advice(record, selection)]


def _get_max_leakage(leakage: AttributeLeakage) -> float:
    return max(leakage.leakage, leakage.projected, leakage.fitted or 0)


def _describe_budget(record: HeadRecord) -> str:
    if fnmr := record.options.get("fnmr"):
        return f"a budget of {format_rate(fnmr)} FNMR at {format_rate(record.options['fmr'])} FMR"
    budget = record.options.get("budget")
    return f"a budget of {budget:g} times the unprotected EER" if budget else "the default budget"


def _list_data_advice(record: HeadRecord) -> list[str]:
    if not record.reference_people:
        return [REFERENCE_ADVICE]
    return [ENROLLMENT_ADVICE] if record.options.get("enrollment_samples", 1) == 1 else []


def _list_dimension_advice(record: HeadRecord, selection: Selection) -> list[str]:
    """Suggest the highest tried dimension that is well below the head's, with its modelled error rates."""

    def get_dimension(trial: Trial) -> int:
        return int(trial.strength["direct"])

    dimension = int(record.strength["direct"])
    lower_trials = [trial for trial in selection.tried if get_dimension(trial) <= MAX_SUGGESTED_SHARE * dimension]
    trial = max(lower_trials, key=get_dimension, default=None)
    if trial is None or trial.fnmr is None or trial.fnmr > MAX_SUGGESTED_FNMR:
        return []
    return [
        f"`-S dimension={get_dimension(trial)}`, in place of any budget, leaks less than this head's {dimension} "
        f"components. It costs a modelled FNMR of {format_percent(trial.fnmr)} at {format_rate(record.options['fmr'])} "
        f"FMR, and {trial.eer / max(selection.unprotected.eer, MIN_EER):.1f} times the unprotected EER."
    ]
