"""PE-MIU (Terhörst et al. 2020), its comparator, and the attack that inverts its shuffle.

PE-MIU shuffles the blocks of each template, and matches the blocks of two templates to compare them.

A backbone's templates lie near a subspace, and only the original order of a template's blocks does so too. The attack
finds that order by expectation propagation, alternating between two constraints: each position holds exactly one block,
and the whole vector follows the Gaussian of unprotected templates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from faceveil.attacks.features import FeatureExtractor, Features
from faceveil.attacks.gaussians import fit_gaussian_attacker
from faceveil.attacks.kernels import fit_kernel_ridge
from faceveil.attacks.moments import Moments, compute_moments
from faceveil.attacks.protocol import Attacker, AttackerCapability, AttackScores, LabelledFeatures, Scorer
from faceveil.core.arrays import l2_normalize
from faceveil.core.templates import Templates
from faceveil.methods.baselines import PeMiuOptions
from faceveil.methods.head import SHUFFLE_KEYS, Head
from faceveil.methods.protocol import Candidate
from faceveil.metrics.comparators import CosineComparator, find_top_indices

ITERATION_COUNT, SINKHORN_ITERATION_COUNT = 24, 6
# The weight of each iteration's new message. An undamped update overshoots.
DAMPING = 0.6
# The minimum variance of an axis, as a share of the mean variance. It allows for estimation error.
VARIANCE_FLOOR = 1e-3
BLOCK_ROW_COUNT = 512
# A search computes exact scores for this many gallery rows per probe.
SHORTLIST_SIZE = 80
# Order-invariant features use the products of values that are fewer than this many positions apart in a block.
MAX_PRODUCT_LAG = 16


def fit_pe_miu_candidates(train: Templates, options: PeMiuOptions) -> Iterator[Candidate]:
    """Yield a shuffling head for each block size that divides the dimension of `train` into two or more blocks."""
    nodes = f"""
        blocks = Reshape(x, as_blocks)
        sorted, order = TopK({SHUFFLE_KEYS}, count)
        rows = Unsqueeze(order, last)
        shuffled = GatherND<batch_dims=1>(blocks, rows)
        y = Flatten(shuffled)
    """
    for block in options.blocks:
        count, remainder = divmod(train.width, block)
        if count > 1 and not remainder:
            weights = {"as_blocks": np.array([0, count, block]), "count": np.array([count]), "last": np.array([2])}
            head = Head.from_graph(nodes, weights, train.width, train.width, shuffle_keys=count)
            yield Candidate({"block": block}, head.with_record(layout={"block": block}))


class BlockMatchingComparator(CosineComparator):
    """Cosine similarity after the optimal assignment between two templates' blocks of `block` values."""

    name = "cosine of the best-matched blocks"
    slow = is_partly_invertible = True

    def __init__(self, block: int) -> None:
        self.block = block

    def paired(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        products = self._split_blocks(first) @ self._split_blocks(second).transpose(0, 2, 1)
        # As published, blocks are matched by distance. Their products then add up to the cosine.
        squares = [np.square(self._split_blocks(side)).sum(axis=2) for side in (first, second)]
        distances = squares[0][:, :, None] + squares[1][:, None, :] - 2 * products
        np.sqrt(np.maximum(distances, 0, out=distances), out=distances)
        matched_indices = np.array([linear_sum_assignment(costs)[1] for costs in distances], int)
        return np.take_along_axis(products, matched_indices.reshape(*products.shape[:2], 1), 2).sum(axis=(1, 2))

    def matrix(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.array([self.paired(np.broadcast_to(row, second.shape), second) for row in first])

    def find_best_matches(self, probes: np.ndarray, known: np.ndarray, count: int) -> np.ndarray:
        """Return the indices of the `count` best rows of `known` for each probe.

        Exact scores are computed for a shortlist, which is ranked by matching each block independently.
        """
        blocks = self._split_blocks(known)
        gallery_blocks = np.ascontiguousarray(blocks.transpose(2, 1, 0)).reshape(self.block, -1)
        approximate_scores = np.empty((len(probes), len(known)), np.float32)
        for score_row, probe in zip(approximate_scores, self._split_blocks(probes), strict=True):
            products = (probe @ gallery_blocks).reshape(len(probe), len(probe), len(known))
            score_row[:] = products.max(axis=0).sum(axis=0) + products.max(axis=1).sum(axis=0)
        shortlist = find_top_indices(approximate_scores, min(len(known), max(count, SHORTLIST_SIZE)))
        exact_scores = np.concatenate(
            [self.matrix(probe[None], known[rows]) for probe, rows in zip(probes, shortlist, strict=True)]
        )
        return np.take_along_axis(shortlist, find_top_indices(exact_scores, count), 1)

    def extract_exposed_features(self, templates: np.ndarray) -> dict[str, np.ndarray]:
        """Return features that no shuffle changes: sums of the blocks' values and products, and the sorted norms."""
        blocks = self._split_blocks(templates)
        rows, columns = np.triu_indices(self.block)
        is_within_lag = columns - rows < MAX_PRODUCT_LAG
        products = (blocks.transpose(0, 2, 1) @ blocks)[:, rows[is_within_lag], columns[is_within_lag]]
        norms = np.sort(np.linalg.norm(blocks, axis=2), axis=1)
        return {"order_blind": np.hstack([blocks.sum(axis=1), products * self.block**0.5, norms])}

    def _split_blocks(self, templates: np.ndarray) -> np.ndarray:
        return l2_normalize(templates).reshape(len(templates), templates.shape[1] // self.block, self.block)


def create_unshuffling_attackers(head: Head, auxiliary: Sequence[LabelledFeatures]) -> list[Attacker]:
    """Return the attacker that restores the order of the blocks before it classifies a template."""
    block_size = head.record.layout["block"]
    auxiliary_moments = [_compute_overall_moments(dataset) for dataset in auxiliary]

    def fit_scorer(training: LabelledFeatures) -> Scorer:
        prior = Moments.pool_parts(
            [_compute_overall_moments(training), *auxiliary_moments], [1] * (1 + len(auxiliary_moments))
        )
        extract_features = FeatureExtractor(l2_normalize(training.faces), training.person)
        unprotected = replace(training, features=extract_features(l2_normalize(training.faces)))
        scorers = [fit_kernel_ridge(unprotected), fit_gaussian_attacker(unprotected)]

        def score_probes(probes: Features) -> AttackScores:
            parts = np.array_split(probes.stored, 1 + len(probes) // BLOCK_ROW_COUNT)
            restored = extract_features(
                l2_normalize(np.concatenate([unshuffle_blocks(part, block_size, prior) for part in parts]))
            )
            return {f"unshuffled_{name}": scores for scorer in scorers for name, scores in scorer(restored).items()}

        return score_probes

    return [Attacker(fit_scorer, AttackerCapability.LABELS | AttackerCapability.HEAD)]


def unshuffle_blocks(stored: np.ndarray, block_size: int, prior: Moments) -> np.ndarray:
    """Return the posterior mean of each template before shuffling. Blocks of uncertain position are averaged.

    Args:
        stored: The shuffled templates, N×D.
        block_size: The number of values in a block.
        prior: The mean and covariance of normalized unprotected templates.
    """
    variance, axes = (array.astype(np.float32) for array in np.linalg.eigh(prior.covariance))
    floor = VARIANCE_FLOOR * variance.mean() + 1e-12
    variance, mean = variance.clip(0) + floor, prior.mean.astype(np.float32)
    blocks = l2_normalize(stored).reshape(len(stored), -1, block_size)
    squared_norms = np.square(blocks).sum(axis=2)[:, None]
    estimate, noise = np.tile(mean, (len(stored), 1)), np.full((len(stored), 1), variance.mean())
    for _ in range(ITERATION_COUNT):
        assignment = _normalize_sinkhorn(
            (estimate.reshape(blocks.shape) @ blocks.swapaxes(1, 2) - squared_norms / 2) / noise[:, None]
        )
        expected = (assignment @ blocks).reshape(stored.shape)
        posterior_variance = ((assignment * squared_norms).sum(axis=(1, 2)) - np.square(expected).sum(axis=1))[
            :, None
        ] / stored.shape[1]
        message, message_variance = _compute_extrinsic_message(
            expected, np.maximum(posterior_variance, floor / 10), estimate, noise
        )
        gain = variance / (variance + message_variance)
        smoothed = mean + (((message - mean) @ axes) * gain) @ axes.T
        message, message_variance = _compute_extrinsic_message(
            smoothed, (gain * message_variance).mean(axis=1, keepdims=True), message, message_variance
        )
        estimate, noise = estimate + DAMPING * (message - estimate), noise + DAMPING * (message_variance - noise)
    return expected


def _compute_extrinsic_message(
    mean: np.ndarray, variance: np.ndarray, prior_mean: np.ndarray, prior_variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Divide a Gaussian posterior by its prior, so that no evidence is counted twice."""
    variance = np.minimum(variance, 0.95 * prior_variance)
    extrinsic_variance = 1 / (1 / variance - 1 / prior_variance)
    return extrinsic_variance * (mean / variance - prior_mean / prior_variance), extrinsic_variance


def _normalize_sinkhorn(logits: np.ndarray) -> np.ndarray:
    """Convert `logits` (N × positions × blocks) to doubly stochastic assignment matrices."""
    probabilities = np.exp(np.maximum(logits - logits.max(axis=2, keepdims=True), -40))
    for _ in range(SINKHORN_ITERATION_COUNT):
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        probabilities /= probabilities.sum(axis=2, keepdims=True)
    return probabilities


def _compute_overall_moments(dataset: LabelledFeatures) -> Moments:
    return compute_moments(dataset.faces, dataset.person, np.ones(len(dataset), bool), l2_normalize)
