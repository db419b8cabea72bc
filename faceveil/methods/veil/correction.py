"""Conditional whitening: a gated correction that gives every auxiliary cell the moments of its source."""

from dataclasses import dataclass

import numpy as np

from faceveil.attacks.features import project_to_sphere
from faceveil.attacks.moments import compute_scatter
from faceveil.methods.veil.adaptation import StoreModel
from faceveil.methods.veil.auxiliary import AuxiliaryModel
from faceveil.methods.veil.moments import remove_trace

# Weights of the squared residuals, where all cells together weigh 1: of each contrast of the store,
STORE_WEIGHT = 1.0
# and of each auxiliary class contrast of a hidden attribute that the store has no labels for.
CLASS_WEIGHT = 0.4
# The weight of the correction's variance within a cell, which differs between mated samples and so costs accuracy.
RIDGE = 0.7
# The Jacobian ignores terms of second order in the correction, so the Gauss-Newton steps are damped.
STEP_COUNT, DAMPING = 3, 0.9
BLOCK_ROW_COUNT = 512


@dataclass(frozen=True)
class Correction:
    """y = u + sum over k of gate[k] * (u @ matrices[k] + shifts[k]), for gates less their mean in the store.

    Attributes:
        matrices: (K, d, d).
        shifts: (K, d).
    """

    matrices: np.ndarray
    shifts: np.ndarray

    def apply(self, projected: np.ndarray, gate_values: np.ndarray) -> np.ndarray:
        """Map u, (N, d), and its centred gates, (N, K), to y, (N, d)."""
        stacked, result = np.hstack(list(self.matrices)), projected + gate_values @ self.shifts
        for start in range(0, len(projected), BLOCK_ROW_COUNT):
            block = slice(start, start + BLOCK_ROW_COUNT)
            products = (projected[block] @ stacked).reshape(-1, *self.shifts.shape)
            result[block] += (gate_values[block, None] @ products)[:, 0]
        return result


def fit_correction(projection: np.ndarray, store: StoreModel, auxiliary: AuxiliaryModel) -> Correction:
    """Solve for the correction of u = (values - store.mean) @ projection, with `projection` of shape (R, d).

    A cell's moments are matched up to their estimated sampling noise. The store's contrasts enter through their
    first-order model and never through the sample, whose noise would otherwise be written into the head.
    """
    cells, dimension = auxiliary.cells, projection.shape[1]
    projected, gate_values = (auxiliary.values - store.mean) @ projection, auxiliary.gate_values - store.gate_mean
    unlabelled = [each for name, each in auxiliary.class_contrasts.items() if name not in store.attributes]
    contrasts = np.concatenate([cells.get_cell_contrasts(), *(CLASS_WEIGHT**0.5 * each for each in unlabelled)])
    cell_gates = np.array([cells.weights[rows] @ gate_values[rows] for rows in cells.rows])
    store_scale = STORE_WEIGHT**0.5
    jacobian = np.concatenate([contrasts @ cell_gates, store_scale * store.gate_contrasts])
    row_weights = (cells.weights * cells.shares[cells.indices]).astype(np.float32)
    ridge = RIDGE * compute_scatter(gate_values - cell_gates[cells.indices], row_weights)
    hessian = jacobian.T @ jacobian + ridge + 1e-7 * np.eye(len(ridge))
    step_matrix = (DAMPING * np.linalg.solve(hessian, np.hstack([jacobian.T, ridge]))).astype(np.float32)

    mean_noise = auxiliary.means.noise @ projection
    covariance_noise = projection.T @ auxiliary.covariances.noise @ projection
    store_means = store.mean_contrasts @ projection
    store_covariances = projection.T @ store.covariance_contrasts @ projection
    shifts = np.zeros((len(ridge), dimension), np.float32)
    matrices = np.zeros((len(ridge), dimension, dimension), np.float32)
    for step in range(STEP_COUNT):
        output = project_to_sphere(Correction(matrices, shifts).apply(projected, gate_values) if step else projected)
        means = np.array([cells.weights[rows] @ output[rows] for rows in cells.rows]) - mean_noise
        scatters = np.array([compute_scatter(output[rows], cells.weights[rows]) for rows in cells.rows])
        covariances = scatters - covariance_noise - means[:, :, None] * means[:, None]
        mean_residuals = [contrasts @ means, store_scale * (store_means + store.gate_contrasts @ shifts), shifts]
        # A symmetric matrix A changes a covariance by 2A.
        covariance_residuals = [
            np.tensordot(contrasts, covariances, 1) / 2,
            store_scale * (store_covariances / 2 + np.tensordot(store.gate_contrasts, matrices, 1)),
            matrices,
        ]
        shifts = shifts - step_matrix @ np.concatenate(mean_residuals)
        matrices = matrices - remove_trace(np.tensordot(step_matrix, np.concatenate(covariance_residuals), 1))
    return Correction(matrices, shifts)
