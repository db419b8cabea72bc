"""Downloading FairFace's Parquet files, and extracting the photos of its adults with a manifest."""

import csv
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from faceveil.core.attributes import GENDER, IDENTITY
from faceveil.core.cache import compute_cache_key, get_writable_directory
from faceveil.core.errors import log
from faceveil.core.records import Json
from faceveil.datasets.layouts import AGE, ETHNICITY
from faceveil.io.downloads import RemoteFile, download_files
from faceveil.io.files import write_atomically
from faceveil.io.genders import FEMALE, MALE

FAIRFACE = "fairface"
MANIFEST_NAME, CREDIT_NAME = "labels.csv", "CREDIT.md"
CREDIT = (
    "FairFace is by Kimmo Kärkkäinen and Jungseock Joo: 'FairFace: Face Attribute Dataset for Balanced Race, Gender, "
    "and Age for Bias Measurement and Mitigation', WACV 2021.\n"
    "Licence: CC BY 4.0, https://creativecommons.org/licenses/by/4.0/. Credit the authors in what you publish."
)
BASE_URL = (
    "https://huggingface.co/datasets/HuggingFaceM4/FairFace/resolve/54d573cdb8b5af490ba8da9da2799628f6e5c496/0.25"
)
SHA256_BY_NAME = {
    "train-00000-of-00002-d405faba4f4b9b85": "acebfc4a735050d0ee618b3c690ad91e1b11bcc25151f398f06990bc15e99d06",
    "train-00001-of-00002-dd3cb68164727418": "e8ec1fb27f0745c166b218708bf4923811cd41d85cb998f09f8f624b0eb40326",
    "validation-00000-of-00001-951dbd63c8724ee1": "d0cfac2888356b3d3fa3d837bc30961d8c860934e4c5df862e8cb87812bfa137",
}
REMOTE_FILES = [
    RemoteFile(f"{name}.parquet", f"{BASE_URL}/{name}.parquet", sha256) for name, sha256 in SHA256_BY_NAME.items()
]
OFFLINE_ADVICE = (
    "Run the command again to resume. Without a connection, run `faceveil download fairface` on another machine, "
    "embed those photos, and give the templates file instead of fairface."
)
# The middle of each adult age bin, by the bin's index. The bins 0 to 2 hold ages under 20, and the last is over 70.
ADULT_AGE_BY_BIN = {3: 25, 4: 35, 5: 45, 6: 55, 7: 65, 8: 75}
GENDER_BY_CODE = (MALE, FEMALE)
ETHNICITY_BY_CODE = ("east asian", "indian", "black", "white", "middle eastern", "latino_hispanic", "southeast asian")
PARQUET_BATCH_ROW_COUNT = 1024


def get_fairface_cache_directory() -> Path:
    """Return the private cache directory of everything that derives from `REMOTE_FILES`."""
    key = compute_cache_key(*(remote_file.sha256 for remote_file in REMOTE_FILES))
    return get_writable_directory("work") / f"{FAIRFACE}-{key.hex()[:24]}"


def fetch_fairface_photos() -> Path:
    """Return the cache directory with the adults' photos, their manifest and the credit. Download them on first use.

    An interrupted download resumes at the first Parquet file that is incomplete. A concurrent call waits for this one.

    Raises:
        FaceveilError: If a file cannot be downloaded, or does not have its SHA-256 hash.
    """
    from filelock import FileLock  # Slow to import.

    (cache_directory := get_fairface_cache_directory()).mkdir(exist_ok=True)
    with FileLock(cache_directory / "download.lock"):
        if not (photo_directory := cache_directory / "photos").exists():
            log.info(f"Downloading FairFace (560 MB) to {cache_directory}. `faceveil cache --clear` deletes it.")
            _download_photos(cache_directory / "parquet", photo_directory)
    return photo_directory


def _download_photos(parquet_directory: Path, photo_directory: Path) -> None:
    parquet_files = [parquet_directory / remote_file.sha256 / remote_file.name for remote_file in REMOTE_FILES]
    for remote_file, parquet_file in zip(REMOTE_FILES, parquet_files, strict=True):
        if not parquet_file.exists():
            download_files([remote_file], parquet_file.parent, OFFLINE_ADVICE)
    with write_atomically(photo_directory) as partial_directory:
        _extract_adults(parquet_files, partial_directory)
    shutil.rmtree(parquet_directory)


def _extract_adults(parquet_files: Sequence[Path], output_directory: Path) -> None:
    """Write each adult's photo as `SPLIT/ROW.jpg`, where ROW counts the split's rows from 1, and write the manifest."""
    output_directory.mkdir()
    (output_directory / CREDIT_NAME).write_text(f"{CREDIT}\nOnly the adults' photos are included.\n", encoding="utf-8")
    row_counts = Counter[str]()
    with (output_directory / MANIFEST_NAME).open("w", newline="", encoding="utf-8") as manifest_file:
        manifest = csv.writer(manifest_file)
        manifest.writerow(["path", IDENTITY, GENDER, AGE, ETHNICITY])
        for parquet_file in parquet_files:
            split = parquet_file.name.partition("-")[0]
            (output_directory / split).mkdir(exist_ok=True)
            for row in _iterate_rows(parquet_file):
                row_counts[split] += 1
                if age := ADULT_AGE_BY_BIN.get(row["age"]):
                    path, identity = f"{split}/{row_counts[split]}.jpg", f"{FAIRFACE}_{split}_{row_counts[split]}"
                    (output_directory / path).write_bytes(row["image"]["bytes"])
                    manifest.writerow(
                        [path, identity, GENDER_BY_CODE[row["gender"]], age, ETHNICITY_BY_CODE[row["race"]]]
                    )


def _iterate_rows(parquet_file: Path) -> Iterator[Json]:
    from pyarrow.parquet import ParquetFile  # Slow to import.

    with ParquetFile(parquet_file) as table:
        for batch in table.iter_batches(PARQUET_BATCH_ROW_COUNT, columns=["image", "age", "gender", "race"]):
            yield from batch.to_pylist()
