"""Subject-weighted means and covariances, accumulated in blocks of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from faceveil.core.arrays import release_pages

BLOCK_ROWS = 8192
# Beyond this many samples, a subject adds little information about the within-subject scatter.
SATURATION_SAMPLE_COUNT = 30
MIN_RELATIVE_SCATTER = float(np.finfo(np.float32).eps) ** 2 * 100


@dataclass(frozen=True)
class Moments:
    """The subject count, mean and covariance of a set of vectors."""

    people: float
    mean: np.ndarray
    covariance: np.ndarray
    # The within-subject scatter, scaled to the trace of `covariance`. None if no subject has two distinct samples.
    within: np.ndarray | None = None

    @classmethod
    def pool_parts(cls, parts: Sequence["Moments"], weights: Sequence[float]) -> "Moments":
        """Pool `parts`, with the subject count of each multiplied by its entry in `weights`."""
        subject_counts = np.array([part.people for part in parts]) * weights
        shares = subject_counts / subject_counts.sum()
        mean = shares @ [part.mean for part in parts]
        scatters = (part.covariance + np.outer(part.mean - mean, part.mean - mean) for part in parts)
        return cls(subject_counts.sum(), mean, sum(map(np.multiply, shares, scatters), np.zeros(())))


def compute_sample_weights(subject_ids: np.ndarray) -> np.ndarray:
    """Return row weights that sum to 1, and are inversely proportional to the subject's sample count plus 1.

    About half of a subject's estimation error is within-subject noise, which averages out over its samples.
    """
    weights = 1 / (np.bincount(subject_ids)[subject_ids] + 1)
    return (weights / weights.sum()).astype(np.float32)


def compute_moments(
    values: np.ndarray,
    subject_ids: np.ndarray,
    members: np.ndarray,
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
    within: bool = False,
) -> Moments:
    """Return the subject-weighted moments of the selected rows.

    Args:
        values: Shape (N, D).
        subject_ids: Shape (N,). Each row's subject.
        members: Shape (N,). True for the rows to include.
        transform: Applied to each block of rows first.
        within: Whether to compute the within-subject scatter too.
    """
    rows = np.flatnonzero(members)
    rows = rows[np.argsort(subject_ids[rows], kind="stable")]
    weights, sample_counts = (
        compute_sample_weights(subject_ids[rows]),
        np.unique(subject_ids[rows], return_counts=True)[1],
    )
    starts = np.r_[0, sample_counts.cumsum()]
    edges = np.unique(np.r_[np.searchsorted(starts, np.arange(0, len(rows), BLOCK_ROWS)), len(sample_counts)])
    # Some backbones' templates are nearly parallel, and uncentred float32 products would lose their differences.
    origin = transform(values[rows[:: 1 + len(rows) // 256]]).mean(axis=0)
    mean, second_moment, within_scatter = np.zeros(len(origin)), *np.zeros((2, len(origin), len(origin)))
    for first, last in pairwise(edges):
        span, counts = slice(starts[first], starts[last]), sample_counts[first:last]
        block = transform(values[rows[span]]) - origin
        mean += weights[span] @ block
        second_moment += compute_scatter(block, weights[span])
        if within:
            centres = np.add.reduceat(block, starts[first:last] - starts[first]) / counts[:, None].astype(np.float32)
            has_multiple_samples, within_weights = (
                np.repeat(counts > 1, counts),
                np.repeat(1 / (1 + counts / SATURATION_SAMPLE_COUNT), counts),
            )
            within_scatter += compute_scatter(
                (block - np.repeat(centres, counts, axis=0))[has_multiple_samples], within_weights[has_multiple_samples]
            )
        release_pages(values)
    covariance = second_moment - np.outer(mean, mean)
    # Duplicate samples differ from their mean by rounding error only, which must not be scaled up.
    has_within_variance = np.trace(within_scatter) > MIN_RELATIVE_SCATTER * len(rows) * (
        np.trace(second_moment) + origin @ origin
    )
    scaled = within_scatter * np.trace(covariance) / np.trace(within_scatter) if has_within_variance else None
    return Moments(len(sample_counts), mean + origin, covariance, scaled)


def compute_scatter(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (D, D) sum of the outer products of `rows`, shape (N, D), weighted by `weights`."""
    rows = rows * np.sqrt(weights, dtype=np.float32)[:, None]
    return rows.T @ rows
