"""The small table that opens every summary and report: leakage before and after, its chance level, and the cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from faceveil.evaluation.comparison import MethodComparison
from faceveil.evaluation.results import Audit
from faceveil.evaluation.seed_summary import SeedSummary
from faceveil.report.error_rates import get_modelled_accuracy
from faceveil.report.findings import describe_unhidden_attributes, list_judged_attributes
from faceveil.report.formatting import (
    LEAKAGE,
    format_chance_level,
    format_list,
    format_percent,
    format_rate,
    format_title,
    get_audit_sides,
)
from faceveil.report.tables import Table


@dataclass(frozen=True)
class Headline:
    """The opening table and the sentences below it.

    Attributes:
        header: The column headings. The last two columns are the chance level and the verdict.
        groups: The title and the rows of each audit. The title of a single audit is empty.
        legend: What the rows mean.
        notes: The results for attributes that a head was not fitted to hide, which the table omits.
    """

    header: list[str]
    groups: list[tuple[str, Table]]
    legend: str
    notes: list[str]

    def to_text_rows(self) -> Table:
        """Return the header and the rows, in which each group is indented below its title."""
        rows = [self.header]
        for title, group_rows in self.groups:
            rows += [[title, *[""] * (len(self.header) - 1)]] if title else []
            rows += [[f"  {label}" if title else label, *cells] for label, *cells in group_rows]
        return rows


def build_headline(audits: Sequence[Audit], comparisons: Sequence[MethodComparison] = ()) -> Headline:
    """Return the opening table of `audits`. A method with several seeds in `comparisons` shows mean and std."""
    side_names = list(dict.fromkeys(name for audit in audits for name in get_audit_sides(audit)))
    has_titles = len(audits) > 1 or audits[0].tested_on is not None
    groups, unhidden_notes, has_seeds = [], [], False
    for audit in audits:
        title = format_title(audit, audits) if has_titles else ""
        seeds = _find_seed_summary(audit, comparisons)
        has_seeds |= seeds is not None
        groups.append((f"{title}, {seeds.seed_count} seeds" if seeds else title, _build_rows(audit, side_names, seeds)))
        unhidden_notes += [f"{title}: {text}" if title else text for text in describe_unhidden_attributes(audit)]
    return Headline(
        ["", *side_names, "Chance level", "Verdict"], groups, _describe_rows(audits, has_seeds), unhidden_notes
    )


def _find_seed_summary(audit: Audit, comparisons: Sequence[MethodComparison]) -> SeedSummary | None:
    def get_conditions(result: Audit) -> tuple[str | None, ...]:
        return result.backbone_name, result.trained_on, result.tested_on

    for comparison in comparisons:
        if (compared := comparison.audits.get(str(audit.variant))) and get_conditions(compared) == get_conditions(
            audit
        ):
            return comparison.over_seeds.get(str(audit.variant))
    return None


def _build_rows(audit: Audit, side_names: list[str], seeds: SeedSummary | None) -> Table:
    sides = [get_audit_sides(audit).get(name) for name in side_names]

    def format_cell(side: Audit | None, value: float | None, seed_key: str, digits: int) -> str:
        if seeds and side is audit and seed_key in seeds.std:
            return f"{100 * seeds.mean[seed_key]:.{digits}f} ± {format_percent(seeds.std[seed_key], digits)}"
        return format_percent(value, digits) if side else ""

    rows = []
    for name in list_judged_attributes(audit):
        leakage = audit.attributes[name]
        values = [side.attributes[name].worst if side and name in side.attributes else None for side in sides]
        rows.append(
            [
                f"{LEAKAGE} of {name}" + ("" if leakage.labeller_accuracy is None else " (model-labelled)"),
                *(format_cell(side, value, f"worst_{name}", 1) for side, value in zip(sides, values, strict=True)),
                format_chance_level(leakage.chance),
                seeds.verdicts.get(name, leakage.verdict) if seeds else leakage.verdict,
            ]
        )
    prefix, modelled = "Cost: " if audit.unprotected else "", get_modelled_accuracy(audit)
    if audit.fairness.fnmr is None and audit.verification.eer is not None:
        cells = [format_cell(side, side.verification.eer if side else None, "eer", 2) for side in sides]
        rows.append([f"{prefix}EER", *cells, "", ""])
    elif audit.fairness.fnmr is not None or modelled is None:
        cells = [format_cell(side, side.fairness.fnmr if side else None, "fnmr", 2) for side in sides]
        rows.append([f"{prefix}FNMR", *cells, "", ""])
    if modelled:
        cells = [format_cell(side, modelled.fnmr if side is audit else None, "", 1) for side in sides]
        sample_note = f", {modelled.enrollment_samples} enrolled samples" if modelled.enrollment_samples > 1 else ""
        rows.append([f"{prefix}FNMR (modelled{sample_note})", *cells, "", ""])
    return rows


def _describe_rows(audits: Sequence[Audit], has_seeds: bool) -> str:
    sentences = []
    if any(audit.attributes for audit in audits):
        sentences.append("Leakage is how often an attacker infers the attribute, with all classes weighted equally.")
    measured_fmrs = {audit.fairness.shared_fmr for audit in audits if audit.fairness.fnmr is not None}
    modelled_fmrs = {modelled.fmr for modelled in map(get_modelled_accuracy, audits) if modelled}
    if fmrs := sorted(filter(None, measured_fmrs | modelled_fmrs)):
        sentences.append(
            "The false non-match rate (FNMR) is how often the right person is rejected, when the false match rate "
            f"(FMR), at which another person is accepted, is set to {format_list(map(format_rate, fmrs), 'or')}."
        )
    if any(audit.fairness.fnmr is None and audit.verification.eer is not None for audit in audits):
        sentences.append("The equal error rate (EER) is the rate at which false rejections equal false acceptances.")
    if has_seeds:
        sentences.append("Over seeds, the table gives the mean ± the standard deviation, and the most severe verdict.")
    return " ".join(sentences)
