"""The attacker that trains gradient-boosted decision trees on binned columns.

The histograms of all nodes of one level are a single sparse matrix product, and one tree serves all classes.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array
from scipy.special import softmax

from faceveil.attacks.features import Features
from faceveil.attacks.protocol import AttackScores, LabelledFeatures, Scorer, to_class_columns

# The trees use only the individually most informative columns, since greedy splits seldom choose another.
BIN_COUNT, COMPONENT_COUNT, COLUMN_COUNT = 16, 16, 128
TREE_COUNT, DEPTH, LEARNING_RATE = 30, 4, 0.3
# Shrinks the value of a leaf that has few subjects. One subject adds at most 0.25 to a leaf's second derivative.
L2_PENALTY = 2.0


@dataclass(frozen=True)
class Tree:
    """A complete binary tree. Node i of one level has the children 2i and 2i + 1 in the next."""

    # For each level: each node's highest bin that goes to its first child, and the column that it tests.
    splits: list[tuple[np.ndarray, np.ndarray]]
    leaf_values: np.ndarray

    def predict(self, bins: np.ndarray) -> np.ndarray:
        """Return the leaf values of each row of `bins`."""
        nodes = np.zeros(len(bins), int)
        for split in self.splits:
            nodes = _select_children(nodes, bins, *split)
        return self.leaf_values[nodes]


def fit_boosted_trees(training: LabelledFeatures) -> Scorer:
    """Fit boosted trees on the stored values, the norm and the leading principal components. Its scores are logits."""
    columns = _build_columns(training.features)
    edges = np.sort(columns, axis=0)[np.linspace(0, len(training) - 1, BIN_COUNT + 1).astype(int)[1:-1]]
    bins, is_class = _assign_bins(columns, edges), training.targets > 0
    class_weights = is_class * training.weights[:, None]
    # The chi-squared statistic of bins against classes, up to a constant.
    tables = (_build_indicator_matrix(bins) @ class_weights).reshape(BIN_COUNT, -1, training.classes)
    statistics = (np.square(tables).sum(axis=2) / (tables.sum(axis=2) + 1e-30)).sum(axis=0)
    selected = np.sort(np.argsort(-statistics, kind="stable")[:COLUMN_COUNT])
    bins = np.ascontiguousarray(bins[:, selected])
    indicators = _build_indicator_matrix(bins)
    # Two classes need only one logit. With more, one tree has a value for each class in every leaf.
    logit_count = 1 if training.classes == 2 else training.classes
    logits, trees = np.zeros((len(training), logit_count), np.float32), []
    for _ in range(TREE_COUNT):
        probabilities = softmax(to_class_columns(logits), axis=1)
        curvatures = (probabilities * (1 - probabilities)).max(axis=1)
        derivatives = np.column_stack([(is_class - probabilities)[:, -logit_count:], curvatures])
        trees.append(_fit_tree(bins, indicators, derivatives * training.weights[:, None]))
        logits += trees[-1].predict(bins)

    def score_probes(probes: Features) -> AttackScores:
        probe_bins = _assign_bins(_build_columns(probes)[:, selected], edges[:, selected])
        return {"trees": to_class_columns(np.sum([tree.predict(probe_bins) for tree in trees], axis=0))}

    return score_probes


def _build_columns(features: Features) -> np.ndarray:
    return np.hstack([features.stored, features.length, features.whitened[:, :COMPONENT_COUNT]])


def _assign_bins(columns: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return (columns > edges[:, None]).sum(axis=0, dtype=np.uint8)


def _build_indicator_matrix(bins: np.ndarray) -> csc_array:
    """Return the matrix of shape (BIN_COUNT · columns, N) that sums N rows of values by bin and column."""
    row_count, column_count = bins.shape
    indices = (bins.astype(np.int32) * column_count + np.arange(column_count, dtype=np.int32)).ravel()
    starts = np.arange(0, bins.size + 1, column_count, dtype=np.int32)
    return csc_array((np.ones(bins.size, np.float32), indices, starts), (BIN_COUNT * column_count, row_count))


def _fit_tree(bins: np.ndarray, indicators: csc_array, derivatives: np.ndarray) -> Tree:
    """Fit one Newton step. Each row of `derivatives` is the log-likelihood's gradient, and then its curvature."""
    (row_count, column_count), nodes, splits = bins.shape, np.zeros(len(bins), int), []
    for node_count in 2 ** np.arange(DEPTH):
        by_node = derivatives[:, :, None] * (nodes[:, None, None] == np.arange(node_count))
        histograms = (indicators @ by_node.reshape(row_count, -1)).reshape(BIN_COUNT, column_count, -1)
        # Shape (derivatives, nodes, bins, columns): the sums over the rows that each split sends to the first child.
        sums = np.tri(BIN_COUNT, dtype=np.float32) @ histograms.transpose(2, 0, 1).copy()
        sums = sums.reshape(-1, node_count, BIN_COUNT, column_count)
        children = sums, sums[:, :, -1:] - sums
        gains = np.add(*(np.square(child[:-1]).sum(axis=0) / (child[-1] + L2_PENALTY) for child in children))
        splits.append(np.divmod(gains.reshape(node_count, -1).argmax(axis=1), column_count))
        nodes = _select_children(nodes, bins, *splits[-1])
    sums = np.column_stack([np.bincount(nodes, values, 2**DEPTH) for values in derivatives.T])
    return Tree(splits, LEARNING_RATE * sums[:, :-1] / (sums[:, -1:] + L2_PENALTY))


def _select_children(nodes: np.ndarray, bins: np.ndarray, max_bins: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return 2 * nodes + (bins[np.arange(len(bins)), columns[nodes]] > max_bins[nodes])
