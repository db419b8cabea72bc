"""The data on which a head is fitted and validated, and the comparison scores of its held-out folds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from faceveil.core.errors import FaceveilError
from faceveil.core.parallel import map_threads
from faceveil.core.sampling import sample_templates
from faceveil.core.templates import Templates
from faceveil.methods import get_comparator
from faceveil.metrics.scores import ScoreSet, compare_all_pairs
from faceveil.metrics.verification import MAX_SAMPLES_PER_SUBJECT

MAX_COMPARED_SAMPLE_COUNT = 12_000
# The attribute that names each auxiliary template's dataset.
SOURCE = "source"
Folds = Sequence[Templates]


@dataclass(frozen=True)
class TrainValidationData:
    """The data on which a head is fitted and its strength is selected.

    Attributes:
        templates: N templates, each with a label for the first attribute to hide. Every class of an attribute is used.
        validation_mask: Shape (N,). The rows on which the strength is selected, unless the method cross-validates.
        fold_indices: Shape (N,). Each row's fold, of four subject-disjoint folds, from which holdouts are formed.
        auxiliary: Templates of other subjects, with the hidden and the demographic attributes that they have, and
            with the attribute SOURCE. Their class names need not be the store's.
        labeller_accuracies: For each model-labelled attribute, the balanced accuracy of the model that labelled it.
    """

    templates: Templates
    validation_mask: np.ndarray
    fold_indices: np.ndarray
    auxiliary: Templates | None = None
    labeller_accuracies: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class HeldOutFolds:
    """Subject-disjoint folds, each protected by a head that was not fitted on it.

    Attributes:
        protected: The folds after protection.
        unprotected: The same folds before protection.
        for_identification: Fewer and larger folds, whose galleries are used to measure identification.
    """

    protected: Folds
    unprotected: Folds
    for_identification: "HeldOutFolds | None" = None


def compute_pooled_scores(folds: Sequence[Templates]) -> ScoreSet:
    """Return the pooled scores of the pairs within each fold.

    The classes are not rebalanced, because the FMR of a threshold depends on the composition of the population.
    """

    def compare_fold(fold: Templates) -> ScoreSet:
        return compare_all_pairs(fold.embeddings, fold.person, get_comparator(fold.record)).scores

    scores = ScoreSet.pool_parts(map_threads(compare_fold, subsample_folds(folds)))
    require_mated_pairs(len(scores.genuine))
    return scores


def subsample_folds(folds: Sequence[Templates]) -> list[Templates]:
    """Return `folds` with at most MAX_COMPARED_SAMPLE_COUNT samples in total."""
    return [
        sample_templates(fold.select_first_samples(MAX_SAMPLES_PER_SUBJECT), MAX_COMPARED_SAMPLE_COUNT // len(folds))
        for fold in folds
    ]


def require_mated_pairs(pair_count: int) -> None:
    """Raise FaceveilError if `pair_count`, the number of mated pairs, is 0."""
    if not pair_count:
        raise FaceveilError(
            "Measuring accuracy needs held-out subjects with 2 or more samples, and there are none. Add more samples "
            "of each subject. Duplicates of a sample count as one sample."
        )
