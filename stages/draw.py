"""Generate the synthetic dataset of one entry of `drawings`."""

from pathlib import Path

from faceveil.pipeline import generate_dataset, load_params, run_stage


def main(name: str) -> None:
    generate_dataset(load_params().drawings[name], Path(f"data/sources/{name}"))


if __name__ == "__main__":
    run_stage(main)
