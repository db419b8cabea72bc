"""Select the samples of every training subset."""

from pathlib import Path

from faceveil.balance import BalanceSplits, load_balance_params, write_subsets
from faceveil.pipeline import run_stage


def main() -> None:
    splits = BalanceSplits(load_balance_params(), Path("data/balance/datasets"))
    write_subsets(splits, Path("data/balance/subsets"))


if __name__ == "__main__":
    run_stage(main)
