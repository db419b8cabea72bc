"""MTCNN's three networks, with facenet-pytorch's weights, as onnxruntime sessions."""

from functools import lru_cache
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime

from faceveil.core.cache import get_model_path
from faceveil.io.files import hash_file, write_atomically
from faceveil.io.onnx_models import build_model, create_session
from faceveil.io.torch_files import read_tensors

# For each network: the max-pool width after each convolution, the hidden dense layer, and the outputs.
NETWORK_LAYERS = {
    "pnet": ((2, 0, 0), None, ("conv4_1", "conv4_2")),
    "rnet": ((3, 3, 0), "dense4", ("dense5_1", "dense5_2")),
    "onet": ((3, 3, 2, 0), "dense5", ("dense6_1", "dense6_2", "dense6_3")),
}
# onnxruntime works on blocks of this many channels, and pools several times slower where the last is not full.
CHANNEL_BLOCK = 16
# The columns of a network's output. Only onet gives landmarks: five x coordinates, then five y coordinates.
LOGIT_COLUMN, OFFSET_COLUMNS, LANDMARK_COLUMNS = 0, slice(1, 5), slice(5, 15)


@lru_cache
def load_network(name: str) -> onnxruntime.InferenceSession:
    """Return the session of "pnet", "rnet" or "onet".

    Its input `photos` is N×H×W×3 uint8. Its output has one row per image, or for pnet one per window: N×H×W×5.
    """
    return create_session(convert_network(name))


def convert_network(name: str) -> Path:
    """Return the path of the network's ONNX file. It is built on first use, so that later runs need not import onnx."""
    model_file = get_model_path(f"mtcnn-{name}-{hash_file(__file__)[:12]}.onnx")
    if not model_file.exists():
        with write_atomically(model_file) as temporary_file:
            temporary_file.write_bytes(_build_onnx_model(name))
    return model_file


def _build_onnx_model(name: str) -> bytes:
    pool_sizes, hidden_layer, _ = NETWORK_LAYERS[name]
    nodes = ["planes = Transpose<perm=[0,3,1,2]>(photos)", "x0 = Cast<to=1>(planes)"]
    for layer, pool_size in enumerate(pool_sizes, 1):
        nodes += [
            f"c{layer} = Conv(x{layer - 1}, conv{layer}_weight, conv{layer}_bias)",
            _build_prelu_nodes(layer, f"c{layer}", f"{'p' if pool_size else 'x'}{layer}"),
        ]
        if pool_size:
            nodes.append(
                f"x{layer} = MaxPool<kernel_shape=[{pool_size},{pool_size}], strides=[2,2], ceil_mode=1>(p{layer})"
            )
    if hidden_layer:
        nodes += [
            f"flat = Flatten(x{len(pool_sizes)})",
            f"dense = Gemm<transB=1>(flat, {hidden_layer}_weight, {hidden_layer}_bias)",
            f"features = PRelu(dense, prelu{len(pool_sizes) + 1}_weight)",
            "answer = Gemm<transB=1>(features, answer_weight, answer_bias)",
        ]
    else:
        nodes += [
            f"maps = Conv(x{len(pool_sizes)}, answer_weight, answer_bias)",
            "answer = Transpose<perm=[0,2,3,1]>(maps)",
        ]
    shape = "?,?" if hidden_layer else "?,?,?,?"
    text = f"{name} (uint8[N,H,W,3] photos) => (float[{shape}] answer) {{ {' '.join(nodes)} }}"
    return build_model(text, _load_weights(name))


def _load_weights(name: str) -> dict[str, np.ndarray]:
    """Return facenet-pytorch's weights, rearranged to compute the same function in fewer operations."""
    source = metadata.distribution("facenet-pytorch").locate_file(f"facenet_pytorch/data/{name}.pt")
    weights = {key.replace(".", "_"): values for key, values in read_tensors(Path(str(source))).items()}
    pool_sizes, hidden_layer, outputs = NETWORK_LAYERS[name]
    # Fold the input scaling, (x − 127.5) / 128, into the first layer.
    weights["conv1_weight"] = weights["conv1_weight"] / 128
    weights["conv1_bias"] = weights["conv1_bias"] - 127.5 * weights["conv1_weight"].sum(axis=(1, 2, 3), dtype=float)
    padding_count = -len(weights["conv1_bias"]) % CHANNEL_BLOCK
    for key, axis in (("conv1_weight", 0), ("conv1_bias", 0), ("prelu1_weight", 0), ("conv2_weight", 1)):
        weights[key] = np.pad(
            weights[key], [(0, padding_count * (dimension == axis)) for dimension in range(weights[key].ndim)]
        )
    for layer in range(1, len(pool_sizes) + 1):
        slope = weights[f"prelu{layer}_weight"] = weights[f"prelu{layer}_weight"][:, None, None]
        weights[f"prelu{layer}_rest"] = 1 - slope
    if hidden_layer:
        # The dense layer was trained on a 3×3 map that is flattened by column, row and channel.
        dense = weights[f"{hidden_layer}_weight"]
        weights[f"{hidden_layer}_weight"] = (
            dense.reshape(len(dense), 3, 3, -1).transpose(0, 3, 2, 1).reshape(dense.shape)
        )
    for part in ("weight", "bias"):
        class_weights, *regression_weights = (weights.pop(f"{output}_{part}") for output in outputs)
        weights[f"answer_{part}"] = np.concatenate([class_weights[1:] - class_weights[:1], *regression_weights])
    return weights


def _build_prelu_nodes(layer: int, source: str, result: str) -> str:
    """Return PReLU as a·x + (1 − a)·relu(x). onnxruntime's PRelu branches on each value, which doubles the run time."""
    return f"""
        {result}_linear = Mul({source}, prelu{layer}_weight)
        {result}_positive = Relu({source})
        {result}_rest = Mul({result}_positive, prelu{layer}_rest)
        {result} = Add({result}_linear, {result}_rest)
    """
