"""`faceveil.download`: auxiliary photos, for users who embed them with their own system."""

import shutil
from pathlib import Path

from faceveil.core.errors import FaceveilError, log
from faceveil.core.records import PathLike
from faceveil.datasets.fairface import CREDIT, FAIRFACE, fetch_fairface_photos
from faceveil.io.files import check_empty_directory, fill_directory


def download(name: str, output: PathLike) -> Path:
    """Download a dataset, verify its hashes, and write the photos of its adults with their manifest `labels.csv`.

    Args:
        name: The dataset, which must be "fairface".
        output: A new or empty directory.

    Returns:
        The path `output`, which `embed` reads. The manifest has the columns path, identity, gender, age and ethnicity.

    Raises:
        FaceveilError: If `name` is unknown, if `output` is not empty, or if the download fails.
    """
    if name != FAIRFACE:
        raise FaceveilError(f"There is no download '{name}'. Choose from: {FAIRFACE}.")
    check_empty_directory(output)
    log.info(CREDIT)
    photo_directory = fetch_fairface_photos()
    with fill_directory(output) as output_directory:
        shutil.copytree(photo_directory, output_directory, dirs_exist_ok=True)
    return Path(output)
