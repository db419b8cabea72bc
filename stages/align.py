"""Detect and align the face in each sample of one dataset."""

from pathlib import Path

from faceveil.pipeline import align_dataset, load_params, run_stage


def main(dataset: str) -> None:
    align_dataset(
        load_params(),
        dataset,
        listing_file=Path(f"data/listings/{dataset}.json"),
        crops_file=Path(f"data/crops/{dataset}.h5"),
    )


if __name__ == "__main__":
    run_stage(main)
