"""The linear part of veil: the cost of each component, and the contrasts that the projection must cancel."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space

from faceveil.core.arrays import l2_normalize
from faceveil.core.errors import FaceveilError
from faceveil.methods.veil.adaptation import StoreModel
from faceveil.methods.veil.auxiliary import AuxiliaryModel
from faceveil.methods.veil.balancing import find_balanced_frame
from faceveil.methods.veil.moments import decompose_descending, remove_trace

MIN_DIMENSION = 4
# A component costs the negative logarithm of its variance, plus these multiples of:
# its within-subject scatter, which lowers mated scores;
WITHIN_COST = 0.45
# the squared mean differences between auxiliary subpopulations;
SUBPOPULATION_COST = 2.0
# the store's excess variance over the auxiliary data's, which marks the subpopulations that the store has most of;
SHIFT_COST = 0.6
# the square of the store's unexplained contrast, which is where the estimate errs most.
RESIDUAL_COST = 0.06
# The weight of the auxiliary covariance modes, relative to a contrast. The gates correct what remains of them.
MODE_WEIGHT = 0.1
# The auxiliary data's own mean contrasts are optional constraints, and may take at most this share of the rank.
MAX_NULL_SHARE = 0.125


@dataclass(frozen=True)
class ProjectionSpace:
    """The S components that are orthogonal to every mean contrast, in ascending order of cost.

    Attributes:
        axes: (R, S). They whiten the store.
        cost: (S,).
        imbalances: (P, S, S).
    """

    axes: np.ndarray
    cost: np.ndarray
    imbalances: np.ndarray

    @property
    def max_dimension(self) -> int:
        return len(self.cost)

    def find_projection(self, dimension: int) -> np.ndarray:
        """Return the balanced projection, (R, min(dimension, S))."""
        return self.axes @ find_balanced_frame(self.imbalances, self.cost, min(dimension, self.max_dimension))


def build_projection_space(store: StoreModel, auxiliary: AuxiliaryModel | None, std: np.ndarray) -> ProjectionSpace:
    """Combine the store's and the auxiliary data's moments. `std`, (R,), is that of the coordinates."""
    variance, axes = decompose_descending(store.covariance * np.outer(std, std))
    variance = variance.clip(1e-2 * std[-1] ** 2)
    whitening = std[:, None] * axes / np.sqrt(variance)
    cost = WITHIN_COST * store.within_scatter + SHIFT_COST * store.covariance_shift
    cost = cost + RESIDUAL_COST * store.residual_square
    means, covariances = list(store.mean_contrasts), list(store.covariance_contrasts)
    modes = store.covariance_contrasts[:0]
    if auxiliary:
        cost = cost + SUBPOPULATION_COST * auxiliary.mean_basis.T @ auxiliary.mean_basis
        modes = np.float32(np.sqrt(MODE_WEIGHT)) * auxiliary.penalized_modes
        for name, contrasts in auxiliary.class_contrasts.items():
            is_required = name not in store.attributes
            if is_required or (auxiliary.gates and len(means) + len(contrasts) <= MAX_NULL_SHARE * len(std)):
                means += list(contrasts @ auxiliary.means.signal)
            if is_required and not auxiliary.gates:
                covariances += list(np.tensordot(contrasts, auxiliary.covariances.signal, 1))
    null_axes = null_space(l2_normalize(np.array(means) @ whitening), 1e-4) if means else np.eye(len(std))
    if null_axes.shape[1] < MIN_DIMENSION:
        raise FaceveilError(
            f"The templates vary in {len(std)} components, which is too few to cancel {len(means)} class contrasts "
            f"and keep {MIN_DIMENSION} dimensions. Hide fewer attributes or classes."
        )
    cost = np.diag(np.log(variance[0] / variance)) + whitening.T @ cost @ whitening
    costs, rotation = np.linalg.eigh(null_axes.T @ cost @ null_axes)
    axes = (whitening @ null_axes @ rotation).astype(np.float32)
    traceless = [remove_trace(axes.T @ each @ axes) for each in covariances]
    scaled = [each / (np.abs(np.linalg.eigvalsh(each)).max() + 1e-6) for each in traceless]
    return ProjectionSpace(axes, costs, np.array([*scaled, *(axes.T @ modes @ axes)], np.float32))
