"""Fitting a head, and recording its thresholds, accuracy and leakage on held-out subjects."""

from collections.abc import Sequence

import numpy as np

from faceveil.attacks.extrapolation import ClassSeparation
from faceveil.attacks.outcomes import AttackOutcomes
from faceveil.attacks.protocol import ThreatModel
from faceveil.core.errors import FaceveilError
from faceveil.core.sampling import sample_templates
from faceveil.core.templates import Templates
from faceveil.evaluation.accuracy import evaluate_accuracy
from faceveil.evaluation.attack import MIN_SUBJECT_COUNT, StoreAttack
from faceveil.evaluation.attribute_preprocessing import select_labelled_rows
from faceveil.evaluation.fairness import OperatingPoint
from faceveil.evaluation.identification import MAX_AUXILIARY_TAIL_SAMPLE_COUNT, estimate_non_mated_tail
from faceveil.evaluation.leakage_curves import estimate_store_separation, extrapolate_leakage
from faceveil.evaluation.model_selection import tune_head
from faceveil.evaluation.stores import Store
from faceveil.evaluation.verdicts import discount_labeller_errors
from faceveil.evaluation.verification import compare_folds, compute_target_thresholds, format_fmr_key
from faceveil.methods.distribution_check import summarize_distribution
from faceveil.methods.head import Head
from faceveil.methods.keys import compute_content_id
from faceveil.methods.options import MethodOptions
from faceveil.methods.protocol import TunedHead
from faceveil.methods.record import AttributeLeakage, HeldOutMetrics, Thresholds
from faceveil.methods.training_hashes import add_protected_hashes, add_training_hashes
from faceveil.methods.validation import Folds, HeldOutFolds, TrainValidationData, subsample_folds
from faceveil.methods.veil import VeilOptions
from faceveil.metrics.results import Accuracy, HeldOutAccuracy, PairSource
from faceveil.metrics.tail import NonMatedTail


def fit_head(method: str, options: MethodOptions, data: TrainValidationData) -> Head:
    """Fit a head with `method` on all of `data`, and select its strength. Its record has no held-out leakage."""
    tuned = tune_head(method, options, data, with_holdouts=False)
    head = (
        _add_selection_thresholds(tuned.head, _compute_head_thresholds(tuned, data, options))
        if tuned.folds
        else tuned.head
    )
    return _complete_record(head, options, data, data.templates)


def fit_and_evaluate_head(method: str, options: MethodOptions, data: TrainValidationData) -> Head:
    """Fit a head, and record its accuracy on held-out subjects and its leakage on those and on its training set."""
    tuned = tune_head(method, options, data, with_holdouts=True)
    head, templates, training_mask = tuned.head, data.templates, np.ones(len(data.templates), bool)
    for holdout_head, mask in tuned.holdouts:
        if holdout_head is head:
            training_mask &= ~mask
    results = {
        name: _measure_leakage(name, data, tuned.holdouts, (head, training_mask)) for name in templates.attributes
    }
    if (first_result := results[options.attribute]) is None:
        raise FaceveilError(
            f"The leakage of {options.attribute} cannot be measured: a held-out fold has fewer than "
            f"{MIN_SUBJECT_COUNT} subjects of one class. Add subjects of the rare classes, or merge those classes."
        )
    leakage, attacker_subject_count = first_result
    thresholds = _compute_head_thresholds(tuned, data, options)
    if tuned.folds:
        head = _add_selection_thresholds(head, thresholds.copy_with(accuracy=None))
    assert thresholds.accuracy is not None
    held_out = HeldOutMetrics(
        **dict(thresholds),
        leakage=leakage.leakage,
        interval=leakage.interval,
        attacker_people=attacker_subject_count,
        people=leakage.people,
        eer=thresholds.accuracy.protected.verification.eer,
        unprotected_eer=thresholds.accuracy.unprotected.verification.eer,
        attributes={name: result[0] for name, result in results.items() if result},
    )
    return _complete_record(head, options, data, templates.select(training_mask)).with_record(held_out=held_out)


def compute_thresholds(folds: HeldOutFolds, enrolled_tail: NonMatedTail | None = None) -> Thresholds:
    """Set a head's thresholds on held-out `folds`, and measure its accuracy at them.

    Args:
        folds: The held-out folds. Without mated pairs, the result has thresholds and no error rates.
        enrolled_tail: The non-mated scores of references that average several samples, which are higher than those of
            single samples. If given, it sets the thresholds, and the FNMR is measured at the shared one only.
    """
    larger = folds.for_identification or HeldOutFolds((), ())

    def evaluate_folds(compared: Folds, galleries: Folds, point: OperatingPoint | None = None) -> Accuracy:
        return evaluate_accuracy(
            subsample_folds(compared),
            [*compared[0].attributes],
            operating_point=point,
            search_folds=subsample_folds(galleries),
        ).accuracy

    def get_fnmrs(accuracy: Accuracy) -> dict[str, float]:
        return {fmr: 1 - tmr for fmr, tmr in accuracy.verification.tar_at_far.items() if tmr is not None}

    after = evaluate_folds(folds.protected, larger.protected)
    before = evaluate_folds(folds.unprotected, larger.unprotected)
    fmr, fnmrs = after.fairness.shared_fmr, get_fnmrs(after)
    thresholds = after.verification.threshold_at_far or compute_target_thresholds(
        compare_folds(subsample_folds(folds.protected))[1].scores
    )
    if enrolled_tail and fmr:
        enrolled = {key: enrolled_tail.compute_gallery_threshold(float(key), 1).threshold for key in thresholds}
        thresholds = {key: threshold for key, threshold in enrolled.items() if threshold is not None}
        point = OperatingPoint(fmr, thresholds.get(format_fmr_key(fmr)))
        after = evaluate_folds(folds.protected, larger.protected, point)
        fnmrs = {} if after.fairness.fnmr is None else {format_fmr_key(fmr): after.fairness.fnmr}
    interval = after.fairness.fnmr_interval

    def mark_recorded(accuracy: Accuracy, is_protected: bool) -> Accuracy:
        return accuracy.copy_with(
            verification=accuracy.verification.copy_with(source=PairSource.HEAD_RECORD),
            fairness=accuracy.fairness.copy_with(threshold_from_head=is_protected),
        )

    return Thresholds(
        threshold=after.verification.threshold,
        threshold_at_far=thresholds,
        fnmr_at_far=fnmrs,
        fnmr_interval_at_far={format_fmr_key(fmr): interval} if fmr and interval else None,
        unprotected_fnmr_at_far=get_fnmrs(before),
        accuracy=HeldOutAccuracy(protected=mark_recorded(after, True), unprotected=mark_recorded(before, False)),
    )


def _compute_head_thresholds(tuned: TunedHead, data: TrainValidationData, options: MethodOptions) -> Thresholds:
    # A threshold depends on the strength, so folds at the head's own strength are preferred to the holdouts.
    folds = tuned.folds or _protect_holdouts(data.templates, tuned.holdouts)
    auxiliary = data.auxiliary and sample_templates(data.auxiliary, MAX_AUXILIARY_TAIL_SAMPLE_COUNT)
    sample_count = options.enrollment_samples if isinstance(options, VeilOptions) else 1
    tail = estimate_non_mated_tail(
        (folds.for_identification or folds).protected,
        auxiliary and tuned.head.without_key().protect(auxiliary),
        sample_count,
    )
    thresholds = compute_thresholds(folds, tail if sample_count > 1 else None).copy_with(non_mated_tail=tail)
    assert thresholds.accuracy is not None
    rates = thresholds.accuracy.protected.fairness
    if tuned.predict_accuracy and rates.shared_fmr and rates.shared_threshold is not None:
        return thresholds.copy_with(modelled=tuned.predict_accuracy(rates.shared_fmr, rates.shared_threshold))
    return thresholds


def _protect_holdouts(templates: Templates, holdouts: Sequence[tuple[Head, np.ndarray]]) -> HeldOutFolds:
    unprotected = [templates.select(mask) for _, mask in holdouts]
    protected = [head.without_key().protect(fold) for (head, _), fold in zip(holdouts, unprotected, strict=True)]
    return HeldOutFolds(protected, unprotected)


def _add_selection_thresholds(head: Head, thresholds: Thresholds) -> Head:
    assert head.record.selection is not None
    return head.with_record(selection=head.record.selection.copy_with(**dict(thresholds)))


def _complete_record(head: Head, options: MethodOptions, data: TrainValidationData, training: Templates) -> Head:
    """Return `head` with its options, its ID and a description of the `training` templates in its record."""
    auxiliary = data.auxiliary
    head = head.with_record(
        options=options.model_dump(mode="json") | head.record.options,
        backbone=training.record.backbone,
        drawn=training.record.drawn,
        people=training.attributes[options.attribute].count_subjects_by_class(training.person),
        reference_people=auxiliary and int(auxiliary.person.max()) + 1,
        id=compute_content_id(head.model),
        summary=summarize_distribution(training),
    )
    record = add_training_hashes(head.record, training.embeddings)
    if head.can_be_keyed:
        record = add_protected_hashes(record, head.without_key().protect(training))
    return Head(head.model, record)


def _measure_leakage(
    name: str, data: TrainValidationData, holdouts: Sequence[tuple[Head, np.ndarray]], training: tuple[Head, np.ndarray]
) -> tuple[AttributeLeakage, int] | None:
    """Attack the attribute `name` on each holdout, and on `training`: the final head and its training mask.

    Returns:
        The leakage and the number of the store's subjects that each attacker was trained on, or None if a class has too
            few subjects to be attacked.
    """
    classes = data.templates.attributes[name].classes

    def run_attacks(head: Head, mask: np.ndarray) -> tuple[AttackOutcomes, ClassSeparation, int] | None:
        """Return the results and the attackers' training subject count. The attack itself is too large to keep."""
        head, templates = head.without_key(), data.templates
        subsets = {"target": templates.select(mask), "rest": templates.select(~mask), "reference": data.auxiliary}
        stores = {
            key: select_labelled_rows(Store.of(subset, head), name, classes)
            for key, subset in subsets.items()
            if subset
        }
        if (store := stores.pop("target")) is None:
            return None
        attack, auxiliary_stores = StoreAttack(store, name), {key: other for key, other in stores.items() if other}
        outcomes = attack.run(attack.create_all_attackers(head, auxiliary_stores, alone=False))
        return outcomes, estimate_store_separation(attack), attack.count_training_subjects()

    results = [result for pair in (*holdouts, training) if (result := run_attacks(*pair))]
    if len(results) <= len(holdouts):
        return None
    (*held_out_outcomes, training_outcomes), separations, subject_counts = zip(*results, strict=True)
    pooled, separation = AttackOutcomes.pool_parts(held_out_outcomes), ClassSeparation.pool_parts(separations[:-1])
    held_out_accuracy, training_accuracy = pooled.summarize_strongest(), training_outcomes.summarize_strongest()
    extrapolated, extrapolated_interval = extrapolate_leakage(
        separation, pooled.select_threat_model(ThreatModel.KNOWN_PEOPLE).summarize_strongest()
    )
    leakage = AttributeLeakage(
        leakage=held_out_accuracy.strongest,
        interval=held_out_accuracy.interval,
        chance=pooled.chance,
        people=dict(zip(classes, np.bincount(pooled.codes).tolist(), strict=True)),
        projected=extrapolated,
        projected_interval=extrapolated_interval,
        fitted=training_accuracy.strongest,
        fitted_interval=training_accuracy.interval,
        model_labelled=name in data.labeller_accuracies,
    )
    if name in data.labeller_accuracies:
        leakage = discount_labeller_errors(leakage, data.labeller_accuracies[name])
    return leakage, subject_counts[0]
