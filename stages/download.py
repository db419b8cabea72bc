"""Download one entry of `downloads`: a dataset, its labels or a backbone."""

from pathlib import Path

from faceveil.pipeline import download_source, load_params, run_stage


def main(name: str) -> None:
    load_params()  # An invalid parameter fails here, and not after the download.
    download_source(name, Path(f"data/sources/{name}"))


if __name__ == "__main__":
    run_stage(main)
