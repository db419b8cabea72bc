"""The entry point of every audit: heads and externally protected templates, evaluated on the same subjects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from faceveil.core.errors import log
from faceveil.core.records import Provenance
from faceveil.core.templates import Templates
from faceveil.evaluation.exclusions import record_exclusions
from faceveil.evaluation.head_accuracy import evaluate_head
from faceveil.evaluation.irreversibility import evaluate_irreversibility
from faceveil.evaluation.positive_control import apply_positive_control
from faceveil.evaluation.protected_rows import verify_row_pairing
from faceveil.evaluation.results import Audit, Exclusion
from faceveil.evaluation.store_audit import (
    MIN_SEPARATE_COHORT_SUBJECT_COUNT,
    AuditOptions,
    attach_unprotected_audit,
    audit_store,
)
from faceveil.evaluation.stores import Store
from faceveil.evaluation.unlinkability import evaluate_unlinkability
from faceveil.methods import get_comparator
from faceveil.methods.head import Head


@dataclass(frozen=True)
class AuditSet:
    """The results of `run_audit`.

    Attributes:
        unprotected: The audit of the unprotected templates.
        protected: The audit of each method, by name, with its unprotected baseline attached.
        excluded_subject_count: The number of subjects who are not tested, because a head was trained on them.
    """

    unprotected: Audit
    protected: dict[str, Audit]
    excluded_subject_count: int


def run_audit(
    templates: Templates,
    methods: Mapping[str, Head | Templates],
    auxiliary_data: Mapping[str, Templates],
    options: AuditOptions,
    *,
    exclusions: Sequence[Exclusion] = (),
    baseline: Audit | None = None,
    training_templates: Templates | None = None,
    protection_unknown: bool = False,
) -> AuditSet:
    """Audit `templates` before and after each method, and apply the positive control to every verdict.

    Args:
        templates: The N labelled templates, without the rows in `exclusions`.
        methods: By name, a head or the protected form of the same N rows. If empty, only `templates` are audited.
        auxiliary_data: Other subjects' labelled templates, by name, for the attackers to train on.
        options: The attributes to measure, and the optional parts of the result.
        exclusions: The rows that `exclude_invalid_rows` removed, for the results to record.
        baseline: A cached audit of the unprotected `templates`, which is then not computed again.
        training_templates: The heads' training set, if a split guarantees that it shares no subject with `templates`.
            It is attacked as a separate cohort, and thresholds are set on the audited pairs. By default, the training
            subjects are identified by each head's training hashes, and accuracy is measured at the head's threshold.
        protection_unknown: Whether nothing shows if `templates` are protected.

    Returns:
        The unprotected audit, and one audit for each method.

    Raises:
        FaceveilError: If a method does not fit `templates`, or an attribute has too few subjects in its classes.
    """
    heads = {name: method for name, method in methods.items() if isinstance(method, Head)}
    _validate_methods(templates, methods)
    if auxiliary_data and len(heads) < len(methods):
        log.warning("--attacker-data is not used against --protected files, because protecting it needs their head.")
    has_split, is_comparison = training_templates is not None, len(methods) > 1
    training_masks = {} if has_split else {name: head.find_training_subjects(templates) for name, head in heads.items()}
    is_tested = _select_test_rows(templates, training_masks) if is_comparison else np.ones(len(templates), bool)
    test_templates = templates.select(is_tested)
    stores = {name: Store.of(test_templates, head.without_key()) for name, head in heads.items()}
    # Methods are compared at equal FMR on the tested pairs, unless those include a head's training pairs.
    evaluations = {
        name: evaluate_head(heads[name], test_templates, stores[name], is_training[is_tested], options)
        for name, is_training in training_masks.items()
        if not is_comparison or is_training[is_tested].any()
    }
    unprotected = baseline or audit_store(
        Store(test_templates),
        options,
        {name: Store(dataset) for name, dataset in auxiliary_data.items()},
        evaluation=next((before for name, (_, before) in evaluations.items() if not training_masks[name].any()), None),
    )

    def locate_training_subjects(name: str) -> tuple[np.ndarray | None, Templates | None]:
        """Return either a mask of the head's training rows among the tested rows, or its separate training set."""
        if has_split:
            return None, training_templates
        is_training = training_masks[name]
        if not is_comparison:
            return is_training, None
        if is_tested.all():
            # All subjects are attacked as one cohort, so that every method's outcomes are of the same subjects.
            is_majority = 2 * _count_subjects(templates, is_training) > _count_subjects(templates, is_tested)
            return np.full(len(templates), is_majority), None
        return None, templates.select(is_training) if is_training.any() else None

    def audit_head(name: str, head: Head) -> Audit:
        unkeyed_head, paired_baseline = head.without_key(), unprotected
        has_training_pairs = None if has_split else bool(training_masks[name][is_tested].any())
        evaluation, unprotected_evaluation = evaluations.get(name, (None, None))
        if evaluation and unprotected_evaluation and has_training_pairs:
            # These pairs differ from the other methods' pairs, so no paired test applies.
            evaluation = replace(evaluation, subject_errors={}, suspects=unprotected.suspects)
            paired_baseline = unprotected.copy_with(**dict(unprotected_evaluation.accuracy))
        training_rows, training_set = locate_training_subjects(name)
        training_store = None if training_set is None else Store.of(training_set, unkeyed_head)
        auxiliary_stores = {key: Store.of(dataset, unkeyed_head) for key, dataset in auxiliary_data.items()}
        store = stores.pop(name)
        result = audit_store(store, options, auxiliary_stores, unkeyed_head, training_rows, training_store, evaluation)
        result = attach_unprotected_audit(paired_baseline, result, head)
        return result.copy_with(
            fitted_on_these_people=has_training_pairs,
            irreversibility=evaluate_irreversibility(head, store, list(auxiliary_stores.values())),
            unlinkability=evaluate_unlinkability(head, store.templates),
        )

    def audit_protected_templates(protected: Templates) -> Audit:
        result = audit_store(Store(protected.select(is_tested), test_templates.embeddings), options)
        return verify_row_pairing(attach_unprotected_audit(unprotected, result, None), templates, protected)

    def finalize_verdicts(result: Audit) -> Audit:
        result = record_exclusions(result, list(exclusions)).copy_with(protection_unknown=protection_unknown)
        return apply_positive_control(result)

    results = {
        name: audit_head(name, method) if isinstance(method, Head) else audit_protected_templates(method)
        for name, method in methods.items()
    }
    # A single method's baseline is measured on the same pairs as the method.
    attached_baseline = next(iter(results.values())).unprotected if len(results) == 1 else None
    return AuditSet(
        finalize_verdicts(attached_baseline or unprotected),
        {name: finalize_verdicts(result) for name, result in results.items()},
        _count_subjects(templates, ~is_tested),
    )


def _validate_methods(templates: Templates, methods: Mapping[str, Head | Templates]) -> None:
    """Raise FaceveilError for a method that cannot be audited, before any expensive computation."""
    for method in methods.values():
        get_comparator(Provenance(protection=method.protection) if isinstance(method, Head) else method.record)
        if isinstance(method, Head):
            method.check_input(templates)


def _select_test_rows(templates: Templates, training_masks: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a mask of the subjects who are in no head's training set, or of all subjects if those are too few."""
    is_held_out = ~np.logical_or.reduce([np.zeros(len(templates), bool), *training_masks.values()])
    required_count = min(MIN_SEPARATE_COHORT_SUBJECT_COUNT, _count_subjects(templates, ~is_held_out))
    return is_held_out if _count_subjects(templates, is_held_out) >= required_count else np.ones(len(templates), bool)


def _count_subjects(templates: Templates, mask: np.ndarray) -> int:
    return len(np.unique(templates.person[mask]))
