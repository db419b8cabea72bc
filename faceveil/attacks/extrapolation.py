"""Extrapolation of the leakage to an attacker with more training subjects.

The distance d² = |Δmean|² + |Δcovariance|²/2 between two classes of sphered templates has an unbiased estimate, and the
extrapolated balanced accuracy is Φ(d/2). For an attacker with m₁ and m₂ subjects, each term d² becomes d⁴ / (d² +
N·(1/m₁ + 1/m₂)), where N is the term's parameter count. It uses no moment above the second, and so is no upper bound.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations

import numpy as np
from scipy.special import ndtr

from faceveil.attacks.features import fit_principal_directions, project_to_sphere
from faceveil.attacks.moments import compute_sample_weights
from faceveil.attacks.outcomes import NORMAL_QUANTILE
from faceveil.attacks.stacking import KernelMeanEmbeddings
from faceveil.core.arrays import l2_normalize
from faceveil.core.records import Interval

# A component with less than this share of the mean variance is treated as rounding error, such as that of float16.
MIN_RELATIVE_VARIANCE = 1e-3
# The Monte Carlo sample size per class, for the accuracy with more than two classes.
MONTE_CARLO_SAMPLE_COUNT = 20_000
# The factor on the minimum subject count at which a store without leakage passes reliably.
POWER_MARGIN = 1.5
# Real templates are slightly noisier than Gaussian ones. That excess must not count as dispersion, which would lower
# the extrapolated leakage.
NOISE_ALLOWANCE = 1.25


@dataclass(frozen=True)
class ClassSeparation:
    """An estimate of the squared distances between classes, with its sampling variance."""

    # Shape (2, classes, classes): the squared distances of the means and of the covariances.
    squared: np.ndarray
    dimensions: np.ndarray
    # The variance of the estimate of the mean d² is `variance + growth · d²`.
    variance: float
    growth: float
    # The within-class variance of the optimal score, divided by its value d² for Gaussian classes.
    dispersion: float = 1

    @classmethod
    def from_mean_embeddings(cls, embeddings: KernelMeanEmbeddings) -> "ClassSeparation":
        """Estimate the separation from the classes' kernel mean embeddings."""
        class_count, codes, weights = embeddings.classes, embeddings.codes, embeddings.weights
        contrast = 2 / (class_count - 1) * (np.eye(class_count) - 1 / class_count)
        noise = np.square(embeddings.shares).sum(axis=0)
        # The leave-one-subject-out jackknife counts the variance under the null hypothesis twice.
        left_out_scores = embeddings.compute_left_out_scores()
        influence = (left_out_scores.sum(axis=1) @ contrast)[np.arange(len(codes)), codes]
        influence -= np.bincount(codes, weights * influence)[codes]
        jackknife = 4 * np.square(np.bincount(embeddings.person, weights * influence)).sum()
        squared = compute_pairwise_distances(embeddings.estimate_gram_matrix(left_out_scores))
        mean_distance = max(0, _average_over_pairs(squared))
        # A subject's samples are not duplicates, so the bound for Gaussian templates treats them as independent.
        squared_weight_sums = np.bincount(codes, np.square(weights))
        growth = 16 / class_count / (class_count - 1) * float(noise.mean())
        min_variance = 2 * embeddings.dimensions.sum() * squared_weight_sums @ np.square(contrast) @ squared_weight_sums
        variance = float(max(min_variance, (jackknife - growth * mean_distance) / 2))
        dispersion = _estimate_dispersion(embeddings, left_out_scores.sum(axis=1), mean_distance)
        return cls(squared, embeddings.dimensions, variance, growth, dispersion)

    @classmethod
    def pool_parts(cls, parts: Sequence["ClassSeparation"]) -> "ClassSeparation":
        """Average the estimates of disjoint sets of subjects that are protected in the same way."""
        squared, dimensions = (
            np.mean(values, axis=0) for values in zip(*((part.squared, part.dimensions) for part in parts), strict=True)
        )
        variance, growth = (
            sum(values) / len(parts) ** 2
            for values in zip(*((part.variance, part.growth) for part in parts), strict=True)
        )
        return cls(squared, dimensions, variance, growth, float(np.mean([part.dispersion for part in parts])))

    def compute_accuracy(self, subject_counts: np.ndarray | None = None) -> float:
        """Return the balanced accuracy of an attacker with `subject_counts` per class, or unlimited ones if None."""
        # A negative term is subtracted from the other, so that their sum stays unbiased.
        squared = self.squared.clip(0)
        squared *= self.squared.sum(axis=0).clip(0) / (squared.sum(axis=0) + 1e-30)
        noise = (
            0
            if subject_counts is None
            else self.dimensions[:, None, None] * np.add.outer(1 / subject_counts, 1 / subject_counts)
        )
        return compute_accuracy_from_distances((squared**2 / (squared * self.dispersion + noise + 1e-30)).sum(axis=0))

    def compute_interval(self, subject_counts: np.ndarray | None = None) -> Interval:
        """Return the 95 % interval of the accuracy, by test inversion. A negative estimate of d² counts as 0."""
        mean_distance, squared_quantile = _average_over_pairs(self.squared), NORMAL_QUANTILE**2
        centre = max(0, mean_distance) + squared_quantile * self.growth / 2
        half_width = math.sqrt(
            squared_quantile * (self.variance + self.growth * (centre - squared_quantile * self.growth / 4))
        )
        low, high = (
            self._shift_distances(bound - mean_distance).compute_accuracy(subject_counts)
            for bound in (centre - half_width, centre + half_width)
        )
        return (low if centre > half_width else 1 / self.squared.shape[1]), high

    def compute_subject_multiplier(self, accuracy: float) -> float:
        """Return the factor on the subject count that a store without leakage needs to exclude `accuracy`."""
        class_count = self.squared.shape[1]
        distances = np.geomspace(0.01, 10, 40)
        limit = np.interp(
            accuracy,
            [compute_accuracy_from_distances(distance * (1 - np.eye(class_count))) for distance in distances],
            distances,
        )
        # `variance` is inversely proportional to the squared subject count, and `growth` to the subject count.
        half, variance_term = NORMAL_QUANTILE**2 * self.growth * limit / 2, NORMAL_QUANTILE**2 * self.variance
        return float(POWER_MARGIN * (half + math.sqrt(half**2 + limit**2 * variance_term)) / limit**2)

    def _shift_distances(self, offset: float) -> "ClassSeparation":
        """Add `offset` to d², mostly in the covariance term, which has nearly all of the estimation error."""
        shift = self.dimensions[:, None, None] / self.dimensions.sum() * (1 - np.eye(self.squared.shape[1]))
        return replace(self, squared=self.squared + offset * shift)


def _estimate_dispersion(embeddings: KernelMeanEmbeddings, scores: np.ndarray, mean_distance: float) -> float:
    """Return the dispersion. A strong leak varies between subjects, so that Φ(d/2) would be an overestimate."""
    pairs = list(combinations(range(embeddings.classes), 2))
    variance = np.mean(
        [
            (scores[embeddings.codes == code] @ np.eye(embeddings.classes)[[first, second]].T @ [1, -1]).var()
            for first, second in pairs
            for code in (first, second)
        ]
    )
    # The variance that the estimation errors of the class means contribute.
    noise = 2 * embeddings.dimensions.sum() * np.square(embeddings.shares).sum(axis=0).mean()
    return max(1.0, float(variance - NOISE_ALLOWANCE * noise) / mean_distance) if mean_distance > 0 else 1.0


def estimate_class_separation(
    stored: np.ndarray, subject_ids: np.ndarray, codes: np.ndarray, class_count: int
) -> ClassSeparation:
    """Estimate the distances between classes. Whitening uses no labels, so shuffled labels give 0 on average.

    Args:
        stored: Shape (N, D). The stored templates.
        subject_ids: Shape (N,). Each row's subject.
        codes: Shape (N,). Each row's class.
        class_count: The number of classes.
    """
    centre, variance, axes = fit_principal_directions(stored, compute_sample_weights(subject_ids))
    used = variance >= MIN_RELATIVE_VARIANCE * (variance @ variance) / max(variance.sum(), 1e-30)
    whitening = (axes[:, used] / np.sqrt(variance[used] + 1e-20)).astype(np.float32)
    return ClassSeparation.from_mean_embeddings(
        KernelMeanEmbeddings(
            project_to_sphere((l2_normalize(stored) - centre) @ whitening), subject_ids, codes, class_count
        )
    )


def compute_pairwise_distances(gram: np.ndarray) -> np.ndarray:
    """Return the squared distances between class means, from the Gram matrices in the last two axes of `gram`."""
    squared_norms = np.diagonal(gram, axis1=-2, axis2=-1)
    return squared_norms[..., :, None] + squared_norms[..., None, :] - gram - gram.swapaxes(-1, -2)


def compute_accuracy_from_distances(squared: np.ndarray) -> float:
    """Return the Bayes balanced accuracy of unit-variance Gaussian classes with these `squared` distances."""
    if len(squared) == 2:
        return float(ndtr(np.sqrt(squared[0, 1]) / 2))
    centring = np.eye(len(squared)) - 1 / len(squared)
    variance, axes = np.linalg.eigh(-centring @ squared @ centring / 2)
    means = axes * np.sqrt(variance.clip(0))
    noise = _draw_normal_samples(len(squared)) @ means.T - np.square(means).sum(axis=1) / 2
    recalls = [((noise + means @ mean).argmax(axis=1) == code).mean() for code, mean in enumerate(means)]
    return max(1 / len(squared), float(np.mean(recalls)))


@lru_cache(maxsize=4)
def _draw_normal_samples(dimension: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((MONTE_CARLO_SAMPLE_COUNT * 3 // dimension, dimension))


def _average_over_pairs(squared: np.ndarray) -> float:
    return float(squared.sum() / squared.shape[1] / (squared.shape[1] - 1))
