"""Reading and writing crop files: one HDF5 file per dataset, with each photo's crop, landmarks and status."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np

from faceveil.core.cache import compute_cache_key
from faceveil.core.errors import FaceveilError, log
from faceveil.core.parallel import map_shards
from faceveil.core.records import FORMAT_VERSION
from faceveil.datasets.manifests import BOX_CONVENTION_MESSAGE
from faceveil.datasets.photo_files import PhotoFiles
from faceveil.extraction.alignment.cropping import CROP_SIZE, STATUS_AMBIGUOUS_BOX, STATUS_INVALID_BOX, STATUS_OK
from faceveil.extraction.alignment.mtcnn_networks import NETWORK_LAYERS, convert_network
from faceveil.extraction.alignment.shards import AlignedShard, PhotoShard, align_with_cache
from faceveil.io.files import check_format_version, write_atomically, write_text_dataset

# Up to this number of photos, threads are faster than starting worker processes.
MAX_THREADED_PHOTO_COUNT = 1024
STATUS_HINTS = {
    STATUS_INVALID_BOX: "An invalid box has no area, lies mostly outside its photo, or is missing for a photo "
    f"that is listed for several subjects. {BOX_CONVENTION_MESSAGE}",
    STATUS_AMBIGUOUS_BOX: "An ambiguous box contains different faces before and after the photo's EXIF "
    "rotation. Save that photo upright, and give the box in its pixels.",
}


def write_crops(
    photo_files: PhotoFiles, identity: np.ndarray, is_synthetic: bool, output_file: Path, scheduler: str | None = None
) -> None:
    """Align every photo, and write the lossless crops, landmarks and statuses to `output_file`.

    Args:
        photo_files: The N photos to align.
        identity: The N subject identifiers.
        is_synthetic: Whether the photos show synthetic faces.
        output_file: The HDF5 file, which is written atomically.
        scheduler: The address of a Dask scheduler, or None to align on this machine.

    Raises:
        FaceveilError: If no photo gives a face.
    """
    prepare_detector(photo_files)
    status: list[str] = []
    with (
        write_atomically(output_file) as temporary_file,
        temporary_file.open("w+b") as stream,
        h5py.File(stream, "w") as file,
    ):
        file.attrs.update({"format_version": FORMAT_VERSION, "drawn": is_synthetic})
        crops = file.create_dataset("crops", (len(photo_files), CROP_SIZE, CROP_SIZE, 3), np.uint8, track_times=False)
        landmarks = file.create_dataset("landmarks", (len(photo_files), 5, 2), np.float32, track_times=False)
        for shard_status, *arrays in map_shards(
            align_with_cache, PhotoShard(photo_files), "Aligning", scheduler, MAX_THREADED_PHOTO_COUNT
        ):
            rows = slice(len(status), len(status) + len(shard_status))
            crops[rows], landmarks[rows] = arrays
            status += shard_status
        report_statuses(status, photo_files.root)
        for name, values in (("path", photo_files.path), ("identity", identity), ("status", np.array(status))):
            write_text_dataset(file, name, values)


def read_crop_listing(crop_file: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return each photo's path and identity, and whether the dataset is synthetic."""
    with h5py.File(crop_file, "r") as file:
        check_format_version(file.attrs["format_version"], crop_file)
        path, identity = (file[name].asstr()[:].astype(str) for name in ("path", "identity"))
        return path, identity, bool(file.attrs["drawn"])


def read_detection_mask(crop_file: Path) -> np.ndarray:
    """Return a boolean array that is true for each photo in which a face was aligned."""
    with h5py.File(crop_file, "r") as file:
        return file["status"].asstr()[:] == STATUS_OK


def map_crops(crop_file: Path) -> np.ndarray:
    """Return the N×112×112×3 uint8 crops as a read-only memory map."""
    with h5py.File(crop_file, "r") as file:
        return np.memmap(crop_file, np.uint8, "r", file["crops"].id.get_offset(), file["crops"].shape)


@dataclass(frozen=True)
class CropFileShard:
    """A contiguous range of a crop file's rows. It implements `Shard`."""

    file: Path
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> "CropFileShard":
        return replace(self, rows=self.rows[rows])

    def compute_keys(self) -> list[bytes]:
        """Return a hash of each row's crop and status."""
        return self._stored_shard.cache_keys

    def align(self, rows: Iterable[int] | None = None) -> AlignedShard:
        """Return the stored crops at the indices `rows` of this shard, or all of them by default."""
        if rows is None:
            return self._stored_shard
        rows, stored_shard = list(rows), self._stored_shard
        status, keys = [stored_shard.status[row] for row in rows], [stored_shard.cache_keys[row] for row in rows]
        return AlignedShard(status, stored_shard.crops[rows], stored_shard.landmarks[rows], keys)

    @cached_property
    def _stored_shard(self) -> AlignedShard:
        row_slice = slice(self.rows.start, self.rows.stop)
        with h5py.File(self.file, "r", locking=False) as file:
            status, crops = file["status"].asstr()[row_slice].tolist(), file["crops"][row_slice]
            keys = [
                compute_cache_key(crop.tobytes(), crop_status) for crop, crop_status in zip(crops, status, strict=True)
            ]
            return AlignedShard(status, crops, file["landmarks"][row_slice], keys)


def prepare_detector(photo_files: PhotoFiles) -> None:
    """Convert the MTCNN networks to ONNX in this process, so that the workers do not each repeat it."""
    for name in () if photo_files.aligned else NETWORK_LAYERS:
        convert_network(name)


def report_statuses(status: Sequence[str], root: Path) -> None:
    """Log the number of failed photos in `root` by status, or raise FaceveilError if all of them failed."""
    failure_summary = ", ".join(f"{count:,} {cause}" for cause, count in Counter(status).items() if cause != STATUS_OK)
    hints = "".join(f" {text}" for cause, text in STATUS_HINTS.items() if cause in status)
    if STATUS_OK not in status:
        raise FaceveilError(f"No photo in {root} gave a face ({failure_summary}).{hints}")
    if failure_summary:
        log.warning(f"Of {len(status):,} photos, these gave no template: {failure_summary}.{hints}")
