"""Operations on embedding arrays that may be larger than memory.

A large array is memory-mapped from an unnamed temporary file, and is processed in blocks of rows.
"""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from faceveil.core.cache import get_writable_directory
from faceveil.core.errors import FaceveilError, describe_rows


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` scaled to unit length along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def compute_sample_ranks(subject_indices: np.ndarray) -> np.ndarray:
    """Return each row's index among its subject's rows: 0 for the first sample, 1 for the second, and so on."""
    order = np.argsort(subject_indices, kind="stable")
    rank = np.empty(len(subject_indices), int)
    rank[order] = np.arange(len(subject_indices)) - np.searchsorted(subject_indices[order], subject_indices[order])
    return rank


IN_MEMORY_BYTES = 64 << 20
BLOCK_BYTES = 16 << 20


def allocate_array(*shape: int) -> np.ndarray:
    """Return an uninitialised float32 array of `shape`, which is memory-mapped if it exceeds IN_MEMORY_BYTES."""
    byte_count = 4 * math.prod(shape)
    if byte_count <= IN_MEMORY_BYTES:
        return np.empty(shape, np.float32)
    with tempfile.TemporaryFile(dir=get_writable_directory("work")) as file:
        if hasattr(os, "posix_fallocate"):
            # Reserve the space now: on a full disk this raises OSError, whereas a later write raises SIGBUS.
            os.posix_fallocate(file.fileno(), 0, byte_count)
        return np.memmap(file, np.float32, "w+", shape=shape).view(np.ndarray)


def release_pages(*arrays: np.ndarray) -> None:
    """Release the resident memory pages of memory-mapped `arrays`. Their values do not change."""
    for array in arrays:
        owner: object = array
        while isinstance(owner, np.ndarray):
            # A copy-on-write mapping, which only a caller can supply, would lose its modifications.
            owner = None if getattr(owner, "mode", "") == "c" else owner.base
        if isinstance(owner, mmap.mmap) and hasattr(owner, "madvise"):
            owner.madvise(mmap.MADV_DONTNEED)


def iterate_blocks(*arrays: np.ndarray) -> Iterator[slice]:
    """Yield slices that cover the rows of the first array, and release the pages of all `arrays` after each slice."""
    row_count = len(arrays[0])
    block_row_count = max(1, BLOCK_BYTES // (4 * math.prod(arrays[0].shape[1:]) or 1))
    for start in range(0, row_count, block_row_count):
        yield slice(start, min(start + block_row_count, row_count))
        release_pages(*arrays)


def take_rows(array: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return `array[row_indices]` for integer indices, copied block by block into a float32 array."""
    result = allocate_array(len(row_indices), *array.shape[1:])
    for block in iterate_blocks(result, array):
        result[block] = array[row_indices[block]]
    return result


MAX_DIMENSION = 8192


def validate_embeddings(values: np.ndarray, first_row: int = 0) -> np.ndarray:
    """Return `values` as a float32 array of shape (N, D).

    Args:
        values: Numbers of shape (N, D) or (N, 1, D).
        first_row: The 0-based index of the first row in the complete table, for error messages.

    Raises:
        FaceveilError: If the shape or dtype is invalid, or a row is zero or not finite.
    """
    values = np.asarray(values)
    # A model's output often keeps a batch axis of size 1.
    if values.ndim == 3 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 2 or values.dtype.kind not in "fiu" or not 2 <= values.shape[1] <= MAX_DIMENSION:
        raise FaceveilError(
            f"Embeddings must be a numeric array of shape (N, D), with a dimension D from 2 to {MAX_DIMENSION:,}, "
            f"not {values.dtype} of shape {values.shape}."
        )
    squared_norms = np.empty(len(values), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        values = values.astype(np.float32, copy=False)
        for block in iterate_blocks(values):
            squared_norms[block] = np.einsum("ij,ij->i", values[block], values[block])
    for is_invalid, reason in (
        (~np.isfinite(squared_norms), "hold NaN or infinite values"),
        (squared_norms == 0, "are all zeros"),
    ):
        if is_invalid.any():
            rows = describe_rows(first_row + np.flatnonzero(is_invalid))
            raise FaceveilError(f"Some embeddings {reason}, including {rows}. Remove them.")
    return values


def concatenate_blocks(parts: Iterable[np.ndarray], expected_rows: int = 0) -> np.ndarray:
    """Concatenate `parts` along axis 0. The buffer starts with `expected_rows` rows, and doubles when it is full."""
    result, row_count = None, 0
    for part in parts:
        if result is None or row_count + len(part) > len(result):
            resized = allocate_array(max(expected_rows, 2 * row_count, row_count + len(part)), *part.shape[1:])
            result = resized if result is None else _copy_rows(result[:row_count], resized)
        _copy_rows(part, result[row_count:])
        row_count += len(part)
    if result is None:
        raise FaceveilError("There are no templates.")
    return result[:row_count]


def _copy_rows(source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    for block in iterate_blocks(source, destination):
        destination[block] = source[block]
    return destination
