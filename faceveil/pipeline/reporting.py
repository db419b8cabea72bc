"""The work of the report and paper stages: DVC's metrics and plots, the CSV table, the report and the figures."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from faceveil.core.records import Json
from faceveil.evaluation.results import Audit
from faceveil.evaluation.seed_summary import collect_metrics, get_main_metrics, summarize_seeds
from faceveil.io.files import write_atomically, write_json
from faceveil.pipeline.params import REZGUI, UNPROTECTED
from faceveil.pipeline.results import PipelineResults
from faceveil.report.comparison_text import format_pipeline_summary
from faceveil.report.csv_files import write_csv
from faceveil.report.page import write_html_report
from faceveil.report.publication import write_publication
from faceveil.report.rezgui import write_rezgui_outputs


def write_summary(results: PipelineResults, output_file: Path) -> None:
    """Write DVC's metrics file: the main metrics as JSON, nested by backbone, method and test set."""
    summary: Json = {"drawn_faces": any(audit.drawn for audit in results.audits)}
    for audit in results.audits:
        methods = summary.setdefault(str(audit.backbone_name), {})
        for method, result in _pair_with_baseline(audit).items():
            runs = [result, *results.get_replicates(result)]
            methods.setdefault(method, {})[_get_test_name(audit)] = _average_main_metrics(runs)
    for backbone, datasets in results.official.items():
        for dataset, protocol in datasets.items():
            summary[backbone][UNPROTECTED][f"{dataset}_official_pairs"] = {"accuracy": round(protocol.accuracy, 4)}
    write_json(output_file, summary)


def write_plots(results: PipelineResults, det_directory: Path, training_directory: Path) -> None:
    """Write DVC's plot data: one JSON file for each DET curve, and for each head's total loss and each of its terms."""
    with write_atomically(det_directory) as det_output, write_atomically(training_directory) as training_output:
        for directory in (det_output, training_output):
            directory.mkdir()  # DVC requires each output, even if it has no curve.
        for audit in results.audits:
            for method, result in _pair_with_baseline(audit).items():
                name = f"{audit.backbone_name}-{method}-{_get_test_name(audit)}.json"
                # Perfectly separated scores have no point on logarithmic axes, and DVC fails on an empty plot.
                if points := _get_det_points(result):
                    write_json(det_output / name, {"drawn": audit.drawn, "points": points})
            if audit.head and audit.head.curve:
                stem, curve = f"{audit.backbone_name}-{audit.variant}-{audit.trained_on}", audit.head.curve
                write_json(training_output / f"{stem}.json", {"drawn": audit.drawn, "points": curve})
                # dvc.yaml plots the key `loss` of every file, since it cannot list a project's terms.
                for term in curve[0].keys() - {"epoch", "loss"}:
                    points = [{"epoch": point["epoch"], "loss": point[term]} for point in curve]
                    write_json(training_output / f"{stem}.{term}.json", {"drawn": audit.drawn, "points": points})


def write_results_table(results: PipelineResults, output_file: Path) -> None:
    """Write a CSV file with one row for each backbone, method, training set and test set."""
    write_csv([_build_table_row(audit, results.get_replicates(audit)) for audit in results.audits], output_file)


def write_report(results: PipelineResults, output_file: Path) -> None:
    """Write the self-contained HTML report, with the comparison of the methods."""
    write_html_report(results.audits, output_file, results.comparisons)


def format_results(results: PipelineResults) -> str:
    """Return the terminal summary: each method's leakage before and after protection, and its cost."""
    return format_pipeline_summary(results.audits, results.comparisons)


def write_paper_figures(
    results: PipelineResults, output_directory: Path, column_mm: float, protocol: str = "faceveil"
) -> None:
    """Write figures and tables to `output_directory/BACKBONE/TEST_SET`. Figures are `column_mm` millimetres wide.

    If `protocol` is rezgui, that paper's tables and figures go to `output_directory/rezgui`.
    """
    with write_atomically(output_directory) as directory:
        for comparison in results.comparisons:
            baseline = comparison.unprotected
            write_publication(comparison, directory / str(baseline.backbone_name) / _get_test_name(baseline), column_mm)
        if protocol == REZGUI:
            write_rezgui_outputs(results.audits, directory / REZGUI, column_mm)


def _pair_with_baseline(audit: Audit) -> dict[str, Audit]:
    """Return the unprotected baseline of `audit` and `audit` itself, by method name."""
    return {UNPROTECTED: audit.unprotected or audit, str(audit.variant): audit}


def _get_test_name(audit: Audit) -> str:
    """Return the test set's name, preceded by the training set's if the two differ."""
    return str(audit.tested_on) if audit.trained_on == audit.tested_on else f"{audit.trained_on}_to_{audit.tested_on}"


def _average_main_metrics(audits: Sequence[Audit]) -> Json:
    """Return each main metric's mean over `audits`, one for each seed, and with several seeds `NAME_std` too."""
    summary, metrics = summarize_seeds(audits), {}
    for name in get_main_metrics(audits[0]):
        metrics[name] = summary.mean.get(name)
        if len(audits) > 1:
            metrics[f"{name}_std"] = summary.std.get(name)
    return {name: value and round(value, 4) for name, value in metrics.items()}


def _build_table_row(audit: Audit, replicates: Sequence[Audit]) -> Json:
    row: Json = {"backbone": audit.backbone_name, "method": audit.variant}
    row |= audit.model_dump(include={"trained_on", "tested_on", "scope", "drawn"})
    for prefix, runs in (("", [audit, *replicates]), ("unprotected_", [audit.unprotected or audit])):
        details = list(map(_get_detailed_metrics, runs))
        means = dict.fromkeys(details[0]) | {name: fmean(values) for name, values in collect_metrics(details).items()}
        row |= {prefix + name: value for name, value in (_average_main_metrics(runs) | means).items()}
    return row


def _get_detailed_metrics(audit: Audit) -> dict[str, float | None]:
    """Return the metrics that the CSV table has in addition to the main ones."""
    low, high = audit.leakage.interval if audit.leakage else (None, None)
    return {
        "leakage_low": low,
        "leakage_high": high,
        **{f"eer_{gender}": rates.eer for gender, rates in audit.fairness.classes.items()},
        **{f"tar_at_far_{fmr}": tar for fmr, tar in audit.verification.tar_at_far.items()},
        **(audit.tradeoff.model_dump(include={"pg", "il"}) if audit.tradeoff else {}),
    }


def _get_det_points(audit: Audit) -> list[Json]:
    """Return the DET curve as base-10 logarithms, because DVC's plots have linear axes."""
    points = (point for point in audit.verification.det if point.fmr and point.fnmr)
    return [{f"log10_{rate}": round(math.log10(value), 3) for rate, value in point} for point in points]
