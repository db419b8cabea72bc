"""Linkage of two stores that hold different samples of the same subjects under different keys.

A key preserves the scores within its store, so the two score matrices are noisy copies of one weighted graph. The
attack first matches templates by statistics of their scores, such as how much they resemble the rest of their store.
It then alternates between a soft assignment of the subjects and the rotation that this assignment implies.
"""

from collections.abc import Iterator

import numpy as np

from faceveil.attacks.features import fit_principal_directions
from faceveil.core.arrays import l2_normalize

MAX_COMPONENT_COUNT = 128
# The standard deviation of the logits that the rotation contributes, in each iteration. A low one keeps a weak
# alignment from reinforcing its own errors, and a high one lets a strong alignment converge.
LOGIT_STDS = (0.7, 0.7, 0.7, 1.0, 1.5, 2.0, 2.5, 2.5, 3.0, 3.0)
YIELDED_ITERATIONS = (0, 2, len(LOGIT_STDS) - 1)
SINKHORN_ITERATION_COUNT, MAX_LOGIT = 2, 30
# The assumed correlations between two samples of a subject: along a principal axis, of their mean scores, and of
# every other statistic.
AXIS_CORRELATION, MEAN_SCORE_CORRELATION, STATISTIC_CORRELATION = 0.7, 0.55, 0.17


def link_by_structure(first: np.ndarray, second: np.ndarray) -> Iterator[np.ndarray]:
    """Score each template of one store against each of another, from the scores within each store alone.

    Args:
        first: Shape (N, D). One template of each subject.
        second: Shape (N, E). Another template of each subject, in any order and under any other key.

    Yields:
        Scores of shape (N, N) after increasing numbers of iterations, each of which is a linkage function.
    """
    component_count = min(MAX_COMPONENT_COUNT, *first.shape, second.shape[1])
    (first_components, first_variances), (second_components, second_variances) = (
        _compute_components(store, component_count) for store in (first, second)
    )
    prior = _compute_rotation_prior(first_variances, second_variances, len(first))
    # An axis whose variance is far from its neighbours' is the same axis in both stores.
    initial_logits = (first_components * (AXIS_CORRELATION * prior.diagonal() ** 2)) @ second_components.T
    initial_logits += _compute_statistics(first, first_components) @ _compute_statistics(second, second_components).T
    assignment = _compute_assignment(initial_logits)
    yield np.log(assignment)
    for iteration, logit_std in enumerate(LOGIT_STDS):
        scores = _score_leaving_one_out(first_components, second_components, assignment - 1 / len(first), prior)
        assignment = _compute_assignment(initial_logits + scores * (logit_std / (scores.std() + 1e-20)))
        if iteration in YIELDED_ITERATIONS:
            yield np.log(assignment)


def _compute_components(templates: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` whitened principal components, signed by their third moment, and their variances."""
    weights = np.full(len(templates), 1 / len(templates), np.float32)
    centre, variances, axes = fit_principal_directions(templates, weights)
    variances, axes = np.maximum(variances[:count], 1e-12), axes[:, :count]
    components = (l2_normalize(templates) - centre) @ axes / np.sqrt(variances)
    components *= np.sign((np.square(components) * components).sum(axis=0))
    padding = count - len(variances)
    return np.pad(components, ((0, 0), (0, padding))), np.pad(variances, (0, padding), mode="edge")


def _compute_statistics(templates: np.ndarray, components: np.ndarray) -> np.ndarray:
    """Return statistics of each template that no key changes. Their inner product is a log-likelihood ratio."""
    vectors, directions = l2_normalize(templates), l2_normalize(components)
    scores = directions @ directions.T
    np.fill_diagonal(scores, 0)
    squares, count = np.square(scores), components.shape[1]
    band_norms = [np.linalg.norm(band, axis=1) for band in np.split(components, [count // 8, count // 2], axis=1)]
    statistics = np.column_stack(
        [vectors @ vectors.mean(axis=0), (squares * scores).sum(axis=1), np.square(squares).sum(axis=1), *band_norms]
    )
    correlations = np.r_[MEAN_SCORE_CORRELATION, [STATISTIC_CORRELATION] * (statistics.shape[1] - 1)]
    scales = np.sqrt(correlations / (1 - correlations**2)) / (statistics.std(axis=0) + 1e-12)
    return ((statistics - statistics.mean(axis=0)) * scales).astype(np.float32)


def _compute_rotation_prior(first_variances: np.ndarray, second_variances: np.ndarray, row_count: int) -> np.ndarray:
    """Return the expected squared cosine between each pair of principal axes. Sampling mixes axes of like variance."""
    mixing_width = np.sqrt(len(first_variances) / row_count) * (1 - AXIS_CORRELATION**2)
    prior = 1 / (1 + np.square(np.log(first_variances[:, None] / second_variances) / mixing_width))
    return (prior / np.sqrt(prior.sum(axis=0) * prior.sum(axis=1, keepdims=True))).astype(np.float32)


def _compute_assignment(logits: np.ndarray) -> np.ndarray:
    """Return the nearly doubly stochastic matrix of `logits`, by Sinkhorn's iteration."""
    weights = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -MAX_LOGIT))
    for _ in range(SINKHORN_ITERATION_COUNT):
        weights /= weights.sum(axis=1, keepdims=True)
        weights /= weights.sum(axis=0)
    return weights


def _score_leaving_one_out(
    first: np.ndarray, second: np.ndarray, assignment: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Score each pair under the rotation that the `assignment` of all other rows implies.

    With its own rows included, every pair that the assignment favours would confirm itself.
    """
    forward, backward = assignment @ second, assignment.T @ first
    rotation = prior * (first.T @ forward)
    row_terms, column_terms = np.square(first) @ prior, np.square(second) @ prior.T
    scores = (first @ rotation - row_terms * forward) @ second.T - first @ (column_terms * backward).T
    return scores + assignment * (row_terms @ np.square(second).T)
