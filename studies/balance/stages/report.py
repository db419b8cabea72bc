"""Collect the evaluations into a CSV table, an HTML report, and the tables and figures of Albiero et al."""

from pathlib import Path

from faceveil.balance import BalanceSplits, load_balance_params, write_balance_report
from faceveil.pipeline import run_stage


def main() -> None:
    splits = BalanceSplits(load_balance_params(), Path("data/balance/datasets"))
    write_balance_report(
        splits,
        subsets_directory=Path("data/balance/subsets"),
        evaluations_directory=Path("metrics/balance"),
        table_file=Path("studies/balance/results.csv"),
        report_file=Path("studies/balance/report.html"),
        paper_directory=Path("studies/balance/paper"),
    )


if __name__ == "__main__":
    run_stage(main)
