"""Preparation of an attribute's classes from raw labels: binning, removal of rare classes, and model labelling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from faceveil.attacks.labelling import Labeller
from faceveil.core.attributes import Attribute, BinEdges
from faceveil.core.errors import FaceveilError, format_truncated_list, log
from faceveil.core.templates import Templates, concatenate_templates
from faceveil.datasets.index import DatasetIndex
from faceveil.evaluation.attack import MIN_SUBJECT_COUNT
from faceveil.evaluation.results import InconclusiveReason
from faceveil.evaluation.stores import Store
from faceveil.evaluation.verdicts import rescale_accuracy
from faceveil.methods.head import Head

MAX_CLASS_COUNT = 50
# A smaller class is excluded if two other classes reach this size, because its recall would be mostly noise.
MIN_CLASS_SUBJECT_COUNT = 30
# Beside the held-out subjects, the training subjects get a separate result if each class has this many of them.
MIN_COHORT_CLASS_SUBJECT_COUNT = 10
# For two classes. A less accurate labeller hides too much leakage for the verdict "no leak found".
MIN_LABELLER_ACCURACY = 0.9

Dataset = TypeVar("Dataset", Templates, DatasetIndex)
HELD_OUT_COHORT, TRAINING_COHORT = "new_people", "fitted_people"


@dataclass(frozen=True)
class AttributeAuditData:
    """The inputs for auditing one attribute. In every store, each row has a class and each class has rows."""

    attribute: str
    # The stores of `HELD_OUT_COHORT`, `TRAINING_COHORT` or both. The learning curve and extrapolation use the first.
    cohorts: Mapping[str, Store]
    others: Mapping[str, Store] = field(default_factory=dict)
    head: Head | None = None
    left_out: Mapping[str, int] = field(default_factory=dict)
    labeller_accuracy: float | None = None
    doubts: Sequence[InconclusiveReason] = ()
    unlabelled_count: int = 0

    def get_auxiliary_stores(self, cohort: str) -> dict[str, Store]:
        """Return the auxiliary data of an attacker of `cohort`: the auxiliary stores and the other cohort."""
        return {**self.others, **{key: store for key, store in self.cohorts.items() if key != cohort}}


def bin_attribute(name: str, datasets: Sequence[Dataset], bin_edges: BinEdges) -> list[Dataset]:
    """Return `datasets` with the attribute `name` binned at the same edges wherever it is numeric.

    If `bin_edges` has no entry for `name`, the default edges of the first dataset that has any are used.
    """
    attributes = [dataset.attributes[name] for dataset in datasets if name in dataset.attributes]
    edges = bin_edges.get(name) or next(filter(None, (values.get_default_edges(name) for values in attributes)), None)
    if edges is None:
        return list(datasets)
    return [
        replace(dataset, attributes=dataset.attributes | {name: dataset.attributes[name].apply_bins(edges)})
        if name in dataset.attributes and dataset.attributes[name].parse_numeric_classes() is not None
        else dataset
        for dataset in datasets
    ]


def is_labelled(templates: Templates, name: str) -> bool:
    """Return whether at least one row has a value of the attribute `name`."""
    return name in templates.attributes and bool(templates.attributes[name].known.any())


def select_usable_classes(
    name: str, templates: Templates, min_subject_count: int, description: str
) -> tuple[list[str], dict[str, int]]:
    """Select the classes of the attribute `name` that have enough subjects.

    Args:
        name: The attribute.
        templates: Templates that have the attribute.
        min_subject_count: The number of subjects that at least two classes must have.
        description: Names the subjects in an error message, such as "the audited subjects".

    Returns:
        The usable classes, and the subject count of each excluded class.

    Raises:
        FaceveilError: If there are too many classes, or fewer than two with `min_subject_count` subjects.
    """
    all_counts = templates.attributes[name].count_subjects_by_class(templates.person)
    subject_counts = {label: count for label, count in all_counts.items() if count}
    if len(subject_counts) > MAX_CLASS_COUNT:
        raise FaceveilError(
            f"The attribute '{name}' has {len(subject_counts):,} distinct values, and the limit is {MAX_CLASS_COUNT}. "
            "Merge its classes, or give bin edges with --bands if it is numeric."
        )
    second_largest_count = sorted([0, 0, *subject_counts.values()])[-2]
    if second_largest_count < min_subject_count:
        listing = format_truncated_list([f"{count:,} {label}" for label, count in subject_counts.items()]) or "none"
        raise FaceveilError(
            f"By {name}, {description} are: {listing}. "
            f"At least {min_subject_count} subjects in each of two classes are needed."
        )
    required_count = max(min_subject_count, min(MIN_CLASS_SUBJECT_COUNT, second_largest_count))
    classes = [label for label, count in subject_counts.items() if count >= required_count]
    return classes, {label: count for label, count in subject_counts.items() if label not in classes}


def recode_attribute(
    templates: Templates, name: str, classes: Sequence[str], min_subject_count: int
) -> Attribute | None:
    """Return the attribute `name` coded by `classes`, which are matched case-insensitively.

    The result is None if the attribute is absent, or if a class has fewer than `min_subject_count` subjects.
    """
    if name not in templates.attributes:
        return None
    original, spellings = templates.attributes[name], {label.casefold(): label for label in classes}
    labels = tuple(spellings.get(label.casefold(), label) for label in original.classes)
    attribute = Attribute(labels, original.codes).with_classes(classes)
    return attribute if min(attribute.count_subjects_by_class(templates.person).values()) >= min_subject_count else None


def select_labelled_rows(
    store: Store, name: str, classes: Sequence[str], min_subject_count: int = MIN_SUBJECT_COUNT
) -> Store | None:
    """Return the rows whose attribute `name` is in `classes`, or None if a class has too few subjects."""
    attribute = recode_attribute(store.templates, name, classes, min_subject_count)
    return None if attribute is None else store.with_attribute(name, attribute)


def merge_datasets(datasets: Sequence[Templates]) -> Templates:
    """Concatenate `datasets`, with a prefix on each identity so that subjects of two datasets are never merged."""
    if len(datasets) == 1:
        return datasets[0]
    return concatenate_templates(
        [
            replace(dataset, identity=np.char.add(f"{index}/", dataset.person.astype(str)))
            for index, dataset in enumerate(datasets)
        ]
    )


def predict_labels(
    name: str, stores: Sequence[Store], auxiliary_data: Sequence[Store]
) -> tuple[list[Store], float] | None:
    """Label the attribute `name` in `stores` with a classifier that is trained on `auxiliary_data`.

    Returns:
        The model-labelled stores and the classifier's balanced accuracy. None if the auxiliary data has no labels, or
        if a store is available only in protected form.
    """
    datasets = [
        replace(store.templates, embeddings=store.least_protected, views=None)
        for store in auxiliary_data
        if is_labelled(store.templates, name)
    ]
    # A labeller of protected templates is itself an attacker, which would be scored against its own predictions.
    if not datasets or any(store.unprotected is None and store.templates.record.protection for store in stores):
        return None
    training_set = merge_datasets(datasets)
    classes = select_usable_classes(name, training_set, MIN_CLASS_SUBJECT_COUNT, "the auxiliary subjects")[0]
    labels = training_set.attributes[name].with_classes(classes)
    labeller = Labeller(training_set.embeddings, training_set.person, labels)
    labelled_stores = [
        store.with_attribute(name, labeller.predict_subject_labels(store.least_protected, store.templates.person))
        for store in stores
    ]
    return labelled_stores, labeller.accuracy


def prepare_attribute_data(
    name: str,
    held_out_store: Store | None,
    training_store: Store | None,
    auxiliary_data: Mapping[str, Store],
    head: Head | None,
    doubts: Sequence[InconclusiveReason],
) -> AttributeAuditData | None:
    """Collect the labelled data on which the leakage of one attribute is measured.

    Args:
        name: The attribute.
        held_out_store: The subjects who are not in the head's training set.
        training_store: The head's training subjects. At least one of the two stores must be given.
        auxiliary_data: Other subjects' templates, by name. They train the labeller if the stores have no labels.
        head: The head that protected the stores, without its key.
        doubts: The reasons for an inconclusive verdict that are known so far.

    Returns:
        The data with the same classes in every store, or None if neither the stores nor a model provide labels.
    """
    candidates = {HELD_OUT_COHORT: held_out_store, TRAINING_COHORT: training_store}
    cohorts = {cohort: store for cohort, store in candidates.items() if store is not None}
    labeller_accuracy, doubts = None, list(doubts)
    if not is_labelled(next(iter(cohorts.values())).templates, name):
        if (prediction := predict_labels(name, list(cohorts.values()), list(auxiliary_data.values()))) is None:
            return None
        cohorts, labeller_accuracy = dict(zip(cohorts, prediction[0], strict=True)), prediction[1]
    unlabelled_count = sum(_count_unlabelled_subjects(store.templates, name) for store in cohorts.values())
    cohorts = {cohort: store for cohort, store in cohorts.items() if is_labelled(store.templates, name)}
    primary_cohort, primary_store = next(iter(cohorts.items()))
    classes, excluded_classes = select_usable_classes(
        name, primary_store.templates, MIN_SUBJECT_COUNT, "the audited subjects"
    )
    if labeller_accuracy is not None and labeller_accuracy < rescale_accuracy(MIN_LABELLER_ACCURACY, 1 / len(classes)):
        doubts.append(InconclusiveReason.WEAK_LABELS)
    usable_cohorts, usable_auxiliary_data = {}, {}
    for cohort, store in cohorts.items():
        min_subject_count = MIN_SUBJECT_COUNT if cohort == primary_cohort else MIN_COHORT_CLASS_SUBJECT_COUNT
        if (labelled_store := select_labelled_rows(store, name, classes, min_subject_count)) is not None:
            usable_cohorts[cohort] = labelled_store
    for dataset, store in auxiliary_data.items():
        if (labelled_store := select_labelled_rows(store, name, classes)) is not None:
            usable_auxiliary_data[dataset] = labelled_store
        elif is_labelled(store.templates, name):
            log.warning(
                f"{dataset} is not used for {name}, because it has fewer than {MIN_SUBJECT_COUNT} subjects in one of "
                f"these classes: {format_truncated_list(classes)}."
            )
    return AttributeAuditData(
        name, usable_cohorts, usable_auxiliary_data, head, excluded_classes, labeller_accuracy, doubts, unlabelled_count
    )


def _count_unlabelled_subjects(templates: Templates, name: str) -> int:
    return templates.person_count - len(np.unique(templates.person[templates.column(name) != ""]))
