"""Preparing a user's templates and auxiliary data for fitting a head."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from faceveil.core.attributes import GENDER, Attribute, BinEdges
from faceveil.core.errors import FaceveilError, format_truncated_list, log
from faceveil.core.sampling import assign_folds
from faceveil.core.templates import Templates
from faceveil.evaluation.attack import MIN_SUBJECT_COUNT
from faceveil.evaluation.attribute_preprocessing import (
    bin_attribute,
    is_labelled,
    merge_datasets,
    predict_labels,
    select_labelled_rows,
    select_usable_classes,
)
from faceveil.evaluation.exclusions import exclude_invalid_rows
from faceveil.evaluation.input_validation import find_duplicate_samples, require_valid_eer
from faceveil.evaluation.positive_control import require_positive_control
from faceveil.evaluation.protected_rows import find_source_indices
from faceveil.evaluation.stores import Store
from faceveil.io.genders import GENDERS
from faceveil.methods.angular import AngularOptions
from faceveil.methods.head import check_unprotected
from faceveil.methods.options import MethodOptions
from faceveil.methods.validation import SOURCE, TrainValidationData

FOLD_COUNT = 4
MIN_TUNING_SUBJECT_COUNT = FOLD_COUNT * MIN_SUBJECT_COUNT
# The auxiliary data keeps these attributes even if they are not hidden, since they define its subpopulations.
DEMOGRAPHIC_ATTRIBUTES = (GENDER, "ethnicity", "race", "age")


def prepare_training_data(
    templates: Templates,
    options: MethodOptions,
    references: Sequence[Templates] = (),
    bands: BinEdges | None = None,
    validation: np.ndarray | None = None,
    source: Templates | None = None,
) -> TrainValidationData:
    """Validate, label and split the templates on which a head is fitted.

    Invalid rows are excluded with a warning. Templates that fail the positive control raise FaceveilError.

    Args:
        templates: N unprotected templates with subject labels.
        options: The method's options, which name the attributes to hide and the seed.
        references: Auxiliary datasets, which share no subject with `templates`.
        bands: The bin edges of numeric attributes.
        validation: A boolean mask, (N,), of the validation rows. By default they are a quarter of the subjects.
        source: The table to which the row numbers in warnings refer. By default it is `templates`.
    """
    check_unprotected(templates)
    valid = exclude_invalid_rows(templates, source)[0]
    templates, validation = valid, None if validation is None else validation[find_source_indices(valid, templates)]
    if isinstance(options, AngularOptions) and GENDER in templates.attributes:
        templates = _keep_binary_gender(templates)
    auxiliary = _merge_auxiliary_data(references) if references else None
    is_used = ~find_duplicate_samples(templates.embeddings, templates.person)
    require_valid_eer(templates.select(is_used))
    attributes, auxiliary_attributes, labeller_accuracies = {}, {}, {}
    for name in options.hide:
        templates, *binned_auxiliary = bin_attribute(
            name, [templates, *([auxiliary] if auxiliary else [])], bands or {}
        )
        labelled_auxiliary = (
            binned_auxiliary[0] if binned_auxiliary and is_labelled(binned_auxiliary[0], name) else None
        )
        if not is_labelled(templates, name) and name == options.attribute and labelled_auxiliary is not None:
            prediction = predict_labels(name, [Store(templates)], [Store(labelled_auxiliary)])
            assert prediction is not None
            templates, labeller_accuracies[name] = prediction[0][0].templates, prediction[1]
            log.info(f"The store's {name} is model-labelled. The model's accuracy is {prediction[1]:.1%}.")
        if is_labelled(templates, name):
            attributes[name] = _drop_rare_classes(templates, name, "the training subjects")
            if labelled_auxiliary is not None:
                auxiliary_attributes[name] = labelled_auxiliary.attributes[name]
        elif labelled_auxiliary is not None:
            auxiliary_attributes[name] = _drop_rare_classes(labelled_auxiliary, name, "the auxiliary subjects")
        else:
            raise FaceveilError(
                f"The templates have no {name} labels. Add a '{name}' column, give --labels, "
                "or give --reference with labelled templates of other subjects."
            )
    control_attribute = (
        GENDER if _has_two_genders(templates) and GENDER not in labeller_accuracies else options.attribute
    )
    if control_attribute not in labeller_accuracies:
        _verify_labels(templates.select(is_used), control_attribute, auxiliary)
    is_used &= attributes[options.attribute].known
    templates = replace(templates, attributes=attributes).select(is_used)
    fold_indices = assign_folds(
        templates.person, templates.attributes[options.attribute].codes, FOLD_COUNT, options.seed + 1
    )
    auxiliary = _select_attributes(auxiliary, auxiliary_attributes) if auxiliary and auxiliary_attributes else None
    return TrainValidationData(
        templates,
        fold_indices == 0 if validation is None else validation[is_used],
        fold_indices,
        auxiliary,
        labeller_accuracies,
    )


def _merge_auxiliary_data(datasets: Sequence[Templates]) -> Templates:
    """Concatenate `datasets`. The attribute SOURCE distinguishes them, and any sources that one of them names."""
    sources = (np.char.add(f"{index}/", dataset.column(SOURCE)) for index, dataset in enumerate(datasets))
    return merge_datasets(
        [
            replace(dataset, attributes=dataset.attributes | {SOURCE: Attribute.of(source)})
            for dataset, source in zip(datasets, sources, strict=True)
        ]
    )


def _select_attributes(auxiliary: Templates, hidden_attributes: dict[str, Attribute]) -> Templates:
    """Return `auxiliary` with `hidden_attributes`, its binned DEMOGRAPHIC_ATTRIBUTES and SOURCE, in that order."""
    attributes = dict(hidden_attributes)
    for name in DEMOGRAPHIC_ATTRIBUTES:
        if name not in attributes and is_labelled(auxiliary, name):
            attributes[name] = bin_attribute(name, [auxiliary], {})[0].attributes[name]
    attributes.setdefault(SOURCE, auxiliary.attributes[SOURCE])
    return replace(auxiliary, attributes=attributes)


def _keep_binary_gender(templates: Templates) -> Templates:
    """Mark each gender other than female and male as unknown, since the angular loss is defined for those two."""
    gender = templates.attributes[GENDER]
    if other_classes := [name for name in gender.classes if name not in GENDERS]:
        log.warning(f"The angular head is not trained on these gender classes: {format_truncated_list(other_classes)}.")
    return replace(templates, attributes=templates.attributes | {GENDER: gender.with_classes(GENDERS)})


def _has_two_genders(templates: Templates) -> bool:
    counts = (
        templates.attributes[GENDER].count_subjects_by_class(templates.person) if GENDER in templates.attributes else {}
    )
    return sum(count >= MIN_TUNING_SUBJECT_COUNT for count in counts.values()) >= 2


def _verify_labels(templates: Templates, name: str, auxiliary: Templates | None) -> None:
    """Raise FaceveilError unless the templates reveal the attribute `name`."""
    classes = select_usable_classes(name, templates, MIN_SUBJECT_COUNT, "the training subjects")[0]
    auxiliary_store = auxiliary and select_labelled_rows(Store(auxiliary), name, classes)
    store = Store(templates).with_attribute(name, templates.attributes[name].with_classes(classes))
    require_positive_control(store, name, {"reference": auxiliary_store} if auxiliary_store else {})


def _drop_rare_classes(templates: Templates, name: str, description: str) -> Attribute:
    """Return the attribute `name` without the classes that have too few subjects for tuning."""
    classes, rare_classes = select_usable_classes(name, templates, MIN_TUNING_SUBJECT_COUNT, description)
    if rare_classes:
        log.warning(
            f"Among {description}, these classes of {name} have too few subjects to be balanced: "
            f"{format_truncated_list([*map(repr, rare_classes)])}."
        )
    return templates.attributes[name].with_classes(classes)
