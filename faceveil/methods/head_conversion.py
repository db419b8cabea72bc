"""A torch module or a Python function as a head that can be audited."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import RLock
from typing import Any

import numpy as np

from faceveil.core.arrays import validate_embeddings
from faceveil.core.errors import FaceveilError
from faceveil.core.records import PathLike
from faceveil.methods.head import Head
from faceveil.methods.keys import compute_content_id
from faceveil.methods.record import HeadRecord

# `Head.transform` processes blocks in several threads, and a user's function need not be thread-safe.
_CALL_LOCK = RLock()


@dataclass(frozen=True, kw_only=True)
class FunctionHead(Head):
    """A head that calls `function` on float32 arrays of shape (N, D), instead of an ONNX model. `model` is empty."""

    function: Callable[[np.ndarray], Any] = field(repr=False)
    dimensions: tuple[int, int]

    def __reduce__(self) -> tuple[Any, tuple[bytes, HeadRecord]]:
        return partial(FunctionHead, function=self.function, dimensions=self.dimensions), (self.model, self.record)

    @property
    def width(self) -> int:
        """The input dimension D."""
        return self.dimensions[0]

    @property
    def output_width(self) -> int:
        """The output dimension E."""
        return self.dimensions[1]

    def transform_block(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the validated result of `function` for `embeddings`."""
        protected = _call_function(self.function, embeddings)
        if protected.shape[1] != self.output_width:
            raise FaceveilError(
                f"The head's output dimension must be fixed, and was {self.output_width} and {protected.shape[1]}."
            )
        return protected

    def save(self, path: PathLike, force: bool = False) -> None:
        """Raise FaceveilError, because a head's file never holds Python code."""
        raise FaceveilError("A head that is a Python function or module cannot be saved. Export it to ONNX.")


def convert_to_head(model: Callable[..., Any], examples: np.ndarray) -> Head:
    """Return a head that calls `model` on templates as they are stored, without normalizing them.

    Args:
        model: A function from a numpy array (N, D) to an array (N, E), or a torch module. A copy of the module runs
            on the CPU in evaluation mode.
        examples: Shape (N, D). A few templates, on which `model` is validated.

    Raises:
        FaceveilError: If `model` fails, or does not return one finite row for each template.
    """
    function = _wrap_module(model) if hasattr(model, "state_dict") else model
    protected = _call_function(function, examples)
    record = HeadRecord(id=compute_content_id(protected.tobytes()))
    return FunctionHead(b"", record, function=function, dimensions=(examples.shape[1], protected.shape[1]))


def _wrap_module(module: Any) -> Callable[[np.ndarray], Any]:
    import torch  # Slow to import, and a plain function does not need it.

    module = copy.deepcopy(module).eval().to("cpu", torch.float32)
    return torch.no_grad()(lambda embeddings: module(torch.from_numpy(embeddings)))


def _call_function(function: Callable[[np.ndarray], Any], embeddings: np.ndarray) -> np.ndarray:
    try:
        with _CALL_LOCK:
            # Both arrays are copied, since the function may modify its argument or reuse its result.
            protected = np.asarray(function(np.array(embeddings, np.float32))).copy()
    except Exception as error:
        raise FaceveilError(
            f"The head failed on templates of shape {embeddings.shape}: {type(error).__name__}: {error}"
        ) from error
    if protected.ndim != 2 or len(protected) != len(embeddings):
        raise FaceveilError(
            f"A head must map N×D templates to N×E, and this one maps {embeddings.shape} to {protected.shape}."
        )
    try:
        return validate_embeddings(protected).astype(np.float32, copy=False)
    except FaceveilError as error:
        raise FaceveilError(f"The head's output is invalid. {error}") from None
