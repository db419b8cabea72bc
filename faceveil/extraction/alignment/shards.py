"""Aligning a shard of photos, with a status and a cache entry for each photo."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
import onnxruntime
import PIL
import pillow_heif

from faceveil.core.cache import UncachedValue, compute_cache_key, get_or_compute, hash_source_code
from faceveil.datasets.photo_files import PhotoFiles
from faceveil.extraction.alignment.cropping import STATUS_OK, Box, CropGeometry, crop_faces
from faceveil.extraction.alignment.decoding import STATUS_UNREADABLE
from faceveil.extraction.alignment.mtcnn_networks import NETWORK_LAYERS, convert_network


@dataclass(frozen=True)
class AlignedShard:
    """The alignment results, one row per photo. Crops and landmarks are zero where the status is not STATUS_OK."""

    status: list[str]
    crops: np.ndarray
    landmarks: np.ndarray
    # The key of the content from which each row was actually computed.
    cache_keys: list[bytes]


class Shard(Protocol):
    """A sequence of photos that can provide cache keys and crops."""

    def compute_keys(self) -> list[bytes]:
        """Return, for each photo, a hash of every input that determines its crop."""

    def align(self, rows: Iterable[int] | None = None) -> AlignedShard:
        """Return the crops at the indices `rows` of this shard, or all of them by default."""


@dataclass(frozen=True)
class PhotoShard:
    """A `Shard` of photo files, which are aligned on demand."""

    photo_files: PhotoFiles
    crop_geometry: CropGeometry = CropGeometry()  # noqa: RUF009
    # The torch device that detects faces, or None for onnxruntime on the CPU.
    device: str | None = None

    def __len__(self) -> int:
        return len(self.photo_files)

    def __getitem__(self, rows: slice) -> "PhotoShard":
        return replace(self, photo_files=self.photo_files[rows])

    def compute_keys(self) -> list[bytes]:
        return [self._compute_key(row, self.photo_files.read(row)) for row in range(len(self))]

    def _compute_key(self, row: int, content: bytes) -> bytes:
        files = self.photo_files
        aligner_key = _compute_aligner_key(files.aligned)
        return compute_cache_key(
            content, files.box(row), files.confident_only, self.crop_geometry, self.device, aligner_key
        )

    def align(self, rows: Iterable[int] | None = None) -> AlignedShard:
        cv2.setNumThreads(1)
        rows, side = list(range(len(self)) if rows is None else rows), self.crop_geometry.side
        crops, landmarks = np.zeros((len(rows), side, side, 3), np.uint8), np.zeros((len(rows), 5, 2), np.float32)
        status, keys = [], []

        def read_photo(row: int) -> tuple[bytes, Box]:
            keys.append(self._compute_key(row, content := self.photo_files.read(row)))
            return content, self.photo_files.box(row)

        # Pillow warns about malformed metadata, which does not affect a crop.
        with warnings.catch_warnings(action="ignore"):
            files, photos = self.photo_files, map(read_photo, rows)
            for index, crop in enumerate(
                crop_faces(photos, self.crop_geometry, files.aligned, files.confident_only, self.device)
            ):
                if not isinstance(crop, str):
                    crops[index], landmarks[index] = crop
                status.append(crop if isinstance(crop, str) else STATUS_OK)
        return AlignedShard(status, crops, landmarks, keys)


def get_or_compute_entries(
    shard: Shard, create_entries: Callable[[AlignedShard], list[bytes]], function_key: bytes
) -> list[bytes]:
    """Return one cache entry for each photo of `shard`, computing those that are not cached.

    Args:
        shard: The photos.
        create_entries: A function that returns one entry for each row of an aligned shard.
        function_key: A hash of everything besides the crop that determines an entry.
    """
    keys = shard.compute_keys()

    def compute_entries(rows: list[int]) -> list[bytes]:
        # Photos are read again here, as a shard of large ones would not fit in memory. One may have changed since,
        # and one that cannot be read now may be readable next time.
        aligned = shard.align(rows)
        return [
            entry if key == keys[row] and status != STATUS_UNREADABLE else UncachedValue(entry)
            for row, key, status, entry in zip(
                rows, aligned.cache_keys, aligned.status, create_entries(aligned), strict=True
            )
        ]

    return get_or_compute([compute_cache_key(key, function_key) for key in keys], compute_entries)


def align_with_cache(photos: PhotoShard) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the N statuses, N×S×S×3 crops and N×5×2 landmarks of `photos`, from the cache where possible."""
    if photos.photo_files.aligned:
        aligned = photos.align()  # Decoding a crop is as fast as reading it from the cache.
        return aligned.status, aligned.crops, aligned.landmarks

    def create_entries(aligned_shard: AlignedShard) -> list[bytes]:
        return list(
            map(
                pack_cache_entry,
                aligned_shard.status,
                np.hstack([_view_as_bytes(aligned_shard.landmarks), _view_as_bytes(aligned_shard.crops)]),
            )
        )

    status, content = zip(
        *map(unpack_cache_entry, get_or_compute_entries(photos, create_entries, b"crop")), strict=True
    )
    entry_bytes, side = np.frombuffer(b"".join(content), np.uint8).reshape(len(photos), -1), photos.crop_geometry.side
    landmarks, crops = np.split(entry_bytes, [entry_bytes.shape[1] - side * side * 3], axis=1)
    return list(status), crops.reshape(-1, side, side, 3), landmarks.copy().view(np.float32).reshape(-1, 5, 2)


def pack_cache_entry(status: str, values: np.ndarray) -> bytes:
    """Serialize a status and an array as one cache entry."""
    return status.encode() + b"\0" + values.tobytes()


def unpack_cache_entry(entry: bytes) -> tuple[str, bytes]:
    """Return the status and the array's bytes from an entry of `pack_cache_entry`."""
    status, _, content = entry.partition(b"\0")
    return status.decode(), content


def _view_as_bytes(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1).view(np.uint8)


@lru_cache
def _compute_aligner_key(aligned: bool) -> bytes:
    """Hash the alignment code, the library versions and, unless the photos are `aligned` already, the detector."""
    versions = [library.__version__ for library in (cv2, np, onnxruntime, PIL, pillow_heif)]
    detector_models = [] if aligned else [convert_network(name).read_bytes() for name in NETWORK_LAYERS]
    return compute_cache_key(hash_source_code(Path(__file__).parent), versions, *detector_models)
