"""The search for components along which all classes have the same covariance.

A component in which one class varies more, mixed with one in which another class does, varies equally for both, and
still separates the subjects of either class.
"""

import numpy as np

from faceveil.methods.veil.moments import remove_trace

# The weight of the remaining imbalance against the cost of the components. At this value, what remains is a few
# hundredths of the error with which an imbalance can be estimated.
PENALTY = 50.0
MOMENTUM = 0.9
# The step count is this times the square root of the curvature, which grows with the number of imbalances.
BASE_STEP_COUNT = 50
# The step size, as a multiple of the inverse of the largest curvature. The descent diverges from about 4.
RELATIVE_STEP_SIZE = 1.8


def find_balanced_frame(imbalances: np.ndarray, cost: np.ndarray, dimension: int) -> np.ndarray:
    """Return orthonormal columns F, (R, dimension), for which each F.T @ imbalance @ F is near a multiple of I.

    Args:
        imbalances: (P, R, R). One with a spectral norm of 1 is all but removed; a smaller one is traded against cost.
        cost: (R,) the cost of each axis, in ascending order.
        dimension: The number of columns.
    """
    frame = np.eye(len(cost), dimension, dtype=np.float32)
    if not len(imbalances):
        return frame
    imbalances, cost = np.ascontiguousarray(imbalances, np.float32), (cost - cost[0]).astype(np.float32)
    curvature = np.linalg.eigvalsh((imbalances @ imbalances).sum(axis=0))[-1]
    step_size = np.float32(RELATIVE_STEP_SIZE / (PENALTY * curvature + cost[-1] + 1e-6))
    velocity = np.zeros_like(frame)
    for _ in range(round(BASE_STEP_COUNT * np.sqrt(max(1, curvature)))):
        products = (imbalances.reshape(-1, len(frame)) @ frame).reshape(len(imbalances), *frame.shape)
        excess = remove_trace(frame.T @ products)
        gradient = cost[:, None] * frame + np.float32(PENALTY) * (products @ excess).sum(axis=0)
        normal = frame.T @ gradient
        velocity = MOMENTUM * velocity + gradient - frame @ ((normal + normal.T) / 2)
        frame = frame - step_size * velocity
        # One Newton-Schulz iteration restores orthonormality.
        frame = 1.5 * frame - frame @ (0.5 * frame.T @ frame)
    return frame
