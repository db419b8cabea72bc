"""The features that attackers derive from stored templates, without labels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from faceveil.core.arrays import l2_normalize

# A component with less than this share of the largest variance holds only rounding error.
MIN_RELATIVE_VARIANCE = 1e-6
# Whitening adds this share of the mean variance to each component's, so that it does not amplify the smallest.
VARIANCE_FLOOR = 0.01
# No common backbone has more informative components, and the Gaussian attackers' cost is cubic in their number.
MAX_COMPONENT_COUNT = 768

# From stored templates to the features that knowledge of their method exposes, by name.
ExposedFeatureFunction = Callable[[np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Features:
    """Several representations of N templates. `parts` has those of each part that their method exposes."""

    stored: np.ndarray
    # The centred unit vectors along the store's principal axes, in descending order of variance.
    principal: np.ndarray
    whitened: np.ndarray
    # Shape (N, 1). The standardised logarithm of the norm.
    length: np.ndarray
    parts: dict[str, "Features"]
    # The features from which these rows were selected, if any, and each row's index there. Results that do not depend
    # on the fold are computed once for `source`.
    source: "Features | None"
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, rows: np.ndarray | slice) -> "Features":
        parts = {name: part[rows] for name, part in self.parts.items()}
        stored, principal, whitened = self.stored[rows], self.principal[rows], self.whitened[rows]
        source = self if self.source is None else self.source
        return Features(stored, principal, whitened, self.length[rows], parts, source, self.indices[rows])

    @property
    def sphered(self) -> np.ndarray:
        """The whitened features, projected onto a sphere."""
        return project_to_sphere(self.whitened)


class FeatureExtractor:
    """Computes the `Features` of templates from the statistics of a store, with subjects weighted equally.

    Args:
        store: Shape (N, D). The templates that give the statistics.
        subject_ids: Shape (N,). Each row's subject.
        exposed: Returns the parts of a template that its method exposes.
    """

    def __init__(
        self, store: np.ndarray, subject_ids: np.ndarray, exposed: ExposedFeatureFunction | None = None
    ) -> None:
        weights = 1 / np.bincount(subject_ids)[subject_ids]
        self.centre, self.variance, self.axes = fit_principal_directions(
            store, (weights / weights.sum()).astype(np.float32)
        )
        floor = VARIANCE_FLOOR * self.variance.sum() / store.shape[1]
        self.std = np.sqrt(self.variance + floor + 1e-20).astype(np.float32)
        log_norms = _compute_log_norms(store)
        self.length_scale = log_norms.mean(), log_norms.std() + 1e-4
        self.exposed = exposed or (lambda _: {})
        self.parts = {name: FeatureExtractor(part, subject_ids) for name, part in self.exposed(store).items()}

    def __call__(self, stored: np.ndarray) -> Features:
        principal = (l2_normalize(stored) - self.centre) @ self.axes
        length = (_compute_log_norms(stored) - self.length_scale[0]) / self.length_scale[1]
        parts = {name: self.parts[name](part) for name, part in self.exposed(stored).items()}
        return Features(stored, principal, principal / self.std, length, parts, None, np.arange(len(stored)))


def project_to_sphere(whitened: np.ndarray) -> np.ndarray:
    """Scale each row of `whitened`, shape (N, D), to the norm √D, at which each component has unit variance."""
    return l2_normalize(whitened) * np.float32(np.sqrt(whitened.shape[1]))


def fit_principal_directions(store: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, principal variances and principal axes of the normalised `store`. `weights` sum to 1."""
    centre = weights @ (directions := l2_normalize(store))
    return centre, *compute_principal_axes((directions - centre) * np.sqrt(weights)[:, None])


def compute_principal_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of `rows.T @ rows`, largest first, using the smaller Gram matrix."""
    has_few_rows = len(rows) < rows.shape[1]
    variance, axes = np.linalg.eigh(rows @ rows.T if has_few_rows else rows.T @ rows)
    count = min(MAX_COMPONENT_COUNT, max(1, int((variance > variance[-1] * MIN_RELATIVE_VARIANCE).sum())))
    variance, axes = variance[::-1][:count].clip(0), axes[:, ::-1][:, :count]
    return variance, np.ascontiguousarray(l2_normalize(axes.T @ rows).T if has_few_rows else axes)


def compute_kernel_components(kernel: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` leading eigenvectors of the centred `kernel` as columns, largest first."""
    from scipy.sparse.linalg import eigsh  # Slow to import, and protection does not need it.

    centred = kernel - kernel.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    centred.flat[:: len(kernel) + 1] += np.float32(1e-6)  # The solver fails on an all-zero matrix.
    start = np.random.default_rng(0).standard_normal(len(kernel), np.float32)
    return eigsh(centred, min(count, len(kernel) - 1), which="LA", v0=start, tol=1e-2)[1][:, ::-1]


def _compute_log_norms(stored: np.ndarray) -> np.ndarray:
    return np.log(np.linalg.norm(stored, axis=1, keepdims=True) + np.float32(1e-30))
