"""Train a model with one loss on each subset of one training set."""

from pathlib import Path

from faceveil.balance import BalanceSplits, load_balance_params, load_subsets, train_subsets
from faceveil.pipeline import run_stage


def main(train_set: str, loss: str) -> None:
    splits = BalanceSplits(load_balance_params(), Path("data/balance/datasets"))
    subsets = load_subsets(Path("data/balance/subsets"), train_set)
    train_subsets(splits, train_set, loss, subsets, Path(f"models/balance/{train_set}/{loss}"))


if __name__ == "__main__":
    run_stage(main)
