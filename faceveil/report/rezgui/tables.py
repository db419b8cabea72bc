"""Rezgui et al.'s Tables 1 to 3, and the values of their Figures 5 to 7."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from faceveil.evaluation.results import Audit
from faceveil.io.genders import GENDERS
from faceveil.report.comparison_tables import Cell, ComparisonTable
from faceveil.report.panels import build_number_cell
from faceveil.report.rezgui.results import CLASSIFIER_NAMES, RezguiResults, TradeoffPoint

Rows = dict[tuple[str, ...], dict[str, Cell]]


def list_tables(results: RezguiResults) -> list[ComparisonTable]:
    """Return every table. Table 2 has no rows unless `angular` has an α variant."""
    return [
        _build_fold_table(results),
        _build_alpha_table(results),
        _build_timing_table(results),
        _build_unprotected_table(results),
        _build_tradeoff_table("figure-6", ("Backbone", "Test set", "Training set", "Method"), results.points),
        _build_tradeoff_table("figure-7", ("Backbone", "Training set", "Method"), results.average_test_sets()),
    ]


def compute_wilcoxon_p_value(outcomes: list[float], baseline_outcomes: list[float]) -> float:
    """Return the two-sided p-value of the Wilcoxon signed-rank test on paired outcomes, or 1 if they are equal."""
    from scipy.stats import wilcoxon  # Slow to import, and the HTML report does not need it.

    differences = np.subtract(outcomes, baseline_outcomes)
    return float(wilcoxon(differences).pvalue) if differences.any() else 1.0


def _build_fold_table(results: RezguiResults) -> ComparisonTable:
    rows: Rows = {}
    for (_, test_set), audit in results.unprotected_audits.items():
        folds = audit.leakage.paper_folds if audit.leakage else []
        parts = {"All": sum(map(Counter, folds), Counter())} | {
            f"Fold {number}": fold for number, fold in enumerate(folds, 1)
        }
        for part, counts in parts.items():
            rows[test_set, part] = {
                f"{gender.capitalize()} {unit}": build_number_cell(counts[f"{gender}_{unit}"], ",")
                for unit in ("samples", "subjects")
                for gender in GENDERS
            }
    caption = (
        "The samples and subjects of the gender test. Each fold is tested by classifiers trained on the other two."
    )
    return ComparisonTable("table-1", caption, ("Test set", "Part"), rows)


def _build_alpha_table(results: RezguiResults) -> ComparisonTable:
    rows: Rows = {}
    for experiment, audit_by_alpha in results.alpha_sweeps.items():
        baseline = next(iter(audit_by_alpha.values()))
        for alpha, audit in sorted(audit_by_alpha.items()):
            for label, cell in _build_alpha_cells(audit, baseline).items():
                rows.setdefault((*experiment, label), {})[f"alpha {alpha:g}"] = cell
    caption = (
        "Sensitivity to alpha, from one seed. Each p-value is from a Wilcoxon signed-rank test of a classifier's "
        "predictions against those under the alpha of the method 'angular', whose column has no p-values."
    )
    return ComparisonTable("table-2", caption, ("Backbone", "Training set", "Test set", "Quantity"), rows)


def _build_alpha_cells(audit: Audit, baseline: Audit) -> dict[str, Cell]:
    predictions, baseline_predictions = audit.answers or {}, baseline.answers or {}
    cells = {}
    for name, label in CLASSIFIER_NAMES.items():
        is_paired = audit is not baseline and name in predictions and name in baseline_predictions
        p_value = compute_wilcoxon_p_value(predictions[name], baseline_predictions[name]) if is_paired else None
        cells[f"p, {label}"] = build_number_cell(p_value, ".2g")
    return cells | {"ACC_G (%)": _build_percent_cell(audit.leakage.paper if audit.leakage else None)}


def _build_timing_table(results: RezguiResults) -> ComparisonTable:
    rows: Rows = {}
    for audit in results.audits:
        if audit.milliseconds and (baseline := audit.unprotected and audit.unprotected.milliseconds):
            for method, timings in (("unprotected", baseline), (str(audit.variant), audit.milliseconds)):
                values = {"Embedding": baseline.embed, "Protection": timings.protect, "Comparison": timings.compare}
                cells = {f"{step} (ms)": build_number_cell(value, ".4f") for step, value in values.items()}
                rows.setdefault((str(audit.backbone_name), method), cells)
    caption = (
        "The time for one template or one comparison on one core, as the minimum of repeated calls. Generating a "
        "template takes the embedding plus the protection. Templates without photos have no embedding time."
    )
    return ComparisonTable("table-3", caption, ("Backbone", "Method"), rows)


def _build_unprotected_table(results: RezguiResults) -> ComparisonTable:
    rows: Rows = {
        key: {"EER_V (%)": _build_percent_cell(audit.protocol.eer)}
        | {
            f"{label} (%)": _build_percent_cell(audit.leakage.paper_classifiers[name])
            for name, label in CLASSIFIER_NAMES.items()
        }
        for key, audit in results.unprotected_audits.items()
        if audit.protocol and audit.leakage
    }
    return ComparisonTable("figure-5", "The values of Figure 5.", ("Backbone", "Test set"), rows)


def _build_tradeoff_table(name: str, key_headings: tuple[str, ...], points: Mapping) -> ComparisonTable:
    rows = {key: _build_tradeoff_cells(point) for key, point in points.items()}
    return ComparisonTable(name, f"The values of Figure {name.removeprefix('figure-')}.", key_headings, rows)


def _build_tradeoff_cells(point: TradeoffPoint) -> dict[str, Cell]:
    return {
        "ACC_G (%)": _build_percent_cell(point.after.acc_g),
        "EER_V (%)": _build_percent_cell(point.after.eer_v),
        "PIC": build_number_cell(point.pic, ".2f"),
    }


def _build_percent_cell(fraction: float | None) -> Cell:
    return build_number_cell(fraction, ".2f", 100)
