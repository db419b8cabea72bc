"""The validation score by which a checkpoint is selected."""

import math
from dataclasses import dataclass

import numpy as np

from faceveil.balance.training.examples import TrainingExamples
from faceveil.balance.training.trainer import TrainingModel
from faceveil.datasets.pairs import Pairs
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.scores import ScoreSet, compare_all_pairs, score_pairs
from faceveil.metrics.verification import compute_fnmr, compute_threshold_at_fmr

VALIDATION_FMR = 1e-3


@dataclass(frozen=True)
class CheckpointValidator:
    """A callable that returns a model's TMR at VALIDATION_FMR, or NaN if its embeddings are not finite."""

    examples: TrainingExamples
    # None means all pairs. A pair with an undetected face is skipped, as it does not depend on the checkpoint.
    pairs: Pairs | None = None

    def __call__(self, model: TrainingModel) -> float:
        embeddings = model.embed(self.examples)
        if not np.isfinite(np.square(embeddings).sum()):
            return math.nan
        if self.pairs is None:
            scores = compare_all_pairs(embeddings, self.examples.subject, CosineComparator()).scores
        else:
            is_detected = (self.pairs.first >= 0) & (self.pairs.second >= 0)
            pair_scores = score_pairs(
                embeddings, self.pairs.first[is_detected], self.pairs.second[is_detected], CosineComparator()
            )
            scores = ScoreSet.from_unsorted(
                pair_scores[self.pairs.genuine[is_detected]], pair_scores[~self.pairs.genuine[is_detected]]
            )
        return 1 - compute_fnmr(scores, compute_threshold_at_fmr(scores, VALIDATION_FMR))
