"""A head's key: a secret matrix with orthonormal rows, which is applied last and preserves every cosine similarity."""

import hashlib
from os import urandom
from typing import Any

import numpy as np

KEY_TENSOR_NAME, UNKEYED_OUTPUT_NAME = "key", "unkeyed"
ID_DIGIT_COUNT = 16


def generate_key(row_count: int, column_count: int) -> np.ndarray:
    """Return a uniformly random matrix with orthonormal rows, from the operating system's random source."""
    from scipy.special import ndtri  # Slow to import, and protecting does not need it.

    uniform = (np.frombuffer(urandom(4 * row_count * column_count), np.uint32) + 0.5) / 2**32
    axes, triangular = np.linalg.qr(ndtri(uniform).reshape(column_count, row_count))
    return (axes * np.sign(triangular.diagonal())).T.astype(np.float32)


def generate_random_integers(row_count: int, count: int) -> np.ndarray:
    """Return `row_count`×`count` random int64 values for shuffling.

    They come from the operating system, because an attacker who could replay a seed could invert the shuffle.
    """
    return np.frombuffer(urandom(8 * row_count * count), np.int64).reshape(row_count, count)


def compute_content_id(content: bytes) -> str:
    """Return the leading hexadecimal digits of the SHA-256 hash of `content`."""
    return hashlib.sha256(content).hexdigest()[:ID_DIGIT_COUNT]


def read_model_weights(model: bytes) -> dict[str, np.ndarray]:
    """Return the initializers of the serialized ONNX `model`, by name."""
    import onnx  # Slow to import, and protecting does not need it.

    return {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(model).graph.initializer
    }


def replace_model_key(model: bytes, key: np.ndarray | None) -> bytes:
    """Return the ONNX `model` with `key` as its last step, instead of any existing key. None removes the key."""
    import onnx

    parsed = onnx.load_from_string(model)
    graph, output = parsed.graph, parsed.graph.output[0]
    if old_key := _find_by_name(graph.initializer, KEY_TENSOR_NAME):
        output.type.tensor_type.shape.dim[1].dim_value = old_key.dims[0]
        graph.initializer.remove(old_key)
        del graph.node[-1]
        graph.node[-1].output[0] = output.name
    if key is not None:
        graph.node[-1].output[0] = UNKEYED_OUTPUT_NAME
        graph.node.append(onnx.helper.make_node("MatMul", [UNKEYED_OUTPUT_NAME, KEY_TENSOR_NAME], [output.name]))
        graph.initializer.append(onnx.numpy_helper.from_array(np.ascontiguousarray(key, np.float32), KEY_TENSOR_NAME))
        output.type.tensor_type.shape.dim[1].dim_value = key.shape[1]
    del parsed.metadata_props[:]
    return parsed.SerializeToString()


def _find_by_name(entries: Any, name: str) -> Any:
    return next((entry for entry in entries if entry.name == name), None)
