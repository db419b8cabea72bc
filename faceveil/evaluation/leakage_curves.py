"""Leakage as a function of the attacker's training subject count: measured below the store's, extrapolated above."""

import numpy as np

from faceveil.attacks.extrapolation import ClassSeparation, estimate_class_separation
from faceveil.attacks.outcomes import AttackAccuracy, AttackOutcomes
from faceveil.attacks.protocol import ThreatModel
from faceveil.core.records import Interval
from faceveil.evaluation.attack import MIN_SUBJECT_COUNT, StoreAttack
from faceveil.evaluation.results import ExtrapolationPoint, LearningCurvePoint

TRAINING_SHARES = (1 / 8, 1 / 4, 1 / 2)
# The extrapolated curve is evaluated at these multiples of the attacker's training subject count.
EXTRAPOLATION_FACTORS = (1, 2, 4, 8, 16, 32, 64, 128)


def estimate_store_separation(attack: StoreAttack) -> ClassSeparation:
    """Return the class separation of the first part that the method exposes, or else of the whole template.

    Further exposed parts are far from Gaussian.
    """
    stored = attack.store.templates.embeddings
    return estimate_class_separation(
        next(iter(attack.comparator.extract_exposed_features(stored).values()), stored),
        attack.subject_ids,
        attack.codes,
        attack.class_count,
    )


def extrapolate_leakage(
    separation: ClassSeparation, measured: AttackAccuracy, subject_counts: np.ndarray | None = None
) -> tuple[float, Interval]:
    """Return the extrapolated balanced accuracy and its 95 % interval.

    Args:
        separation: The class separation in means and covariances.
        measured: The result of the known-subject attackers. It is a lower bound, since it includes higher moments.
        subject_counts: The attacker's training subjects per class. None means unlimited.
    """
    low, high = map(max, separation.compute_interval(subject_counts), measured.interval)
    return max(separation.compute_accuracy(subject_counts), measured.strongest), (low, high)


def compute_learning_curve(
    attack: StoreAttack, outcomes: AttackOutcomes, min_class_size: int
) -> list[LearningCurvePoint]:
    """Return the leakage at each of `TRAINING_SHARES` that `min_class_size` allows, and then that of `outcomes`."""
    shares = [share for share in TRAINING_SHARES if share * min_class_size >= 2 * MIN_SUBJECT_COUNT]
    curve = {share: attack.run(attack.create_fast_attackers(), share) for share in shares}
    curve[1] = outcomes.select_threat_model(ThreatModel.KNOWN_PEOPLE)
    return [
        LearningCurvePoint(
            **dict(attack_outcomes.summarize_strongest()), attacker_people=attack.count_training_subjects(share)
        )
        for share, attack_outcomes in curve.items()
    ]


def compute_extrapolated_curve(
    separation: ClassSeparation, attack: StoreAttack, subject_counts: dict[str, int], measured: AttackAccuracy
) -> list[ExtrapolationPoint]:
    """Return the result of `extrapolate_leakage` at each of `EXTRAPOLATION_FACTORS`."""
    shares, points = np.array(list(subject_counts.values())) / sum(subject_counts.values()), []
    for count in attack.count_training_subjects() * np.array(EXTRAPOLATION_FACTORS):
        extrapolated, interval = extrapolate_leakage(separation, measured, count * shares)
        points.append(ExtrapolationPoint(attacker_people=count, projected=extrapolated, interval=interval))
    return points
