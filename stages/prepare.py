"""Index the samples and labels of one entry of `datasets`, and split its subjects."""

from pathlib import Path

from faceveil.pipeline import index_dataset, load_params, run_stage


def main(dataset: str) -> None:
    index_dataset(
        load_params(),
        dataset,
        index_file=Path(f"data/index/{dataset}.json"),
        listing_file=Path(f"data/listings/{dataset}.json"),
    )


if __name__ == "__main__":
    run_stage(main)
