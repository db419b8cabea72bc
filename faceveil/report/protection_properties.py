"""Sentences and tables on irreversibility and unlinkability, the other two properties of ISO/IEC 24745."""

from faceveil.evaluation.results import Audit, Unlinkability
from faceveil.report.formatting import format_estimate, format_number, format_percent
from faceveil.report.tables import Table

# The advice, and nothing else, calls two stores linkable if D_sys exceeds its sampling noise by this much.
MIN_LINKABLE_MARGIN = 0.1


def is_linkable(unlinkability: Unlinkability | None) -> bool:
    """Return whether a linkage function clearly linked two stores under different keys."""
    return unlinkability is not None and unlinkability.d_sys - unlinkability.floor > MIN_LINKABLE_MARGIN


def describe_protection_properties(audit: Audit) -> dict[str, str]:
    """Return the sentences on each property by its name, or none if the audited templates are not protected."""
    if audit.method is None:
        return {}
    return {"Irreversibility": _describe_irreversibility(audit), "Unlinkability": _describe_unlinkability(audit)}


def _describe_irreversibility(audit: Audit) -> str:
    if (result := audit.irreversibility) is None:
        return "This was not measured. Assume that the unprotected templates can be reconstructed."
    text = (
        "The reconstruction rate is the share of templates that an attacker turns back into one that an unprotected "
        f"system accepts. With the head{' and its key' if result.without_key else ''} it is "
        f"{format_percent(result.with_key.accepted)}"
    )
    if result.without_key:
        text += f", and without the key {format_percent(result.without_key.accepted)}"
    return f"{text}. The chance level is {format_percent(result.fmr)}."


def _describe_unlinkability(audit: Audit) -> str:
    if (result := audit.unlinkability) is None:
        return "This was not measured. Assume that two stores of the same subjects can be linked."
    return (
        "The linkage rate is the share of subjects whom an attacker matches between two stores that have different "
        f"keys and different photos of the same {result.people:,} subjects. Without either key it is "
        f"{format_percent(max(result.direct.linked, result.structure.linked))}. The chance level is "
        f"{format_percent(1 / result.people)}."
    )


def build_irreversibility_table(audit: Audit) -> Table:
    """Return the reconstruction rate with and without the key, and that of the positive control."""
    header = ["Attacker", "Reconstruction rate", "Accepted by another sample"]
    if (result := audit.irreversibility) is None:
        return [header]
    attacks = {"With the head and its key": result.with_key, "Without the key": result.without_key}
    rows = [
        [name, format_estimate(rate.accepted, rate.interval), format_percent(rate.accepted_by_other_sample)]
        for name, rate in (attacks if result.without_key else {"With the head": result.with_key}).items()
        if rate
    ]
    return [header, *rows, ["Positive control: a rotation alone", format_percent(result.control), "n/a"]]


def build_unlinkability_table(audit: Audit) -> Table:
    """Return the linkage rate and D_sys of each linkage function, and those of the controls."""
    header = ["Linkage function", "Linkage rate", "D_sys"]
    if (result := audit.unlinkability) is None:
        return [header]
    linkages = {
        "Scores across the two keys": result.direct,
        "Structure of the scores within each store": result.structure,
        "Positive control: one key": result.same_key,
    }
    rows = [[name, format_percent(linkage.linked), format_number(linkage.d_sys)] for name, linkage in linkages.items()]
    return [header, *rows, ["Negative control: sampling noise", "n/a", format_number(result.floor)]]
