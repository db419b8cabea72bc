"""The work of the unprotected and evaluate stages: auditing each test set, and timing each step."""

import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from faceveil.core.errors import FaceveilError
from faceveil.core.templates import Templates
from faceveil.datasets.pairs import sample_pairs
from faceveil.evaluation.audit import run_audit
from faceveil.evaluation.exclusions import exclude_invalid_rows
from faceveil.evaluation.results import Audit, Timings
from faceveil.evaluation.store_audit import AuditOptions
from faceveil.evaluation.stores import Store
from faceveil.evaluation.verification import evaluate_pair_protocol
from faceveil.extraction.backbones.backbone import CPU_BATCH_SIZE, Backbone
from faceveil.extraction.backbones.catalogue import prepare_backbone
from faceveil.extraction.backbones.engine_selection import select_engine
from faceveil.io.files import hash_file
from faceveil.methods.custom_method import load_custom_method
from faceveil.methods.head import Head
from faceveil.methods.options import CustomMethodOptions
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.results import PairProtocolResult
from faceveil.pipeline.cohorts import ALL_SUBJECTS, Cohorts
from faceveil.pipeline.params import Params
from faceveil.pipeline.results import UnprotectedEvaluation

BACKBONE_REPEAT_COUNT, TEMPLATE_REPEAT_COUNT = 5, 200


def evaluate_unprotected(cohorts: Cohorts) -> UnprotectedEvaluation:
    """Audit one backbone's unprotected templates on the test sets of every training set, and on official pairs."""
    backbone = cohorts.params.backbones[cohorts.backbone]
    embed_milliseconds = _time_backbone(backbone) if backbone else None
    results: dict[str, dict[str, Audit]] = {training_set: {} for training_set in cohorts.training_sets}
    for training_set in results:
        for dataset, result in _audit_test_sets(cohorts, training_set).items():
            milliseconds = result.milliseconds and result.milliseconds.copy_with(embed=embed_milliseconds)
            results[training_set][dataset] = result.copy_with(milliseconds=milliseconds)
    official = {
        dataset: accuracy
        for dataset, index in cohorts.indexes.items()
        if index.official_pairs
        and (accuracy := _measure_pair_accuracy(cohorts, dataset, ALL_SUBJECTS, cohorts.templates[dataset]))
    }
    return UnprotectedEvaluation(results=results, official=official)


def load_head(params: Params, method: str, head_file: Path) -> Head:
    """Load a head of the entry `method` of `methods`. A custom method's file is run, to register its comparator."""
    if isinstance(options := params.resolve_method(method)[1], CustomMethodOptions):
        load_custom_method(options.file)
    return Head.load(head_file)


def protect_datasets(cohorts: Cohorts, head: Head) -> Iterator[tuple[str, Templates]]:
    """Yield the name and the protected templates of each dataset but the auxiliary data, without names or paths."""
    for dataset, templates in cohorts.templates.items():
        if dataset not in cohorts.params.reference:
            yield dataset, head.protect(templates).drop_labels()


def evaluate_head(
    cohorts: Cohorts, training_set: str, head: Head, head_file: Path, baseline: UnprotectedEvaluation
) -> list[Audit]:
    """Audit the templates that `head` protects.

    Args:
        cohorts: One backbone's templates.
        training_set: The entry of `train_on` on which `head` was trained.
        head: The result of `load_head`.
        head_file: The head's file, whose SHA-256 each result records.
        baseline: The result of `evaluate_unprotected` for the same `cohorts`.

    Returns:
        One result for each test set, with its unprotected baseline and the trade-off between the two.
    """
    results = _audit_test_sets(cohorts, training_set, head, baseline).values()
    return [result.copy_with(inputs=result.inputs | {"head": hash_file(head_file)}) for result in results]


def _audit_test_sets(
    cohorts: Cohorts, training_set: str, head: Head | None = None, baseline: UnprotectedEvaluation | None = None
) -> dict[str, Audit]:
    """Return a result for each dataset on which a head of `training_set` is tested.

    The attackers also have the auxiliary data, the other datasets' test subjects, and the head's training subjects.
    """
    if not (scopes := cohorts.get_test_scopes(training_set)):
        raise FaceveilError("No subject is left for testing. Raise 'split.test', or add a dataset.")
    unkeyed_head = head and head.without_key()
    options = AuditOptions(cohorts.params.attributes, include_tsne=True)
    training_templates = cohorts.get_training_templates(training_set)[0] if head else None
    results = {}
    for dataset, scope in scopes.items():
        attacker_data = cohorts.get_attacker_data(dataset, training_set)
        try:
            test_templates, exclusions = exclude_invalid_rows(cohorts.get_test_templates(dataset, scope))
            audits = run_audit(
                test_templates,
                {training_set: head} if head else {},
                attacker_data,
                options,
                exclusions=exclusions,
                baseline=baseline.results[training_set][dataset] if baseline else None,
                training_templates=training_templates,
            )
        except FaceveilError as error:
            raise FaceveilError(f"Testing on {dataset}: {error}") from None
        all_templates = Store.of(cohorts.templates[dataset], unkeyed_head).templates
        result = audits.protected[training_set] if head else audits.unprotected
        results[dataset] = result.copy_with(
            backbone_name=cohorts.backbone,
            trained_on=training_set,
            tested_on=dataset,
            scope=scope,
            protocol=_measure_pair_accuracy(cohorts, dataset, scope, all_templates),
            milliseconds=_time_templates(cohorts.templates[dataset], head),
            inputs=cohorts.hash_inputs(dataset),
        )
    return results


def _measure_pair_accuracy(
    cohorts: Cohorts, dataset: str, scope: str, templates: Templates
) -> PairProtocolResult | None:
    """Return the 10-fold verification accuracy, or None if the subjects in `scope` give too few pairs.

    Official pairs span the whole dataset, so they are used only if all subjects are tested. Otherwise, seeded pairs
    are sampled from the test subjects.
    """
    index = cohorts.indexes[dataset]
    official_pairs = index.official_pairs if scope == ALL_SUBJECTS else None
    rows = np.flatnonzero(cohorts.get_test_mask(dataset, scope))
    pairs = official_pairs or sample_pairs(rows, index.identity, cohorts.params.split.seed)
    return None if pairs is None else evaluate_pair_protocol(templates, index.path, pairs)


def _time_backbone(backbone: Backbone) -> float:
    """Return the milliseconds to embed one aligned crop on one core, as in Rezgui et al.'s Table 3."""
    backbone = prepare_backbone(backbone)
    crops, engine = backbone.create_blank_crops(CPU_BATCH_SIZE), select_engine(backbone)
    return _time_call(lambda: backbone.embed(crops, engine), BACKBONE_REPEAT_COUNT) / len(crops)


def _time_templates(templates: Templates, head: Head | None) -> Timings:
    """Return the milliseconds to protect one template and to compare two, on one core."""
    pair = templates.select(slice(2)).embeddings
    stored = head.transform(pair) if head else pair
    comparator = head.comparator if head else CosineComparator()
    return Timings(
        protect=_time_call(lambda: head.transform_block(pair[:1]), TEMPLATE_REPEAT_COUNT) if head else 0,
        compare=_time_call(lambda: comparator.paired(stored[:1], stored[1:]), TEMPLATE_REPEAT_COUNT),
    )


def _time_call(function: Callable[[], object], repeat_count: int) -> float:
    """Return the milliseconds of the fastest of `repeat_count` calls."""
    return round(1000 * min(timeit.repeat(function, number=1, repeat=repeat_count)), 4)
