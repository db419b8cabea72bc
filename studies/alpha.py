"""Rezgui et al.'s sensitivity study: `python -m studies.alpha` sweeps α through DVC experiments.

Each p-value is from a Wilcoxon signed-rank test of whether an attacker's per-subject accuracy differs from α = 20.
"""

import argparse
import os
import secrets
import subprocess
import sys
from pathlib import Path

from dvc.api import DVCFileSystem

from faceveil import Audit, FaceveilError
from faceveil.pipeline import MethodEvaluation, compute_wilcoxon_p_value, load_params, run_stage, write_csv

BASELINE_ALPHA, DEFAULT_ALPHAS = 20, (11, 14, 17, 23, 26, 29)
OUTPUT_FILE = Path("metrics/alpha.csv")


def main(*arguments: str) -> None:
    parser = argparse.ArgumentParser(prog="python -m studies.alpha", description=__doc__)
    parser.add_argument("alphas", nargs="*", type=int, help="integers to compare with 20; by default the paper's")
    alphas = sorted({*(parser.parse_args(arguments).alphas or DEFAULT_ALPHAS), BASELINE_ALPHA})
    params = load_params()
    if "angular" not in params.methods:
        raise FaceveilError("'alpha' is a parameter of the angular head. Add 'angular' to 'methods' in params.yaml.")
    experiments, rows = run_experiments(alphas), []
    for backbone in params.backbones:
        for results in zip(*(load_experiment(name, backbone) for name in experiments), strict=True):
            baseline = results[alphas.index(BASELINE_ALPHA)]
            metrics = {alpha: compute_metrics(result, baseline) for alpha, result in zip(alphas, results, strict=True)}
            title = f"{backbone}, trained on {baseline.trained_on}, tested on {baseline.tested_on}"
            print(title, format_table(metrics), sep="\n", end="\n\n")
            context = baseline.model_dump(include={"backbone_name", "trained_on", "tested_on", "drawn"})
            rows += [context | {"alpha": alpha} | values for alpha, values in metrics.items()]
    write_csv(rows, OUTPUT_FILE)
    print(f"The table is {OUTPUT_FILE}.")
    if any(row["drawn"] for row in rows):
        print("These results are from synthetic faces, and say nothing about real ones.")


def run_experiments(alphas: list[int]) -> list[str]:
    """Run one queued DVC experiment for each of `alphas`, and return the experiments' names."""
    suffix = secrets.token_hex(3)
    names = [f"alpha-{alpha}-{suffix}" for alpha in alphas]
    run_dvc("repro")  # The experiments then find every other stage in the cache.
    for alpha, name in zip(alphas, names, strict=True):
        run_dvc("exp", "run", "--queue", "--name", name, "-S", f"alpha={alpha}")
    run_dvc("exp", "run", "--run-all")
    return names


def run_dvc(*arguments: str) -> None:
    # DVC starts its queue's worker by name, and blocks if `dvc` is not on PATH.
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if subprocess.run(["dvc", *arguments], stdout=sys.stderr, env=environment, check=False).returncode:
        raise FaceveilError(f"`dvc {' '.join(arguments)}` failed.")


def load_experiment(name: str, backbone: str) -> list[Audit]:
    """Return the angular head's results on `backbone` in the experiment `name`."""
    try:
        text = DVCFileSystem(rev=name).read_text(f"metrics/evaluations/{backbone}/angular.json")
    except Exception:  # DVC's and git's errors share no other base class.
        raise FaceveilError(f"The experiment {name} failed. See `dvc queue logs {name}`.") from None
    return MethodEvaluation.model_validate_json(text).results


def compute_metrics(result: Audit, baseline: Audit) -> dict[str, float]:
    """Return each attacker's p-value against `baseline`, and the leakage and EER of `result`."""
    if not (result.answers and baseline.answers and (leakage := result.primary_leakage)):
        raise FaceveilError(f"No attribute was audited on {result.tested_on}, so there is nothing to compare.")
    attackers = (name for name in (*leakage.paper_classifiers, "strongest") if name in result.answers)
    metrics = {
        f"p, {name}": compute_wilcoxon_p_value(result.answers[name], baseline.answers[name]) for name in attackers
    }
    accuracies = {"paper's test": leakage.paper, "strongest": leakage.strongest, "EER": result.verification.eer}
    return metrics | {name: value for name, value in accuracies.items() if value is not None}


def format_table(metrics: dict[int, dict[str, float]]) -> str:
    """Return a text table with a column for each α and a row for each metric."""
    rows = {"alpha": [str(alpha) for alpha in metrics]}
    for name in metrics[BASELINE_ALPHA]:
        rows[name] = [format(values[name], ".2g" if name.startswith("p, ") else ".2%") for values in metrics.values()]
    label_width = max(map(len, rows))
    return "\n".join(name.ljust(label_width) + "".join(cell.rjust(9) for cell in row) for name, row in rows.items())


if __name__ == "__main__":
    run_stage(main)
