"""Formatting of numbers, lists and names, shared by the terminal output and the reports."""

import unicodedata
from collections.abc import Iterable, Sequence

from faceveil.core.records import Interval
from faceveil.evaluation.results import Audit

UNPROTECTED, PROTECTED, PROTECTION_UNKNOWN = "Unprotected", "Protected", "Protection unknown"
BEFORE, AFTER = "Before", "After"
# The name of each estimate of leakage, in every table and plot. `LEAKAGE` is `Leakage.worst`, the highest of them.
LEAKAGE, MEASURED_LEAKAGE, EXTRAPOLATED_LEAKAGE = "Leakage", "Measured leakage", "Extrapolated leakage"
HELD_OUT_LEAKAGE, TRAINING_LEAKAGE = "Held-out leakage", "Training-subject leakage"
RECORDED_LEAKAGE, TUNING_ESTIMATE = "Recorded leakage", "Tuning estimate"
MULTI_TEMPLATE_LEAKAGE = "With several templates"
# Control characters drive a terminal and invalidate an SVG file. The others reorder or split the text around them.
UNPRINTABLE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
REORDERING_BIDI_CLASSES = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


def format_percent(fraction: float | None, digits: int = 1) -> str:
    """Return `fraction` as a percentage with `digits` decimals, or "n/a" if it is None."""
    return "n/a" if fraction is None else f"{100 * fraction:.{digits}f} %"


def format_rate(fraction: float | str) -> str:
    """Return a target rate, such as an FMR of 0.001, as a percentage without trailing zeros."""
    return f"{100 * float(fraction):g} %"


def format_chance_level(fraction: float) -> str:
    """Return the chance level `fraction` as a percentage with at most one decimal."""
    return format_rate(round(fraction, 3))


def format_number(value: float | None, digits: int = 2) -> str:
    """Return `value` with `digits` decimals, or "undefined" if it is None."""
    return "undefined" if value is None else f"{value:.{digits}f}"


def format_interval(interval: Interval, digits: int = 1) -> str:
    """Return an interval of fractions as percentages, such as "51.0 to 55.2 %"."""
    return f"{100 * interval[0]:.{digits}f} to {format_percent(interval[1], digits)}"


def format_estimate(fraction: float | None, interval: Interval | None, digits: int = 1) -> str:
    """Return `fraction` as a percentage, followed by its confidence interval if it has one."""
    return format_percent(fraction, digits) + (f" ({format_interval(interval, digits)})" if interval else "")


def format_list(names: Iterable[str], conjunction: str = "and") -> str:
    """Return one or more `names` as an English list, such as "a, b and c"."""
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} {conjunction} {last_name}" if leading_names else last_name


def format_counts(count_by_class: dict[str, int]) -> str:
    """Return the count of each class, such as "young: 1,200, old: 300"."""
    return ", ".join(f"{name}: {count:,}" for name, count in count_by_class.items())


def escape_control_characters(text: str) -> str:
    """Return `text` with control, line-break and bidirectional characters replaced by their escape sequences."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in UNPRINTABLE_CATEGORIES
        or unicodedata.bidirectional(character) in REORDERING_BIDI_CLASSES
        else character
        for character in text
    )


def format_subject_counts(audit: Audit) -> str:
    """Return the size of the audited set, such as "200 templates of 100 subjects"."""
    return f"{audit.templates:,} templates of {audit.people:,} subjects"


def describe_configuration(audit: Audit) -> str:
    """Return the labelled names of the backbone, the method and the head of `audit`."""
    parts = [f"Backbone: {get_backbone_name(audit)}.", f"Method: {get_method_name(audit)}."]
    return " ".join(parts + ([f"Head: {audit.head.id}."] if audit.head and audit.head.id else []))


def format_title(audit: Audit, audits: Sequence[Audit]) -> str:
    """Return the method of `audit`, followed by whatever distinguishes its conditions from those of `audits`."""
    return ", ".join([get_method_name(audit), *list_distinct_conditions(audit, audits)])


def list_distinct_conditions(audit: Audit, audits: Sequence[Audit]) -> list[str]:
    """Return the backbone, training set and test set of `audit`, each only if it is not the same in all `audits`."""

    def list_conditions(result: Audit) -> list[str]:
        backbone = f"backbone {get_backbone_name(result)}"
        return [backbone, f"trained on {result.trained_on}", f"tested on {result.tested_on}"]

    columns = zip(*map(list_conditions, [audit, *audits]), strict=True)
    return [column[0] for column in columns if len(set(column)) > 1]


def get_backbone_name(audit: Audit) -> str:
    """Return the display name of the backbone that produced the audited templates."""
    return audit.backbone_name or (audit.backbone.name if audit.backbone else "unnamed")


def get_method_name(audit: Audit) -> str:
    """Return the display name of the audited method, or the protection status if there is no method."""
    return audit.variant or audit.method or ("protection unknown" if audit.protection_unknown else "unprotected")


def get_audit_sides(audit: Audit) -> dict[str, Audit]:
    """Return the sides of `audit` by display name: the results before and after protection, or the only result."""
    if audit.unprotected:
        return {BEFORE: audit.unprotected, AFTER: audit}
    if audit.protection_unknown:
        return {PROTECTION_UNKNOWN: audit}
    return {PROTECTED if audit.method else UNPROTECTED: audit}
