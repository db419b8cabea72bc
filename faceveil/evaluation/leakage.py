"""The leakage of one attribute from a store: measured, extrapolated and recorded."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from faceveil.attacks.cross_validation import CombinedOutcomes
from faceveil.attacks.extrapolation import POWER_MARGIN
from faceveil.attacks.outcomes import AttackAccuracy, AttackOutcomes
from faceveil.attacks.protocol import ThreatModel
from faceveil.attacks.rezgui_protocol import (
    RezguiResult,
    has_both_genders,
    run_rezgui_classifiers,
    select_unflipped_view,
)
from faceveil.core.attributes import GENDER
from faceveil.core.errors import log
from faceveil.core.parallel import run_concurrently
from faceveil.core.records import Interval
from faceveil.evaluation.attack import StoreAttack
from faceveil.evaluation.attribute_preprocessing import HELD_OUT_COHORT, TRAINING_COHORT, AttributeAuditData
from faceveil.evaluation.leakage_curves import (
    compute_extrapolated_curve,
    compute_learning_curve,
    estimate_store_separation,
    extrapolate_leakage,
)
from faceveil.evaluation.results import (
    AveragedTemplateAccuracy,
    CohortAccuracy,
    InconclusiveReason,
    Leakage,
    LearningCurvePoint,
    MultiTemplateAccuracy,
    ThreatModelAccuracy,
    Verdict,
)
from faceveil.evaluation.stores import Store
from faceveil.evaluation.verdicts import (
    LEAK_THRESHOLD,
    MIN_VERDICT_SUBJECT_COUNT,
    compute_normalized_margin,
    discount_labeller_errors,
    rescale_accuracy,
    update_verdict,
)
from faceveil.methods.head import Head
from faceveil.methods.record import AttributeLeakage

AccuracyRecord = TypeVar("AccuracyRecord", bound=AttackAccuracy)


def evaluate_leakage(data: AttributeAuditData) -> tuple[Leakage, dict[str, list[float]]]:
    """Run all attackers on one attribute, and derive the verdict.

    Returns:
        The leakage, and the attackers' predictions and per-subject accuracies for paired tests.
    """
    name, main_cohort = data.attribute, next(iter(data.cohorts))
    templates, datasets = data.cohorts[main_cohort].templates, data.get_auxiliary_stores(main_cohort)

    def attack_cohort(cohort: str) -> tuple[StoreAttack, CombinedOutcomes]:
        cohort_attack, is_main = StoreAttack(data.cohorts[cohort], name), cohort == main_cohort
        attackers = cohort_attack.create_all_attackers(data.head, data.get_auxiliary_stores(cohort), alone=is_main)
        return cohort_attack, cohort_attack.run_with_combination(attackers, by_identity=is_main)

    *cohort_attacks, rezgui_result = run_concurrently(
        *(partial(attack_cohort, cohort) for cohort in data.cohorts),
        lambda: run_rezgui_classifiers(templates) if name == GENDER and has_both_genders(templates) else None,
    )
    attacks, combined = (dict(zip(data.cohorts, values, strict=True)) for values in zip(*cohort_attacks, strict=True))
    attack, outcomes = attacks[main_cohort], {cohort: combined[cohort].single for cohort in combined}
    if rezgui_result is not None:
        outcomes[main_cohort] = _add_rezgui_outcomes(outcomes[main_cohort], attack, rezgui_result)
        if templates.views is not None:
            # The attackers above have the stored template. The authors' own metric uses the unflipped view alone.
            rezgui_result = run_rezgui_classifiers(select_unflipped_view(templates))

    accuracies = {cohort: cohort_outcomes.summarize_strongest() for cohort, cohort_outcomes in outcomes.items()}
    strongest_result, subject_counts = (
        _select_strongest_result(list(accuracies.values())),
        _count_attacked_subjects_by_class(attack),
    )
    chance = outcomes[main_cohort].chance
    separation, shuffled_outcomes, learning_curve = run_concurrently(
        partial(estimate_store_separation, attack),
        partial(attack.run, attack.create_fast_attackers(), shuffled=True),
        partial(compute_learning_curve, attack, outcomes[main_cohort], min(subject_counts.values())),
    )
    inconclusive_reasons = [
        *data.doubts,
        *([InconclusiveReason.TOO_FEW_SUBJECTS] if min(subject_counts.values()) < MIN_VERDICT_SUBJECT_COUNT else []),
    ]
    if attack.comparator.is_partly_invertible and data.head is None:
        inconclusive_reasons.append(InconclusiveReason.HEAD_NEEDED)
    measured = outcomes[main_cohort].select_threat_model(ThreatModel.KNOWN_PEOPLE).summarize_strongest()
    extrapolated, extrapolated_interval = extrapolate_leakage(separation, measured)
    prefix = {cohort: f"{cohort}:" if cohort != main_cohort else "" for cohort in outcomes}
    worst_cohort = next(
        cohort
        for cohort, cohort_accuracy in accuracies.items()
        if cohort_accuracy.strongest == strongest_result.strongest
    )
    uses_auxiliary_data = outcomes[worst_cohort].threats[strongest_result.attacker] == ThreatModel.WITH_HEAD
    auxiliary_subject_count = sum(map(_count_subjects, data.get_auxiliary_stores(worst_cohort).values()))
    cohort_results = {
        key: CohortAccuracy(**dict(accuracies[key]), people=_count_attacked_subjects_by_class(attacks[key]))
        for key in accuracies
    }
    result = Leakage(
        strongest=strongest_result.strongest,
        interval=strongest_result.interval,
        attacker=prefix[worst_cohort] + strongest_result.attacker,
        classes=list(subject_counts),
        chance=chance,
        left_out=dict(data.left_out),
        unlabelled_people=data.unlabelled_count,
        labeller_accuracy=None,
        verdict=Verdict.INCONCLUSIVE,
        doubts=inconclusive_reasons,
        worst=strongest_result.strongest,
        worst_interval=strongest_result.interval,
        by_threat=_summarize_threat_models(list(outcomes.values()), data.head is not None or bool(data.others)),
        new=cohort_results.get(HELD_OUT_COHORT),
        fitted=cohort_results.get(TRAINING_COHORT),
        projected=extrapolated,
        projected_interval=extrapolated_interval,
        projected_curve=compute_extrapolated_curve(separation, attack, subject_counts, measured)
        if main_cohort == HELD_OUT_COHORT
        else [],
        recorded=None,
        floor=shuffled_outcomes.summarize_strongest().strongest,
        paper=rezgui_result.mean if rezgui_result else None,
        paper_classifiers=rezgui_result.accuracy if rezgui_result else {},
        paper_folds=rezgui_result.folds if rezgui_result else [],
        attackers={
            prefix[cohort] + key: value
            for cohort, cohort_outcomes in outcomes.items()
            for key, value in cohort_outcomes.compute_accuracy().items()
        },
        people=subject_counts,
        people_needed=MIN_VERDICT_SUBJECT_COUNT,
        attacker_people=attacks[worst_cohort].count_training_subjects() + uses_auxiliary_data * auxiliary_subject_count,
        attacked_templates=len(attack.test_rows),
        sampled=_is_sampled(attack, data.cohorts[main_cohort]) or bool(rezgui_result and rezgui_result.sampled),
        by_training_size=learning_curve,
        averaged=[
            AveragedTemplateAccuracy(
                **dict(attack_outcomes.summarize_strongest()),
                templates=template_count,
                people=len(attack_outcomes.person),
            )
            for template_count, attack_outcomes in combined[main_cohort].by_identity.items()
        ],
        multi_template=_summarize_multi_template_attack(list(combined.values())),
        other_datasets={
            key: _summarize_auxiliary_dataset(outcomes[main_cohort], key, _count_subjects(store))
            for key, store in datasets.items()
        },
    )
    if (accuracy := data.labeller_accuracy) is not None:
        result = discount_labeller_errors(result, accuracy).copy_with(
            labeller_accuracy=accuracy, label_reliability=compute_normalized_margin(accuracy, chance)
        )
    result = update_verdict(_add_worst_case(result, data))
    shortfall = separation.compute_subject_multiplier(rescale_accuracy(LEAK_THRESHOLD, chance))
    shortfall = max(shortfall, POWER_MARGIN) if InconclusiveReason.NO_POWER in result.doubts else shortfall
    result = result.copy_with(
        people_needed=max(result.people_needed, _round_up_count(shortfall * min(subject_counts.values())))
    )
    answers = {key: predictions.tolist() for key, predictions in rezgui_result.guesses.items()} if rezgui_result else {}
    answers["classes"] = outcomes[main_cohort].codes.tolist()
    return result, answers | {
        "strongest": outcomes[main_cohort].hits[accuracies[main_cohort].attacker].round(3).tolist()
    }


def _add_worst_case(leakage: Leakage, data: AttributeAuditData) -> Leakage:
    """Return `leakage` with the maximum of the measured, the extrapolated and the recorded estimates."""
    # A head overfits its training subjects, so they underestimate a large attacker's accuracy on held-out subjects.
    if next(iter(data.cohorts)) == TRAINING_COHORT:
        if recorded_leakage := get_recorded_attribute(data.head, data.attribute):
            leakage = leakage.copy_with(
                projected=recorded_leakage.projected, projected_interval=recorded_leakage.projected_interval
            )
        else:
            interval = (leakage.projected_interval[0], leakage.labeller_accuracy or 1.0)
            leakage = leakage.copy_with(
                projected_interval=interval, doubts=[*leakage.doubts, InconclusiveReason.TRAINING_SUBJECTS_ONLY]
            )
    estimates = [(leakage.strongest, leakage.interval), (leakage.projected, leakage.projected_interval)]
    if leakage.multi_template:
        estimates.append((leakage.multi_template.strongest, leakage.multi_template.interval))
    if recorded := _get_recorded_leakage(data.head, data.attribute):
        estimates.append(recorded)
    return leakage.copy_with(
        worst=max(accuracy for accuracy, _ in estimates),
        worst_interval=(max(low for _, (low, _) in estimates), max(high for _, (_, high) in estimates)),
        recorded=recorded[0] if recorded and recorded[0] > leakage.strongest else None,
    )


def _count_store_subjects_by_class(store: Store, name: str) -> dict[str, int]:
    return store.templates.attributes[name].count_subjects_by_class(store.templates.person)


def _count_attacked_subjects_by_class(attack: StoreAttack) -> dict[str, int]:
    if not attack.has_unreliable_identities:
        return _count_store_subjects_by_class(attack.store, attack.attribute)
    return attack.store.templates.attributes[attack.attribute].count_subjects_by_class(attack.subject_ids)


def _count_subjects(store: Store) -> int:
    return int(store.templates.person.max()) + 1


def _is_sampled(attack: StoreAttack, store: Store) -> bool:
    return (
        _count_subjects(attack.store) < _count_subjects(store)
        or len(np.unique(attack.subject_ids[attack.test_rows])) <= attack.subject_ids.max()
    )


def _select_strongest_result(accuracies: Sequence[AccuracyRecord]) -> AccuracyRecord:
    interval = (max(result.interval[0] for result in accuracies), max(result.interval[1] for result in accuracies))
    return max(accuracies, key=lambda result: result.strongest).copy_with(interval=interval)


def _summarize_multi_template_attack(cohorts: Sequence[CombinedOutcomes]) -> MultiTemplateAccuracy | None:
    """Return the result of grouping by score in the cohort where it is highest, or None if it applies to none."""
    results = [
        MultiTemplateAccuracy(
            **dict(cohort.by_score.summarize_strongest()),
            people=cohort.multi_template_subject_count,
            templates=cohort.combined_template_count,
            single_template=cohort.single.summarize_strongest().strongest,
        )
        for cohort in cohorts
        if cohort.by_score
    ]
    return _select_strongest_result(results) if results else None


def _summarize_threat_models(
    outcomes: Sequence[AttackOutcomes], has_head_or_auxiliary_data: bool
) -> dict[ThreatModel, ThreatModelAccuracy]:
    accuracies = {
        threat: ThreatModelAccuracy(
            **dict(
                _select_strongest_result(
                    [attack_outcomes.select_threat_model(threat).summarize_strongest() for attack_outcomes in outcomes]
                )
            )
        )
        for threat in ThreatModel
    }
    return accuracies if has_head_or_auxiliary_data else accuracies | {ThreatModel.WITH_HEAD: ThreatModelAccuracy()}


def _add_rezgui_outcomes(outcomes: AttackOutcomes, attack: StoreAttack, rezgui_result: RezguiResult) -> AttackOutcomes:
    """Add Rezgui et al.'s classifiers if they tested the same subjects and their identity folds are reliable."""
    subject_by_identity = dict(
        zip(attack.store.templates.column("identity").tolist(), attack.subject_ids.tolist(), strict=True)
    )
    subject_ids = np.array([subject_by_identity.get(name, -1) for name in rezgui_result.identity.tolist()])
    if attack.has_unreliable_identities:
        log.warning(
            "Many identities share their face with another, so they do not identify subjects. Check --person-column."
        )
    if (
        attack.has_unreliable_identities
        or attack.class_count > 2
        or not np.array_equal(np.unique(subject_ids), np.unique(outcomes.person))
    ):
        return outcomes
    predictions = {f"paper_{name}": prediction for name, prediction in rezgui_result.guesses.items()}
    rezgui_outcomes = AttackOutcomes.from_predictions(
        predictions, dict.fromkeys(predictions, ThreatModel.KNOWN_PEOPLE), subject_ids, rezgui_result.codes
    )
    return (
        outcomes.merge_attackers(rezgui_outcomes) if np.array_equal(rezgui_outcomes.codes, outcomes.codes) else outcomes
    )


def get_recorded_attribute(head: Head | None, name: str) -> AttributeLeakage | None:
    """Return the leakage of the attribute `name` in the record of `head`, or None if it has none."""
    held_out = head.record.held_out if head else None
    return held_out.attributes.get(name) if held_out and held_out.attributes else None


def _get_recorded_leakage(head: Head | None, name: str) -> tuple[float, Interval] | None:
    """Return the leakage and interval in the head's record. Heads of release 0.1 record them only for gender."""
    if head and (held_out := head.record.held_out) and held_out.attributes is None and name == GENDER:
        return held_out.leakage, held_out.interval
    return (
        (recorded_leakage.leakage, recorded_leakage.interval)
        if (recorded_leakage := get_recorded_attribute(head, name))
        else None
    )


def _summarize_auxiliary_dataset(outcomes: AttackOutcomes, dataset: str, subject_count: int) -> LearningCurvePoint:
    dataset_outcomes = outcomes.select_attackers(name for name in outcomes.hits if name.rpartition("/")[0] == dataset)
    return LearningCurvePoint(**dict(dataset_outcomes.summarize_strongest()), attacker_people=subject_count)


def _round_up_count(count: float) -> int:
    """Round `count` up to two significant digits, which is the precision of its estimate."""
    step = 10 ** max(0, math.floor(math.log10(max(count, 1))) - 1)
    return math.ceil(count / step) * step
