"""Collect the evaluations into the DVC metrics and plots, a CSV table and the HTML report."""

from pathlib import Path

from faceveil.pipeline import (
    format_results,
    load_params,
    load_results,
    print_baseline_hint,
    run_stage,
    write_plots,
    write_report,
    write_results_table,
    write_summary,
)


def main() -> None:
    results = load_results(load_params(), Path("metrics/evaluations"))
    report_file, summary_file = Path("metrics/report.html"), Path("metrics/summary.json")
    write_plots(results, Path("metrics/plots/det"), Path("metrics/plots/training"))
    write_results_table(results, Path("metrics/results.csv"))
    write_report(results, report_file)
    write_summary(results, summary_file)
    print(f"{format_results(results)}\n\nThe report is {report_file}.")
    print_baseline_hint(summary_file)


if __name__ == "__main__":
    run_stage(main)
