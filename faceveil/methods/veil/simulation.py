"""Simulated mated pairs, for stores that have few or none."""

import numpy as np

from faceveil.core.arrays import compute_sample_ranks, l2_normalize
from faceveil.methods.veil.adaptation import WITHIN_EXPONENT
from faceveil.methods.veil.coordinates import Coordinates

# The correlation between two samples of a subject, in a component of average within-subject scatter, is drawn from
# this range. It covers the pairs that a threshold rejects, and those just above.
MIN_CORRELATION, MAX_CORRELATION = 0.15, 0.8
# The within-subject share of variance at which the scatter's eigenvalues are read (LFW and CelebA: 0.35 to 0.5).
TYPICAL_WITHIN_SHARE = 0.4


def simulate_mated_pairs(
    embeddings: np.ndarray,
    subjects: np.ndarray,
    classes: np.ndarray,
    coordinates: Coordinates,
    within_scatter: np.ndarray,
    pair_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return references and probes of unit length, each of shape (about `pair_count`, D).

    Along each eigenvector of `within_scatter`, (R, R), a probe is r * reference + sqrt(1 - r**2) * partner. The
    partner is another subject of the reference's class, and r is lower where the scatter is larger.

    Args:
        embeddings: (N, D), of at least two subjects.
        subjects: (N,).
        classes: (N,).
    """
    random = np.random.default_rng(0)
    rows = np.flatnonzero(compute_sample_ranks(subjects) == 0)
    repeat_count = -(-pair_count // len(rows))
    orders = np.array([rows[np.lexsort((random.random(len(rows)), classes[rows]))] for _ in range(repeat_count)])
    chosen = random.permutation(orders.size)[:pair_count]
    references, partners = (
        l2_normalize(np.asarray(embeddings[each.ravel()[chosen]], np.float32)) - coordinates.origin
        for each in (orders, np.roll(orders, 1, axis=1))
    )
    scatter, axes = np.linalg.eigh(within_scatter)
    # The last entry stands for the components beyond R, which are weaker than all the others.
    scatter = np.append(scatter, (0.7 * coordinates.std[-1] / coordinates.std.mean()) ** WITHIN_EXPONENT)
    shares = (TYPICAL_WITHIN_SHARE * scatter).clip(0.01, 0.95)
    noise_ratios = shares / (1 - shares) * (1 - TYPICAL_WITHIN_SHARE) / TYPICAL_WITHIN_SHARE
    noise_levels = 1 / random.uniform(MIN_CORRELATION, MAX_CORRELATION, (len(references), 1)) - 1
    correlations = (1 / (1 + noise_levels * noise_ratios)).astype(np.float32)
    complements = np.sqrt(1 - correlations**2)
    analysis, synthesis = coordinates.axes / coordinates.std @ axes, (coordinates.axes * coordinates.std @ axes).T
    probes = coordinates.origin
    for vectors, weights in ((references, correlations), (partners, complements)):
        probes = (
            probes + vectors * weights[:, -1:] + (vectors @ analysis * (weights[:, :-1] - weights[:, -1:])) @ synthesis
        )
    return references + coordinates.origin, l2_normalize(probes)
