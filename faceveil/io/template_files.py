"""Read a file of templates in any supported format, or a directory of Parquet parts, into the fields of `Templates`."""

import hashlib
import json
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from faceveil.core.arrays import concatenate_blocks
from faceveil.core.attributes import GENDER, IDENTITY, normalize_column_name
from faceveil.core.errors import FaceveilError
from faceveil.core.records import FORMAT_VERSION, Json, PathLike
from faceveil.core.templates import FAILURE_COLUMNS
from faceveil.io.array_files import (
    HEADER_FIELDS,
    REQUIRED_ARRAYS,
    RESERVED_NAMES,
    are_byte_values,
    decode_bytes,
    read_h5,
    read_npy_file,
    read_npz,
)
from faceveil.io.cells import GENDER_COLUMNS, PATH_COLUMNS, convert_to_text, find_column, parse_identities
from faceveil.io.column_roles import find_subject_column, find_subject_column_candidates
from faceveil.io.files import check_format_version, hash_file
from faceveil.io.joins import parse_join_on
from faceveil.io.label_table import find_path_column
from faceveil.io.labels import LabelOptions


def list_template_files(path: Path) -> list[Path]:
    """Return `[path]` for a file, or the Parquet part files of a directory in natural order (part.2 before part.10).

    Names that start with `_` or `.` are the writers' markers, checksums and uncommitted parts, and are skipped.
    """
    if not path.is_dir():
        return [path]
    if (path / "_delta_log").exists():
        raise FaceveilError(f"{path} is a Delta table, whose part files can hold deleted rows. Export it as Parquet.")
    files = [
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part.startswith(("_", ".")) for part in file.relative_to(path).parts)
    ]
    # Outside a directory named *.parquet, the suffix is the only sign that a file is a part.
    if not files or (path.suffix.lower() != ".parquet" and any(file.suffix.lower() != ".parquet" for file in files)):
        raise FaceveilError(f"{path} is a directory, so it must contain Parquet part files and no other files.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), file.as_posix()))


def hash_template_files(path: PathLike) -> str:
    """Return the SHA-256 of a file. For a directory, return that of its part files' relative paths and digests."""
    path = Path(path)
    if not path.is_dir():
        return hash_file(path)
    lines = (f"{hash_file(file)}  {file.relative_to(path).as_posix()}\n" for file in list_template_files(path))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


ARRAY_READERS = {".h5": read_h5, ".hdf5": read_h5, ".npz": read_npz, ".npy": read_npy_file}
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".json", ".jsonl")
# What numpy, zipfile, h5py, json and pyarrow raise for a damaged file.
CORRUPT_FILE_ERRORS = (
    *(OSError, ValueError, TypeError, LookupError, EOFError, RuntimeError, OverflowError, SyntaxError),
    *(zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError),
)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Check that `path` is a templates file, and convert any read error to a FaceveilError that names it."""
    if not path.is_file() and not path.is_dir():
        raise FaceveilError(f"There is no templates file at {path}.")
    if path.is_file() and path.suffix.lower() not in (supported_suffixes := (*ARRAY_READERS, *TABLE_SUFFIXES)):
        raise FaceveilError(f"{path} must be a file of templates: {', '.join(supported_suffixes)}.")
    try:
        yield
    except CORRUPT_FILE_ERRORS as error:
        raise FaceveilError(f"{path} cannot be read as templates: {' '.join(str(error).split())}") from None
    except FaceveilError as error:
        raise FaceveilError(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from None


def has_table_suffix(path: Path) -> bool:
    """Return whether `path` is read as a table: a CSV, Parquet or JSON file, or a directory of Parquet parts."""
    return path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES


def read_arrays(path: Path, labels: bool, vector_type: str | None = None) -> Json:
    """Return the arrays of an `.h5`, `.npz` or `.npy` file by normalised name, with its parsed `record`.

    Args:
        path: The file.
        labels: Whether to read the arrays other than the embeddings and the header fields.
        vector_type: The element type with which embeddings that consist of byte values are decoded.
    """
    stored = ARRAY_READERS[path.suffix.lower()](path, lambda name: labels or name in ("embeddings", *HEADER_FIELDS))
    check_format_version(int(stored.get("format_version", FORMAT_VERSION)), "It")
    if "embeddings" not in stored:
        raise FaceveilError("It has no array named 'embeddings'.")
    if vector_type and are_byte_values(stored["embeddings"]):
        stored["embeddings"] = decode_bytes(stored["embeddings"], vector_type)
    return stored | {"record": dict(json.loads(str(stored.get("record", "{}"))))}


def read_template_fields(path: Path, labels: bool, label_options: LabelOptions) -> Json:
    """Return the keyword arguments of `Templates` for the file at `path`. Without `labels`, no label is read."""
    if has_table_suffix(path):
        return _read_table_fields(path, labels, label_options)
    return _convert_array_fields(read_arrays(path, labels, label_options.vector_type))


def _convert_array_fields(stored: Json) -> Json:
    column_shape = np.shape(stored["embeddings"])[:1]
    return {
        "embeddings": stored["embeddings"],
        "views": stored.get("views"),
        "path": convert_to_text(stored["path"]) if "path" in stored else None,
        "identity": parse_identities(convert_to_text(stored["identity"])) if "identity" in stored else None,
        "attributes": {
            name: convert_to_text(values)
            for name, values in stored.items()
            if name not in RESERVED_NAMES and (name in REQUIRED_ARRAYS or values.shape == column_shape)
        },
        "failures": {
            name: convert_to_text(stored[key]) for name in FAILURE_COLUMNS if (key := f"failed_{name}") in stored
        },
        "record": stored["record"],
    }


def _read_table_fields(path: Path, labels: bool, label_options: LabelOptions) -> Json:
    from faceveil.io.tables.readers import (
        convert_to_labels,
        open_table,  # pyarrow is slow to import.
    )

    table = open_table(path, label_options.vector_type)
    stored_names = {normalize_column_name(name): name for name in reversed(table.other_column_names if labels else [])}
    requested_names = {
        *label_options.requested_attributes,
        normalize_column_name(label_options.person_column or ""),
    } - set(RESERVED_NAMES)
    key_names = {*find_subject_column_candidates(stored_names), parse_join_on(label_options.join_on)[0]}
    selected_names = {*GENDER_COLUMNS, *PATH_COLUMNS, *requested_names, *key_names}
    label_blocks: dict[str, list[Any]] = {name: [] for name in reversed(stored_names) if name in selected_names}

    def iterate_vectors() -> Iterator[np.ndarray]:
        for block in table.iterate_blocks([stored_names[name] for name in label_blocks]):
            for name, cells in label_blocks.items():
                cells.append(convert_to_labels(block.columns[stored_names[name]]))
            yield block.vectors

    embeddings = concatenate_blocks(iterate_vectors())
    columns = {
        name: np.concatenate(cells) for name, cells in label_blocks.items() if all(block is not None for block in cells)
    }
    subject_column = find_subject_column(columns, label_options.person_column, vectors=embeddings)
    path_column, gender_column = find_path_column(columns), find_column(columns, GENDER_COLUMNS)
    # Until the subject is known, any key can still turn out to identify it.
    attribute_names = [
        name
        for name in columns
        if name in requested_names or not (subject_column or name in (path_column, gender_column, *RESERVED_NAMES))
    ]
    return {
        "embeddings": embeddings,
        "path": columns[path_column] if path_column else None,
        "identity": parse_identities(columns[subject_column]) if subject_column else None,
        "attributes": {name: columns[name] for name in attribute_names}
        | ({GENDER: columns[gender_column]} if gender_column else {}),
        "unread": [
            name for name in reversed(stored_names) if name not in (subject_column, gender_column, *attribute_names)
        ],
        "identity_column": subject_column or IDENTITY,
        "key_columns": {
            name: columns[name]
            for name in columns
            if name in key_names and name not in (subject_column, path_column, *attribute_names)
        },
        "record": table.record,
    }
