"""Audit one backbone's unprotected templates, which are the baseline of every method."""

from pathlib import Path

from faceveil.pipeline import Cohorts, evaluate_unprotected, load_params, run_stage


def main(backbone: str) -> None:
    cohorts = Cohorts(load_params(), Path("data/index"), Path(f"data/templates/{backbone}"))
    evaluate_unprotected(cohorts).save(Path(f"metrics/evaluations/{backbone}/unprotected.json"))


if __name__ == "__main__":
    run_stage(main)
