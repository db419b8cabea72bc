"""Mated and non-mated comparison scores of all pairs of templates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from faceveil.metrics.comparators import CosineComparator

BLOCK_SCORE_COUNT = 1 << 23
MAX_STORED_SCORE_COUNT = 120_000_000
SAMPLED_PAIR_COUNT = 100_000
EXTREME_PAIR_COUNT = 10


class ScoreHistogram:
    """A histogram that replaces a sorted score array too large for memory, with the array methods that rates need.

    Each score is rounded up to a multiple of `STEP`, so a rate is exact at any threshold just above such a multiple.
    """

    STEP = 2.0**-19
    dtype = np.dtype(np.float32)

    def __init__(self) -> None:
        self.values = np.arange(-1 - self.STEP, 1 + 2 * self.STEP, self.STEP, dtype=np.float32)
        self.counts = np.zeros(len(self.values), int)

    def add(self, scores: np.ndarray) -> None:
        """Add `scores` to the bin counts. Call it only before the first query."""
        bin_indices = np.ceil(scores / np.float32(self.STEP)).astype(np.int32) + len(self.values) // 2
        self.counts += np.bincount(bin_indices.clip(0, len(self.values) - 1), minlength=len(self.values))

    @cached_property
    def _cumulative_counts(self) -> np.ndarray:
        return np.r_[0, self.counts.cumsum()]

    def __len__(self) -> int:
        return int(self._cumulative_counts[-1])

    def __getitem__(self, index: int) -> np.float32:
        return self.values[np.searchsorted(self._cumulative_counts, index % len(self), side="right") - 1]

    def searchsorted(self, thresholds: Any) -> Any:
        """Return the number of scores below each of `thresholds`."""
        return self._cumulative_counts[np.searchsorted(self.values, thresholds)]


@dataclass(frozen=True)
class ScoreSet:
    """Mated (`genuine`) and non-mated (`impostor`) scores, both in ascending order."""

    genuine: np.ndarray
    impostor: Any  # An array, or a ScoreHistogram.

    @classmethod
    def from_unsorted(cls, mated: np.ndarray, non_mated: np.ndarray) -> "ScoreSet":
        """Sort unsorted mated and non-mated scores."""
        return cls(np.sort(mated), np.sort(non_mated))

    @classmethod
    def pool_parts(cls, parts: Sequence["ScoreSet"]) -> "ScoreSet":
        """Pool the scores of several sets."""
        return cls.from_unsorted(
            np.concatenate([part.genuine for part in parts]), np.concatenate([part.impostor for part in parts])
        )


@dataclass(frozen=True)
class PairComparison:
    """The scores of a set of templates, with the per-subject counts that intervals need."""

    scores: ScoreSet
    # The subject of each mated score.
    mated_subject: np.ndarray
    # Shape (2, subjects): each subject's false matches at the given threshold, and its non-mated pairs.
    false_matches: np.ndarray
    # Rows of (first index, second index, score), the most extreme first.
    lowest_genuine: np.ndarray
    highest_impostor: np.ndarray

    @classmethod
    def pool_folds(cls, folds: Sequence["PairComparison"]) -> "PairComparison":
        """Pool the pairs of subject-disjoint folds. The extreme pairs are those of the first fold."""
        if len(folds) == 1:
            return folds[0]
        subject = np.concatenate([fold.mated_subject * len(folds) + index for index, fold in enumerate(folds)])
        score_order = np.argsort(np.concatenate([fold.scores.genuine for fold in folds]), kind="stable")
        return replace(
            folds[0],
            scores=ScoreSet.pool_parts([fold.scores for fold in folds]),
            mated_subject=subject[score_order],
            false_matches=np.concatenate([fold.false_matches for fold in folds], axis=1),
        )


@dataclass(frozen=True)
class _Pairs:
    """The unsorted parts of a `PairComparison`, indexed by row after the rows are sorted by subject."""

    genuine: np.ndarray
    mated_rows: np.ndarray
    impostor: Any
    false_matches: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


def compare_all_pairs(
    embeddings: np.ndarray, subject_ids: np.ndarray, comparator: CosineComparator, threshold: float | None = None
) -> PairComparison:
    """Score all pairs of rows, or a seeded sample of them if `comparator` is slow.

    Args:
        embeddings: Shape (N, D).
        subject_ids: Shape (N,). Each row's subject, as a non-negative integer.
        comparator: Scores the pairs.
        threshold: If given, each subject's false matches are counted at this threshold.
    """
    order = np.argsort(subject_ids, kind="stable")
    embeddings, subject_ids = embeddings[order], subject_ids[order]
    # With rows sorted by subject, a row's mated partners end where its non-mated partners begin.
    subject_ends = np.searchsorted(subject_ids, subject_ids, side="right")
    scored_pairs = (_score_sampled_pairs if comparator.slow else _score_all_pairs)(
        embeddings, subject_ends, comparator, threshold
    )
    for pairs in (scored_pairs.lowest, scored_pairs.highest):
        pairs[:, :2] = order[pairs[:, :2].astype(int)]
    score_order = np.argsort(scored_pairs.genuine, kind="stable")
    subject_false_matches = np.array([np.bincount(subject_ids, counts) for counts in scored_pairs.false_matches])
    scores = ScoreSet(scored_pairs.genuine[score_order], scored_pairs.impostor)
    return PairComparison(
        scores,
        subject_ids[scored_pairs.mated_rows[score_order]],
        subject_false_matches,
        scored_pairs.lowest,
        scored_pairs.highest,
    )


def _score_all_pairs(
    embeddings: np.ndarray, subject_ends: np.ndarray, comparator: CosineComparator, threshold: float | None
) -> _Pairs:
    count = len(embeddings)
    histogram = ScoreHistogram() if (count - subject_ends).sum() > MAX_STORED_SCORE_COUNT else None
    non_mated, filled_count = (
        np.empty((count - subject_ends).sum() if histogram is None else BLOCK_SCORE_COUNT + count, np.float32),
        0,
    )
    mated, lowest, highest, accepted = [np.empty(0, np.float32)], [], [], np.zeros(count)
    block_size = max(1, BLOCK_SCORE_COUNT // max(1, count))
    for start in range(0, count, block_size):
        block = comparator.matrix(embeddings[start : start + block_size], embeddings[start:])
        for row, (row_scores, end) in enumerate(zip(block, subject_ends[start:].tolist(), strict=False), start):
            mated_row, non_mated_row = row_scores[row + 1 - start : end - start], row_scores[end - start :]
            if len(mated_row):
                mated.append(mated_row.copy())
                lowest.append((row, row + 1 + mated_row.argmin(), mated_row.min()))
            if len(non_mated_row):
                non_mated[filled_count : filled_count + len(non_mated_row)] = non_mated_row
                filled_count += len(non_mated_row)
                highest.append((row, end + (best := non_mated_row.argmax()), non_mated_row[best]))
                if threshold is not None and non_mated_row[best] >= threshold:
                    accepted[end + (partners := np.flatnonzero(non_mated_row >= threshold))] += 1
                    accepted[row] += len(partners)
        if histogram is not None:
            histogram.add(non_mated[:filled_count])
            filled_count = 0
    non_mated[:filled_count].sort()
    rows, non_mated_counts = np.arange(count), count - subject_ends + np.searchsorted(subject_ends, subject_ends)
    return _Pairs(
        np.concatenate(mated),
        np.repeat(rows, subject_ends - rows - 1),
        non_mated if histogram is None else histogram,
        np.array([accepted, non_mated_counts]),
        _select_extreme_pairs(lowest, 1),
        _select_extreme_pairs(highest, -1),
    )


def _score_sampled_pairs(
    embeddings: np.ndarray, subject_ends: np.ndarray, comparator: CosineComparator, threshold: float | None
) -> _Pairs:
    rng, rows = np.random.default_rng(0), np.arange(len(subject_ends))
    scored = []
    for starts, counts in ((rows + 1, subject_ends - rows - 1), (subject_ends, len(rows) - subject_ends)):
        pair_indices = rng.choice(counts.sum(), min(counts.sum(), SAMPLED_PAIR_COUNT), replace=False)
        first = np.searchsorted(counts.cumsum(), pair_indices, side="right")
        second = starts[first] + pair_indices - (counts.cumsum() - counts)[first]
        scored.append(np.c_[first, second, score_pairs(embeddings, first, second, comparator)])
    mated, non_mated = scored
    accepted = non_mated[non_mated[:, 2] >= (np.inf if threshold is None else threshold)]
    row_counts = [np.bincount(pairs[:, :2].astype(int).ravel(), minlength=len(rows)) for pairs in (accepted, non_mated)]
    return _Pairs(
        mated[:, 2].astype(np.float32),
        mated[:, 0].astype(int),
        np.sort(non_mated[:, 2]).astype(np.float32),
        np.array(row_counts),
        _select_extreme_pairs(mated, 1),
        _select_extreme_pairs(non_mated, -1),
    )


def score_pairs(
    embeddings: np.ndarray, first: np.ndarray, second: np.ndarray, comparator: CosineComparator
) -> np.ndarray:
    """Return the score of each pair of rows of `embeddings`, whose indices are in `first` and `second`."""
    block_size = BLOCK_SCORE_COUNT // embeddings.shape[1]
    blocks = (slice(start, start + block_size) for start in range(0, len(first), block_size))
    scores = [comparator.paired(embeddings[first[block]], embeddings[second[block]]) for block in blocks]
    return np.concatenate([np.empty(0, np.float32), *scores])


def _select_extreme_pairs(pairs: list[tuple] | np.ndarray, sign: int) -> np.ndarray:
    table = np.array(pairs, float).reshape(-1, 3)
    return table[np.argsort(sign * table[:, 2], kind="stable")[:EXTREME_PAIR_COUNT]]
