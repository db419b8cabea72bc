"""Attackers that use the similarities between templates: kernel ridge classifiers and nearest neighbours."""

from collections.abc import Callable

import cv2
import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from faceveil.attacks.features import Features
from faceveil.attacks.protocol import AttackScores, LabelledFeatures, Scorer, to_class_columns
from faceveil.core.arrays import l2_normalize

# From M and N templates to a new array of their (M, N) cosine similarities.
CosineFunction = Callable[[Features, Features], np.ndarray]
# From probes, a gallery and a count to the gallery indices of each probe's best matches, best first.
MatchFunction = Callable[[Features, Features, int], np.ndarray]

RBF_GAMMA = 5
# By name: the kernel as a function of the cosine similarity, and its ridge penalty.
KERNELS: dict[str, tuple[Callable[..., np.ndarray], float]] = {
    "linear": (np.positive, 1.0),
    "quadratic": (np.square, 0.1),
    "narrow_rbf": (lambda cosines, out: _compute_rbf_kernel(cosines, out), 0.1),
}
# The residual, relative to the targets. The scores then have a similar relative error.
SOLVER_TOLERANCE = 1e-2
NEIGHBOUR_COUNTS = (11, 51)


def compute_centred_cosines(first: Features, second: Features) -> np.ndarray:
    """Return the cosine similarities of the centred templates."""
    return _compute_cosines(first.principal, second.principal)


def compute_whitened_cosines(first: Features, second: Features) -> np.ndarray:
    """Return the cosine similarities of the whitened templates."""
    return _compute_cosines(first.whitened, second.whitened)


def _compute_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    # numpy multiplies an array by its own transpose in half the time.
    directions = l2_normalize(first)
    return directions @ (directions if second is first else l2_normalize(second)).T


def tabulate_cosines(compute_cosines: CosineFunction, source: Features, row_count: int) -> CosineFunction:
    """Return `compute_cosines`, with the results for the first `row_count` rows of `source` computed only once.

    Every fold, every attacker and every point of a learning curve selects its rows from those.
    """
    tabulated = source[:row_count]
    table = compute_cosines(tabulated, tabulated)

    def look_up_cosines(first: Features, second: Features) -> np.ndarray:
        if all(features.source is source and (features.indices < row_count).all() for features in (first, second)):
            return table.take(first.indices, axis=0).take(second.indices, axis=1)
        return compute_cosines(first, second)

    return look_up_cosines


def fit_kernel_ridge(training: LabelledFeatures, compute_cosines: CosineFunction = compute_centred_cosines) -> Scorer:
    """Fit one kernel ridge classifier for each of `KERNELS`."""
    gram, duals = compute_cosines(training.features, training.features), {}
    kernel_values = np.empty_like(gram)
    # With two classes, the first target is the negative of the second.
    targets = training.targets.T[1:] if training.classes == 2 else training.targets.T
    for name, (kernel, ridge) in KERNELS.items():
        duals[name] = _solve_ridge_system(kernel(gram, out=kernel_values), ridge / training.weights, targets)

    def score_probes(probes: Features) -> AttackScores:
        cosines = compute_cosines(probes, training.features)
        probe_values = np.empty_like(cosines)
        return {
            name: to_class_columns(KERNELS[name][0](cosines, out=probe_values) @ dual + dual.sum(axis=0))
            for name, dual in duals.items()
        }

    return score_probes


def _solve_ridge_system(kernel: np.ndarray, penalties: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the dual weights, one column for each row of `targets`. A constant kernel provides the intercept."""
    diagonal = kernel.diagonal() + penalties
    system = LinearOperator(kernel.shape, lambda dual: kernel @ dual + dual.sum() + penalties * dual, dtype=np.float32)
    jacobi = LinearOperator(kernel.shape, lambda residual: residual / diagonal, dtype=np.float32)
    # These systems are well conditioned, so conjugate gradients are several times faster than a factorisation.
    return np.column_stack([cg(system, target, rtol=SOLVER_TOLERANCE, M=jacobi)[0] for target in targets])


def _compute_rbf_kernel(cosines: np.ndarray, out: np.ndarray) -> np.ndarray:
    np.subtract(cosines, 1, out=out)
    out *= RBF_GAMMA
    return cv2.exp(out, out)  # Without AVX-512, numpy's takes several times as long.


def fit_nearest_neighbours(training: LabelledFeatures, find_best_matches: MatchFunction) -> Scorer:
    """Fit a weighted vote among each probe's best matches (Osorio-Roig et al. 2022)."""
    max_neighbour_count = min(max(NEIGHBOUR_COUNTS), len(training))
    class_weights = (training.targets > 0) * training.weights[:, None]

    def score_probes(probes: Features) -> AttackScores:
        votes = class_weights[find_best_matches(probes, training.features, max_neighbour_count)]
        return {
            f"vote_of_{count}": np.linspace(1, 0.2, min(count, max_neighbour_count), dtype=np.float32)
            @ votes[:, :count]
            for count in NEIGHBOUR_COUNTS
        }

    return score_probes
