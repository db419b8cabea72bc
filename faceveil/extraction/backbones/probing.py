"""Detecting a model's fixed batch size and input scaling by test runs, where its declared input does not give them."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import onnx

from faceveil.core.records import Json
from faceveil.io.onnx_models import create_session

RAW_PIXEL_SCALING: Json = {"mean": 0.0, "deviation": 1.0}
UNIT_RANGE_SCALING: Json = {"mean": 0.0, "deviation": 255.0}
# Whatever a graph does to its input before one of these is its own preprocessing.
LEARNED_LAYERS = {"Conv", "ConvInteger", "QLinearConv", "Gemm", "MatMul"}
# Only pixels of 0 to 255 are divided by so much, or centred on so high a value. The usual divisors are 57 to 255.
MIN_RAW_DIVISOR = MIN_RAW_MEAN = 16
# The usual means of pixels from 0 to 1 are 0.4 to 0.5.
UNIT_MEAN_RANGE = (0.3, 0.7)
# The sizes of the example batches that exporters hard-code.
COMMON_BATCH_SIZES = (1, 2, 3, 4, 8, 10, 16, 32, 64)
# Relative to an embedding's largest entry. It is above float16's rounding error, and far below the effect of mixing two
# samples.
RELATIVE_TOLERANCE = 0.01


def detect_fixed_batch_size(
    run_inference: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], dtype: type
) -> int | None:
    """Return the batch size that a Reshape node hard-codes in a model with a dynamic batch axis, or None.

    Args:
        run_inference: A function from an input batch to the model's output.
        shape: The shape of one input image.
        dtype: The input's element type.
    """
    rng = np.random.default_rng(0)

    def try_inference(batch: np.ndarray) -> np.ndarray | None:
        with suppress(Exception):  # onnxruntime's errors share no other base.
            return run_inference(batch.astype(dtype)).reshape(len(batch), -1)
        return None

    for batch_size in COMMON_BATCH_SIZES:
        if (expected := try_inference(batch := rng.integers(2, size=(batch_size, *shape)))) is not None:
            # A wrong Reshape need not fail: it may mix the samples of a batch. An extra sample of large values reveals
            # that.
            extended = try_inference(np.concatenate([batch, 255 * batch[:1]]))
            if extended is None or extended[:batch_size].shape != expected.shape:
                return batch_size
            return (
                None
                if np.allclose(extended[:batch_size], expected, 0, RELATIVE_TOLERANCE * np.abs(expected).max())
                else batch_size
            )
    return None


def detect_input_scaling(model: onnx.ModelProto, input_name: str, shape: tuple[int, ...], dtype: type) -> Json:
    """Return `mean` and `deviation` for a graph that normalizes its own input, and an empty dict for any other.

    Args:
        model: The ONNX model.
        input_name: The name of its input.
        shape: The shape of an input batch.
        dtype: The input's element type.
    """
    if dtype == np.uint8:
        return RAW_PIXEL_SCALING
    if (subgraph := _extract_preprocessing_graph(model, input_name)) is None:
        return {}
    try:
        session = create_session(subgraph.SerializeToString(), optimised=False)
        output_at_zero, output_at_one = (
            float(np.median(session.run(None, {input_name: np.full(shape, pixel_value, dtype)})[0]))
            for pixel_value in (0, 1)
        )
    except Exception:  # The whole model then fails as well, and that is reported.
        return {}
    if (
        not output_at_one > output_at_zero
    ):  # As when each photo is standardised by its own statistics, and any scaling will do.
        return {}
    divisor, mean = 1 / (output_at_one - output_at_zero), -output_at_zero / (output_at_one - output_at_zero)
    if divisor > MIN_RAW_DIVISOR or mean > MIN_RAW_MEAN:
        return RAW_PIXEL_SCALING
    return UNIT_RANGE_SCALING if UNIT_MEAN_RANGE[0] < mean < UNIT_MEAN_RANGE[1] else {}


def _extract_preprocessing_graph(model: onnx.ModelProto, input_name: str) -> onnx.ModelProto | None:
    """Return the subgraph from the input `input_name` to the first learned layer, or None if it has no nodes."""
    reachable_names, graph = {input_name}, model.graph
    for node in graph.node:
        if reachable_inputs := [value for value in node.input if value in reachable_names]:
            if node.op_type in LEARNED_LAYERS:
                break
            reachable_names.update(node.output)
    else:
        return None
    required_names, nodes = {reachable_inputs[0]}, []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            nodes.append(node)
            required_names.update(node.input)
    if not nodes:
        return None
    inputs, weights = (
        [entry for entry in part if entry.name in required_names] for part in (graph.input, graph.initializer)
    )
    subgraph = onnx.helper.make_graph(
        nodes[::-1], "stem", inputs, [onnx.ValueInfoProto(name=reachable_inputs[0])], weights
    )
    return onnx.helper.make_model(
        subgraph, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )
