"""Generate the synthetic dataset of one entry of `drawings`."""

from pathlib import Path

from faceveil.balance import load_balance_params
from faceveil.pipeline import generate_dataset, run_stage


def main(name: str) -> None:
    generate_dataset(load_balance_params().drawings[name], Path(f"data/balance/sources/{name}"))


if __name__ == "__main__":
    run_stage(main)
