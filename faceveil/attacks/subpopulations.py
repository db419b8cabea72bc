"""Unsupervised discovery of subpopulations, such as by age or origin, whose templates share a subspace."""

from collections.abc import Callable

import numpy as np

from faceveil.attacks.features import compute_kernel_components
from faceveil.core.arrays import compute_sample_ranks, l2_normalize
from faceveil.core.parallel import map_threads

# The modes are the leading kernel principal components under the squared cosine, computed on a sample of landmark
# subjects in the leading components. Later modes are dominated by sampling noise.
MODE_COUNT, LANDMARK_COUNT, MODE_COMPONENT_COUNT = 10, 4000, 192
# The squared product of two non-mated sphered templates, divided by their dimension, is about 1. Only duplicates of one
# face exceed this value.
MAX_NON_MATED_PRODUCT = 30
BLOCK_ROWS = 4096


def fit_subpopulation_modes(whitened: np.ndarray, subject_ids: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that maps whitened rows to their subpopulation scores, of shape (rows, modes).

    Args:
        whitened: Shape (N, D). The whitened templates in which the modes are found.
        subject_ids: Shape (N,). Each row's subject.
    """

    def project_rows(rows: np.ndarray) -> np.ndarray:
        return l2_normalize(rows[:, :MODE_COMPONENT_COUNT]) * np.float32(
            min(rows.shape[1], MODE_COMPONENT_COUNT) ** 0.25
        )

    def compute_kernel(rows: np.ndarray) -> np.ndarray:
        products = np.square(products := project_rows(rows) @ landmarks.T, out=products)
        products[products > MAX_NON_MATED_PRODUCT] = 1
        return products

    def compute_scores(rows: np.ndarray) -> np.ndarray:
        blocks = np.array_split(rows, 1 + len(rows) // BLOCK_ROWS)
        return np.concatenate(map_threads(lambda block: compute_kernel(block) @ modes, blocks))

    sample = whitened[
        np.random.default_rng(0).permutation(np.flatnonzero(compute_sample_ranks(subject_ids) == 0))[:LANDMARK_COUNT]
    ]
    landmarks = project_rows(sample)
    modes = compute_kernel_components(compute_kernel(sample), min(MODE_COUNT, len(sample) // 4))
    return compute_scores


def compute_subpopulation_scores(whitened: np.ndarray, subject_ids: np.ndarray) -> np.ndarray:
    """Fit the modes of `whitened` and return its scores on them, in shape (rows, modes)."""
    return fit_subpopulation_modes(whitened, subject_ids)(whitened)
