"""How often each attacker is near the strongest: `python -m benchmarks.attackers EVALUATION_FILE...`.

The files are those of the `evaluate` stage, such as `metrics/evaluations/*/veil.json`.
"""

import argparse
from collections import defaultdict
from pathlib import Path

from faceveil.pipeline.results import MethodEvaluation

# One percentage point.
MAX_GAP = 0.01


def compute_gaps(accuracies: dict[str, float]) -> dict[str, float]:
    """Return each attacker's deficit against the best other attacker, which is negative for the strongest."""
    best, second = sorted(accuracies.values(), reverse=True)[:2]
    return {name: (second if accuracy == best else best) - accuracy for name, accuracy in accuracies.items()}


def main() -> None:
    """Print, for each attacker, in how many attacks it is within `MAX_GAP` of the strongest, and its smallest gap."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attackers", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="EVALUATION_FILE")
    audits = [audit for file in parser.parse_args().files for audit in MethodEvaluation.load(file).results]
    gaps = defaultdict(list)
    for leakage in (leakage for audit in audits for leakage in audit.attributes.values()):
        by_cohort: dict[str, dict[str, float]] = defaultdict(dict)
        for name, accuracy in leakage.attackers.items():
            cohort, _, attacker = name.rpartition(":")
            by_cohort[cohort][attacker] = accuracy
        for attacker, gap in (item for accuracies in by_cohort.values() for item in compute_gaps(accuracies).items()):
            gaps[attacker].append(gap)
    print(f"{'attacker':40}{'attacks':>8}{'near':>8}{'smallest gap':>14}")
    for attacker, values in sorted(gaps.items(), key=lambda item: min(item[1])):
        print(f"{attacker:40}{len(values):8}{sum(gap < MAX_GAP for gap in values):8}{100 * min(values):14.1f}")


if __name__ == "__main__":
    main()
