"""The linear baselines: least-squares concept erasure (LEACE, Belrose et al. 2023) and random projection."""

from collections.abc import Iterable, Iterator

import numpy as np

from faceveil.core.arrays import iterate_blocks, l2_normalize
from faceveil.core.templates import Templates
from faceveil.methods.head import Head
from faceveil.methods.options import MethodOptions
from faceveil.methods.protocol import Candidate

# All rows have equal weight, so this limit keeps one subject from dominating a class mean.
MAX_SAMPLES_PER_SUBJECT = 10
# Between unit vectors, a difference of means below this is rounding error, and has no direction to erase.
TOLERANCE = 1e-9
PROJECTION_RANKS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384)


def fit_leace_candidates(train: Templates, options: MethodOptions) -> Iterator[Candidate]:
    """Yield the one LEACE head: the smallest affine change that gives every class the same mean."""
    train = train.select_first_samples(MAX_SAMPLES_PER_SUBJECT)
    blocks = (l2_normalize(train.embeddings[block]) for block in iterate_blocks(train.embeddings))
    yield Candidate({}, Head.affine(*fit_leace_eraser(blocks, train.attributes[options.attribute].codes)))


def fit_leace_eraser(blocks: Iterable[np.ndarray], classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the D×D matrix and the offset for which `x @ matrix + offset` has the same mean in every class.

    Args:
        blocks: N normalized embeddings of dimension D, in blocks of rows.
        classes: Shape (N,). The integer class code of each row.
    """
    _, classes, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
    sums, scatter, row_count = np.zeros((1, 1)), np.zeros((1, 1)), 0
    for block in blocks:
        block = block.astype(np.float64)
        membership = np.equal.outer(range(len(class_sizes)), classes[row_count : row_count + len(block)])
        sums, scatter, row_count = sums + membership @ block, scatter + block.T @ block, row_count + len(block)
    mean = sums.sum(axis=0) / row_count
    covariance = _shrink_covariance(scatter / row_count - np.outer(mean, mean), row_count)
    # The class means span the column space of the paper's Σ_XZ.
    _, singular_values, basis = np.linalg.svd(sums / class_sizes[:, None] - mean, full_matrices=False)
    basis = basis[singular_values > TOLERANCE]
    # With an invertible Σ, their W⁺ P W is the oblique projection Bᵀ (B Σ⁻¹ Bᵀ)⁻¹ B Σ⁻¹ onto that space.
    dual = np.linalg.solve(covariance, basis.T)
    removed = dual @ np.linalg.solve(basis @ dual, basis)
    return np.eye(len(mean)) - removed, mean @ removed


def _shrink_covariance(covariance: np.ndarray, row_count: int) -> np.ndarray:
    """Apply Bodnar et al.'s optimal linear shrinkage, as the paper's code does. The result is always invertible."""
    trace, identity = np.trace(covariance), np.eye(len(covariance))
    if trace < TOLERANCE:
        return identity
    isotropic = identity * trace / len(covariance)
    noise, signal = trace**2 / row_count, np.square(covariance - isotropic).sum()
    return covariance + (isotropic - covariance) * noise / max(signal, noise)


def fit_random_projection_candidates(train: Templates, options: MethodOptions) -> Iterator[Candidate]:
    """Yield a random orthogonal projection for each rank below the dimension of `train`."""
    ranks = [rank for rank in PROJECTION_RANKS if rank < train.width]
    axes = np.linalg.qr(np.random.default_rng(options.seed).standard_normal((train.width, max(ranks, default=1))))[0]
    for rank in ranks:
        yield Candidate({"rank": rank}, Head.affine(axes[:, :rank], np.zeros(rank)))
