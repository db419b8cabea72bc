"""Overwrite protection for files that hold a key or protected templates, neither of which can be recomputed."""

import json
import os
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from faceveil.core.errors import FaceveilError

# The metadata key of the record in ONNX and Parquet files.
METADATA_KEY = "faceveil"
MAX_HEADER_BYTES = 1 << 16
# The last header cell of a CSV file of results, such as `audit --suspects` writes. Template tables never quote it.
RESULTS_HEADER_END = b'"format_version"'


def check_replaceable(path: Path) -> None:
    """Raise FaceveilError if `path` is a file that holds, or may hold, a key or protected templates."""
    if not path.is_file():
        return
    for suffix in dict.fromkeys([path.resolve().suffix.lower(), path.suffix.lower()]):
        if reason := _describe_protected_content(path, suffix):
            raise FaceveilError(
                f"{path} exists and {reason}. Choose another output path, or replace it with --force (force=True)."
            )


def publish_exclusively(source: Path, destination: Path) -> None:
    """Give the file `source` the name `destination`, unless `check_replaceable` refuses the file that has that name.

    Of several concurrent calls that publish a key or protected templates under one name, exactly one succeeds.
    """
    try:
        os.link(source, destination)  # An exclusive create, also between the hosts of a network file system.
    except OSError:  # The destination exists, or the file system has no hard links.
        with _lock_directory(destination.parent):
            check_replaceable(destination)
            source.replace(destination)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive advisory lock, which Windows does not offer for a directory."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _describe_protected_content(path: Path, suffix: str) -> str | None:
    """Return why `path`, read in the format of `suffix`, must not be replaced, or None if it may be."""
    if suffix not in (".csv", ".tsv", *RECORD_READERS):
        return None
    with path.open("rb") as stream:  # Raises for a file that the user may not read, whose content is unknown.
        prefix = stream.read(MAX_HEADER_BYTES).strip()
    if not prefix:
        return None
    if suffix not in RECORD_READERS:
        is_results_table = prefix.splitlines()[0].endswith(RESULTS_HEADER_END)
        return None if is_results_table else "may hold protected templates, which a CSV or TSV file does not record"
    try:
        record = json.loads(RECORD_READERS[suffix](path) or "null")
    except MemoryError:
        raise
    except Exception:  # The parsers' errors share no other base. A file that none can parse has no usable content.
        return None
    if not isinstance(record, dict):
        return f"has no faceveil record, so it may hold {'a key' if suffix == '.onnx' else 'protected templates'}"
    protection = record.get("record", record).get("protection")  # Parquet nests the record beside the version.
    if suffix != ".onnx":
        return "holds protected templates" if protection else None
    key_id = (protection or record).get("key")
    return f"holds the key {key_id}, without which no probe matches its templates" if key_id else None


def _read_onnx_record(path: Path) -> str | None:
    import onnx  # Slow to import.

    model = onnx.load_from_string(path.read_bytes())
    return next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)


def _read_h5_record(path: Path) -> str | None:
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        return file.attrs.get("record")


def _read_npz_record(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        if "record.npy" not in archive.namelist():
            return None
        with archive.open("record.npy") as stream:
            return str(np.lib.format.read_array(stream, allow_pickle=False))


def _read_parquet_record(path: Path) -> bytes | None:
    from pyarrow import parquet  # Slow to import.

    return (parquet.read_schema(path).metadata or {}).get(METADATA_KEY.encode())


RECORD_READERS = {
    ".onnx": _read_onnx_record,
    ".h5": _read_h5_record,
    ".npz": _read_npz_record,
    ".parquet": _read_parquet_record,
}
