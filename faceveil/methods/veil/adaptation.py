"""Estimates of the store's moments that hold next to nothing about any one subject.

A head that cancels a blend of the store's sample covariances and the auxiliary ones exposes the training subjects:
whoever has the head measures the store's sampling noise, negated, in the auxiliary data. So the store only sets the
weights of a few dozen auxiliary matrices. An eigenvector of the residual is taken whole or not at all.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.linalg import helmert

from faceveil.attacks.features import project_to_sphere
from faceveil.core.arrays import l2_normalize
from faceveil.core.attributes import UNKNOWN_CODE
from faceveil.core.sampling import assign_folds
from faceveil.methods.veil.auxiliary import AuxiliaryModel
from faceveil.methods.veil.moments import (
    compute_mean_and_covariance,
    compute_mean_variance,
    compute_within_scatter,
    remove_trace,
)
from faceveil.methods.veil.subjects import count_subjects

# The store's covariance is shrunk towards its fit by the auxiliary basis, which counts as at most this many subjects.
MAX_PRIOR_SUBJECT_COUNT = 6000
# The within-subject scatter pools the store's, the auxiliary data's and a prior, with at most these degrees of freedom.
MAX_AUXILIARY_WITHIN_COUNT, PRIOR_WITHIN_COUNT = 3000, 1000
# The prior: a component's within-subject share of variance goes with this power of its standard deviation (CelebA).
WITHIN_EXPONENT = -0.3
# The part of the residual mean contrast that is left uncancelled is its noise share to this power. A power of 1 leaks
# least of held-out subjects, and 0.5 least of training subjects.
RESIDUAL_MEAN_EXPONENT = 0.75
# A residual eigenvector is taken if its eigenvalue exceeds a cutoff, in standard deviations of all the eigenvalues.
# Below 0.95, an attacker who knows some training subjects' labels finds the others' contrast as the negative of theirs.
CUTOFFS = (np.inf, 2.0, 1.35, 0.95)
CUTOFF_FOLD_COUNT = 4
# A lower cutoff must raise the cross-validated correlation by this factor.
MIN_CUTOFF_GAIN = 1.01
# The squared residual is scaled to a mean eigenvalue of n / (n + this) for n subjects. In a small store it is noise,
# and avoiding that noise exposes the training subjects.
RESIDUAL_SUBJECT_COUNT = 1500
# Without auxiliary data, a class's within-subject scatter is a second sample of its covariance, with this weight.
WITHIN_WEIGHT = 0.3
# A class with fewer subjects among the rows has no usable covariance, and is not balanced.
MIN_CLASS_SUBJECT_COUNT = 4
# A basis of more than this share of the dimension would fit the store's sampling noise.
MAX_BASIS_SHARE = 0.25


@dataclass(frozen=True)
class StoreModel:
    """The store's moments in R whitened coordinates, with J contrasts between the classes of its attributes.

    Attributes:
        mean: (R,).
        covariance: (R, R).
        covariance_shift: (R, R) the part of the difference from the auxiliary covariance that the basis explains.
        within_scatter: (R, R), with a mean eigenvalue of 1.
        mean_contrasts: (J, R).
        covariance_contrasts: (J, R, R).
        residual_square: (R, R) the square of what `covariance_contrasts` leave of the sample's. Having lost its
            sign, it says nothing about which subject is in which class.
        gate_mean: (K,).
        gate_contrasts: (J, K).
        attributes: Those that have contrasts.
    """

    mean: np.ndarray
    covariance: np.ndarray
    covariance_shift: np.ndarray
    within_scatter: np.ndarray
    mean_contrasts: np.ndarray
    covariance_contrasts: np.ndarray
    residual_square: np.ndarray
    gate_mean: np.ndarray
    gate_contrasts: np.ndarray
    attributes: tuple[str, ...]


class LeastSquaresBasis:
    """The orthogonal projection on the span of some vectors or matrices."""

    def __init__(self, elements: np.ndarray) -> None:
        size = int(np.prod(elements.shape[1:]))
        self.rows = l2_normalize(elements.reshape(len(elements), size).astype(np.float32))[
            : int(MAX_BASIS_SHARE * size)
        ]
        gram = (self.rows @ self.rows.T).astype(float)
        self.inverse_gram = np.linalg.inv(gram + 1e-5 * np.eye(len(gram)))

    def project(self, target: np.ndarray) -> np.ndarray:
        """Return the least-squares fit of `target`, which has the shape of one element."""
        weights = self.inverse_gram @ (self.rows @ target.ravel())
        return (weights.astype(np.float32) @ self.rows).reshape(target.shape)


def fit_store_model(
    values: np.ndarray,
    subjects: np.ndarray,
    labels: Mapping[str, np.ndarray],
    std: np.ndarray,
    auxiliary: AuxiliaryModel | None,
    fixed_cutoff: float | None = None,
) -> StoreModel:
    """Estimate the moments of `values`, (N, R), and their contrasts for each of `labels`, which may be empty.

    `std`, (R,), is that of the coordinates. Without `fixed_cutoff`, each contrast's cutoff is cross-validated.
    """
    sphered, rank, subject_count = project_to_sphere(values), values.shape[1], count_subjects(subjects)
    mean, covariance = compute_mean_and_covariance(sphered, subjects)
    identity = np.eye(rank, dtype=np.float32)
    mean_basis = LeastSquaresBasis(auxiliary.mean_basis if auxiliary else values[:0])
    matrices = [identity, np.diag(np.log(std / std.mean()))]
    if auxiliary:
        matrices += [auxiliary.covariance, auxiliary.within_scatter[0], *auxiliary.covariance_basis]
    covariance_basis = LeastSquaresBasis(np.array(matrices))
    explained = covariance_basis.project(covariance)
    # The coordinates whiten the store itself if it is alone, but a fold of it can still have a singular covariance.
    prior_count = min(MAX_PRIOR_SUBJECT_COUNT, auxiliary.subject_count) if auxiliary else 0.1 * rank
    gate_values = auxiliary.gates.evaluate(values) if auxiliary and auxiliary.gates else values[:, :0]
    mean_contrasts, covariance_contrasts, gate_contrasts, attributes = [], [], [], []
    residual_square = 0 * identity
    for name, classes in labels.items():
        for sides in list_contrasts(classes, subjects):
            sample_mean, sample_covariance = compute_contrast(sphered, subjects, classes, sides)
            if not auxiliary:
                sample_covariance = add_within_contrast(sample_covariance, sphered, subjects, classes, sides)
            noise_variance = sum(
                weight**2 * compute_mean_variance(subjects[classes == code]) for code, weight in sides.items()
            )
            mean_contrasts.append(estimate_mean_contrast(sample_mean, mean_basis, noise_variance))
            cutoff = fixed_cutoff or select_cutoff(sphered, subjects, classes, sides, covariance_basis)
            covariance_contrasts.append(estimate_contrasts(sample_covariance, covariance_basis, [cutoff])[0])
            residual_square += np.linalg.matrix_power(sample_covariance - covariance_contrasts[-1], 2)
            gate_contrasts.append(compute_contrast(gate_values, subjects, classes, sides)[0])
            attributes.append(name)
    reliability = subject_count / (subject_count + RESIDUAL_SUBJECT_COUNT)
    residual_scale = reliability / (residual_square.diagonal().mean() + 1e-12)
    return StoreModel(
        mean=mean,
        covariance=(subject_count * covariance + prior_count * explained) / (subject_count + prior_count),
        covariance_shift=explained - auxiliary.covariance if auxiliary and auxiliary.gates else 0 * identity,
        within_scatter=pool_within_scatter(sphered, subjects, std, auxiliary),
        mean_contrasts=np.array(mean_contrasts, np.float32).reshape(len(attributes), rank),
        covariance_contrasts=np.array(covariance_contrasts, np.float32).reshape(len(attributes), rank, rank),
        residual_square=residual_square * residual_scale,
        gate_mean=gate_values.mean(axis=0),
        gate_contrasts=np.array(gate_contrasts, np.float32).reshape(len(attributes), gate_values.shape[1]),
        attributes=tuple(dict.fromkeys(attributes)),
    )


def list_contrasts(classes: np.ndarray, subjects: np.ndarray) -> list[dict[int, float]]:
    """Return K - 1 contrasts that span the differences between K classes, each as a weight by class index."""
    codes = np.unique(classes[classes != UNKNOWN_CODE]).tolist()
    counts = {code: count_subjects(subjects[classes == code]) for code in codes}
    # With the large classes first, a small class's noise enters only the last contrasts.
    codes = sorted((code for code in codes if counts[code] >= MIN_CLASS_SUBJECT_COUNT), key=lambda code: -counts[code])
    rows = (np.sqrt(2) * helmert(len(codes))).tolist() if len(codes) > 1 else []
    return [{code: weight for code, weight in zip(codes, row, strict=True) if weight} for row in rows]


def compute_contrast(
    values: np.ndarray, subjects: np.ndarray, classes: np.ndarray, sides: Mapping[int, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted sums of the classes' means, (R,), and of their covariances, (R, R)."""
    mean, covariance = np.zeros(values.shape[1], np.float32), np.zeros((values.shape[1],) * 2, np.float32)
    for code, weight in sides.items():
        class_mean, class_covariance = compute_mean_and_covariance(values[classes == code], subjects[classes == code])
        mean += weight * class_mean
        covariance += weight * class_covariance
    return mean, covariance


def add_within_contrast(
    contrast: np.ndarray, values: np.ndarray, subjects: np.ndarray, classes: np.ndarray, sides: Mapping[int, float]
) -> np.ndarray:
    """Blend `contrast`, (R, R), with that of the within-subject scatters, as far as every class has mated pairs."""
    parts = [compute_within_scatter(values[classes == code], subjects[classes == code]) for code in sides]
    counts = [count / count_subjects(subjects[classes == code]) for code, (_, count) in zip(sides, parts, strict=True)]
    weight = WITHIN_WEIGHT * min(1, *counts)
    within = sum(side * scatter for side, (scatter, _) in zip(sides.values(), parts, strict=True))
    return (contrast + weight * within) / (1 + weight)


def estimate_mean_contrast(sample: np.ndarray, basis: LeastSquaresBasis, noise_variance: float) -> np.ndarray:
    """Return the fit of `sample`, (R,), by `basis`, plus part of the residual. `noise_variance` is of one component."""
    residual = sample - basis.project(sample)
    noise_share = min(1, noise_variance * (len(sample) - len(basis.rows)) / (residual @ residual + 1e-20))
    return sample - noise_share**RESIDUAL_MEAN_EXPONENT * residual


def estimate_contrasts(sample: np.ndarray, basis: LeastSquaresBasis, cutoffs: list[float]) -> list[np.ndarray]:
    """Return for each cutoff the fit of `sample`, (R, R), by `basis`, plus the residual's eigenvectors above it."""
    explained = basis.project(sample)
    eigenvalues, eigenvectors = np.linalg.eigh(sample - explained)
    standardized = np.abs(eigenvalues) / (eigenvalues.std() + 1e-20)
    return [explained + (eigenvectors * (eigenvalues * (standardized > each))) @ eigenvectors.T for each in cutoffs]


def select_cutoff(
    values: np.ndarray, subjects: np.ndarray, classes: np.ndarray, sides: Mapping[int, float], basis: LeastSquaresBasis
) -> float:
    """Return the highest cutoff whose estimate correlates about best with the contrast of held-out subjects."""
    folds, correlations = assign_folds(subjects, classes, CUTOFF_FOLD_COUNT, 0), np.zeros(len(CUTOFFS))
    for fold in range(CUTOFF_FOLD_COUNT):
        training, held_out = (
            compute_contrast(values[rows], subjects[rows], classes[rows], sides)[1]
            for rows in (folds != fold, folds == fold)
        )
        estimates = remove_trace(np.array(estimate_contrasts(training, basis, list(CUTOFFS))))
        correlations += l2_normalize(estimates.reshape(len(CUTOFFS), -1)) @ held_out.ravel()
    return CUTOFFS[int(np.argmax(MIN_CUTOFF_GAIN * correlations >= correlations.max()))]


def pool_within_scatter(
    sphered: np.ndarray, subjects: np.ndarray, std: np.ndarray, auxiliary: AuxiliaryModel | None
) -> np.ndarray:
    """Return the within-subject scatter, (R, R), with a mean eigenvalue of 1. It needs no mated pair."""
    prior = std**WITHIN_EXPONENT
    parts = [(np.diag(prior / prior.mean()), PRIOR_WITHIN_COUNT), compute_within_scatter(sphered, subjects)]
    if auxiliary:
        parts.append((auxiliary.within_scatter[0], min(MAX_AUXILIARY_WITHIN_COUNT, auxiliary.within_scatter[1])))
    scatters, counts = zip(*parts, strict=True)
    return np.average(scatters, axis=0, weights=counts).astype(np.float32)
