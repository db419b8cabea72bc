"""The tables of a method comparison, shared by the terminal, HTML, LaTeX and CSV outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

from faceveil.core.records import Interval, Json
from faceveil.evaluation.comparison import AtEqualEer, Estimator, MethodComparison
from faceveil.evaluation.differences import SIGNIFICANCE_LEVEL, Difference, Measure
from faceveil.evaluation.results import Audit
from faceveil.evaluation.seed_summary import SeedSummary
from faceveil.metrics.results import PairSource
from faceveil.report.error_rates import get_group_rates
from faceveil.report.formatting import (
    EXTRAPOLATED_LEAKAGE,
    HELD_OUT_LEAKAGE,
    LEAKAGE,
    MEASURED_LEAKAGE,
    MULTI_TEMPLATE_LEAKAGE,
    TRAINING_LEAKAGE,
    TUNING_ESTIMATE,
    format_list,
    format_percent,
    format_rate,
)
from faceveil.report.tables import Table

# The normal approximation is not accurate for smaller p-values.
MIN_DISPLAYED_P_VALUE = 1e-3
ESTIMATOR_NAMES = {Estimator.PROJECTION: "extrapolated leakage"}


@dataclass(frozen=True)
class Cell:
    """A table cell: its display text, and the value and interval that the CSV file holds."""

    text: str
    value: float | None
    interval: Interval | None = None


@dataclass(frozen=True)
class ComparisonTable:
    """A table of results.

    Attributes:
        name: The stem of the table's file names.
        caption: The sentences that explain the table.
        key_headings: The headings of the leading columns, which identify a row.
        rows: The cells by row key, and then by column heading.
    """

    name: str
    caption: str
    key_headings: tuple[str, ...]
    rows: Mapping[tuple[str, ...], Mapping[str, Cell]]

    def to_text_rows(self) -> Table:
        """Return the header and the rows as display text."""
        columns = list(dict.fromkeys(column for cells in self.rows.values() for column in cells))
        return [[*self.key_headings, *columns]] + [
            [*key, *(cells[column].text if column in cells else "n/a" for column in columns)]
            for key, cells in self.rows.items()
        ]

    def to_tidy_rows(self) -> list[Json]:
        """Return one dictionary for each cell. Rates are fractions, as in the JSON results."""
        return [
            dict(zip((heading.lower() for heading in self.key_headings), key, strict=True))
            | {"measure": column, "value": cell.value}
            | dict(zip(("low", "high"), cell.interval or (None, None), strict=True))
            for key, cells in self.rows.items()
            for column, cell in cells.items()
        ]


def build_main_tables(comparison: MethodComparison) -> list[ComparisonTable]:
    """Return the non-empty tables, except for the long table of error rates by group."""
    return [
        table
        for build_table in (build_result_table, build_seed_table, build_difference_table, build_equal_eer_table)
        if (table := build_table(comparison)).rows
    ]


def build_comparison_tables(comparison: MethodComparison) -> list[ComparisonTable]:
    """Return all non-empty tables of `comparison`."""
    return build_main_tables(comparison) + ([table] if (table := build_group_comparison_table(comparison)).rows else [])


def build_result_table(comparison: MethodComparison) -> ComparisonTable:
    """Return the table of each method's leakage, EER, FNMR and rank-1 rate."""
    has_training_leakage = _has_training_leakage(comparison)

    def build_cells(audit: Audit) -> dict[str, Cell]:
        cells = {}
        for name, leakage in audit.attributes.items():
            cells[_format_leakage_heading(comparison, name)] = _build_percent_cell(
                leakage.worst, leakage.worst_interval
            )
            if leakage is not audit.primary_leakage:
                continue
            cells[_get_tested_leakage_name(comparison)] = _build_percent_cell((leakage.new or leakage).strongest)
            if has_training_leakage:
                cells[TRAINING_LEAKAGE] = _build_percent_cell(leakage.fitted.strongest if leakage.fitted else None)
            if attack := leakage.multi_template:
                cells[MULTI_TEMPLATE_LEAKAGE] = _build_percent_cell(attack.strongest)
            cells[EXTRAPOLATED_LEAKAGE] = _build_percent_cell(leakage.projected)
            if leakage.paper is not None:
                cells["Rezgui et al.'s classifiers"] = _build_percent_cell(leakage.paper)
        return cells | {
            "EER": _build_percent_cell(audit.verification.eer, audit.verification.eer_interval, 2),
            "FNMR": _build_percent_cell(audit.fairness.fnmr, audit.fairness.fnmr_interval, 2),
            "Rank-1 rate": _build_percent_cell(audit.identification.rank_1 if audit.identification else None),
        }

    measured_text = (
        "the strongest attacker's on held-out subjects and on the head's training subjects"
        if has_training_leakage
        else "the strongest attacker's, as measured"
    )
    caption = (
        f"Privacy and accuracy{' with the first seed' if comparison.over_seeds else ''}, in per cent, with 95 % "
        f"intervals. Leakage is the highest of several balanced accuracies. These include {measured_text}, and "
        f"the extrapolation to far more labels. {_describe_operating_point(comparison)}"
    )
    return ComparisonTable(
        "results", caption, ("Method",), {(name,): build_cells(audit) for name, audit in comparison.sides.items()}
    )


def build_seed_table(comparison: MethodComparison) -> ComparisonTable:
    """Return the table of the mean and standard deviation over seeds, for the methods that have several."""
    columns = {
        f"worst_{name}": (_format_leakage_heading(comparison, name), 1) for name in comparison.unprotected.attributes
    } | {"eer": ("EER", 2), "fnmr": ("FNMR", 2), "rank_1": ("Rank-1 rate", 1)}

    def build_cells(seeds: SeedSummary) -> dict[str, Cell]:
        cells = {}
        for key, (heading, digits) in columns.items():
            if key in seeds.std:
                cells[heading] = _build_percent_cell(seeds.mean[key], digits=digits)
                cells[f"{heading}, std"] = _build_percent_cell(seeds.std[key], digits=digits)
        return cells

    return ComparisonTable(
        "seeds",
        "The mean and the standard deviation (std) over training seeds, in per cent.",
        ("Method", "Seeds"),
        {(name, str(seeds.seed_count)): build_cells(seeds) for name, seeds in comparison.over_seeds.items()},
    )


def _format_leakage_heading(comparison: MethodComparison, attribute: str) -> str:
    return f"{LEAKAGE} of {attribute}" if len(comparison.unprotected.attributes) > 1 else LEAKAGE


def _has_training_leakage(comparison: MethodComparison) -> bool:
    leakages = (audit.primary_leakage for audit in comparison.audits.values())
    return any(leakage and leakage.new and leakage.fitted for leakage in leakages)


def _get_tested_leakage_name(comparison: MethodComparison) -> str:
    """Return the name of the estimate that the paired tests compare, which excludes separate training subjects."""
    return HELD_OUT_LEAKAGE if _has_training_leakage(comparison) else MEASURED_LEAKAGE


def build_difference_table(comparison: MethodComparison) -> ComparisonTable:
    """Return the table of paired differences in leakage and FNMR, with their corrected p-values."""
    leakage_name = _get_tested_leakage_name(comparison)

    def build_cells(difference: Difference) -> dict[str, Cell]:
        name, digits = (leakage_name, 1) if difference.measure == Measure.LEAKAGE else ("FNMR", 2)
        return {
            name: Cell(f"{100 * difference.difference:+.{digits}f}{'*' * difference.real}", difference.difference),
            f"p, {name if name.isupper() else name.lower()}": Cell(
                _format_p_value(difference.corrected_p), difference.corrected_p
            ),
        }

    rows: dict[tuple[str, ...], dict[str, Cell]] = {}
    for difference in comparison.differences:
        rows.setdefault((difference.first, difference.second), {}).update(build_cells(difference))
    attribute = next(iter(comparison.unprotected.attributes), "no attribute")
    test_count = sum(difference.corrected_p is not None for difference in comparison.differences)
    seed_note = (
        "With several seeds, it is a difference of means, and is tested over seeds and subjects. "
        if comparison.over_seeds
        else ""
    )
    test_note = (
        f" Tests are paired by subject, and p is corrected for all {test_count} of them by Holm's method. A star marks "
        f"a difference that is significant, at p below {SIGNIFICANCE_LEVEL:g}."
    )
    caption = (
        f"Each difference is the first method minus the second, in percentage points, on the tested subjects. "
        f"{seed_note}{leakage_name} is of {attribute}.{test_note if test_count else ''} "
        f"{describe_seed_limits(comparison)}"
    ).rstrip()
    return ComparisonTable("differences", caption, ("First", "Second"), rows)


def describe_seed_limits(comparison: MethodComparison) -> str:
    """Describe which methods' differences are untested for lack of seeds, or hold for one model only."""
    sentences = []
    if comparison.needs_seeds:
        sentences.append(
            f"No difference is claimed for {format_list(comparison.needs_seeds)}, since training depends on the seed "
            "and only one was run. In the pipeline, set several seeds in `params.yaml`."
        )
    if comparison.unprotected.tested_on is None and any(difference.real for difference in comparison.differences):
        sentences.append("A star holds for the given model or file, and not for the method that trained it.")
    return " ".join(sentences)


def build_equal_eer_table(comparison: MethodComparison) -> ComparisonTable:
    """Return the table of each method's lowest tuning leakage within multiples of the unprotected EER."""

    def build_cells(equal_eer: AtEqualEer) -> dict[str, Cell]:
        leakage_cells = {
            f"Within {best.eer_ratio:g}×": _build_percent_cell(best.trial.leakage if best.trial else None)
            for best in equal_eer.best
        }
        return {"Unprotected EER": _build_percent_cell(equal_eer.unprotected_eer, digits=2)} | leakage_cells

    caption = (
        f"{TUNING_ESTIMATE}s of leakage: the lowest among the strengths that keep within a multiple of the "
        "unprotected EER, in per cent. These "
        "come from each head's record of its own tuning, and not from the tested subjects: from attackers or "
        "Rezgui et al.'s classifiers on a few validation subjects, or from extrapolated leakage in cross-validation. "
        "They are "
        "less precise than the audit and usually lower, and results of different estimators are not directly "
        "comparable."
    )
    rows: dict[tuple[str, ...], dict[str, Cell]] = {
        (
            name,
            equal_eer.attribute or "n/a",
            ESTIMATOR_NAMES.get(equal_eer.estimator, equal_eer.estimator),
        ): build_cells(equal_eer)
        for name, equal_eer in comparison.at_equal_eer.items()
    }
    return ComparisonTable("equal-eer", caption, ("Method", "Attribute", "Estimator"), rows)


def build_group_comparison_table(comparison: MethodComparison) -> ComparisonTable:
    """Return the table of each method's EER, FNMR and FMR by group."""
    rows: dict[tuple[str, ...], dict[str, Cell]] = {
        (name, f"{attribute}: {class_name}"): {
            "EER": _build_percent_cell(rates.eer, rates.eer_interval, 2),
            "FNMR": _build_percent_cell(rates.fnmr, rates.fnmr_interval, 2),
            "FMR": _build_percent_cell(rates.fmr, rates.fmr_interval, 3),
        }
        for name, audit in comparison.sides.items()
        for attribute, classes in get_group_rates(audit).items()
        for class_name, rates in classes.items()
    }
    caption = (
        f"Error rates within each group, in per cent, with 95 % intervals. {_describe_operating_point(comparison)}"
    )
    return ComparisonTable("groups", caption, ("Method", "Group"), rows)


def _describe_operating_point(comparison: MethodComparison) -> str:
    fmrs = {side.fairness.shared_fmr for side in comparison.audits.values() or [comparison.unprotected]}
    if not (targets := [format_rate(fmr) for fmr in sorted(filter(None, fmrs))]):
        return "There are too few pairs to set a threshold."
    text = f"FNMR is at each method's one threshold for an overall FMR of {' or '.join(targets)}."
    return f"{text} {describe_training_overlap(comparison)}".rstrip()


def describe_training_overlap(comparison: MethodComparison) -> str:
    """Name the heads whose accuracy is not from all tested pairs. The text is empty if there are none."""
    descriptions = {
        PairSource.HELD_OUT_SUBJECTS: "is from the tested subjects outside its training set",
        PairSource.HEAD_RECORD: "is from its record of held-out pairs",
        PairSource.NONE: "was not measured",
    }
    return " ".join(
        f"{name} was fitted on tested subjects, so its accuracy {descriptions[source]}"
        + (
            f", whose unprotected EER is {format_percent(eer, 2)}."
            if (eer := unprotected.verification.eer) is not None
            else "."
        )
        for name, audit in comparison.audits.items()
        if (source := audit.verification.source) in descriptions and (unprotected := audit.unprotected)
    )


def _build_percent_cell(value: float | None, interval: Interval | None = None, digits: int = 1) -> Cell:
    if value is None:
        return Cell("n/a", None)
    interval_text = " ({:.{n}f}–{:.{n}f})".format(*(100 * bound for bound in interval), n=digits) if interval else ""
    return Cell(f"{100 * value:.{digits}f}{interval_text}", value, interval)


def _format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return "n/a"
    return f"<{MIN_DISPLAYED_P_VALUE:g}" if p_value < MIN_DISPLAYED_P_VALUE else f"{p_value:.3f}"
