"""The gates: a few quadratic forms of a template, which estimate how its cell's covariance differs from the rest."""

from dataclasses import dataclass

import numpy as np

from faceveil.attacks.features import project_to_sphere
from faceveil.methods.veil.cells import CellModes, Cells
from faceveil.methods.veil.moments import decompose_descending
from faceveil.methods.veil.subjects import list_mated_pairs

# Protecting a template costs GATE_COUNT * (GATE_RANK**2 + dimension**2) multiplications. The leading 96 of 256
# components of the modes hold two thirds of their energy.
GATE_COUNT, GATE_RANK = 20, 96
# Gates saturate at this many standard deviations, so that an outlier's correction stays small.
SATURATION = 2.0
BLOCK_ROW_COUNT = 512


@dataclass(frozen=True)
class Gates:
    """gate[k] = tanh(q @ forms[k] @ q + offset[k]), with q = values @ axes.

    Attributes:
        axes: (R, Q).
        forms: (K, Q, Q).
        offset: (K,).
    """

    axes: np.ndarray
    forms: np.ndarray
    offset: np.ndarray

    def evaluate(self, values: np.ndarray) -> np.ndarray:
        """Map `values`, (N, R), to gates, (N, K)."""
        return np.tanh(evaluate_quadratic_forms(values @ self.axes, self.forms) + self.offset)


def evaluate_quadratic_forms(values: np.ndarray, forms: np.ndarray) -> np.ndarray:
    """Return values[n] @ forms[k] @ values[n], (N, K), for `values`, (N, Q), and `forms`, (K, Q, Q)."""
    stacked, result = np.hstack(list(forms)), np.empty((len(values), len(forms)), np.float32)
    for start in range(0, len(values), BLOCK_ROW_COUNT):
        block = values[start : start + BLOCK_ROW_COUNT]
        products = (block @ stacked).reshape(len(block), len(forms), -1)
        result[start : start + len(block)] = (products @ block[:, :, None])[..., 0]
    return result


def fit_gates(
    values: np.ndarray, subjects: np.ndarray, cells: Cells, covariances: CellModes
) -> tuple[Gates, np.ndarray]:
    """Return the gates of the leading covariance modes, and their leave-one-subject-out values, (N, K).

    A mode is a weighted sum of the rows' outer products, so a subject's own terms can be subtracted exactly. With
    them, the gates would separate the cells better on `values`, (N, R), than on any other subjects.
    """
    modes = covariances.modes[:GATE_COUNT]
    axes = decompose_descending((modes @ modes).sum(axis=0))[1][:, :GATE_RANK]
    forms, projected, sphered = axes.T @ modes @ axes, values @ axes, project_to_sphere(values) @ axes
    row_weights = cells.weights[:, None] * covariances.mode_weights[: len(modes)].T[cells.indices]
    scores = evaluate_quadratic_forms(projected, forms)
    first, second = list_mated_pairs(subjects)
    every_row = np.arange(len(values))
    for rows, partners in ((every_row, every_row), (first, second), (second, first)):
        own_terms = np.square(np.einsum("ij,ij->i", projected[rows], sphered[partners]))
        own_terms -= np.square(projected[rows]).sum(axis=1)  # The modes are traceless.
        np.subtract.at(scores, rows, own_terms[:, None] * row_weights[partners])
    mean, scale = scores.mean(axis=0), SATURATION * scores.std(axis=0) + np.float32(1e-20)
    return Gates(axes, forms / scale[:, None, None], -mean / scale), np.tanh((scores - mean) / scale)
