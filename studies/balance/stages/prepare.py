"""Index and align one entry of `datasets`."""

from pathlib import Path

from faceveil.balance import load_balance_params, prepare_dataset
from faceveil.pipeline import run_stage


def main(dataset: str) -> None:
    prepare_dataset(load_balance_params(), dataset, Path(f"data/balance/datasets/{dataset}"))


if __name__ == "__main__":
    run_stage(main)
