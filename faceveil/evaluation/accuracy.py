"""Verification, fairness and identification results of one set of pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from faceveil.core.attributes import GENDER, GROUP
from faceveil.core.templates import Templates
from faceveil.evaluation.fairness import OperatingPoint, evaluate_fairness
from faceveil.evaluation.identification import evaluate_identification
from faceveil.evaluation.results import SuspectPair
from faceveil.evaluation.verification import MAX_SAMPLE_COUNT, compare_folds, summarize_comparison
from faceveil.methods import get_comparator, get_score_name
from faceveil.metrics.results import Accuracy, Verification
from faceveil.metrics.significance import count_errors_by_subject
from faceveil.metrics.verification import MAX_SAMPLES_PER_SUBJECT


@dataclass(frozen=True)
class AccuracyEvaluation:
    """Accuracy, with the by-products of its measurement. They are empty for results from a head's record."""

    accuracy: Accuracy
    # Each subject's false non-matches and mated pairs, for paired tests.
    subject_errors: dict[str, list[float]] = field(default_factory=dict)
    # The lowest mated and the highest non-mated scores of the first fold, with identities and paths.
    suspects: dict[str, list[SuspectPair]] = field(default_factory=dict)


def evaluate_accuracy(
    folds: Sequence[Templates],
    attributes: Sequence[str],
    group: str = GROUP,
    gallery_size: int | None = None,
    operating_point: OperatingPoint | None = None,
    search_folds: Sequence[Templates] = (),
    fpir: float | None = None,
    auxiliary: Templates | None = None,
) -> AccuracyEvaluation:
    """Measure accuracy on the pooled pairs within subject-disjoint folds.

    Args:
        folds: Templates without duplicate samples. Each fold can have been protected by a different head.
        attributes: The attributes by whose classes the rates are broken down.
        group: One more such attribute, whose classes are also broken down by gender.
        gallery_size: The number of subjects for which to give an identification threshold.
        operating_point: The verification threshold. By default it is set on these pairs.
        search_folds: Another partition of the same subjects, for identification. By default it is `folds`.
        fpir: The FPIR of the identification threshold, by default 1 %.
        auxiliary: Other subjects' templates under the same protection, which help to set that threshold.
    """
    compared, comparison = compare_folds(folds)
    attributes, record = list(dict.fromkeys([*attributes, group])), folds[0].record
    fairness = evaluate_fairness(folds, comparison, attributes, group, operating_point)
    verification = Verification(
        **dict(summarize_comparison(comparison)),
        sampled=get_comparator(record).slow
        or any(len(fold.select_first_samples(MAX_SAMPLES_PER_SUBJECT)) > MAX_SAMPLE_COUNT for fold in folds),
        copies=0,
        score_name=get_score_name(record.protection),
        subject_count=sum(fold.person_count for fold in compared),
    )
    pairs = {"lowest_genuine": comparison.lowest_genuine, "highest_impostor": comparison.highest_impostor}
    suspects = {kind: _describe_pairs(extreme_pairs, compared[0]) for kind, extreme_pairs in pairs.items()}
    subject_errors = count_errors_by_subject(comparison, fairness.shared_threshold)
    del comparison  # Its scores can take half a gigabyte.
    search_rates = evaluate_identification(
        search_folds or folds, attributes, fairness.shared_threshold, gallery_size, fpir, auxiliary
    )
    accuracy = Accuracy(verification=verification, fairness=fairness, identification=search_rates)
    return AccuracyEvaluation(accuracy, subject_errors, suspects)


def _describe_pairs(pairs: np.ndarray, compared: Templates) -> list[SuspectPair]:
    rows = pairs[:, :2].astype(int)
    gender, identity, path = (compared.column(name)[rows].tolist() for name in (GENDER, "identity", "path"))
    return [
        SuspectPair(score=score, genders=gender[index], identities=identity[index], paths=path[index])
        for index, score in enumerate(pairs[:, 2].tolist())
    ]
