"""Reading the input, outputs, preprocessing and files of an ONNX backbone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnxruntime

from faceveil.core.errors import FaceveilError
from faceveil.core.records import Json, Provenance
from faceveil.extraction.alignment.cropping import CROP_SIZE
from faceveil.io.onnx_models import create_session, read_model_record

FLOAT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
INPUT_TYPES = FLOAT_TYPES | {"tensor(uint8)": np.uint8}
PREPROCESSING_FIELDS = {"channels", "mean", "deviation", "crop"}
# What exporters call an embedding, and what they call a classifier's output.
EMBEDDING_NAME_PATTERN = re.compile("emb|feat|templ|descr", re.IGNORECASE)
CLASSIFIER_NAME_PATTERN = re.compile("logit|prob|class|score|softmax", re.IGNORECASE)
EXPORT_ADVICE = "Export it in inference mode, as with `model.eval()` in PyTorch."


@dataclass(frozen=True)
class ModelSignature:
    """The input layout, outputs, default preprocessing and files of an ONNX backbone."""

    fixed_batch_size: int | None
    height: int
    width: int
    channels_first: bool
    input_type: type
    outputs: tuple[str, ...]
    # The outputs that may be the embedding.
    candidate_outputs: tuple[str, ...]
    # The settings that the model calls for, where they differ from a `Backbone`'s defaults.
    preprocessing: Json
    files: tuple[Path, ...]
    # Changes whenever one of the files does.
    file_stamp: tuple[object, ...]
    sha256: str
    # The metadata of a model that faceveil wrote.
    record: Json

    @property
    def fused(self) -> Provenance | None:
        """The provenance of the model's templates if it is fused with a head, and otherwise None."""
        return _parse_fused_provenance(self.record)


def read_model_signature(model: Path) -> ModelSignature:
    """Return the signature of the ONNX file `model`. It is cached until one of the model's files changes.

    Raises:
        FaceveilError: If the file is missing, or is not a model of one batch of colour images in inference mode.
    """
    if not model.is_file():
        raise FaceveilError(f"There is no backbone at {model}.")
    if (signature := _inspect_model(model.resolve())).file_stamp != _compute_file_stamp(signature.files):
        _inspect_model.cache_clear()
    return _inspect_model(model.resolve())


def _compute_file_stamp(files: Sequence[Path]) -> tuple[object, ...]:
    # A copy may keep its source's mtime, but not its ctime.
    file_stats = (file.stat() for file in files if file.exists())
    return tuple((file_stat.st_mtime_ns, file_stat.st_ctime_ns, file_stat.st_size) for file_stat in file_stats)


@lru_cache(maxsize=16)
def _inspect_model(path: Path) -> ModelSignature:
    # These modules import onnx, which is slow.
    from faceveil.extraction.backbones.model_files import hash_model, load_model_with_weights
    from faceveil.extraction.backbones.probing import detect_fixed_batch_size, detect_input_scaling

    try:
        model, files = load_model_with_weights(path)
        file_stamp, session = _compute_file_stamp(files), create_session(path, optimised=False)
    except Exception as error:  # These libraries' errors share no other base.
        raise FaceveilError(f"{path} is not an ONNX model that onnxruntime can run: {error}") from None
    inputs = session.get_inputs()
    shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape] if inputs else []
    if len(inputs) != 1 or len(shape) != 4 or 3 not in (shape[1], shape[3]) or inputs[0].type not in INPUT_TYPES:
        input_description = ", ".join(f"{model_input.type} {model_input.shape}" for model_input in inputs)
        raise FaceveilError(
            f"{path} takes {input_description}. A backbone takes one batch of colour images, as floats or bytes."
        )
    input_name, dtype, batch_size, channels_first = inputs[0].name, INPUT_TYPES[inputs[0].type], shape[0], shape[1] == 3
    height, width = (size or CROP_SIZE for size in (shape[2:] if channels_first else shape[1:3]))
    image_shape = (3, height, width) if channels_first else (height, width, 3)
    candidate_outputs, record = _find_candidate_outputs(session), read_model_record(session, path)
    # At batch size 1, no trial run would reveal the batch statistics. Only training mode has several outputs.
    if any(node.op_type == "BatchNormalization" and len(node.output) > 1 for node in model.graph.node):
        raise FaceveilError(
            f"The embeddings of {path} depend on the other images of the batch: it has batch normalization in "
            f"training mode. {EXPORT_ADVICE}"
        )
    operators = {node.op_type for node in model.graph.node}
    if not batch_size and "DynamicQuantizeLinear" in operators:
        batch_size = 1  # Dynamic quantization computes one scale for the whole batch.
    if not batch_size and "Reshape" in operators:
        batch_size = detect_fixed_batch_size(
            lambda crops: session.run(candidate_outputs[:1], {input_name: crops})[0], image_shape, dtype
        )
    if (fused := _parse_fused_provenance(record)) and fused.backbone:
        preprocessing = fused.backbone.model_dump(include=PREPROCESSING_FIELDS)
    else:
        preprocessing = record.get("preprocessing") or detect_input_scaling(
            model, input_name, (batch_size or 1, *image_shape), dtype
        )
    return ModelSignature(
        fixed_batch_size=batch_size,
        height=height,
        width=width,
        channels_first=channels_first,
        input_type=dtype,
        outputs=tuple(output.name for output in session.get_outputs()),
        candidate_outputs=candidate_outputs,
        preprocessing=preprocessing,
        files=files,
        file_stamp=file_stamp,
        sha256=hash_model(files, record),
        record=record,
    )


def _parse_fused_provenance(record: Json) -> Provenance | None:
    return Provenance.model_validate(record) if "protection" in record else None


def _find_candidate_outputs(session: onnxruntime.InferenceSession) -> tuple[str, ...]:
    """Return the outputs that may be the embedding. Each predicate filters them, unless it would leave none."""
    outputs = session.get_outputs()
    for predicate in (
        # One vector per image, which excludes a label, a norm and a feature map.
        lambda output: output.type in FLOAT_TYPES and sum(size != 1 for size in output.shape[1:]) == 1,
        lambda output: not CLASSIFIER_NAME_PATTERN.search(output.name),
        lambda output: EMBEDDING_NAME_PATTERN.search(output.name),
    ):
        outputs = list(filter(predicate, outputs)) or outputs
    return tuple(output.name for output in outputs)
