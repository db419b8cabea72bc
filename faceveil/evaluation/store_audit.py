"""All metrics of one store of templates: leakage, accuracy, fairness and structure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from faceveil.core.attributes import GENDER, GROUP
from faceveil.core.errors import log
from faceveil.core.parallel import run_concurrently
from faceveil.evaluation.accuracy import AccuracyEvaluation, evaluate_accuracy
from faceveil.evaluation.attribute_preprocessing import AttributeAuditData, prepare_attribute_data
from faceveil.evaluation.fairness import OperatingPoint, count_detection_failures
from faceveil.evaluation.input_validation import find_duplicate_samples, find_invalid_eer
from faceveil.evaluation.leakage import evaluate_leakage
from faceveil.evaluation.results import Audit, Clusters, InconclusiveReason, SuspectPair, Tradeoff
from faceveil.evaluation.stores import Store
from faceveil.evaluation.structure import TsneMap, compute_tsne_map, evaluate_clustering
from faceveil.methods.head import Head
from faceveil.metrics.results import PairSource
from faceveil.metrics.tradeoff import compute_tradeoff

# Face templates are known to reveal these attributes, so an audit lists each one that it did not examine.
KNOWN_LEAKING_ATTRIBUTES = (GENDER, "age", "ethnicity")
ATTRIBUTE_SYNONYMS = {"race": "ethnicity"}
# A smaller cohort of held-out or training subjects gives an attacker too little data to be attacked separately.
MIN_SEPARATE_COHORT_SUBJECT_COUNT = 240


@dataclass(frozen=True)
class AuditOptions:
    """What an audit measures.

    Attributes:
        attributes: The attributes whose leakage is measured.
        gallery_size: The number of subjects for which to give an identification threshold.
        include_names: Whether the result may contain paths and identities.
        include_tsne: Whether to compute the t-SNE map.
        group: One more attribute by which accuracy is broken down, also within each gender.
        fpir: The FPIR of the identification threshold. None means 1 %.
    """

    attributes: Sequence[str] = (GENDER,)
    gallery_size: int | None = None
    include_names: bool = False
    include_tsne: bool = False
    group: str = GROUP
    fpir: float | None = None


def evaluate_store(
    store: Store,
    options: AuditOptions,
    operating_point: OperatingPoint | None = None,
    source: PairSource = PairSource.STORE,
    auxiliary: Store | None = None,
) -> AccuracyEvaluation:
    """Measure accuracy on the pairs of `store` without its duplicate samples, and label the result with `source`.

    `auxiliary` holds other subjects under the same protection, which help to set the identification threshold.
    """
    is_duplicate = find_duplicate_samples(store.least_protected, store.templates.person)
    result = evaluate_accuracy(
        [store.templates.select(~is_duplicate)],
        options.attributes,
        options.group,
        options.gallery_size,
        operating_point,
        fpir=options.fpir,
        auxiliary=auxiliary.templates if auxiliary else None,
    )
    verification = result.accuracy.verification.copy_with(copies=int(is_duplicate.sum()), source=source)
    result = replace(result, accuracy=result.accuracy.copy_with(verification=verification))
    return result if options.include_names else replace(result, suspects=anonymize_suspects(result.suspects))


def anonymize_suspects(suspects: Mapping[str, Sequence[SuspectPair]]) -> dict[str, list[SuspectPair]]:
    """Return the suspect pairs without their identities and paths."""
    return {kind: [pair.copy_with(identities=None, paths=None) for pair in pairs] for kind, pairs in suspects.items()}


def audit_store(
    store: Store,
    options: AuditOptions,
    auxiliary_data: Mapping[str, Store] | None = None,
    head: Head | None = None,
    training_rows: np.ndarray | None = None,
    training_store: Store | None = None,
    evaluation: AccuracyEvaluation | None = None,
) -> Audit:
    """Compute every metric of one store. The verdicts do not yet account for the positive control.

    Args:
        store: The N audited templates.
        options: The attributes to measure, and the optional parts of the result.
        auxiliary_data: Other subjects' templates under the same protection, by name, for the attackers to train on.
        head: The head that protected `store`, without its key.
        training_rows: Shape (N,). True for each row of a subject in the head's training set.
        training_store: The head's training subjects, if they are not in `store`.
        evaluation: The accuracy results. By default they are measured on all pairs of `store`, which must then
            contain no training pair.
    """
    templates = store.templates
    is_duplicate = find_duplicate_samples(store.least_protected, templates.person)
    if is_duplicate.any():
        log.info(f"{is_duplicate.sum():,} templates duplicate a sample of the same subject, and form no mated pair.")
    doubts = [InconclusiveReason.INVALID_EER] if find_invalid_eer(templates.select(~is_duplicate)) else []
    cohorts = (store, training_store) if training_rows is None else _split_cohorts(store, training_rows)
    prepared = (
        prepare_attribute_data(name, *cohorts, auxiliary_data or {}, head, doubts) for name in options.attributes
    )
    labelled = (data for data in prepared if data is not None)
    # The subject outcomes, the clustering and the t-SNE map are those of the first attribute that has labels.
    primary = list(islice(labelled, 1))
    largest_auxiliary_store = max((auxiliary_data or {}).values(), key=len, default=None)
    measured, (clusters, tsne), results = run_concurrently(
        lambda: evaluation or evaluate_store(store, options, auxiliary=largest_auxiliary_store),
        lambda: _evaluate_structure(primary[0], options.include_tsne) if primary else (None, None),
        lambda: {data.attribute: evaluate_leakage(data) for data in chain(primary, labelled)},
    )
    attributes = {name: leakage for name, (leakage, _) in results.items()}
    primary_outcomes = results[primary[0].attribute][1] if primary else {}
    examined = {ATTRIBUTE_SYNONYMS.get(name, name) for name in attributes} | {*attributes, GROUP}
    relevant = (*options.attributes, *KNOWN_LEAKING_ATTRIBUTES, *templates.attributes, *templates.unread)
    return Audit(
        drawn=templates.record.drawn,
        backbone=templates.record.backbone,
        method=templates.record.protection.method if templates.record.protection else None,
        templates=len(templates),
        people=int(templates.person.max()) + 1,
        attributes=attributes,
        not_examined=[name for name in dict.fromkeys(relevant) if name not in examined],
        **dict(measured.accuracy),
        detection_failures=count_detection_failures(templates),
        clusters=clusters,
        suspects=measured.suspects,
        tsne=tsne,
        answers=primary_outcomes | measured.subject_errors,
    )


def _evaluate_structure(data: AttributeAuditData, include_tsne: bool) -> tuple[Clusters | None, TsneMap | None]:
    """Return the clustering, which is defined for gender only, and the t-SNE map of the first cohort of `data`."""
    templates = next(iter(data.cohorts.values())).templates
    clusters = evaluate_clustering(templates) if data.attribute == GENDER else None
    return clusters, compute_tsne_map(templates, data.attribute) if include_tsne else None


def attach_unprotected_audit(unprotected: Audit, protected: Audit, head: Head | None) -> Audit:
    """Return `protected` with its baseline, the public record of `head`, and the privacy-accuracy trade-off."""
    result = protected.copy_with(head=head and head.record.strip_private_fields(), unprotected=unprotected)
    if (leakage := result.primary_leakage) is None or (baseline_leakage := unprotected.primary_leakage) is None:
        return result
    eer, baseline_eer = result.verification.eer, unprotected.verification.eer
    rezgui_scores = None
    if leakage.paper is not None and baseline_leakage.paper is not None:
        rezgui_scores = compute_tradeoff(leakage.paper, eer, baseline_leakage.paper, baseline_eer)
    scores = compute_tradeoff(leakage.strongest, eer, baseline_leakage.strongest, baseline_eer)
    return result.copy_with(tradeoff=Tradeoff(**dict(scores), paper=rezgui_scores))


def _split_cohorts(store: Store, is_training: np.ndarray) -> tuple[Store | None, Store | None]:
    """Return the held-out and the training subjects. If either cohort is too small, it is merged into the larger."""
    held_out_count, training_count = (
        len(np.unique(store.templates.person[mask])) for mask in (~is_training, is_training)
    )
    if min(held_out_count, training_count) < MIN_SEPARATE_COHORT_SUBJECT_COUNT:
        return (store, None) if held_out_count >= training_count else (None, store)
    return store.select(~is_training), store.select(is_training)
