"""Identification error rates in a gallery that holds each subject's first sample.

Each later sample is a mated probe. Every sample is also a non-mated probe of the gallery without its subject.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faceveil.core.records import Interval
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.intervals import compute_rate_interval
from faceveil.metrics.results import SearchRates
from faceveil.metrics.scores import BLOCK_SCORE_COUNT
from faceveil.metrics.verification import MIN_ERROR_COUNT


@dataclass(frozen=True)
class SearchScores:
    """The scores of N probes against a gallery. Each array has shape (N,)."""

    gallery_size: float
    subject_ids: np.ndarray
    # NaN for the enrolled samples.
    mated_scores: np.ndarray
    max_non_mated_scores: np.ndarray

    @classmethod
    def pool_folds(cls, folds: Sequence["SearchScores"]) -> "SearchScores":
        """Pool the probes of subject-disjoint folds, whose galleries have about the same size."""
        return cls(
            float(np.mean([fold.gallery_size for fold in folds])),
            np.concatenate([fold.subject_ids * len(folds) + index for index, fold in enumerate(folds)]),
            np.concatenate([fold.mated_scores for fold in folds]),
            np.concatenate([fold.max_non_mated_scores for fold in folds]),
        )

    def compute_threshold(self, fpir: float) -> float | None:
        """Return the threshold for `fpir` with all subjects weighted equally, or None if there are too few subjects."""
        subject_count = len(np.unique(self.subject_ids))
        if not MIN_ERROR_COUNT <= fpir * subject_count <= subject_count - 1:
            return None
        order = np.argsort(-self.max_non_mated_scores, kind="stable")
        cumulative_fpirs = (1 / np.bincount(self.subject_ids)[self.subject_ids])[order].cumsum() / subject_count
        # The threshold is just above the first score that would exceed `fpir`.
        rejected_score = self.max_non_mated_scores[order][np.searchsorted(cumulative_fpirs, fpir + 1e-9)]
        return float(np.nextafter(rejected_score, np.float32(np.inf)))

    def compute_rates(self, threshold: float | None, probe_mask: np.ndarray) -> SearchRates | None:
        """Return the rank-1 rate, the FNIR and the FPIR, or None without a mated probe.

        Args:
            threshold: The identification threshold. If it is None, so are the FNIR and the FPIR.
            probe_mask: Shape (N,). True for the probes to include.
        """
        mated_mask = probe_mask & ~np.isnan(self.mated_scores)
        if not mated_mask.any():
            return None
        is_rank_1 = self.mated_scores > self.max_non_mated_scores
        rank_1, rank_1_interval = self._average_over_subjects(is_rank_1, mated_mask)
        fnir = fnir_interval = fpir = fpir_interval = None
        if threshold is not None:
            is_identified = is_rank_1 & (self.mated_scores >= np.float32(threshold))
            is_false_positive = self.max_non_mated_scores >= np.float32(threshold)
            fnir, fnir_interval = self._average_over_subjects(~is_identified, mated_mask)
            fpir, fpir_interval = self._average_over_subjects(is_false_positive, probe_mask)
        return SearchRates(
            people=len(np.unique(self.subject_ids[mated_mask])),
            rank_1=rank_1,
            rank_1_interval=rank_1_interval,
            miss_rate=fnir,
            miss_interval=fnir_interval,
            false_alarm_rate=fpir,
            false_alarm_interval=fpir_interval,
        )

    def _average_over_subjects(self, events: np.ndarray, probe_mask: np.ndarray) -> tuple[float, Interval]:
        subject_ids = np.unique(self.subject_ids[probe_mask], return_inverse=True)[1]
        subject_rates = np.bincount(subject_ids, events[probe_mask]) / np.bincount(subject_ids)
        return float(subject_rates.mean()), compute_rate_interval(subject_rates, np.ones(len(subject_rates)))


def compute_search_scores(
    embeddings: np.ndarray, subject_ids: np.ndarray, comparator: CosineComparator
) -> SearchScores:
    """Enroll each subject's first sample, and search that gallery with every sample.

    Args:
        embeddings: Shape (N, D).
        subject_ids: Shape (N,). Each row's subject, numbered from 0 without gaps.
        comparator: Scores the probes against the gallery.
    """
    enrolled_rows = np.unique(subject_ids, return_index=True)[1]
    gallery = embeddings[enrolled_rows]
    mated_scores, max_non_mated_scores = np.empty((2, len(subject_ids)), np.float32)
    block_size = max(1, BLOCK_SCORE_COUNT // len(gallery))
    for start in range(0, len(subject_ids), block_size):
        rows = slice(start, start + block_size)
        scores = comparator.matrix(embeddings[rows], gallery)
        mated_indices = np.arange(len(scores)), subject_ids[rows]
        mated_scores[rows], scores[mated_indices] = scores[mated_indices], -np.inf
        max_non_mated_scores[rows] = scores.max(axis=1)
    mated_scores[enrolled_rows] = np.nan
    return SearchScores(len(gallery), subject_ids, mated_scores, max_non_mated_scores)
