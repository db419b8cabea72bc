"""The ONNX operators of face-recognition networks, as torch functions.

Each takes a node's inputs as positional arguments, and its attributes as keywords with ONNX's names. An attribute that
is not implemented therefore raises TypeError.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

# ONNX gives these as attributes in early opsets, and as inputs in later ones.
Integers: TypeAlias = Tensor | Sequence[int]


def _to_list(values: Integers) -> list[int]:
    return values.reshape(-1).tolist() if isinstance(values, Tensor) else list(values)


def _get_padding(pads: Sequence[int], auto_pad: bytes) -> Sequence[int]:
    if auto_pad not in (b"NOTSET", b"VALID") or pads[:2] != pads[2:]:
        raise NotImplementedError(f"Padding must be explicit and symmetric, but {auto_pad=} and {pads=}.")
    return pads[:2]


def _apply_convolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    auto_pad: bytes = b"NOTSET",
    kernel_shape: Sequence[int] = (),
) -> Tensor:
    return functional.conv2d(data, weight, bias, strides, _get_padding(pads, auto_pad), dilations, group)


def _apply_pooling(
    is_maximum: bool,
    data: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    auto_pad: bytes = b"NOTSET",
    storage_order: int = 0,
) -> Tensor:
    padding = _get_padding(pads, auto_pad)
    if is_maximum:
        return functional.max_pool2d(data, kernel_shape, strides, padding, dilations, bool(ceil_mode))
    if max(dilations) > 1:
        raise NotImplementedError(f"AveragePool must not be dilated, but {dilations=}.")
    return functional.avg_pool2d(data, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))


def _multiply_matrices(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = left.T if transA else left, right.T if transB else right
    return alpha * (left @ right) if bias is None else torch.addmm(bias, left, right, beta=beta, alpha=alpha)


def _apply_prelu(data: Tensor, slope: Tensor) -> Tensor:
    if slope.ndim >= data.ndim - 1 > 0 and slope.shape[1 - data.ndim] == slope.numel():  # One slope per channel.
        return functional.prelu(data, slope.reshape(-1))
    return torch.where(data < 0, data * slope, data)


def _normalize_batch(
    data: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.batch_norm(data, mean, variance, scale, bias, eps=epsilon)


def _normalize_layer(
    data: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.layer_norm(data, data.shape[axis:], scale, bias, epsilon)


def _reduce_axes(
    function: Callable[..., Tensor], data: Tensor, axes: Integers | None = None, *, keepdims: int = 1, **options: int
) -> Tensor:
    dimensions = [] if axes is None else _to_list(axes)
    if not dimensions and options.get("noop_with_empty_axes"):
        return data
    return function(data, dim=dimensions or list(range(data.ndim)), keepdim=bool(keepdims))


def _reshape_tensor(data: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return data.reshape([size if size or allowzero else data.shape[axis] for axis, size in enumerate(_to_list(shape))])


def _slice_tensor(
    data: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    slices, count = [slice(None)] * data.ndim, len(starts)
    for start, end, axis, step in zip(
        _to_list(starts),
        _to_list(ends),
        range(count) if axes is None else _to_list(axes),
        [1] * count if steps is None else _to_list(steps),
        strict=True,
    ):
        slices[axis] = slice(*slice(start, end, step).indices(data.shape[axis]))
    return data[tuple(slices)]


def _insert_axes(data: Tensor, axes: Integers) -> Tensor:
    for axis in sorted(axis % (data.ndim + len(axes)) for axis in _to_list(axes)):
        data = data.unsqueeze(axis)
    return data


def _cast_tensor(data: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    return data.to(torch.from_numpy(np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(to))).dtype)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "AveragePool": partial(_apply_pooling, False),
    "BatchNormalization": _normalize_batch,
    "Cast": _cast_tensor,
    "Clip": lambda data, min=None, max=None: data.clamp(min, max),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _apply_convolution,
    "Div": lambda left, right: torch.div(left, right, rounding_mode=None if left.is_floating_point() else "trunc"),
    "Erf": torch.erf,
    "Expand": lambda data, shape: data.expand(np.broadcast_shapes(data.shape, _to_list(shape))),
    "Flatten": lambda data, axis=1: data.reshape(math.prod(data.shape[:axis]), -1),
    "Gather": lambda data, indices, axis=0: data[(slice(None),) * (axis % data.ndim) + (indices,)],
    "Gelu": lambda data, approximate=b"none": functional.gelu(data, approximate=approximate.decode()),
    "Gemm": _multiply_matrices,
    "GlobalAveragePool": lambda data: data.mean(list(range(2, data.ndim)), keepdim=True),
    "Identity": lambda data: data,
    "LayerNormalization": _normalize_layer,
    "LeakyRelu": lambda data, alpha=0.01: functional.leaky_relu(data, alpha),
    "MatMul": torch.matmul,
    "MaxPool": partial(_apply_pooling, True),
    "Mul": torch.mul,
    "PRelu": _apply_prelu,
    "Pow": torch.pow,
    "ReduceL2": partial(_reduce_axes, torch.linalg.vector_norm),
    "ReduceMean": partial(_reduce_axes, torch.mean),
    "ReduceSum": partial(_reduce_axes, torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape_tensor,
    "Shape": lambda data, start=0, end=None: torch.tensor(data.shape[start:end]),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice_tensor,
    "Softmax": lambda data, axis=-1: data.softmax(axis),
    "Sqrt": torch.sqrt,
    "Squeeze": lambda data, axes=None: data.squeeze() if axes is None else data.squeeze(_to_list(axes)),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda data, perm=None: data.permute(perm or list(reversed(range(data.ndim)))),
    "Unsqueeze": _insert_axes,
}
