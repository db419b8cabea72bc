"""Support for the stored heads of release 0.1: folded veil heads, the attack on them, and exact training hashes.

Beside its direct part, a folded head stores the Gram matrices of two small matrices. Each Gram matrix determines its
matrix up to a rotation. With one Gaussian per class for the vector before folding, the squared distance to a class is a
quadratic form in the two unknown rotations, and the attack minimizes it.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from scipy.stats import ortho_group

from faceveil.attacks.features import Features
from faceveil.attacks.gaussians import Gaussian, compute_class_moments, fit_pooled_gaussians
from faceveil.attacks.protocol import Attacker, AttackerCapability, AttackScores, LabelledFeatures, Scorer
from faceveil.core.arrays import l2_normalize
from faceveil.methods.head import Head
from faceveil.methods.keys import read_model_weights
from faceveil.methods.training_hashes import HASH_BYTE_COUNT
from faceveil.metrics.comparators import CosineComparator

# Each matrix is scored against the direct part in ROTATION_COUNT rotations. The best ones are then scored in pairs.
ROTATION_COUNT, SHORTLIST_SIZE = 4096, 96
# The signal is in covariances that no head has balanced, and it is strong, so they need little shrinkage.
SUBJECTS_PER_COMPONENT = 0.5
BLOCK_ROW_COUNT = 256


class FoldedComparator(CosineComparator):
    """Cosine similarity, which also exposes the direct and the folded part to an attacker who knows the layout."""

    def __init__(self, direct: int, folded: int) -> None:
        self.direct, self.folded = slice(direct), slice(direct, direct + folded)
        self.is_partly_invertible = folded > 0

    def extract_exposed_features(self, templates: np.ndarray) -> dict[str, np.ndarray]:
        parts = {"direct_part": self.direct, "folded_part": self.folded} if self.is_partly_invertible else {}
        return {name: templates[:, part] for name, part in parts.items()}


class FoldedWeights:
    """A folded head's weights. Vectors before folding are scaled so that each value has a variance of about 1."""

    def __init__(self, head: Head) -> None:
        self.weights, self.parts = read_model_weights(head.model), FoldedComparator(**head.record.layout)
        self.matrices, self.layers, self.side = self.weights["as_matrices"][1:].tolist()
        self.direct = self.parts.direct.stop

    def compute_prefold_vectors(self, unprotected: np.ndarray) -> np.ndarray:
        """Return the vector that the head computes before folding, for each row of `unprotected` (N×D)."""
        normalized, weights = l2_normalize(unprotected), self.weights
        direct = l2_normalize(normalized @ weights["matrix"] + weights["offset"]) * self.direct**0.5
        prefold_matrices = l2_normalize(
            (normalized @ weights["further"] + weights["further_offset"]).reshape(len(normalized), self.matrices, -1)
        )
        return np.hstack([direct, prefold_matrices.reshape(len(normalized), -1) * prefold_matrices.shape[2] ** 0.5])

    def unfold_templates(self, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the direct part of each row of `stored` (N×E), and its matrices up to a rotation of their layers."""
        entries = stored[:, self.parts.folded].reshape(len(stored), self.matrices, -1) / self.weights["scales"]
        grams = np.zeros((len(stored), self.matrices, self.side, self.side), np.float32)
        grams[:, :, *np.triu_indices(self.side)] = entries
        values, vectors = np.linalg.eigh(grams, "U")
        # The head subtracted a constant from the diagonal. The remaining eigenvalues estimate that offset.
        values = (values[..., -self.layers :] - values[..., : -self.layers].mean(axis=2, keepdims=True)).clip(1e-20)
        values *= self.layers * self.side / values.sum(axis=2, keepdims=True)
        matrices = (vectors[..., -self.layers :] * np.sqrt(values)[:, :, None]).swapaxes(2, 3)
        return l2_normalize(stored[:, self.parts.direct]) * self.direct**0.5, matrices


def create_unfolding_attackers(head: Head, auxiliary: Sequence[LabelledFeatures]) -> list[Attacker]:
    """Return the attacker that inverts the fold of `head`, or no attacker if the head has no folded part."""
    if not head.comparator.is_partly_invertible:
        return []
    folded_weights = FoldedWeights(head)
    rotations = (
        ortho_group.rvs(folded_weights.layers, ROTATION_COUNT, random_state=0)
        .reshape(ROTATION_COUNT, -1)
        .astype(np.float32)
    )
    auxiliary_moments = [
        compute_class_moments(folded_weights.compute_prefold_vectors(dataset.faces), dataset) for dataset in auxiliary
    ]

    def fit_scorer(training: LabelledFeatures) -> Scorer:
        models = fit_pooled_gaussians(
            folded_weights.compute_prefold_vectors(training.faces), training, auxiliary_moments, SUBJECTS_PER_COMPONENT
        )

        def score_probes(probes: Features) -> AttackScores:
            scores = np.empty((len(probes), len(models)))
            for start in range(0, len(probes), BLOCK_ROW_COUNT):
                parts = folded_weights.unfold_templates(probes.stored[rows := slice(start, start + BLOCK_ROW_COUNT)])
                for code, model in enumerate(models):
                    scores[rows, code] = model.log_scale - compute_min_distance(model, *parts, rotations) / 2
            return {"unfolding": scores}

        return score_probes

    return [Attacker(fit_scorer, AttackerCapability.LABELS | AttackerCapability.HEAD, uses_all_samples=True)]


def compute_min_distance(
    model: Gaussian, direct: np.ndarray, matrices: np.ndarray, rotations: np.ndarray
) -> np.ndarray:
    """Return each template's squared Mahalanobis distance, minimized over pairs of rotations.

    Args:
        model: The Gaussian of one class, for the vectors before folding.
        direct: The direct parts, N×K.
        matrices: The unfolded matrices, N×2×L×S.
        rotations: Flattened L×L rotation matrices, R×L².
    """
    count, _, layers, side = matrices.shape
    direct_dimension, precision = direct.shape[1], model.whitening @ model.whitening.T
    fixed = np.hstack([direct, np.zeros((count, len(precision) - direct_dimension), np.float32)]) - model.mean
    gradient = fixed @ precision
    # The distance is rᵀ A r + 2 bᵀ r + c, where r holds the entries of both rotations.
    precision_blocks = precision[direct_dimension:, direct_dimension:].reshape(2, layers, side, 2, layers, side)
    quadratic = np.einsum("nams,alsbpt->nalmbpt", matrices, precision_blocks, optimize=True)
    quadratic = np.einsum("nalmbpt,nbqt->nalmbpq", quadratic, matrices, optimize=True).reshape(
        count, 2, layers**2, 2, -1
    )
    linear = (gradient[:, direct_dimension:].reshape(matrices.shape) @ matrices.swapaxes(2, 3)).reshape(count, 2, -1)
    products = (rotations[:, :, None] * rotations[:, None]).reshape(len(rotations), -1)
    costs, shortlists = [], []
    for index in (0, 1):
        marginal_costs = (
            quadratic[:, index, :, index].reshape(count, -1) @ products.T + 2 * linear[:, index] @ rotations.T
        )
        best_indices = np.argpartition(marginal_costs, SHORTLIST_SIZE, axis=1)[:, :SHORTLIST_SIZE]
        costs.append(np.take_along_axis(marginal_costs, best_indices, axis=1))
        shortlists.append(rotations[best_indices])
    pair_costs = (
        2 * shortlists[0] @ quadratic[:, 0, :, 1] @ shortlists[1].swapaxes(1, 2)
        + costs[0][:, :, None]
        + costs[1][:, None]
    )
    return pair_costs.min(axis=(1, 2)) + (gradient * fixed).sum(axis=1)


def compute_exact_hashes(embeddings: np.ndarray) -> np.ndarray:
    """Return the training hash of release 0.1 for each row of `embeddings` (N×D). It matches identical values only."""
    rounded = np.rint(embeddings / np.abs(embeddings).max(axis=1, keepdims=True) * 127).astype(np.int8)
    return np.array(
        [hashlib.sha256(row.tobytes()).digest()[:HASH_BYTE_COUNT] for row in rounded], f"S{HASH_BYTE_COUNT}"
    )
