"""InsightFace's packs of aligned crops: `.rec` with its `.idx`, and `.bin`."""

import codecs
import io
import pickle
import struct
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from faceveil.core.errors import FaceveilError, log
from faceveil.datasets.listing import PhotoListing
from faceveil.datasets.pairs import Pairs, assign_official_folds
from faceveil.io.text_tables import read_text

PACK_SUFFIXES = (".rec", ".bin")
MAX_BIN_BYTES = 4 << 30
RECORD_MAGIC = 0xCED7230A
FRAME, HEADER = struct.Struct("<II"), struct.Struct("<IfQQ")


def read_pack(file: Path) -> PhotoListing:
    """List the aligned crops in the `.rec` or `.bin` pack `file`."""
    return _read_rec(file) if file.suffix.lower() == ".rec" else _read_bin(file)


def read_packed_photo(file: Path, item: int) -> bytes:
    """Return an encoded photo. `item` is its byte offset in a `.rec` file, or its index in a `.bin` file."""
    if file.suffix.lower() == ".bin":
        return _load_bin_pack(file, file.stat().st_mtime_ns)[0][item]
    with file.open("rb") as stream:
        return _read_record(stream, item)[1]


def _read_rec(file: Path) -> PhotoListing:
    if not (index_path := file.with_suffix(".idx")).is_file():
        raise FaceveilError(f"{file} needs {index_path.name} beside it.")
    with file.open("rb") as stream:
        try:
            numbers = list(map(int, read_text(index_path).split()))
            offsets = dict(zip(numbers[::2], numbers[1::2], strict=True))
            labels, photo = _read_record(stream, offsets[0]) if 0 in offsets else ((), b"photo")
            # A first record with several labels and no photo is a header, and says where the photos end.
            keys = range(1, int(labels[0])) if len(labels) > 1 and len(photo) < 16 else sorted(offsets)
            identity = [str(int(_read_record(stream, offsets[key])[0][0])) for key in keys]
        except (ValueError, KeyError, OverflowError) as error:
            raise FaceveilError(f"{file} and {index_path.name} are not a valid RecordIO pack: {error}") from None
    return PhotoListing([f"{file.name}#{offsets[key]:012}" for key in keys], identity, aligned=True)


def _read_record(stream: IO[bytes], offset: int) -> tuple[tuple[float, ...], bytes]:
    """Return the labels and the encoded photo of the RecordIO record at the byte `offset`."""
    stream.seek(offset)
    payload, continues = b"", True
    try:
        while continues:
            magic, flag_and_length = FRAME.unpack(stream.read(FRAME.size))
            length, continuation_flag = flag_and_length & (1 << 29) - 1, flag_and_length >> 29
            if magic != RECORD_MAGIC or len(piece := stream.read(length)) < length:
                raise struct.error
            stream.read(-length % 4)
            # A payload is split wherever it holds the magic number, which is left out.
            continues = continuation_flag in (1, 2)
            payload += piece + struct.pack("<I", RECORD_MAGIC) * continues
        count, label, *_ = HEADER.unpack_from(payload)
        labels = struct.unpack_from(f"<{count}f", payload, HEADER.size) or (label,)
    except struct.error:
        raise ValueError(f"there is no record at byte {offset:,}.") from None
    return labels, payload[HEADER.size + 4 * count :]


def _read_bin(file: Path) -> PhotoListing:
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    photos, is_mated, identities, genders = _load_bin_pack(file, file.stat().st_mtime_ns)
    paired_photo_count = 2 * len(is_mated)
    # A photo is stored again for every pair that it is in. Rezgui et al.'s packs add labelled photos.
    first_copy = {
        photos[index]: index for index in reversed(range(paired_photo_count if identities else 0, len(photos)))
    }
    items = sorted(first_copy.values()) if not identities else range(paired_photo_count, len(photos))
    row_by_item = {item: row for row, item in enumerate(items)}
    first, second = (
        np.array([row_by_item.get(first_copy.get(photo, -1), -1) for photo in photos[:paired_photo_count]], int)
        .reshape(-1, 2)
        .T
    )
    if not identities:
        mated_graph = coo_array((np.ones(is_mated.sum()), (first[is_mated], second[is_mated])), (len(items),) * 2)
        identities = [f"{file.stem}_{number}" for number in csgraph.connected_components(mated_graph, False)[1]]
    complete = (first >= 0) & (second >= 0)
    if dropped_count := int((~complete).sum()):
        log.warning(f"Dropped {dropped_count:,} of {len(is_mated):,} pairs of {file} that have an unlabelled photo.")
    pair_columns = (column[complete] for column in (first, second, is_mated, assign_official_folds(len(is_mated))))
    return PhotoListing(
        [f"{file.name}#{item:07}" for item in items],
        identities,
        list(zip(identities, genders, strict=False)),
        aligned=True,
        pairs=Pairs(*pair_columns) if complete.any() else None,
    )


@lru_cache(maxsize=1)
def _load_bin_pack(file: Path, modification_time: int) -> tuple[list[bytes], np.ndarray, list[str], list[str]]:
    """Return the photos, mated flags, identities and genders. `modification_time` only invalidates the cache."""
    if file.stat().st_size > MAX_BIN_BYTES:
        raise FaceveilError(f"{file} is larger than the limit of {MAX_BIN_BYTES >> 30} GiB for a .bin pack.")
    try:
        paired, flags, *label_lists = _RestrictedUnpickler(io.BytesIO(file.read_bytes()), encoding="bytes").load()
        labelled, identities, genders = label_lists or ([], [], [])
        if len(paired) != 2 * len(flags) or not len(labelled) == len(identities) == len(genders):
            raise ValueError("its lists differ in length")
        photos = [memoryview(photo).tobytes() for photo in (*paired, *labelled)]
        return photos, np.array(flags, bool).reshape(-1), _decode_strings(identities), _decode_strings(genders)
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise FaceveilError(f"{file} is not a pack of photos and pair flags: {error}.") from None


def _decode_strings(values: list[Any]) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values]


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that constructs only containers, bytes, and numpy arrays of numbers or strings."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: codecs.latin_1_encode(text)[0]
        if module.partition(".")[0] == "numpy" and name in _NUMPY_CONSTRUCTORS:
            return _NUMPY_CONSTRUCTORS[name]
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _create_numeric_or_string_dtype(code: str | bytes, *flags: object) -> np.dtype:
    dtype = np.dtype(code.decode() if isinstance(code, bytes) else code, copy=True)
    if dtype.kind not in "biufSU":
        raise pickle.UnpicklingError("it holds an array of objects")
    return dtype


_NUMPY_CONSTRUCTORS = {
    "ndarray": None,
    "dtype": _create_numeric_or_string_dtype,
    "_reconstruct": lambda *_: np.empty(0),
    "scalar": lambda dtype, content: np.frombuffer(content, dtype)[0],
    "_frombuffer": lambda content, dtype, shape, order: np.frombuffer(content, dtype).reshape(shape, order=order),
}
