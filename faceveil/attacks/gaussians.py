"""Attackers that model each class as a Gaussian."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from faceveil.attacks.features import Features
from faceveil.attacks.moments import Moments, compute_moments
from faceveil.attacks.protocol import AttackScores, LabelledFeatures, Scorer

# A class's covariance and the common covariance have equal weight at this many subjects per dimension.
SUBJECTS_PER_DIMENSION = 4
# The within-subject scatter is a second estimate of the class covariance, with at most this weight.
WITHIN_WEIGHT = 0.33
# The candidate weights of an auxiliary subject, relative to a subject of the store.
POOLING_WEIGHTS = (0.03, 0.15, 0.5, 1.0)
# One training subject in this many is held out to select those weights.
VALIDATION_STRIDE = 3


@dataclass(frozen=True)
class Gaussian:
    """A multivariate normal distribution, stored in a form that is fast to evaluate."""

    mean: np.ndarray
    # The inverse of the covariance's Cholesky factor, transposed.
    whitening: np.ndarray

    @classmethod
    def from_covariance(cls, mean: np.ndarray, covariance: np.ndarray) -> "Gaussian":
        """Create the distribution with `mean`, shape (D,), and `covariance`, shape (D, D)."""
        inverse = lapack.strtri(np.linalg.cholesky(covariance).astype(np.float32), lower=True)[0]
        return cls(mean.astype(np.float32), inverse.T)

    @property
    def log_scale(self) -> float:
        """The logarithm of the determinant of `whitening`."""
        return float(np.log(self.whitening.diagonal()).sum())

    def compute_log_density(self, values: np.ndarray) -> np.ndarray:
        """Return the log density of each row of `values`, up to a constant that depends only on the dimension."""
        standardised = (values - self.mean) @ self.whitening
        return self.log_scale - np.einsum("ij,ij->i", standardised, standardised) / 2


def compute_class_moments(
    values: np.ndarray, training: LabelledFeatures, rows: np.ndarray | bool = True
) -> list[Moments]:
    """Return each class's moments of `values`, which has a row for each of `training`, within the mask `rows`."""
    return [compute_moments(values, training.person, members & rows) for members in training.iterate_class_masks()]


def fit_class_gaussians(
    class_moments: Sequence[Moments], subjects_per_dimension: float = SUBJECTS_PER_DIMENSION
) -> list[Gaussian]:
    """Return one Gaussian per class, for approximately white features.

    With few subjects, each covariance shrinks towards the common one. The two have equal weight if the smallest class
    has `subjects_per_dimension`.
    """
    dimension, min_subject_count = len(class_moments[0].mean), min(moments.people for moments in class_moments)
    class_weight = min_subject_count / (min_subject_count + subjects_per_dimension * dimension)
    common = (np.eye(dimension) + sum(moments.covariance for moments in class_moments) / len(class_moments)) / 2
    return [
        Gaussian.from_covariance(moments.mean, class_weight * moments.covariance + (1 - class_weight) * common)
        for moments in class_moments
    ]


def compute_log_densities(models: Sequence[Gaussian], values: np.ndarray) -> np.ndarray:
    """Return the log density of each row of `values` under each of `models`, in shape (rows, models)."""
    return np.column_stack([model.compute_log_density(values) for model in models])


def fit_pooled_gaussians(
    values: np.ndarray,
    training: LabelledFeatures,
    auxiliary_moments: Sequence[list[Moments]],
    subjects_per_dimension: float,
) -> list[Gaussian]:
    """Return one Gaussian per class, from training and auxiliary data weighted by held-out likelihood.

    Args:
        values: Shape (N, D). Approximately white features of the rows of `training`.
        training: The labelled rows.
        auxiliary_moments: For each auxiliary dataset, the moments of each class.
        subjects_per_dimension: The shrinkage parameter of `fit_class_gaussians`.
    """

    def fit_models(training_moments: list[Moments], weights: Sequence[float]) -> list[Gaussian]:
        pooled = [
            Moments.pool_parts(parts, [1, *weights]) for parts in zip(training_moments, *auxiliary_moments, strict=True)
        ]
        return fit_class_gaussians(pooled, subjects_per_dimension)

    def compute_likelihood(weights: Sequence[float]) -> float:
        pairs = zip(fit_models(fitting_moments, weights), training.iterate_class_masks(), strict=True)
        return sum(
            model.compute_log_density(values[validation_mask & rows]) @ training.weights[validation_mask & rows]
            for model, rows in pairs
        )

    weights = [min(POOLING_WEIGHTS)] * len(auxiliary_moments)
    validation_mask = np.unique(training.person, return_inverse=True)[1] % VALIDATION_STRIDE == 0
    if auxiliary_moments and all((members & ~validation_mask).any() for members in training.iterate_class_masks()):
        fitting_moments = compute_class_moments(values, training, ~validation_mask)
        for index in range(len(auxiliary_moments)):
            weights = max(
                ([*weights[:index], weight, *weights[index + 1 :]] for weight in POOLING_WEIGHTS),
                key=compute_likelihood,
            )
    return fit_models(compute_class_moments(values, training), weights)


def fit_gaussian_attacker(training: LabelledFeatures) -> Scorer:
    """Fit a regularised quadratic discriminant on the whitened features."""
    models = fit_class_gaussians(compute_class_moments(training.features.whitened, training))
    return lambda probes: {"gaussian": compute_log_densities(models, probes.whitened)}


def fit_norm_attacker(training: LabelledFeatures) -> Scorer:
    """Fit one Gaussian per class on the logarithm of the template's norm."""
    models = fit_class_gaussians(compute_class_moments(training.features.length, training))
    return lambda probes: {"length": compute_log_densities(models, probes.length)}


def fit_first_order_gaussian_attacker(training: LabelledFeatures) -> Scorer:
    """Fit the first-order likelihood ratio, for a weak leak that is spread over many components.

    Means are compared in all components. Covariances are far noisier, so low-variance components are down-weighted.
    """
    class_moments = [
        compute_moments(training.features.principal, training.person, rows, within=True)
        for rows in training.iterate_class_masks()
    ]
    covariances = np.array([moments.covariance for moments in class_moments])
    variance, axes = np.linalg.eigh(covariances.mean(axis=0))
    if all(moments.within is not None for moments in class_moments):
        samples_per_subject = (np.bincount(training.codes) / [moments.people for moments in class_moments]).min()
        weight = WITHIN_WEIGHT * min(1, samples_per_subject - 1)
        covariances = (covariances + weight * np.array([moments.within for moments in class_moments])) / (1 + weight)
    variance, centre = variance.clip(1e-12), np.mean([moments.mean for moments in class_moments], axis=0)
    # The smallest sample eigenvalues are underestimated, and would amplify noise without regularisation.
    precision = axes / (variance + 1.5 * np.median(variance) + 0.01 * variance.mean())
    weighted_precision = (
        (precision * np.minimum(1, variance * variance.sum() / (variance @ variance))) @ axes.T
    ).astype(np.float32)
    linear = [precision @ ((moments.mean - class_moments[0].mean) @ axes) for moments in class_moments[1:]]
    quadratic = weighted_precision @ (covariances[1:] - covariances[0]).astype(np.float32) @ weighted_precision / 2

    def score_probes(probes: Features) -> AttackScores:
        centred = probes.principal - centre.astype(np.float32)
        log_ratios = [
            ((centred @ matrix + vector) * centred).sum(axis=1)
            for matrix, vector in zip(quadratic, linear, strict=True)
        ]
        return {"faint_gaussian": np.column_stack([np.zeros(len(probes)), *log_ratios])}

    return score_probes
