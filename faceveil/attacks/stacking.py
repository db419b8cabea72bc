"""Attackers that combine kernel mean embeddings with other scores, using weights learnt on training subjects only."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from faceveil.attacks.features import Features
from faceveil.attacks.gaussians import (
    SUBJECTS_PER_DIMENSION,
    compute_class_moments,
    compute_log_densities,
    fit_pooled_gaussians,
)
from faceveil.attacks.moments import compute_sample_weights, compute_scatter
from faceveil.attacks.protocol import Attacker, AttackerCapability, AttackScores, LabelledFeatures, Scorer

# Keeps the whitening of scores finite if two of them are collinear.
RIDGE = 0.01


class KernelMeanEmbeddings:
    """Each class's mean under the kernel c + c²/2, where c is the inner product of two sphered templates.

    For a weak leak, a template's product with these means is the log-likelihood ratio of the classes. The mean term and
    the covariance term are kept separate, since an attacker learns the first from far fewer subjects.

    Args:
        sphered: Shape (N, D). Sphered templates.
        subject_ids: Shape (N,). Each row's subject.
        codes: Shape (N,). Each row's class.
        class_count: The number of classes.
    """

    def __init__(self, sphered: np.ndarray, subject_ids: np.ndarray, codes: np.ndarray, class_count: int) -> None:
        self.sphered, self.person, self.codes, self.classes = sphered, subject_ids, codes, class_count
        self.width, self.weights = sphered.shape[1], np.zeros(len(codes), np.float32)
        self.means = np.zeros((class_count, self.width), np.float32)
        self.excess = np.zeros((class_count, self.width, self.width), np.float32)
        for code in range(class_count):
            weights = self.weights[codes == code] = compute_sample_weights(subject_ids[codes == code])
            self.means[code] = weights @ sphered[codes == code]
            self.excess[code] = compute_scatter(sphered[codes == code], weights) - np.eye(self.width)

    @classmethod
    def from_features(cls, training: LabelledFeatures, part: str | None = None) -> "KernelMeanEmbeddings":
        """Create the mean embeddings of `training`, or of its exposed `part`."""
        features = training.features if part is None else training.features.parts[part]
        return cls(features.sphered, training.person, training.codes, training.classes)

    @property
    def dimensions(self) -> np.ndarray:
        """The parameter counts of the mean term and the covariance term."""
        return np.array([self.width, self.width * (self.width + 1) / 2])

    @cached_property
    def shares(self) -> np.ndarray:
        """Shape (subjects, classes). Each subject's weight in each class mean."""
        shares = np.zeros((self.person.max() + 1, self.classes))
        np.add.at(shares, (self.person, self.codes), self.weights)
        return shares

    def compute_scores(self, sphered: np.ndarray) -> np.ndarray:
        """Return the products of `sphered` with the class means, in shape (rows, 2 terms, classes)."""
        quadratic = [np.einsum("ij,ij->i", sphered @ excess, sphered) / 2 for excess in self.excess]
        return np.stack([sphered @ self.means.T, np.transpose(quadratic)], axis=1)

    def compute_left_out_scores(self) -> np.ndarray:
        """Return the leave-one-subject-out scores of the training rows."""
        scores, order = self.compute_scores(self.sphered), np.argsort(self.person, kind="stable")
        for offset in range(np.bincount(self.person).max()):
            first, second = order[: len(order) - offset], order[offset:]
            is_same_subject = self.person[first] == self.person[second]
            first, second = first[is_same_subject], second[is_same_subject]
            product = np.einsum("ij,ij->i", self.sphered[first], self.sphered[second])
            kernel = np.column_stack([product, (product**2 - self.width) / 2])
            for row, other in ((first, second), (second, first))[: 2 if offset else 1]:
                scores[row, :, self.codes[other]] -= kernel * self.weights[other, None]
        return scores / np.maximum(1 - self.shares[self.person], 1e-6)[:, None]

    def compute_gram_matrix(self, other: "KernelMeanEmbeddings") -> np.ndarray:
        """Return the products of these class means with those of `other`, in shape (2 terms, classes, classes)."""
        excess = np.tensordot(self.excess, other.excess, ((1, 2), (1, 2)))
        return np.stack([self.means @ other.means.T, excess / 2]).astype(float)

    def estimate_gram_matrix(self, left_out_scores: np.ndarray) -> np.ndarray:
        """Return the unbiased estimate of these class means' products with themselves, given their left-out scores."""
        members = (self.codes[:, None] == np.arange(self.classes)) * self.weights[:, None]
        products = np.einsum("ic,itd->tcd", members, left_out_scores)
        return (products + products.transpose(0, 2, 1)) / 2


def fit_mean_embedding_scorer(dataset: LabelledFeatures) -> Scorer:
    """Return the scorer that gives the products with the mean embeddings of `dataset`, each of the two terms apart."""
    embeddings = _compute_mean_embeddings(dataset)

    def score_probes(probes: Features) -> AttackScores:
        return {
            f"{part}_{term}" if part else term: scores[:, term_index]
            for part, scores in zip(embeddings, _score_parts(embeddings, probes), strict=True)
            for term_index, term in enumerate(("mean_term", "covariance_term"))
        }

    return score_probes


def create_stacking_attacker(stacks: Mapping[str, Sequence[Scorer]], needs: AttackerCapability) -> Attacker:
    """Return an attacker that fits linear discriminants on its training subjects' mean embeddings and other scores.

    A weight can be negative: if a head has balanced the union of two datasets, their class differences are opposite.

    Args:
        stacks: For each discriminant, by its name in the results, the further scorers that it uses. They must have
            been trained on other subjects.
        needs: The capabilities that those scorers need.
    """

    def stack_scores(own_scores: list[np.ndarray], name: str, features: Features) -> np.ndarray:
        return _stack_contrasts(
            own_scores + [scores for scorer in stacks[name] for scores in scorer(features).values()]
        )

    def fit_scorer(training: LabelledFeatures) -> Scorer:
        embeddings = _compute_mean_embeddings(training)
        left_out = [part_embeddings.compute_left_out_scores() for part_embeddings in embeddings.values()]
        weights = {
            name: _fit_discriminant(stack_scores(left_out, name, training.features), training) for name in stacks
        }

        def score_probes(probes: Features) -> AttackScores:
            own_scores = _score_parts(embeddings, probes)
            return {
                name: stack_scores(own_scores, name, probes) @ weights[name][:-1] + weights[name][-1] for name in stacks
            }

        return score_probes

    return Attacker(fit_scorer, needs, uses_all_samples=True)


def create_pooled_gaussian_attacker(auxiliary_datasets: Sequence[LabelledFeatures]) -> Attacker:
    """Return the Gaussian attacker that pools its training subjects with `auxiliary_datasets`."""
    auxiliary_moments = [compute_class_moments(other.features.whitened, other) for other in auxiliary_datasets]

    def fit_scorer(training: LabelledFeatures) -> Scorer:
        models = fit_pooled_gaussians(training.features.whitened, training, auxiliary_moments, SUBJECTS_PER_DIMENSION)
        return lambda probes: {"pooled_gaussian": compute_log_densities(models, probes.whitened)}

    return Attacker(fit_scorer, AttackerCapability.LABELS | AttackerCapability.OTHER_PEOPLE, uses_all_samples=True)


def _compute_mean_embeddings(dataset: LabelledFeatures) -> dict[str | None, KernelMeanEmbeddings]:
    """Return the mean embeddings of each part that the method exposes, or else of the whole template."""
    return {part: KernelMeanEmbeddings.from_features(dataset, part) for part in [*dataset.features.parts] or (None,)}


def _score_parts(embeddings: dict[str | None, KernelMeanEmbeddings], features: Features) -> list[np.ndarray]:
    return [
        part_embeddings.compute_scores((features.parts[part] if part else features).sphered)
        for part, part_embeddings in embeddings.items()
    ]


def _stack_contrasts(scores: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the differences between each class's scores and the first class's."""
    return np.hstack([(values[..., 1:] - values[..., :1]).reshape(len(values), -1) for values in scores]).astype(float)


def _fit_discriminant(contrasts: np.ndarray, training: LabelledFeatures) -> np.ndarray:
    """Return weights with one column per class and the bias in the last row, shrunk by their estimation noise."""
    shares = (training.targets > 0) * training.weights[:, None]
    shares /= shares.sum(axis=0)
    means = shares.T @ contrasts
    residuals = (contrasts - means[training.codes]) * np.sqrt(training.weights / training.weights.sum())[:, None]
    scale = np.linalg.norm(residuals, axis=0) + 1e-12
    variance, axes = np.linalg.eigh((residuals / scale).T @ (residuals / scale))
    whitening = (axes / np.sqrt(variance.clip(0) + RIDGE)) @ axes.T / scale[:, None]
    centres = (means - means.mean(axis=0)) @ whitening
    noise = (1 - 1 / training.classes) * np.mean(
        [1 / len(np.unique(training.person[rows])) for rows in training.iterate_class_masks()]
    )
    # The James-Stein factor has a positive floor, so that a direction remains when none is significant.
    centres *= np.maximum(0.01, 1 - noise / (np.square(centres).mean(axis=0) + 1e-30))
    weights = whitening @ centres.T
    return np.vstack([weights, -means.mean(axis=0) @ weights - np.square(centres).sum(axis=1) / 2])
