"""Running an ONNX graph through torch, on any device."""

import threading
from functools import partial

import onnx
import torch
from torch import Tensor

from faceveil.core.errors import FaceveilError, format_truncated_list
from faceveil.io.torch_operators import OPERATORS

# cuDNN's flags are process-wide, and each graph in progress would take its own share of a GPU's memory.
_run_lock = threading.Lock()


class TorchGraph:
    """An ONNX model with one input, interpreted by torch.

    Floating-point constants are on the device. Integer constants, which are shapes and indices, stay on the CPU, so
    that reading them does not wait for the device.
    """

    def __init__(self, model: onnx.ModelProto, device: str, output_name: str | None = None) -> None:
        """Convert the nodes on which the output `output_name` depends. The default is the first output.

        Raises:
            FaceveilError: If one of those nodes has an operator that is not in OPERATORS, or has several outputs.
        """
        graph, self._device = model.graph, torch.device(device)
        self._output_name = output_name or graph.output[0].name
        self._constants = {tensor.name: self._convert_tensor(tensor) for tensor in graph.initializer}
        (self._input_name,) = {value.name for value in graph.input} - set(self._constants)
        self._steps, required_names, unsupported = [], {self._output_name}, set()
        opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        for node in reversed(graph.node):
            if required_names.isdisjoint(node.output):
                continue
            attributes = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
            if node.op_type == "Constant" and "value" in attributes:
                self._constants[node.output[0]] = self._convert_tensor(attributes["value"])
            elif node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx") or len(node.output) > 1:
                unsupported.add(node.op_type)
            elif node.op_type == "Softmax" and opset < 13:  # It flattens its input before that opset.
                unsupported.add(f"Softmax of opset {opset}")
            else:
                # This node is the last to read the values that no later node requires.
                expired_names = set(node.input) - required_names - {""}
                operator = partial(OPERATORS[node.op_type], **attributes)
                self._steps.append((operator, tuple(node.input), node.output[0], expired_names))
                required_names.update(filter(None, node.input))
        self._steps.reverse()
        if unsupported:
            raise FaceveilError(f"The torch engine lacks the operators {format_truncated_list(sorted(unsupported))}.")

    def _convert_tensor(self, tensor: onnx.TensorProto) -> Tensor:
        values = torch.tensor(onnx.numpy_helper.to_array(tensor))
        return values.to(self._device) if values.is_floating_point() else values

    def run(self, batch: Tensor, float16: bool = False) -> Tensor:
        """Return the output for the input `batch`. With `float16`, convolutions and matrix products use that type."""
        values = self._constants | {self._input_name: batch.to(self._device), "": None}
        with (
            _run_lock,
            torch.no_grad(),
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
            torch.autocast(self._device.type, torch.float16, enabled=float16),
        ):
            for operator, input_names, output_name, expired_names in self._steps:
                values[output_name] = operator(*(values[name] for name in input_names))
                for name in expired_names:
                    del values[name]
        return values[self._output_name]
