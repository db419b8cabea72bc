"""Loading, hashing and copying an ONNX model together with its external weights files."""

import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from faceveil.core.errors import FaceveilError
from faceveil.core.records import Json
from faceveil.io.files import hash_file, write_atomically
from faceveil.io.onnx_models import save_model_with_record

# A model that faceveil converted is identified by its source's hash, whichever library versions converted it.
SOURCE_HASH_KEY = "checkpoint_sha256"


def load_model_with_weights(path: Path) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    """Return the model with all its weights loaded, and the files that were read, `path` first."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    names = {
        entry.value for tensor in _iterate_tensors(model) for entry in tensor.external_data if entry.key == "location"
    }
    if names:
        onnx.load_external_data_for_model(model, str(path.parent))  # It rejects files outside that directory.
    return model, (path, *(path.parent / name for name in sorted(names)))


def _iterate_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield the tensors of a protobuf message at any depth, including node attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from _iterate_tensors(part)


def hash_model(files: tuple[Path, ...], record: Json) -> str:
    """Return the source hash in `record`, or else a SHA-256 of `files`. For one file, it is that file's SHA-256."""
    if SOURCE_HASH_KEY in record:
        return record[SOURCE_HASH_KEY]
    hashes = list(map(hash_file, files))
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest() if len(hashes) > 1 else hashes[0]


def copy_model_with_weights(files: tuple[Path, ...], record: Json, output_file: Path) -> None:
    """Write the model in `files` to the single file `output_file`, for which `hash_model` returns the same value."""
    if len(files) == 1:
        with write_atomically(output_file) as temporary_file:
            shutil.copyfile(files[0], temporary_file)
    elif sum(file.stat().st_size for file in files) > onnx.checker.MAXIMUM_PROTOBUF:
        raise FaceveilError(f"{files[0]} and its weights are larger than the 2 GiB that one ONNX file can hold.")
    else:
        save_model_with_record(
            load_model_with_weights(files[0])[0], record | {SOURCE_HASH_KEY: hash_model(files, record)}, output_file
        )
