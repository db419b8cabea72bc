"""The audit of a store that a head has protected, when the unprotected templates no longer exist.

The positive control needs unprotected templates, and wrong labels look like a perfect head. The leakage in the head's
record, which passed the control when the head was fitted, is therefore a lower limit of the result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from faceveil.attacks.protocol import ThreatModel
from faceveil.core.arrays import allocate_array, iterate_blocks, l2_normalize
from faceveil.core.errors import FaceveilError
from faceveil.core.records import Provenance
from faceveil.core.templates import Templates
from faceveil.evaluation.attribute_preprocessing import is_labelled, prepare_attribute_data
from faceveil.evaluation.exclusions import record_exclusions
from faceveil.evaluation.head_accuracy import evaluate_head
from faceveil.evaluation.input_validation import find_shared_subjects
from faceveil.evaluation.irreversibility import evaluate_irreversibility
from faceveil.evaluation.leakage import evaluate_leakage, get_recorded_attribute
from faceveil.evaluation.positive_control import estimate_label_reliability
from faceveil.evaluation.results import Audit, Exclusion, InconclusiveReason, Leakage
from faceveil.evaluation.store_audit import AuditOptions, audit_store
from faceveil.evaluation.stores import Store
from faceveil.evaluation.unlinkability import evaluate_unlinkability
from faceveil.evaluation.verdicts import get_hidden_attributes, update_verdict
from faceveil.methods.head import Head
from faceveil.methods.training_hashes import find_protected_training_samples

MAX_PROBED_ROW_COUNT = 1024
# Under any key, the variance falls to this share or less after the number of components that the head keeps.
MAX_RANK_GAP_RATIO = 0.01


def is_deployed_store(templates: Templates, head: Head) -> bool:
    """Return whether `head` has protected `templates`, by their record or else row by row by its key.

    Raises:
        FaceveilError: If some or all of them are protected by another head or key, or if nothing proves the key.
    """
    if templates.record.protection is None:
        if templates.record.backbone is not None or templates.width != head.output_width:
            return False
        key_check = head.key_check if head.record.key else None
        if key_check is None and head.output_width != head.width:
            raise FaceveilError(
                f"The head expects templates of dimension {head.width}, and these have its output dimension "
                f"{templates.width}. They record no protection, and their values cannot prove that this head "
                "protected them. Audit the unprotected templates, or an .h5 or .npz file that `protect` wrote."
            )
        if key_check is None:
            return False
        sample = templates.embeddings[:: 1 + len(templates) // MAX_PROBED_ROW_COUNT]
        is_under_key = not key_check.find_invalid_rows(sample).all()
        if head.output_width == head.width and not (is_under_key or _has_rank(sample, len(head.key))):
            return False
    head.check_protected(templates)
    return True


def remove_key(templates: Templates, head: Head) -> Templates:
    """Return templates that `head` protected as an attacker who has its key sees them. No score changes."""
    unkeyed = templates.embeddings
    if head.can_be_keyed:
        unkeyed = allocate_array(len(templates), len(head.key))
        for block in iterate_blocks(templates.embeddings, unkeyed):
            unkeyed[block] = templates.embeddings[block] @ head.key.T
    record = templates.record.copy_with(
        protection=head.without_key().protection,
        backbone=templates.record.backbone or head.record.backbone,
        drawn=templates.record.drawn or head.record.drawn,
    )
    return replace(templates, embeddings=unkeyed, views=None, record=record)


def create_empty_input(head: Head) -> Templates:
    """Return zero unprotected templates, with the dimension and the backbone that `head` expects."""
    return Templates(np.ones((1, head.width)), record=Provenance(backbone=head.record.backbone)).select(slice(0))


def audit_deployed_store(
    templates: Templates,
    head: Head,
    auxiliary_data: Mapping[str, Templates],
    options: AuditOptions,
    exclusions: Sequence[Exclusion] = (),
) -> Audit:
    """Audit protected templates with their head.

    Args:
        templates: The result of `remove_key`, with any labels and without the rows in `exclusions`.
        head: The head that protected them.
        auxiliary_data: Unprotected labelled templates, by name. Subjects of the store are removed from them.
        options: The attributes to measure, and the optional parts of the result.
        exclusions: The rows that `exclude_invalid_rows` removed, for the result to record.

    Raises:
        FaceveilError: If the auxiliary data does not fit the head, or an attribute has too few subjects in its classes.
    """
    store, unkeyed_head, auxiliary_stores = Store(templates), head.without_key(), {}
    for name, dataset in auxiliary_data.items():
        protected = Store.of(dataset, unkeyed_head)
        is_shared = find_shared_subjects(protected.templates, templates, "--attacker-data")
        auxiliary_stores[name] = protected.select(~is_shared)
    # Without the hashes any subject may be a training subject, whose pairs would flatter the accuracy.
    has_hashes, is_training = head.record.protected_fingerprints is not None, np.ones(len(templates), bool)
    if has_hashes:
        training_subjects = templates.person[find_protected_training_samples(head.record, templates.embeddings)]
        is_training = np.isin(templates.person, training_subjects)
    # A store with one template a subject has no mated pair, so its accuracy is the one in the head's record.
    evaluation = evaluate_head(head, templates, store, is_training | (templates.person_count == len(store)), options)[0]
    result = audit_store(store, options, auxiliary_stores, unkeyed_head, is_training, None, evaluation)
    attributes = {}
    for name in options.attributes:
        if leakage := result.attributes.get(name) or _attack_auxiliary_data(name, auxiliary_stores, unkeyed_head):
            attributes[name] = _apply_recorded_control(leakage, name, head, bool(is_training.any()), has_hashes)
    by_size = sorted(auxiliary_stores.values(), key=len)
    result = result.copy_with(
        deployed=True,
        head=head.record.strip_private_fields(),
        fitted_on_these_people=bool(is_training.any()) if has_hashes else None,
        attributes=attributes,
        not_examined=[name for name in result.not_examined if name not in attributes],
        irreversibility=evaluate_irreversibility(head, by_size[-1], by_size[:-1]) if by_size else None,
        unlinkability=evaluate_unlinkability(head, templates),
    )
    return record_exclusions(result, list(exclusions))


def _has_rank(embeddings: np.ndarray, rank: int) -> bool:
    """Return whether `embeddings` span exactly `rank` dimensions, up to rounding."""
    variances = np.square(np.linalg.svd(l2_normalize(embeddings), compute_uv=False))
    return len(variances) > rank and bool(variances[rank] < MAX_RANK_GAP_RATIO * variances[rank - 1])


def _attack_auxiliary_data(name: str, auxiliary_stores: Mapping[str, Store], head: Head) -> Leakage | None:
    """Return the leakage of the attribute `name` from the largest auxiliary store that has labels for it."""
    labelled = {key: store for key, store in auxiliary_stores.items() if is_labelled(store.templates, name)}
    if not labelled:
        return None
    target = labelled.pop(max(labelled, key=lambda key: len(labelled[key])))
    data = prepare_attribute_data(name, target, None, labelled, head, [])
    return evaluate_leakage(data)[0].copy_with(from_auxiliary_data=True) if data else None


def _apply_recorded_control(
    leakage: Leakage, name: str, head: Head, has_training_subjects: bool, has_hashes: bool
) -> Leakage:
    """Return `leakage` of the attribute `name` with the limits and doubts that replace the positive control."""
    is_skipped = leakage.by_threat[ThreatModel.WITH_HEAD].strongest is None
    leakage = leakage.copy_with(skipped_threats=[ThreatModel.WITH_HEAD] if is_skipped else [])
    recorded, doubts = get_recorded_attribute(head, name), list(leakage.doubts)
    # Labels on the wrong rows cannot be predicted. Without held-out subjects, `projected` is the record's own.
    lower_bound = max(leakage.interval[0], leakage.projected_interval[0] if leakage.new else 0)
    is_verified = lower_bound > leakage.chance + 1e-9 and not leakage.from_auxiliary_data
    # The white-box attackers of a partly invertible method need the store's unprotected templates.
    if recorded is None or head.comparator.is_partly_invertible or (recorded.model_labelled and not is_verified):
        return update_verdict(leakage.copy_with(doubts=[*doubts, InconclusiveReason.CONTROL_UNAVAILABLE]))
    if not is_verified:
        expected_interval = recorded.interval if leakage.new else recorded.fitted_interval or recorded.interval
        is_contradicted = expected_interval[0] > recorded.chance + 1e-9 and not leakage.from_auxiliary_data
        doubts.append(
            InconclusiveReason.LABELS_CONTRADICT_RECORD if is_contradicted else InconclusiveReason.LABELS_NOT_VERIFIED
        )
    estimates = [(leakage.worst, leakage.worst_interval)]
    if not is_verified:
        estimates.append((recorded.projected, recorded.projected_interval))
    if has_training_subjects and not (is_verified and has_hashes) and recorded.fitted and recorded.fitted_interval:
        estimates.append((recorded.fitted, recorded.fitted_interval))
    accuracies, intervals = zip(*estimates, strict=True)
    selection = head.record.selection
    # The record's own labels were as reliable as its control, which is known for the first hidden attribute.
    if selection and selection.unprotected.leakage and get_hidden_attributes(head.record)[:1] == [name]:
        reliability = estimate_label_reliability(selection.unprotected.leakage, recorded.chance)
        leakage = leakage.copy_with(label_reliability=reliability)
    return update_verdict(
        leakage.copy_with(
            doubts=doubts,
            worst=max(accuracies),
            worst_interval=tuple(np.max(intervals, axis=0).tolist()),
            recorded=max(accuracies) if max(accuracies) > leakage.worst else leakage.recorded,
        )
    )
