"""Cells of auxiliary subjects, one for each combination of source and labels, and their denoised moments."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import helmert

from faceveil.attacks.moments import compute_sample_weights, compute_scatter
from faceveil.core.attributes import UNKNOWN_CODE
from faceveil.core.sampling import assign_folds
from faceveil.methods.veil.moments import decompose_descending, remove_trace
from faceveil.methods.veil.subjects import count_subjects

# A smaller cell is merged into a coarser one. The share bounds the number of cells, and so the memory.
MIN_CELL_SUBJECT_COUNT, MIN_CELL_SHARE = 8, 1 / 400
NO_CELL = -1
# Later modes are below the estimation noise even with 70,000 subjects.
MAX_MODE_COUNT = 48
# A mode with less than this share of the first mode's signal variance is rounding error or noise.
MIN_RELATIVE_SIGNAL = 1e-3


@dataclass(frozen=True)
class Cells:
    """A partition of N rows into C cells.

    Attributes:
        indices: (N,) each row's cell, or NO_CELL.
        rows: For each cell, its row indices.
        halves: (N,) 0 or 1. Each half of a cell has different subjects.
        weights: (N,) each row's weight. The weights of each half of a cell sum to 1/2.
        shares: (C,) each cell's share of the subjects.
        sources: (C,) each cell's source.
    """

    indices: np.ndarray
    rows: list[np.ndarray]
    halves: np.ndarray
    weights: np.ndarray
    shares: np.ndarray
    sources: np.ndarray

    def compute_half_moments(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the means, (2, C, R), and the traceless second moments, (2, C, R, R), of each half of each cell."""
        means = np.empty((2, len(self.rows), values.shape[1]), np.float32)
        scatters = np.empty((*means.shape, values.shape[1]), np.float32)
        for cell, cell_rows in enumerate(self.rows):
            for half in (0, 1):
                rows = cell_rows[self.halves[cell_rows] == half]
                means[half, cell] = 2 * self.weights[rows] @ values[rows]
                scatters[half, cell] = remove_trace(compute_scatter(values[rows], 2 * self.weights[rows]))
        return means, scatters

    def get_cell_contrasts(self) -> np.ndarray:
        """Return (C, C) weights for each cell's difference from its source's mean, times the root of its share."""
        source_shares = np.equal.outer(self.sources, self.sources) * self.shares
        centring = np.eye(len(self.shares)) - source_shares / source_shares.sum(axis=1, keepdims=True)
        return (np.sqrt(self.shares)[:, None] * centring).astype(np.float32)

    def compute_class_contrasts(self, labels: np.ndarray) -> np.ndarray:
        """Return (J, C) weights for the differences between the classes of `labels`, (N,), within each source.

        A source with K classes gives K - 1 rows. Sources need not share their classes.
        """
        known = (labels != UNKNOWN_CODE) & (self.indices != NO_CELL)
        table = np.zeros((labels.max() + 1, len(self.shares)))
        np.add.at(table, (labels[known], self.indices[known]), self.weights[known] * self.shares[self.indices[known]])
        contrasts = [np.zeros((0, len(self.shares)))]
        for source in np.unique(self.sources):
            classes = table * (self.sources == source)
            classes = classes[classes.sum(axis=1) > MIN_CELL_SHARE]
            if len(classes) > 1:
                contrasts.append(np.sqrt(2) * helmert(len(classes)) @ (classes / classes.sum(axis=1, keepdims=True)))
        return np.concatenate(contrasts).astype(np.float32)


def assign_cells(subjects: np.ndarray, sources: np.ndarray, labels: Sequence[np.ndarray]) -> Cells:
    """Partition the rows by source and `labels`. A cell that is too small drops its last labels until it is not.

    All arrays have shape (N,).
    """
    min_count = max(MIN_CELL_SUBJECT_COUNT, MIN_CELL_SHARE * count_subjects(subjects))
    keys = [np.unique(sources, return_inverse=True)[1]]
    for column in labels:
        keys.append(np.unique(keys[-1] * (column.max() + 2) + column + 1, return_inverse=True)[1])
    indices = np.full(len(subjects), NO_CELL)
    cell_rows: list[np.ndarray] = []
    for key in reversed(keys):
        for value in np.flatnonzero(np.bincount(key[indices == NO_CELL]) >= min_count):
            rows = np.flatnonzero((key == value) & (indices == NO_CELL))
            if count_subjects(subjects[rows]) >= min_count:
                indices[rows] = len(cell_rows)
                cell_rows.append(rows)
    halves, weights = np.zeros(len(subjects), int), np.zeros(len(subjects), np.float32)
    for rows in cell_rows:
        halves[rows] = assign_folds(subjects[rows], indices[rows], 2, 0)
        for half_rows in (rows[halves[rows] == half] for half in (0, 1)):
            weights[half_rows] = compute_sample_weights(subjects[half_rows]) / 2
    counts = np.array([count_subjects(subjects[rows]) for rows in cell_rows])
    first_rows = [rows[0] for rows in cell_rows]
    return Cells(indices, cell_rows, halves, weights, counts / max(1, counts.sum()), sources[first_rows])


@dataclass(frozen=True)
class CellModes:
    """One moment of C cells, split into signal and noise. The moment has shape (R,) or (R, R), written `...`.

    Attributes:
        signal: (C, ...) each cell's denoised moment.
        noise: (C, ...) the sample's moment less `signal`.
        modes: (K, ...) the principal components of `signal` across cells, the largest first.
        mode_weights: (K, C) the weight of each cell's sample moment in each mode.
    """

    signal: np.ndarray
    noise: np.ndarray
    modes: np.ndarray
    mode_weights: np.ndarray


def denoise_cell_moments(half_moments: np.ndarray, shares: np.ndarray) -> CellModes:
    """Apply a Wiener filter across cells to `half_moments`, (2, C, ...).

    The two halves' errors are independent, so their cross-product estimates the signal's covariance between cells,
    and their difference estimates the noise variance of each cell.
    """
    halves, root_shares = half_moments.reshape(2, len(shares), -1), np.sqrt(shares)
    centring = (root_shares[:, None] * (np.eye(len(shares)) - shares)).astype(np.float32)
    sample = halves.mean(axis=0)
    cross_product = (centring @ (halves[0] @ halves[1].T) @ centring.T).astype(float)
    variance, axes = decompose_descending((cross_product + cross_product.T) / 2)
    signal_covariance = (axes * variance.clip(0)) @ axes.T
    noise_variance = shares * np.square(halves[0] - sample).sum(axis=1) + 1e-12
    weights = signal_covariance @ np.linalg.solve(signal_covariance + np.diag(noise_variance), centring)
    mode_count = min(MAX_MODE_COUNT, int((variance > MIN_RELATIVE_SIGNAL * variance[0] + 1e-9).sum()))
    mode_weights = (axes[:, :mode_count].T @ weights).astype(np.float32)
    signal = (shares + weights / root_shares[:, None]).astype(np.float32) @ sample
    shape = half_moments.shape[2:]
    return CellModes(
        signal.reshape(-1, *shape),
        (sample - signal).reshape(-1, *shape),
        (mode_weights @ sample).reshape(-1, *shape),
        mode_weights,
    )
