"""Hashes that identify a head's training templates, even after rounding, but no other sample of the same subject.

A template is projected on fixed random directions, and the set of directions with the largest magnitudes is hashed. The
set is cut at the widest gap between the sorted magnitudes, so a small perturbation seldom changes it.
"""

import base64
import hashlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from faceveil.core.aggregation import aggregate_by_subject
from faceveil.core.arrays import iterate_blocks, l2_normalize
from faceveil.core.templates import Templates
from faceveil.methods.record import HeadRecord

PROJECTION_COUNT, MIN_PEAK_COUNT, MAX_PEAK_COUNT = 512, 12, 24
HASH_BYTE_COUNT = 6
HASH_DTYPE = f"S{HASH_BYTE_COUNT}"


def add_training_hashes(record: HeadRecord, embeddings: np.ndarray) -> HeadRecord:
    """Return `record` with one hash for each row of the training `embeddings` (N×D)."""
    centre = l2_normalize(embeddings[:: 1 + len(embeddings) // 4096]).mean(axis=0).astype("<f2")
    return record.copy_with(fingerprints=_encode_hashes([embeddings], centre), fingerprint_centre=encode_array(centre))


def add_protected_hashes(record: HeadRecord, protected: Templates) -> HeadRecord:
    """Return `record` with a hash of each unkeyed `protected` training template, and of each subject's mean."""
    subject_means = aggregate_by_subject(protected.embeddings, protected.person)
    has_several_rows = np.bincount(protected.person) > 1
    hashes = _encode_hashes([protected.embeddings, subject_means[has_several_rows]], np.zeros(protected.width))
    return record.copy_with(protected_fingerprints=hashes)


def find_protected_training_samples(record: HeadRecord, unkeyed: np.ndarray) -> np.ndarray:
    """Return the result of `find_training_samples` for protected templates (N×E) from which the key was removed."""
    return _match_hashes(record.protected_fingerprints, unkeyed, np.zeros(unkeyed.shape[1]))


def find_training_samples(record: HeadRecord, embeddings: np.ndarray) -> np.ndarray:
    """Return a boolean mask, (N,), of the rows of `embeddings` (N×D) on which the head was fitted or selected."""
    if record.fingerprints and record.fingerprint_centre is None:
        from faceveil.methods.legacy import compute_exact_hashes  # It imports scipy, which is slow to import.

        training_hashes = decode_array(record.fingerprints, HASH_DTYPE)
        is_training_sample = np.zeros(len(embeddings), bool)
        for block in iterate_blocks(embeddings):
            is_training_sample[block] = np.isin(compute_exact_hashes(embeddings[block]), training_hashes)
        return is_training_sample
    return _match_hashes(record.fingerprints, embeddings, decode_array(record.fingerprint_centre or "", "<f2"))


def _encode_hashes(arrays: Sequence[np.ndarray], centre: np.ndarray) -> str:
    """Return the sorted hashes of the rows of `arrays`, each cut at its widest gap, in base 64."""
    selected_hashes = []
    for embeddings in filter(len, arrays):
        for block in iterate_blocks(embeddings):
            hashes, gaps = _compute_peak_hashes(embeddings[block], centre)
            selected_hashes.append(hashes[np.arange(len(hashes)), gaps.argmax(axis=1)])
    return encode_array(np.unique(np.concatenate(selected_hashes)))


def _match_hashes(encoded_hashes: str | None, embeddings: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `embeddings` whose hash, at any cut, is among `encoded_hashes`."""
    training_hashes, is_match = decode_array(encoded_hashes or "", HASH_DTYPE), np.zeros(len(embeddings), bool)
    for block in iterate_blocks(embeddings) if len(training_hashes) else ():
        is_match[block] = np.isin(_compute_peak_hashes(embeddings[block], centre)[0], training_hashes).any(axis=1)
    return is_match


def encode_array(values: np.ndarray) -> str:
    """Return the bytes of `values` in base 64."""
    return base64.b64encode(values.tobytes()).decode()


def decode_array(text: str, dtype: str) -> np.ndarray:
    """Return the one-dimensional array of `dtype` whose bytes `text` holds in base 64."""
    return np.frombuffer(base64.b64decode(text), dtype)


def _compute_peak_hashes(embeddings: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash and the gap to the next magnitude, for each row and each size of the set."""
    signs, codes = _generate_hash_constants(embeddings.shape[1])
    values = (l2_normalize(embeddings) - centre.astype(np.float32)) @ signs
    peaks = np.argpartition(-np.abs(values), range(MAX_PEAK_COUNT + 1), axis=1)[:, : MAX_PEAK_COUNT + 1]
    values = np.take_along_axis(values, peaks, axis=1)
    sums = codes[peaks, (values > 0).astype(int)].cumsum(axis=1)[:, MIN_PEAK_COUNT - 1 : MAX_PEAK_COUNT]
    hashes = np.ascontiguousarray(sums, "<u8").view("S8").astype(HASH_DTYPE)
    return hashes, -np.diff(np.abs(values), axis=1)[:, MIN_PEAK_COUNT - 1 :]


@lru_cache(maxsize=2)
def _generate_hash_constants(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the projection matrix and the hash codes.

    They come from SHAKE, because a library's random stream may change between its releases.
    """
    bits = np.unpackbits(
        np.frombuffer(hashlib.shake_128(b"directions").digest(dimension * PROJECTION_COUNT // 8), np.uint8)
    )
    codes = np.frombuffer(hashlib.shake_128(b"codes").digest(PROJECTION_COUNT * 16), "<u8")
    return bits.reshape(dimension, PROJECTION_COUNT).astype(np.float32) * 2 - 1, codes.reshape(PROJECTION_COUNT, 2)
