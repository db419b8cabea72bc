"""Reading the heads that Rezgui et al. publish as PyTorch state dictionaries (`*ftn_layers.pth`)."""

from pathlib import Path

import numpy as np

from faceveil.core.errors import FaceveilError, format_truncated_list
from faceveil.io.torch_files import read_tensors

TORCH_SUFFIXES = (".pth", ".pt")
# The ONNX initializer for each tensor of the authors' module: a Sequential of Linear, LeakyReLU and Linear.
INITIALIZER_NAMES = {
    "proj.0.weight": "first",
    "proj.0.bias": "first_bias",
    "proj.2.weight": "second",
    "proj.2.bias": "second_bias",
}
# A state dictionary does not record the activation. The slope is that of the authors' code.
NODES = """
    hidden = Gemm<transB=1>(x, first, first_bias)
    active = LeakyRelu<alpha=0.2>(hidden)
    y = Gemm<transB=1>(active, second, second_bias)
"""


def read_rezgui_graph(path: Path) -> tuple[str, dict[str, np.ndarray], int, int]:
    """Read a head of Rezgui et al. from `path`, without torch and without running any of the file's code.

    Returns:
        The arguments of `Head.from_graph`: the nodes, the weights, the input dimension and the output dimension.

    Raises:
        FaceveilError: If the file holds other tensors than the authors' two layers, or invalid values.
    """
    # DataParallel adds the prefix `module.`, and the authors' loader also accepts a dictionary under `backbone`.
    tensors = {
        name.removeprefix("backbone.").removeprefix("module."): values for name, values in read_tensors(path).items()
    }
    if tensors.keys() != INITIALIZER_NAMES.keys():
        raise FaceveilError(
            f"{path} is not a head of Rezgui et al., whose tensors are {', '.join(INITIALIZER_NAMES)}. It has "
            f"{format_truncated_list(list(tensors)) or 'no tensors'}. Export any other PyTorch head to ONNX."
        )
    weights = {initializer: tensors[name].astype(np.float32) for name, initializer in INITIALIZER_NAMES.items()}
    shapes, dimension = [values.shape for values in weights.values()], weights["first_bias"].size
    if not dimension or shapes != [(dimension, dimension), (dimension,)] * 2:
        raise FaceveilError(f"The two layers in {path} must be D×D with D biases each, and have the shapes {shapes}.")
    if not all(np.isfinite(values).all() for values in weights.values()):
        raise FaceveilError(f"The weights in {path} contain NaN or infinity.")
    return NODES, weights, dimension, dimension
