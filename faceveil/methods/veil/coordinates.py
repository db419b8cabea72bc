"""The whitened principal components in which veil works. They depend on no label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faceveil.core.arrays import l2_normalize
from faceveil.core.errors import FaceveilError
from faceveil.methods.veil.moments import decompose_descending

# A component with less than this share of the leading components' variance holds more noise than identity.
MIN_RELATIVE_VARIANCE, LEADING_COUNT = 0.1, 32
# Moments cost the square of the rank, and a projection hardly uses later components.
MAX_RANK = 256
MIN_RANK = 6
# The principal components are estimated from about this many rows, to which each dataset contributes by its size.
MAX_ROW_COUNT = 40_000
BLOCK_ROW_COUNT = 8192


@dataclass(frozen=True)
class Coordinates:
    """values = (l2_normalize(embeddings) - origin) @ axes / std.

    Attributes:
        origin: (D,).
        axes: (D, R), orthonormal columns.
        std: (R,), in descending order.
    """

    origin: np.ndarray
    axes: np.ndarray
    std: np.ndarray

    def whiten(self, embeddings: np.ndarray) -> np.ndarray:
        """Map `embeddings`, (N, D), to values, (N, R)."""
        values = np.empty((len(embeddings), len(self.std)), np.float32)
        for start in range(0, len(embeddings), BLOCK_ROW_COUNT):
            block = slice(start, start + BLOCK_ROW_COUNT)
            values[block] = (l2_normalize(np.asarray(embeddings[block], np.float32)) - self.origin) @ self.axes
        values /= self.std
        return values


def fit_coordinates(datasets: Sequence[np.ndarray]) -> Coordinates:
    """Return the leading principal components of `datasets`, each of shape (N, D), taken together."""
    stride = 1 + sum(map(len, datasets)) // MAX_ROW_COUNT
    sample = np.concatenate([l2_normalize(np.asarray(each[::stride], np.float32)) for each in datasets])
    origin = sample.mean(axis=0, dtype=float).astype(np.float32)
    sample -= origin
    variance, axes = decompose_descending(sample.T @ sample / len(sample))
    rank = min(MAX_RANK, int((variance > MIN_RELATIVE_VARIANCE * variance[:LEADING_COUNT].mean() + 1e-12).sum()))
    if rank < MIN_RANK:
        raise FaceveilError(f"A veil head needs templates that vary in {MIN_RANK} components; these vary in {rank}.")
    return Coordinates(origin, axes[:, :rank].copy(), np.sqrt(variance[:rank]))
