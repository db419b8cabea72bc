"""A closed-form estimate of a projection's leakage, for comparing dimensions without running the attackers.

To first order, an attacker scores a template by a weighted sum of the class contrasts that they can measure: among
held-out subjects, and among the head's training subjects. The best weights, and the distance between classes that they
attain, follow from the inner products of those contrasts.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import helmert

from faceveil.attacks.extrapolation import compute_accuracy_from_distances
from faceveil.attacks.features import project_to_sphere
from faceveil.attacks.outcomes import ATTACK_FOLD_COUNT
from faceveil.attacks.stacking import KernelMeanEmbeddings
from faceveil.core.sampling import sample_rows
from faceveil.methods.veil.cross_validation import Fold
from faceveil.methods.veil.fitting import Population

# The modelled attacker has this many held-out subjects of each class.
ATTACKER_SUBJECT_COUNT = 2000
# They know the same share of the training subjects as in the audit.
KNOWN_SHARE = 1 - 1 / ATTACK_FOLD_COUNT
MAX_ROW_COUNT = 20_000
HELD_OUT, TRAINING = range(2)


def estimate_leakage(population: Population, folds: Sequence[Fold], dimension: int) -> float:
    """Return the balanced accuracy for the first hidden attribute, on the worse of held-out and training subjects."""
    subjects, codes = population.store.person[population.rows], population.classes[population.rows]
    is_sampled = sample_rows(subjects, MAX_ROW_COUNT, codes)
    subjects, codes, values = subjects[is_sampled], codes[is_sampled], population.values[is_sampled]
    class_count, products = len(population.store.attributes[population.hidden[0]].classes), []
    for fold in folds:
        sphered = project_to_sphere((values - fold.fitter.store_model.mean) @ fold.fitter.find_projection(dimension))
        is_held_out = fold.mask[population.rows[is_sampled]]
        held_out, training = (
            KernelMeanEmbeddings(sphered[rows], subjects[rows], codes[rows], class_count)
            for rows in (is_held_out, ~is_held_out)
        )
        products.append(_compute_contrast_products(held_out, training))
    grams, training_noises = (np.mean(parts, axis=0) for parts in zip(*products, strict=True))
    attacker_noises, squared_distances = held_out.dimensions * 2 / ATTACKER_SUBJECT_COUNT, np.zeros(2)
    for gram, attacker_noise, training_noise in zip(grams, attacker_noises, training_noises, strict=True):
        gram[HELD_OUT, HELD_OUT] = max(0, gram[HELD_OUT, HELD_OUT])
        for cohort, known_share in ((HELD_OUT, 1), (TRAINING, KNOWN_SHARE)):
            noise = np.diag([attacker_noise, training_noise / known_share])
            squared_distances[cohort] += _compute_attained_distance(gram[cohort], gram + noise)
    return compute_accuracy_from_distances(squared_distances.max() * (1 - np.eye(class_count)))


def _compute_contrast_products(
    held_out: KernelMeanEmbeddings, training: KernelMeanEmbeddings
) -> tuple[np.ndarray, np.ndarray]:
    """Return unbiased products of the contrasts, (2 terms, 2 cohorts, 2 cohorts), and the training noise, (2,)."""
    weights = helmert(held_out.classes) * np.sqrt(2)

    def average_contrasts(class_products: np.ndarray) -> np.ndarray:
        return np.einsum("jc,tcd,jd->t", weights, class_products, weights) / len(weights)

    gram = np.empty((2, 2, 2))
    gram[:, HELD_OUT, HELD_OUT] = average_contrasts(held_out.estimate_gram_matrix(held_out.compute_left_out_scores()))
    gram[:, TRAINING, TRAINING] = average_contrasts(training.estimate_gram_matrix(training.compute_left_out_scores()))
    gram[:, HELD_OUT, TRAINING] = gram[:, TRAINING, HELD_OUT] = average_contrasts(
        held_out.compute_gram_matrix(training)
    )
    return gram, average_contrasts(training.compute_gram_matrix(training)) - gram[:, TRAINING, TRAINING]


def _compute_attained_distance(signal: np.ndarray, gram: np.ndarray) -> float:
    """Return the squared distance. The products are estimates, so the eigenvalues of their correlation have a floor."""
    length = np.sqrt(gram.diagonal().clip(1e-12))
    variance, axes = np.linalg.eigh(gram / np.outer(length, length))
    return float((np.square((signal / length) @ axes) / variance.clip(0.1)).sum())
