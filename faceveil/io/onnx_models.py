"""Building ONNX models from text, storing records in their metadata, and creating inference sessions."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from faceveil.core.records import FORMAT_VERSION, Json, PathLike
from faceveil.io.files import check_format_version, write_atomically

RECORD_METADATA_KEY = "faceveil"
# onnxruntime's level for fatal errors only. All others reach faceveil as exceptions.
FATAL_LOG_SEVERITY = 4


def build_model(text: str, weights: Mapping[str, np.ndarray]) -> bytes:
    """Return the serialized model of the graph `text`, in ONNX's text syntax, with `weights` as initializers."""
    import onnx  # Slow to import, and of no use to code that only runs models.

    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    for name, values in weights.items():
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model.SerializeToString()


def save_model_with_record(model: Any, record: Json, path: PathLike, force: bool = False) -> None:
    """Write `model` with `record` in its metadata. A file that holds a key is replaced only with `force`."""
    other_entries = [entry for entry in model.metadata_props if entry.key != RECORD_METADATA_KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(other_entries)
    model.metadata_props.add(
        key=RECORD_METADATA_KEY, value=json.dumps(record | {"format_version": FORMAT_VERSION}, sort_keys=True)
    )
    with write_atomically(path, force=force) as partial:
        partial.write_bytes(model.SerializeToString())


def read_model_record(model: onnxruntime.InferenceSession, path: PathLike) -> Json:
    """Return the faceveil record in the metadata of `model`, or an empty dictionary. `path` is for error messages."""
    record = json.loads(model.get_modelmeta().custom_metadata_map.get(RECORD_METADATA_KEY, "{}"))
    check_format_version(record.pop("format_version", FORMAT_VERSION), path)
    return record


def create_session(model: bytes | Path, optimised: bool = True) -> onnxruntime.InferenceSession:
    """Return a single-threaded inference session on the CPU. Callers parallelise over batches.

    Args:
        model: A serialized model, or its path.
        optimised: Whether the session applies graph optimisations.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = FATAL_LOG_SEVERITY
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
