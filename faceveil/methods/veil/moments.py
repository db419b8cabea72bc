"""Weighted first and second moments, in float32."""

import numpy as np

from faceveil.attacks.moments import compute_sample_weights, compute_scatter


def compute_mean_variance(subjects: np.ndarray) -> float:
    """Return the variance of the weighted mean of a component of unit variance, half of it within subjects."""
    weights = compute_sample_weights(subjects)
    return float(weights @ weights + np.square(np.bincount(subjects, weights)).sum()) / 2


def compute_mean_and_covariance(values: np.ndarray, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean, (R,), and the covariance, (R, R), of `values`, (N, R)."""
    weights = compute_sample_weights(subjects)
    mean = weights @ values
    return mean, compute_scatter(values - mean, weights)


def compute_signed_scatter(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the sum of weights[i] * outer(values[i], values[i]), (R, R), for `weights` of either sign."""
    # Two symmetric products take half the time of one general product.
    positive, negative = (compute_scatter(values[rows], np.abs(weights[rows])) for rows in (weights > 0, weights < 0))
    return positive - negative


def compute_within_scatter(values: np.ndarray, subjects: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the within-subject scatter, (R, R), scaled to a mean eigenvalue of 1, and its degrees of freedom.

    Both are zero if no subject has two different samples.
    """
    _, indices, counts = np.unique(subjects, return_inverse=True, return_counts=True)
    rows = counts[indices] > 1
    sums = np.zeros((len(counts), values.shape[1]), np.float32)
    np.add.at(sums, indices[rows], values[rows])
    residuals = values[rows] - sums[indices[rows]] / counts[indices[rows], None].astype(np.float32)
    scatter = residuals.T @ residuals
    # Duplicates differ from their mean by rounding error alone, which must not be scaled up.
    if np.trace(scatter) <= 1e-8 * residuals.size:
        return np.zeros_like(scatter), 0
    return scatter * (len(scatter) / np.trace(scatter)), len(subjects) - len(counts)


def remove_trace(matrices: np.ndarray) -> np.ndarray:
    """Subtract from each of `matrices`, (..., R, R), its multiple of the identity, which normalisation removes."""
    dimension = matrices.shape[-1]
    traces = np.trace(matrices, axis1=-2, axis2=-1)[..., None, None]
    return matrices - traces / dimension * np.eye(dimension, dtype=matrices.dtype)


def decompose_descending(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and the eigenvectors (columns) of a symmetric matrix, the largest first."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvalues[::-1].copy(), eigenvectors[:, ::-1].copy()
