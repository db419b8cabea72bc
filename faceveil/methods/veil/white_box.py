"""Attacks on a gated veil head by an attacker who has its weights.

The correction balances the auxiliary cells. Where the gates are calibrated differently for another population, its
classes differ along the correction's own matrices, which the head gives away without estimation noise. And subjects
with similar gates keep a common covariance, so a class is a mixture of the gates' clusters.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import logsumexp
from sklearn.cluster import KMeans

from faceveil.attacks.features import Features, project_to_sphere
from faceveil.attacks.protocol import Attacker, AttackerCapability, AttackScores, LabelledFeatures, Scorer, cache_scorer
from faceveil.attacks.stacking import create_stacking_attacker, fit_mean_embedding_scorer
from faceveil.core.arrays import l2_normalize
from faceveil.methods.veil.gates import evaluate_quadratic_forms
from faceveil.methods.veil.moments import compute_mean_and_covariance
from faceveil.methods.veil.network import GatedLayer, read_gated_layer

CLUSTER_COUNT = 12
# A cluster's own covariance and the common one count equally at this many rows for each dimension.
ROWS_PER_DIMENSION = 20


def create_gate_attackers(weights: Mapping[str, np.ndarray], auxiliary: Sequence[LabelledFeatures]) -> list[Attacker]:
    """Return the attackers of an unkeyed head with these `weights`, or none if it has no gates.

    `auxiliary` are the attacker's labelled datasets, with their unprotected templates.
    """
    if (layer := read_gated_layer(weights)) is None:
        return []

    needs = AttackerCapability.LABELS | AttackerCapability.HEAD
    scorers = [fit_cluster_scorer(layer, auxiliary), *map(fit_mean_embedding_scorer, auxiliary)] if auxiliary else []
    scorers = list(map(cache_scorer, scorers))

    def fit_scorer(known: LabelledFeatures) -> Scorer:
        return create_stacking_attacker({"gates": [*scorers, fit_correction_scorer(layer, known)]}, needs).fit(known)

    return [Attacker(fit_scorer, needs, uses_all_samples=True)]


def fit_correction_scorer(layer: GatedLayer, known: LabelledFeatures) -> Scorer:
    """Score a template along each of the correction's K matrices and K shifts, for a later discriminant to weigh."""
    mean, covariance = compute_mean_and_covariance(l2_normalize(known.features.stored), known.person)
    precision = np.linalg.inv(covariance + 0.01 * covariance.diagonal().mean() * np.eye(len(mean), dtype=np.float32))
    forms, directions = layer.correction.matrices @ precision, precision @ layer.correction.shifts.T

    def score_probes(probes: Features) -> AttackScores:
        centred = l2_normalize(probes.stored) - mean
        # The stacking attacker subtracts the first column from the others.
        zeros = np.zeros((len(centred), 1))
        return {"correction": np.hstack([zeros, evaluate_quadratic_forms(centred, forms), centred @ directions])}

    return score_probes


def fit_cluster_scorer(layer: GatedLayer, datasets: Sequence[LabelledFeatures]) -> Scorer:
    """Score each class as a mixture of Gaussians of the protected templates, one for each cluster of gate values."""
    gates = np.concatenate([layer.compute_gates(l2_normalize(each.faces)) for each in datasets])
    values = np.concatenate([project_to_sphere(each.features.whitened) for each in datasets])
    codes = np.concatenate([each.codes for each in datasets])
    clusters = KMeans(min(CLUSTER_COUNT, len(gates)), n_init=1, max_iter=20, random_state=0).fit_predict(gates)
    clusters, common = (
        np.unique(clusters, return_inverse=True)[1],
        compute_mean_and_covariance(values, np.arange(len(values)))[1],
    )
    counts = np.ones((datasets[0].classes, clusters.max() + 1))
    np.add.at(counts, (codes, clusters), 1)
    log_shares, gaussians = np.log(counts / counts.sum(axis=1, keepdims=True)), []
    for cluster in range(clusters.max() + 1):
        members = values[clusters == cluster]
        mean, covariance = compute_mean_and_covariance(members, np.arange(len(members)))
        share = len(members) / (len(members) + ROWS_PER_DIMENSION * len(mean))
        covariance = share * covariance + (1 - share) * common + 1e-3 * np.eye(len(mean))
        gaussians.append((mean, np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)))

    def score_probes(probes: Features) -> AttackScores:
        sphered = project_to_sphere(probes.whitened)
        densities = [
            np.log(whitening.diagonal()).sum() - np.square((sphered - mean) @ whitening).sum(axis=1) / 2
            for mean, whitening in gaussians
        ]
        return {"clusters": logsumexp(np.transpose(densities)[:, None] + log_shares, axis=2)}

    return score_probes
