"""Reconstruction of unprotected templates from protected ones, with and without the key."""

from collections.abc import Callable

import numpy as np

from faceveil.attacks.features import fit_principal_directions
from faceveil.core.arrays import l2_normalize

# The ridge penalty, as a share of the mean variance of the protected components.
RELATIVE_PENALTY = 1e-3


def fit_reconstruction(protected: np.ndarray, unprotected: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a ridge regression from `protected`, shape (N, E), to the same rows `unprotected`, shape (N, D).

    Returns:
        A function from M×E protected templates to their M×D reconstructions, of unit length.
    """
    inputs, targets = l2_normalize(protected), l2_normalize(unprotected)
    input_mean, target_mean = inputs.mean(axis=0), targets.mean(axis=0)
    inputs = inputs - input_mean
    scatter = (inputs.T @ inputs).astype(np.float64)
    penalty = RELATIVE_PENALTY * scatter.diagonal().mean() + 1e-12
    weights = np.linalg.solve(scatter + penalty * np.eye(len(scatter)), inputs.T @ targets).astype(np.float32)
    return lambda templates: l2_normalize((l2_normalize(templates) - input_mean) @ weights + target_mean)


def estimate_unkeyed_templates(keyed: np.ndarray, auxiliary: np.ndarray) -> np.ndarray:
    """Estimate templates as they were before their key, by aligning their principal axes with those of other subjects.

    Args:
        keyed: Shape (N, K). The stored templates.
        auxiliary: Shape (M, E). Other subjects' templates from the same head, without a key.

    Returns:
        Shape (N, E).
    """
    (keyed_centre, keyed_axes), (centre, axes) = _fit_oriented_axes(keyed), _fit_oriented_axes(auxiliary)
    count = min(keyed_axes.shape[1], axes.shape[1])
    return (l2_normalize(keyed) - keyed_centre) @ keyed_axes[:, :count] @ axes[:, :count].T + centre


def _fit_oriented_axes(templates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the principal axes. The third moment about the origin gives each axis its sign."""
    centre, _, axes = fit_principal_directions(templates, np.full(len(templates), 1 / len(templates), np.float32))
    coordinates = l2_normalize(templates) @ axes
    return centre, axes * np.sign((np.square(coordinates) * coordinates).sum(axis=0))
