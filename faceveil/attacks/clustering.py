"""The store-only attacker: classes that occupy different subspaces form clusters under the squared cosine."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from faceveil.attacks.features import Features, compute_kernel_components
from faceveil.attacks.kernels import CosineFunction
from faceveil.attacks.protocol import Attacker, AttackerCapability, AttackScores, LabelledFeatures, Scorer
from faceveil.core.arrays import l2_normalize

MAX_CLUSTERED_SUBJECT_COUNT = 4000
# The number of leading kernel components to try. An attribute is seldom in a later one.
LEADING_COMPONENT_COUNT = 3
SELF_TRAINING_ROUNDS = 5
# A squared cosine above this is a template's similarity to itself, which says nothing about its cluster.
SELF_SIMILARITY = 0.999


@dataclass(frozen=True)
class Partition:
    """A clustering that assigns a template by its mean similarity to the members of each cluster."""

    members: np.ndarray
    assign: Callable[[np.ndarray], np.ndarray]


def create_clustering_attacker(store: Features, class_count: int, compute_cosines: CosineFunction) -> Attacker:
    """Return an attacker that clusters the store without labels.

    Labels only select one of a few partitions and map its clusters to classes, which an attacker could do from a few
    known subjects or from the cluster sizes.

    Args:
        store: One template per subject, in random order.
        class_count: The number of classes.
        compute_cosines: Computes the similarities of the centred templates.
    """
    sample = store[:MAX_CLUSTERED_SUBJECT_COUNT]
    kernel = _square_cosines(compute_cosines(sample, sample))
    spectrum = compute_kernel_components(kernel, max(LEADING_COMPONENT_COUNT, class_count))
    starts = [(vector[:, None], 2) for vector in spectrum.T[:LEADING_COMPONENT_COUNT]]
    starts += [
        (spectrum[:, : cluster_count - 1], cluster_count)
        for cluster_count in range(3, class_count + 2)
        if class_count > 2
    ]
    partitions = [_fit_self_trained_partition(kernel, *start) for start in starts]
    # Classes with different means separate along the first principal axis, which the squared cosine hides.
    assign_along_axis = _fit_gaussian_mixture(l2_normalize(sample.principal)[:, :1], 2)

    def assign_clusters(features: Features) -> list[np.ndarray]:
        similarities = _square_cosines(compute_cosines(features, sample))
        return [
            *(partition.assign(similarities @ partition.members) for partition in partitions),
            assign_along_axis(l2_normalize(features.principal)[:, :1]),
        ]

    def fit_scorer(training: LabelledFeatures) -> Scorer:
        votes = (training.targets > 0) * training.weights[:, None]
        tables = [
            np.equal.outer(range(class_count + 1), cluster) @ votes for cluster in assign_clusters(training.features)
        ]
        best = int(np.argmax([table.max(axis=1).sum() for table in tables]))

        def score_probes(probes: Features) -> AttackScores:
            return {"clustering": np.eye(class_count)[tables[best].argmax(axis=1)[assign_clusters(probes)[best]]]}

        return score_probes

    return Attacker(fit_scorer, AttackerCapability.STORE)


def _square_cosines(cosines: np.ndarray) -> np.ndarray:
    squares = np.square(cosines, out=cosines)
    squares[squares > SELF_SIMILARITY] = 0
    return squares


def _fit_self_trained_partition(kernel: np.ndarray, coordinates: np.ndarray, cluster_count: int) -> Partition:
    """Refine a clustering by repeatedly assigning each template to its most similar cluster."""
    assign = _fit_gaussian_mixture(coordinates, cluster_count)
    for _ in range(SELF_TRAINING_ROUNDS):
        shares = np.equal.outer(assign(coordinates), range(cluster_count)).astype(np.float32)
        shares /= np.maximum(shares.sum(axis=0), 1)
        members = shares[:, 1:] - shares[:, :1]
        assign = _fit_gaussian_mixture(coordinates := kernel @ members, cluster_count)
    return Partition(members, assign)


def _fit_gaussian_mixture(coordinates: np.ndarray, cluster_count: int) -> Callable[[np.ndarray], np.ndarray]:
    from sklearn.mixture import GaussianMixture  # Slow to import, and model selection does not need it.

    scale = coordinates.std(axis=0, dtype=float) + 1e-30
    if len(np.unique(coordinates, axis=0)) <= cluster_count:
        return lambda points: np.zeros(len(points), int)
    mixture = GaussianMixture(cluster_count, reg_covar=1e-3, tol=1e-2, random_state=0).fit(coordinates / scale)
    return lambda points: mixture.predict(points / scale)
