"""Evaluate the models of one training set and loss on every test set."""

from pathlib import Path

from faceveil.balance import BalanceSplits, evaluate_models, load_balance_params
from faceveil.pipeline import run_stage


def main(train_set: str, loss: str) -> None:
    splits = BalanceSplits(load_balance_params(), Path("data/balance/datasets"))
    evaluate_models(
        splits,
        train_set,
        loss,
        subsets_directory=Path("data/balance/subsets"),
        models_directory=Path(f"models/balance/{train_set}/{loss}"),
        output_file=Path(f"metrics/balance/{train_set}-{loss}.json"),
    )


if __name__ == "__main__":
    run_stage(main)
