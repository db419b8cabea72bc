"""Reading the encoded photos of a dataset from files or packs."""

import bz2
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from faceveil.core.errors import FaceveilError
from faceveil.datasets.packs import PACK_SUFFIXES, read_packed_photo

MAX_PHOTO_BYTES = 512 << 20


@dataclass(frozen=True)
class PhotoFiles:
    """The paths of N photos relative to `root`, with the optional (N, 4) bounding boxes of the target faces."""

    root: Path
    path: np.ndarray
    boxes: np.ndarray | None = None
    aligned: bool = False
    # Each photo's CRC-32 at listing time, which `read` verifies. It is 0 for a photo that was unreadable.
    checksums: np.ndarray | None = None
    # Whether a photo fails if its face has a low detection score or is not upright.
    confident_only: bool = False

    def __len__(self) -> int:
        return len(self.path)

    def __getitem__(self, rows: slice | list[int] | np.ndarray) -> "PhotoFiles":
        boxes, checksums = (None if column is None else column[rows] for column in (self.boxes, self.checksums))
        return replace(self, path=self.path[rows], boxes=boxes, checksums=checksums)

    def box(self, row: int) -> list[float] | None:
        """Return the left, top, width and height in pixels of the target face at `row`, or None if it has no box."""
        return None if self.boxes is None or np.isnan(self.boxes[row]).all() else self.boxes[row].tolist()

    def read(self, row: int) -> bytes:
        """Return the encoded photo at `row`, or empty bytes if it is unreadable."""
        name = str(self.path[row])
        # A photo's file name cannot end in `#` and digits, so that suffix is unambiguous.
        item_match = re.fullmatch(r"(.+)#(\d+)", name)
        file = self.root / (item_match[1] if item_match else name)
        content = read_photo(file, int(item_match[2]) if item_match and file.suffix.lower() in PACK_SUFFIXES else None)
        if self.checksums is not None and self.checksums[row] and self.checksums[row] != zlib.crc32(content):
            # If the photo were restored later, DVC would detect no change and keep the incomplete output.
            raise FaceveilError(
                f"{file} has gone or changed since the prepare stage listed it. Run again. If this persists, run "
                "`dvc repro --force prepare` first."
            )
        return content


def read_photo(file: Path, item: int | None = None) -> bytes:
    """Return the bytes of `file`, or of its `item` if it is a pack. They are empty if it is missing, corrupt or too
    large.
    """
    try:
        if item is not None:
            return read_packed_photo(file, item)
        if not file.is_file() or file.stat().st_size > MAX_PHOTO_BYTES:
            return b""
        content = file.read_bytes()
        return bz2.BZ2Decompressor().decompress(content, MAX_PHOTO_BYTES) if file.suffix == ".bz2" else content
    except (OSError, ValueError):
        return b""
