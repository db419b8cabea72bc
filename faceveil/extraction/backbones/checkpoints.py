"""Converting a PyTorch checkpoint or network to an ONNX backbone, with the preprocessing of its format."""

import logging
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from faceveil.core.errors import FaceveilError, format_truncated_list, log
from faceveil.core.records import Json
from faceveil.extraction.alignment.cropping import CROP_SIZE
from faceveil.extraction.backbones.model_files import SOURCE_HASH_KEY
from faceveil.extraction.backbones.networks import (
    EMBEDDING_DIMENSION,
    STAGE_CHANNELS,
    build_adaface_resnet,
    build_iresnet,
)
from faceveil.io.files import hash_file
from faceveil.io.onnx_models import save_model_with_record
from faceveil.io.torch_files import read_tensors

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class CheckpointFormat:
    """The input size and preprocessing of one project's checkpoints."""

    name: str
    # The settings that differ from a `Backbone`'s defaults.
    preprocessing: Json = field(default_factory=dict)
    side: int = CROP_SIZE
    # The epsilon of batch normalization, which a checkpoint does not store.
    epsilon: float = 1e-5


INSIGHTFACE = CheckpointFormat("InsightFace")
MAGFACE = CheckpointFormat("MagFace", {"channels": "bgr", "mean": 0.0, "deviation": 255.0}, epsilon=2e-5)
ADAFACE = CheckpointFormat("AdaFace", {"channels": "bgr"})
CVLFACE = CheckpointFormat("CVLface")
FACENET = CheckpointFormat("facenet-pytorch", {"crop": "box", "deviation": 128.0}, side=160)

# A weight that only one family of networks has. Whatever precedes it in a name is a wrapper's prefix.
IRESNET_MARKER, ADAFACE_MARKER, FACENET_MARKER = "layer1.0.prelu.weight", "input_layer.0.weight", "last_linear.weight"
# The prefixes under which trainers store the network itself, if a checkpoint also holds a teacher or a moving average.
PREFERRED_PREFIXES = ("state_dict.", "state_dict_backbone.", "model.", "backbone.")
# AdaFace numbers the layers that InsightFace names.
ADAFACE_LAYERS = {
    **{f"input_layer.{index}": name for index, name in enumerate(("conv1", "bn1", "prelu"))},
    **{f"res_layer.{index}": name for index, name in enumerate(("bn1", "conv1", "bn2", "prelu", "conv2", "bn3"))},
    **{f"shortcut_layer.{index}": f"downsample.{index}" for index in (0, 1)},
    **{"output_layer.0": "bn2", "output_layer.3": "fc", "output_layer.4": "features"},
}


def detect_checkpoint_format(weights: Weights, checkpoint: Path) -> tuple[CheckpointFormat, nn.Module, Weights]:
    """Identify a checkpoint's format from the names of its weights.

    Args:
        weights: The checkpoint's tensors by name.
        checkpoint: The file, for error messages.

    Returns:
        The format, an untrained network, and the weights under that network's parameter names.
    """
    prefix, marker = _find_network(weights, checkpoint)
    weights = {name.removeprefix(prefix): values for name, values in weights.items() if name.startswith(prefix)}
    wrappers = prefix.split(".")
    if marker == FACENET_MARKER:
        from facenet_pytorch import InceptionResnetV1  # Slow to import.

        return FACENET, InceptionResnetV1(), weights
    if marker == ADAFACE_MARKER:
        weights = _rename_adaface_weights(weights)
        return CVLFACE if "net" in wrappers else ADAFACE, build_adaface_resnet(*_infer_network_size(weights)), weights
    checkpoint_format = MAGFACE if "features" in wrappers else INSIGHTFACE
    return checkpoint_format, build_iresnet(*_infer_network_size(weights), checkpoint_format.epsilon), weights


def _find_network(weights: Weights, checkpoint: Path) -> tuple[str, str]:
    """Return the name prefix of the checkpoint's face network, and the marker weight that identifies its family."""
    markers = (IRESNET_MARKER, ADAFACE_MARKER, FACENET_MARKER)
    markers_by_prefix = {
        name.removesuffix(marker): marker for name in weights for marker in markers if f".{name}".endswith(f".{marker}")
    }
    if not markers_by_prefix:
        raise FaceveilError(f"{checkpoint} is neither an IResNet nor an InceptionResnetV1. Export it to ONNX first.")
    for preferred_prefix in ("", *PREFERRED_PREFIXES):
        if len(prefixes := [prefix for prefix in markers_by_prefix if prefix.startswith(preferred_prefix)]) == 1:
            return prefixes[0], markers_by_prefix[prefixes[0]]
    raise FaceveilError(
        f"{checkpoint} holds several networks: {format_truncated_list(list(markers_by_prefix))}. Save only one of them."
    )


def _infer_network_size(weights: Weights) -> tuple[list[int], int]:
    """Return the block count of each stage and the embedding dimension. The caller validates every shape."""
    blocks = Counter(name.partition(".")[0] for name in weights if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", name))
    output_weight = weights.get("fc.weight")
    dimension = len(output_weight) if output_weight is not None and output_weight.ndim == 2 else EMBEDDING_DIMENSION
    return [blocks[f"layer{stage + 1}"] for stage in range(len(STAGE_CHANNELS))], dimension


def _rename_adaface_weights(weights: Weights) -> Weights:
    """Return AdaFace's weights under InsightFace's names. Channel counts assign the blocks of `body` to stages."""
    blocks: dict[str, str] = {}
    for stage, channels in enumerate(STAGE_CHANNELS, 1):
        numbers = [
            int(match[1])
            for name, values in weights.items()
            if (match := re.fullmatch(r"body\.(\d+)\.res_layer\.3\.weight", name)) and values.shape == (channels,)
        ]
        blocks |= {f"body.{number}.": f"layer{stage}.{index}." for index, number in enumerate(sorted(numbers))}

    def rename_weight(name: str) -> str:
        name = re.sub(r"^body\.\d+\.", lambda match: blocks.get(match[0], match[0]), name)
        return re.sub(r"[a-z]+_layer\.\d+", lambda match: ADAFACE_LAYERS.get(match[0], match[0]), name)

    return {rename_weight(name): values for name, values in weights.items()}


def export_checkpoint(checkpoint: Path, output_file: Path) -> None:
    """Write `checkpoint` to `output_file` as an ONNX model that records its preprocessing and the checkpoint's hash."""
    checkpoint_format, network, weights = detect_checkpoint_format(_load_weights(checkpoint), checkpoint)
    expected = network.state_dict()
    names = {key for key in (*expected, *weights) if not key.endswith("num_batches_tracked") and "logits" not in key}
    if mismatched_names := sorted(
        name
        for name in names
        if name not in weights or name not in expected or weights[name].shape != expected[name].shape
    ):
        raise FaceveilError(
            f"{checkpoint} is an unsupported variant, with different weights in "
            f"{format_truncated_list(mismatched_names, 3)}. Export it to ONNX first."
        )
    log.info(f"Exporting {checkpoint} to ONNX, once. It has the format and preprocessing of {checkpoint_format.name}.")
    network.load_state_dict(weights, strict=False)
    record = {SOURCE_HASH_KEY: hash_file(checkpoint), "preprocessing": checkpoint_format.preprocessing}
    export_backbone(network, output_file, checkpoint_format.side, record)


def _load_weights(checkpoint: Path) -> Weights:
    if checkpoint.suffix.lower() == ".safetensors":
        try:
            return safetensors.torch.load_file(checkpoint)
        except safetensors.SafetensorError as error:
            raise FaceveilError(f"{checkpoint} is damaged, or is not a safetensors file: {error}") from None
    if not (tensors := read_tensors(checkpoint)):
        raise FaceveilError(
            f"{checkpoint} holds no plain weights, and loading the rest would run code. Save its `state_dict()` alone."
        )
    return {name: torch.tensor(values) for name, values in tensors.items()}


def export_backbone(network: nn.Module, output_file: Path, side: int = CROP_SIZE, record: Json | None = None) -> None:
    """Write `network` to `output_file` as ONNX, with an N×3×`side`×`side` input and the metadata `record`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        model = torch.onnx.export(
            network.eval().to("cpu", memory_format=torch.contiguous_format),
            (torch.zeros(2, 3, side, side),),
            input_names=["crops"],
            output_names=["embeddings"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        ).model_proto
    # The exporter notes each node's stack trace, with this machine's paths.
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        part.ClearField("metadata_props")
    save_model_with_record(model, record or {}, output_file)
