"""Validation of the arrays that the public metrics accept."""

import numpy as np
from numpy.typing import ArrayLike

from faceveil.core.errors import FaceveilError


def validate_vector(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as a float64 vector, or raise a `FaceveilError` that names the parameter `name`."""
    try:
        vector = np.asarray(values)
    except ValueError as error:
        raise FaceveilError(f"{name} must be a one-dimensional array of numbers: {error}") from error
    if vector.ndim != 1 or vector.dtype.kind not in "biuf":
        raise FaceveilError(
            f"{name} must be a one-dimensional array of numbers, not {vector.dtype} of shape {vector.shape}."
        )
    if invalid_count := np.count_nonzero(~np.isfinite(vector)):
        raise FaceveilError(f"{name} must be finite, but {invalid_count:,} of its values are NaN or infinite.")
    return vector.astype(float, copy=False)
