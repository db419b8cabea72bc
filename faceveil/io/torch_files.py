"""The tensors in a file of `torch.save`, read without torch and without running any of the file's code.

torch's own safe loader refuses the format from before torch 1.6, in which MTCNN and FaceNet are published, and any
checkpoint that holds a foreign object beside its weights, as Lightning's do.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from faceveil.core.errors import FaceveilError

ZIP_MAGIC, LEGACY_MAGIC = b"PK\x03\x04", 0x1950A86A20F9469CFC6C
# numpy has no bfloat16, which is the upper half of a float32.
BFLOAT16 = "<u2"
STORAGE_DTYPES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": BFLOAT16,
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
# Weights are nested only a few dictionaries deep, and the dictionaries of a corrupt file may be cyclic.
MAX_NESTING_DEPTH = 4


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors in the nested dictionaries of `path` as read-only arrays, by their keys joined with dots."""
    with path.open("rb") as file:
        try:
            is_zip = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
            file.seek(0)
            content, read_storage = _open_zip(file) if is_zip else _open_legacy(file)
            return {
                name: tensor.to_array(read_storage(tensor.key))
                for name, tensor in _iterate_named_tensors(content, "", MAX_NESTING_DEPTH)
            }
        except Exception:  # Unpickling a damaged file can raise anything.
            raise FaceveilError(f"{path} is damaged, or was not written by `torch.save`.") from None


@dataclass(frozen=True)
class _Tensor:
    key: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def to_array(self, storage: bytes) -> np.ndarray:
        item_size = self.dtype.itemsize
        # numpy refuses a view that reaches outside its buffer, unless that buffer is empty.
        if not storage and 0 not in self.shape:
            raise ValueError("The tensor has no storage.")
        values = np.ndarray(
            self.shape, self.dtype, storage, self.offset * item_size, [item_size * step for step in self.strides]
        )
        return (values.astype(np.uint32) << 16).view(np.float32) if self.dtype == BFLOAT16 else values


class _InertStub:
    """A replacement for every other class and function that a pickle names. All its operations are no-ops."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = __init__


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")  # For Python 2's strings.
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda key, offset, shape, strides, *_: _Tensor(key, self.dtypes[key], offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        return _InertStub

    def persistent_load(self, storage: Any) -> str:
        _, dtype, key, *_ = storage
        self.dtypes[key] = np.dtype(dtype if dtype in STORAGE_DTYPES.values() else "u1")
        return key


def _open_zip(file: IO[bytes]) -> tuple[object, Callable[[str], bytes]]:
    """Return the unpickled content, and a function from a storage key to its bytes."""
    archive = zipfile.ZipFile(file)
    root = archive.namelist()[0].partition("/")[0]
    return _TensorUnpickler(archive.open(f"{root}/data.pkl")).load(), lambda key: archive.read(f"{root}/data/{key}")


def _open_legacy(file: IO[bytes]) -> tuple[object, Callable[[str], bytes]]:
    """Read five pickles (magic number, version, system, content, storage keys), followed by the storages."""
    magic, _, _ = (_TensorUnpickler(file).load() for _ in range(3))
    if magic != LEGACY_MAGIC:
        raise pickle.UnpicklingError
    content = (unpickler := _TensorUnpickler(file)).load()
    storages = {}
    for key in _TensorUnpickler(file).load():
        element_count = int.from_bytes(file.read(8), "little")
        storages[key] = file.read(element_count * unpickler.dtypes[key].itemsize)
    return content, storages.__getitem__


def _iterate_named_tensors(content: object, name: str, depth: int) -> Iterator[tuple[str, _Tensor]]:
    if isinstance(content, _Tensor):
        yield name.removeprefix("."), content
    elif isinstance(content, dict) and depth:
        for key, value in dict.items(content):
            if isinstance(key, str):  # Optimiser state has integer keys.
                yield from _iterate_named_tensors(value, f"{name}.{key}", depth - 1)
