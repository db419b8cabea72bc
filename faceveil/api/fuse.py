"""`faceveil.fuse`: a backbone and its head as one ONNX model."""

from typing import Any

import onnx

from faceveil.core.errors import FaceveilError
from faceveil.core.records import PathLike
from faceveil.core.templates import Templates
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.catalogue import find_backbone
from faceveil.extraction.backbones.engine_selection import generate_probe_crops
from faceveil.extraction.backbones.model_files import load_model_with_weights
from faceveil.extraction.backbones.signature import PREPROCESSING_FIELDS
from faceveil.extraction.backbones.validation import validate_backbone
from faceveil.io.files import check_output_path
from faceveil.io.onnx_models import save_model_with_record
from faceveil.methods.head import INPUT_NAME, Head, load_head


def fuse(
    head: Head | PathLike, backbone: Backbone | PathLike, output: PathLike, *, force: bool = False, **settings: Any
) -> None:
    """Write one ONNX model from face crops to protected templates, so that no unprotected template is exposed.

    Args:
        head: The head, or its ONNX file.
        backbone: The backbone of the head's training templates: an ONNX file, a checkpoint, or a backbone's name.
        output: The ONNX file to write. It takes the same input as the backbone, and records the preprocessing.
        force: Whether to replace an `output` that holds a key.
        **settings: The preprocessing, if the head does not record it: `channels`, `mean`, `deviation`, `crop` and
            `embedding_output`, as for `embed`.

    Raises:
        FaceveilError: If the head was fitted on another backbone, if it needs a random key for each template, or if
            `output` cannot be written.
    """
    model = find_backbone(backbone)
    check_output_path(output, (".onnx",), head, backbone, *model.signature.files, force=force)
    head = load_head(head)
    training_backbone = head.record["backbone"] or {}
    training_preprocessing = {key: training_backbone[key] for key in PREPROCESSING_FIELDS & training_backbone.keys()}
    model = Backbone.parse(model.model_dump() | training_preprocessing | settings)
    validate_backbone(model)
    head.check_input(
        Templates(model.embed(generate_probe_crops(model.crop_geometry.side)), record=model.get_provenance())
    )
    head_model = onnx.load_from_string(head.model)
    if len(head_model.graph.input) > 1:
        raise FaceveilError(
            f"A '{head.record.method}' head needs random keys for each template, so it cannot be fused."
        )
    record = {
        "backbone": training_backbone or model.record.to_json(),
        "protection": head.protection.to_json(),
        "held_out": head.record.held_out and head.record.held_out.to_json(),
        "drawn": head.record.drawn,
    }
    network = _keep_embedding_output(load_model_with_weights(model.model)[0], model.output, head.width)
    save_model_with_record(_chain_models(network, head_model), record, output, force)


def _keep_embedding_output(network: onnx.ModelProto, output_name: str, dimension: int) -> onnx.ModelProto:
    """Make `output_name` the only output, as float32 rows. Any other output could reveal what the head hides."""
    graph, float32 = network.graph, onnx.TensorProto.FLOAT
    graph.initializer.append(onnx.helper.make_tensor("faceveil/shape", onnx.TensorProto.INT64, [2], [-1, dimension]))
    graph.node.append(onnx.helper.make_node("Reshape", [output_name, "faceveil/shape"], ["faceveil/rows"]))
    graph.node.append(onnx.helper.make_node("Cast", ["faceveil/rows"], ["faceveil/embeddings"], to=float32))
    del graph.output[:]
    graph.output.append(onnx.helper.make_tensor_value_info("faceveil/embeddings", float32, ["N", dimension]))
    return network


def _chain_models(network: onnx.ModelProto, head: onnx.ModelProto) -> onnx.ModelProto:
    """Return one model that feeds the output of `network` into `head`, at the newer of their opset versions."""
    network.ir_version = head.ir_version = max(network.ir_version, head.ir_version)
    opset_version = max(_get_opset_version(network), _get_opset_version(head))
    first, second = (
        part
        if _get_opset_version(part) == opset_version
        else onnx.version_converter.convert_version(part, opset_version)
        for part in (network, head)
    )
    del first.metadata_props[:], second.metadata_props[:]
    first = onnx.compose.add_prefix(first, "backbone/", rename_inputs=False)
    second = onnx.compose.add_prefix(second, "head/", rename_outputs=False)
    return onnx.compose.merge_models(first, second, [(first.graph.output[0].name, f"head/{INPUT_NAME}")])


def _get_opset_version(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
