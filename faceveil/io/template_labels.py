"""Load templates and join them to the `labels` argument of the API: label files, or labels in memory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from faceveil.core.attributes import GENDER, IDENTITY, Attribute, normalize_column_name
from faceveil.core.errors import FaceveilError, log
from faceveil.core.records import PathLike
from faceveil.core.similarity import has_repeated_faces
from faceveil.core.templates import Templates, TemplateSource, load_templates
from faceveil.io.cells import GENDER_COLUMNS, convert_to_text, find_column, normalize_unicode, parse_identities
from faceveil.io.column_roles import create_subject_column_error, find_subject_column, find_subject_column_candidates
from faceveil.io.files import to_paths
from faceveil.io.genders import UNKNOWN_GENDER
from faceveil.io.joins import ROW_ORDER, SampleKeys, align_rows, apply_join, select_join
from faceveil.io.label_table import Columns, LabelTable, find_path_column
from faceveil.io.labels import (
    LabelOptions,
    find_label_files,
    is_label_table,
    join_label_files,
    join_labels,
    load_label_table,
)

# Paths, one gender a template, or columns by name. A pandas Series or DataFrame works as the last two.
LabelSource = PathLike | Sequence[PathLike] | np.ndarray | Mapping[str, Any]


def get_label_paths(labels: LabelSource) -> list[Path]:
    """Return the paths that `labels` names. The list is empty for labels in memory."""
    return [] if _is_in_memory(labels) else to_paths(labels)


def get_label_columns(labels: Any) -> dict[str, list[str]] | None:
    """Return labels in memory as text columns of equal length, or None if `labels` names paths."""
    if not _is_in_memory(labels):
        return None
    is_table = isinstance(labels, Mapping) or hasattr(labels, "columns")
    arrays = {str(name): np.asarray(values) for name, values in (labels.items() if is_table else [(GENDER, labels)])}
    shapes = {name: values.shape for name, values in arrays.items()}
    if len(set(shapes.values())) != 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise FaceveilError(f"`labels` must have one-dimensional columns of equal length. Their shapes are {shapes}.")
    return {
        normalize_column_name(name): list(map(_format_cell, _convert_to_list(values)))
        for name, values in arrays.items()
    }


def _is_in_memory(labels: Any) -> bool:
    if isinstance(labels, Mapping) or hasattr(labels, "__array__"):
        return True
    if not isinstance(labels, list | tuple) or any(isinstance(item, os.PathLike) for item in labels):
        return False
    # A list of genders repeats its values, and a list of paths does not.
    return not all(isinstance(item, str) for item in labels) or len(labels) > max(2, len(set(labels)))


def _convert_to_list(values: np.ndarray) -> list[object]:
    return list((values if values.dtype.kind == "O" else convert_to_text(values)).tolist())


def _format_cell(value: object) -> str:
    return (
        "" if value is None else normalize_unicode((value.decode() if isinstance(value, bytes) else str(value)).strip())
    )


def load_labelled_templates(
    source: TemplateSource, labels: LabelSource = (), reading: LabelOptions | None = None, *, optional: bool = False
) -> Templates:
    """Return templates in which every row has a subject, with the attributes that `reading` asks for.

    Gender, one a subject, is among the attributes if any subject's is known. Rows without an identity are excluded.

    Args:
        source: The templates.
        labels: Label files or their directory, an array with one gender a template, or a mapping of columns.
        reading: The columns to read, and the keys to join on.
        optional: Whether a requested attribute may be absent.
    """
    reading, files = reading or LabelOptions(), find_label_files(get_label_paths(labels))[0]
    templates = assign_subject_column(load_templates(source, reading=reading), reading)
    if not len(templates):
        raise FaceveilError("There are no templates.")
    label_tables = []
    if (label_columns := get_label_columns(labels)) is not None:
        templates, label_table = _join_in_memory(templates, label_columns, reading)
        label_tables.append(label_table)
    elif file := next(filter(is_label_table, files), None):
        files.remove(file)
        templates, label_table = _join_first_table(templates, load_label_table(file, reading), str(file), reading)
        label_tables.append(label_table)
    identity = _validate_identities(templates).tolist()
    samples = _get_sample_keys(templates)
    label_tables += join_label_files(files, samples, reading)
    failed_subjects = samples.other_subjects
    gender_column = find_column(templates.attributes, GENDER_COLUMNS)
    genders = (
        [row for row in zip(identity, templates.column(gender_column).tolist(), strict=True) if row[0]]
        if gender_column
        else []
    )
    stored_attributes = {
        name: values
        for name, values in templates.attributes.items()
        if name != gender_column or name in reading.requested_attributes
    }
    merged_labels = join_labels(
        label_tables,
        identity,
        reading,
        genders,
        dataset_attributes=stored_attributes,
        unread=templates.unread,
        optional=optional,
    )
    failures = templates.failures
    if failed_subjects and any(find_column(label_table.columns, GENDER_COLUMNS) for label_table in label_tables):
        failures = failures | {
            GENDER: np.array([merged_labels.gender.get(name, UNKNOWN_GENDER) for name in failed_subjects])
        }
    keys = set(find_subject_column_candidates(merged_labels.attributes)) - set(reading.requested_attributes)
    attributes = {name: values for name, values in merged_labels.attributes.items() if name not in keys}
    labelled = replace(
        templates,
        identity_column=IDENTITY,
        key_columns={},
        identity=np.array(identity),
        attributes=attributes,
        failures=failures,
        unread=merged_labels.unread,
    )
    return labelled.select(labelled.column("identity") != "")


def assign_subject_column(templates: Templates, label_options: LabelOptions) -> Templates:
    """Use an attribute as the subject column, if the templates have no identity or `person_column` names it."""
    person_column = normalize_column_name(label_options.person_column or "")
    needs_subject_column = len(templates) and (templates.identity is None or person_column in templates.attributes)
    if needs_subject_column and (
        name := find_subject_column(templates.attributes, person_column, vectors=templates.embeddings)
    ):
        other_attributes = {key: values for key, values in templates.attributes.items() if key != name}
        identity = parse_identities(templates.attributes[name])
        return replace(
            templates,
            identity=identity,
            identity_column=name,
            attributes=other_attributes,
            unread=(*templates.unread, name),
        )
    return templates


def _validate_identities(templates: Templates) -> np.ndarray:
    """Return the subject of each template. Raise FaceveilError if none has one, and warn if some have none."""
    available_names = [*templates.attributes, *templates.unread]
    if templates.identity is None and find_subject_column_candidates(available_names):
        raise create_subject_column_error("the templates", available_names)
    identity = parse_identities(templates.column("identity"))
    if (missing_count := int((identity == "").sum())) == len(templates):
        raise FaceveilError(
            "The templates have no identity, which is needed to keep subjects apart. Add an 'identity' array, name "
            "one with --person-column, give --labels with a row for each template, or protect with --keep-labels."
        )
    if missing_count:
        log.warning(f"{missing_count:,} of {len(templates):,} templates have no identity, and are excluded.")
    return identity


def _get_sample_keys(templates: Templates) -> SampleKeys:
    return SampleKeys(
        identity=parse_identities(templates.column("identity")).tolist(),
        paths=[] if templates.path is None else templates.path.tolist(),
        subject_column=None if templates.identity is None else templates.identity_column,
        columns=templates.attributes | templates.key_columns,
        unread=templates.unread,
        # A subject whose photos all failed still has a gender, by which failures are counted.
        other_subjects=templates.failures.get("identity", np.array([], str)).tolist(),
    )


def _join_first_table(
    templates: Templates, table: Columns, source: str, label_options: LabelOptions
) -> tuple[Templates, LabelTable]:
    """Join a label table, which also names the subjects if the templates have no identity or only a row key."""
    samples = _get_sample_keys(templates)
    join = select_join(samples, table, source, label_options.join_on, label_options.person_column)
    identities, keys = list(filter(None, samples.identity)), list(filter(None, join.label_keys))
    if templates.identity is None or (len(set(identities)) == len(identities) and len(set(keys)) == len(keys)):
        aligned = align_rows(join, samples.identity, table, source)
        name = find_subject_column(aligned.columns, label_options.person_column, vectors=templates.embeddings)
        if name is None and templates.identity is None:
            raise create_subject_column_error(source, list(table))
        subjects = parse_identities(aligned.columns[name]) if name else np.array([], str)
        known_subjects = subjects[subjects != ""]
        if name and (templates.identity is None or len(np.unique(known_subjects)) < len(known_subjects)):
            row_keys = {} if templates.identity is None else {templates.identity_column: templates.identity}
            key_columns = {key: Attribute.of(values) for key, values in row_keys.items() if key != name}
            templates = replace(
                templates, identity=subjects, identity_column=name, key_columns=templates.key_columns | key_columns
            )
            return templates, replace(aligned, subjects=subjects.tolist())
    return templates, apply_join(join, samples, table, source)


def _join_in_memory(templates: Templates, table: Columns, label_options: LabelOptions) -> tuple[Templates, LabelTable]:
    """Join labels in memory. Without a key they are in the order of the templates."""
    if not (
        label_options.join_on
        or find_subject_column_candidates(table, label_options.person_column)
        or find_path_column(table)
    ):
        label_options = label_options.model_copy(update={"join_on": ROW_ORDER})
        if templates.identity is None:
            templates = replace(templates, identity=_number_subjects(templates))
    return _join_first_table(templates, table, "`labels`", label_options)


def _number_subjects(templates: Templates) -> np.ndarray:
    """Return the row numbers as identities, if every template is of another subject."""
    if has_repeated_faces(templates.embeddings):
        raise FaceveilError(
            "Several templates show the same subject, so the subjects must be named: an attacker must not be trained "
            "and tested on one subject. Pass labels={'identity': identities, 'gender': genders}."
        )
    return np.arange(1, len(templates) + 1).astype(str)
