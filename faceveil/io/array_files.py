"""Read and write templates in binary form: `.h5`, `.npz` and `.npy` files, and vectors stored as raw bytes.

Embeddings are copied in blocks. docs/reference/files.md describes the file format.
"""

import io
import json
import math
import os
import struct
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.lib import format as npy

from faceveil.core.arrays import allocate_array, iterate_blocks
from faceveil.core.attributes import normalize_column_name
from faceveil.core.errors import FaceveilError
from faceveil.core.records import FORMAT_VERSION, Json
from faceveil.core.templates import EMBEDDING_ARRAYS, FAILURE_COLUMNS, TEXT_COLUMNS
from faceveil.io.cells import VECTOR_TYPES
from faceveil.io.files import write_atomically, write_text_dataset

HEAP_SIGNATURE = b"GCOL\x01"
# A heap and each of its objects have a 16-byte header that ends with a size. An object's starts with its index.
HEAP_HEADER = struct.Struct("<H6xQ")
FREE_SPACE_INDEX, HEAP_ALIGNMENT = 0, 8

INTEGER_TYPES = ("int8", "uint8")
VECTOR_TYPE_HINT = f"State it with --vector-type (`vector_type`): {', '.join(VECTOR_TYPES)}"


class HeapCheckedFile(io.FileIO):
    """A file for `h5py.File` that validates each global heap as HDF5 reads it.

    HDF5 stores strings in global heaps, and advances through a heap by the size that each object states. A corrupt
    size of 0 causes an infinite loop in C code that no signal interrupts.
    """

    def readinto(self, buffer: Any) -> int:
        start, view = self.tell(), memoryview(buffer)
        byte_count = super().readinto(view) or 0
        if byte_count >= HEAP_HEADER.size and bytes(view[: len(HEAP_SIGNATURE)]) == HEAP_SIGNATURE:
            size = HEAP_HEADER.unpack_from(view)[1]
            # The first read may hold only the start of the heap.
            self.seek(start)
            heap = self.read(min(size, os.fstat(self.fileno()).st_size))
            self.seek(start + byte_count)
            _check_heap(heap)
        return byte_count


def _check_heap(heap: bytes) -> None:
    """Raise ValueError unless every object of `heap` has a positive size and ends inside the heap."""
    offset = HEAP_HEADER.size
    while offset + HEAP_HEADER.size <= len(heap):
        index, size = HEAP_HEADER.unpack_from(heap, offset)
        object_size = size if index == FREE_SPACE_INDEX else HEAP_HEADER.size + size + -size % HEAP_ALIGNMENT
        if not 0 < object_size <= len(heap) - offset:
            raise ValueError("its text is damaged.")
        offset += object_size


ARRAY_FILE_SUFFIXES = (".h5", ".npz")
HEADER_FIELDS = ("format_version", "record")
RESERVED_NAMES = (*EMBEDDING_ARRAYS, *TEXT_COLUMNS, *HEADER_FIELDS, *(f"failed_{name}" for name in FAILURE_COLUMNS))
# These arrays must be readable if they are present. Any other array is skipped unless it is a one-dimensional column.
REQUIRED_ARRAYS = (*RESERVED_NAMES, "gender", "group")
MAX_EMBEDDING_BYTES = 256 << 30
MAX_COLUMN_BYTES = 4 << 30


def check_attribute_names(attributes: Iterable[str]) -> None:
    """Raise FaceveilError if a name in `attributes` is reserved, or is invalid as the name of an array."""
    for name in attributes:
        if normalize_column_name(name) in RESERVED_NAMES or name in ("", ".") or "/" in name:
            raise FaceveilError(f"A templates file cannot hold an attribute named '{name}'. Rename that column.")


def write_array_file(path: Path, arrays: dict[str, np.ndarray], record: Json, force: bool) -> None:
    """Write `arrays` and the provenance `record` atomically, as `.npz` or HDF5 according to the suffix of `path`.

    `force` permits replacing a file that may hold protected templates.
    """
    header = {"format_version": FORMAT_VERSION, "record": json.dumps(record, sort_keys=True)}
    with write_atomically(path, force=force) as temporary_path, temporary_path.open("w+b") as stream:
        (_write_npz if path.suffix.lower() == ".npz" else _write_h5)(stream, arrays, header)


def _write_npz(stream: IO[bytes], arrays: dict[str, np.ndarray], header: Json) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, values in (arrays | header).items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                if name in EMBEDDING_ARRAYS:
                    npy.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": values.shape})
                    for block in iterate_blocks(values):
                        member.write(np.ascontiguousarray(values[block], "<f4").data)
                else:
                    npy.write_array(member, np.asarray(values), allow_pickle=False)


def _write_h5(stream: IO[bytes], arrays: dict[str, np.ndarray], header: Json) -> None:
    with h5py.File(stream, "w") as file:
        file.attrs.update(header)
        for name, values in arrays.items():
            if name not in EMBEDDING_ARRAYS:
                if values.dtype.kind == "U":
                    write_text_dataset(file, name, values)
                else:
                    file.create_dataset(name, data=values, track_times=False)
                continue
            dataset = file.create_dataset(name, values.shape, np.float32, track_times=False)
            for block in iterate_blocks(values):
                dataset[block] = values[block]


def read_h5(path: Path, should_read: Callable[[str], bool]) -> dict[str, Any]:
    """Return the header fields of an HDF5 file, and the arrays whose normalised name `should_read` accepts."""
    with HeapCheckedFile(path) as stream, h5py.File(stream, "r") as file:
        arrays = {name: file.attrs[name] for name in HEADER_FIELDS if name in file.attrs}
        for key in file:
            if not should_read(name := normalize_column_name(key)):
                continue
            if problem := _describe_dataset_problem(file, key):
                if name in REQUIRED_ARRAYS:
                    raise ValueError(f"'{key}' {problem}.")
                continue
            dataset = file[key]
            if name not in REQUIRED_ARRAYS and not _is_column(dataset.shape, dataset.dtype):
                continue
            if (embeddings := _allocate_embeddings(name, dataset.shape, dataset.dtype)) is None:
                arrays[name] = dataset[()]
                continue
            for block in iterate_blocks(embeddings):
                embeddings[block] = dataset[block]
            arrays[name] = embeddings
        return arrays


def _describe_dataset_problem(file: h5py.File, key: str) -> str | None:
    """Return why `key` cannot be read as an array of this file, or None if it can."""
    # Following an external link would copy another of the user's files into the output.
    if isinstance(file.get(key, getlink=True), h5py.ExternalLink):
        return "is stored in another file"
    if not isinstance(dataset := file.get(key), h5py.Dataset) or dataset.shape is None:
        return "is not an array"
    return "is stored in another file" if dataset.external or dataset.is_virtual or dataset.file != file else None


def _is_column(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return len(shape) == 1 and (dtype.kind in "biufSU" or h5py.check_string_dtype(dtype) is not None)


def read_npz(path: Path, should_read: Callable[[str], bool]) -> dict[str, Any]:
    """Return the arrays of an `.npz` file whose normalised name `should_read` accepts."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if member.lower().endswith(".npy") and should_read(name := normalize_column_name(member[: -len(".npy")])):
                with archive.open(member) as stream:
                    shape, _, dtype = _read_npy_header(stream)
                    if name in REQUIRED_ARRAYS or _is_column(shape, dtype):
                        stream.seek(0)
                        arrays[name] = _read_npy_stream(stream, name)
    return arrays


def read_npy_file(path: Path, should_read: Callable[[str], bool]) -> dict[str, Any]:
    """Return the array of an `.npy` file as `embeddings`. A single vector becomes one row."""
    with path.open("rb") as stream:
        return {"embeddings": np.atleast_2d(_read_npy_stream(stream, "embeddings"))}


def _read_npy_header(stream: IO[bytes] | io.BufferedIOBase) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0)(stream)


def _read_npy_stream(stream: IO[bytes] | io.BufferedIOBase, name: str) -> np.ndarray:
    """Read the array `name` in NPY format without unpickling. Embeddings are read in blocks."""
    shape, is_fortran_order, dtype = _read_npy_header(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects. Save text as Unicode arrays, with `.astype(str)`.")
    embeddings = _allocate_embeddings(name, shape, dtype)
    if embeddings is None:
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)
    ordered = embeddings.T if is_fortran_order else embeddings
    for block in iterate_blocks(ordered):
        part = ordered[block]
        part[:] = np.frombuffer(stream.read(part.size * dtype.itemsize), dtype, part.size).reshape(part.shape)
    return embeddings


def _allocate_embeddings(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    """Allocate an array if `name` holds embeddings, or return None. Raise FaceveilError above the size limit."""
    is_embedding_array = name in EMBEDDING_ARRAYS and dtype.kind in "fiu" and len(shape) > 1
    max_bytes = MAX_EMBEDDING_BYTES if is_embedding_array else MAX_COLUMN_BYTES
    if math.prod(shape) * max(dtype.itemsize, 4) > max_bytes:
        raise FaceveilError(f"'{name}' is larger than the limit of {max_bytes >> 30} GiB. Split the file.")
    return allocate_array(*shape) if is_embedding_array else None


def list_array_names(path: Path) -> list[str]:
    """Return the names, as written, of the arrays beside the embeddings and the header of an array file."""
    names = []
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            names = [member.removesuffix(".npy") for member in archive.namelist()]
    elif path.suffix.lower() != ".npy":
        with path.open("rb") as stream, h5py.File(stream, "r") as file:
            names = list(file)
    return [name for name in names if normalize_column_name(name) not in ("embeddings", *HEADER_FIELDS)]


def decode_bytes(data: np.ndarray, vector_type: str) -> np.ndarray:
    """Interpret each row of bytes as one vector.

    Args:
        data: N×B byte values, signed or unsigned, in any numeric dtype.
        vector_type: One of `VECTOR_TYPES`.

    Returns:
        An N×D array, where D is B divided by the element size.
    """
    dtype = np.dtype("uint16" if vector_type == "bfloat16" else vector_type).newbyteorder("<")
    if data.shape[-1] % dtype.itemsize:
        raise ValueError(
            f"a vector has {data.shape[-1]:,} bytes, which is not a multiple of the {dtype.itemsize} bytes of "
            f"{vector_type}. Check --vector-type."
        )
    if data.dtype != np.uint8:
        if not are_byte_values(data):
            raise ValueError(f"--vector-type is {vector_type}, but the vectors hold values that are not bytes.")
        data = data.astype(np.int16).astype(np.uint8)
    values = np.ascontiguousarray(data).view(dtype)
    # A bfloat16 is the upper half of a float32.
    return (values.astype(np.uint32) << 16).view(np.float32) if vector_type == "bfloat16" else values


def encode_bytes(vectors: np.ndarray, vector_type: str) -> np.ndarray:
    """Return N×D `vectors` as N×B bytes of a floating-point `vector_type`, rounded to nearest with ties to even."""
    if vector_type == "bfloat16":
        bits = vectors.astype(np.float32).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2", order="C").view(np.uint8)
    return vectors.astype(np.dtype(vector_type).newbyteorder("<"), order="C").view(np.uint8)


def are_byte_values(values: np.ndarray) -> bool:
    """Return whether every value is an integer in the range of a signed or an unsigned byte."""
    return bool(((values >= -128) & (values <= 255) & (values == values.round())).all())
