"""`faceveil.protect` and `faceveil.rekey`: applying a head to templates, and renewing its key."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from faceveil.core.aggregation import aggregate_by_subject
from faceveil.core.attributes import GENDER, IDENTITY, normalize_column_name
from faceveil.core.errors import FaceveilError, log
from faceveil.core.records import PathLike
from faceveil.core.templates import SYNTHETIC_DATA_NOTE, TEXT_COLUMNS, Templates, TemplateSource, load_templates
from faceveil.io.array_files import ARRAY_FILE_SUFFIXES
from faceveil.io.cells import convert_to_text
from faceveil.io.column_roles import ColumnSelection
from faceveil.io.files import check_output_path
from faceveil.io.labels import LabelOptions
from faceveil.io.template_files import has_table_suffix
from faceveil.io.template_labels import assign_subject_column
from faceveil.methods.head import Head, load_head
from faceveil.metrics.comparators import CosineComparator

STREAMED_SUFFIXES = (".csv", ".tsv", ".parquet")


def protect(
    head: Head | PathLike,
    templates: TemplateSource | Sequence[float],
    output: PathLike | None = None,
    *,
    aggregate: bool = False,
    keep_labels: bool = False,
    keep_columns: str | Sequence[str] = (),
    person_column: str | None = None,
    vector_type: str | None = None,
    moved_from: Head | PathLike | None = None,
    assume_key: bool = False,
    force: bool = False,
) -> Any:
    """Protect templates, row for row. Names reveal gender, so other columns are kept only on request.

    Args:
        head: The head, or its ONNX file.
        templates: A file of templates, `Templates`, an N×D array, or one vector.
        output: The file to write. CSV, TSV and Parquet are streamed, with the vectors in their original form.
        aggregate: Whether to give one row for each subject, in the order of their first rows: the normalised mean of
            the subject's protected templates. Each kept column must be constant within a subject.
        keep_labels: Whether to keep the subject, path and gender columns. With `aggregate`, paths are not kept.
        keep_columns: The names of further columns to keep.
        person_column: The name of the subject column, where that is ambiguous.
        vector_type: The element type of vectors that are stored as raw bytes, such as "float16".
        moved_from: For key renewal, the head that protected `templates`, of which `rekey` made `head`. Key renewal
            keeps every column.
        assume_key: Asserts that `moved_from` has the templates' key, where neither their record nor their values
            can verify that.
        force: Whether to replace an `output` that holds, or may hold, protected templates.

    Returns:
        The row count for a streamed `output`, one vector for one vector, and `Templates` otherwise.

    Raises:
        FaceveilError: If the templates are invalid, are protected already or do not match the head, if a requested
            column is missing, or if `output` cannot be written.
    """
    if output is not None:
        check_output_path(output, (*ARRAY_FILE_SUFFIXES, *STREAMED_SUFFIXES), templates, head, moved_from, force=force)
        _check_outside_input_directory(Path(output), templates)
    if assume_key and moved_from is None:
        raise FaceveilError("--assume-key applies only to key renewal. Give the old head with --from.")
    if aggregate and moved_from is not None:
        raise FaceveilError("--aggregate cannot be combined with --from, because key renewal keeps every row.")
    label_options = LabelOptions(person_column=person_column, vector_type=vector_type)
    head = load_head(head)
    transform = (
        head.protect if moved_from is None else partial(head.renew, old=load_head(moved_from), assume_key=assume_key)
    )
    names = [keep_columns] if isinstance(keep_columns, str) else list(keep_columns)
    selection = ColumnSelection(names, keep_labels, all_columns=moved_from is not None)
    source = templates if isinstance(templates, Templates | str | os.PathLike) else _convert_to_array(templates)
    if is_vector := isinstance(source, np.ndarray) and source.ndim == 1:
        source = np.atleast_2d(source)
    result: Templates | np.ndarray | int
    table_output = Path(output) if output is not None and _is_table_output(output) else None
    if aggregate:
        aggregated = _protect_and_aggregate(head, source, selection, label_options, output, force)
        result, record = len(aggregated) if table_output else aggregated, aggregated.record
    elif table_output:
        from faceveil.io.streaming import transform_table  # pyarrow is slow to import.

        if keep_labels and person_column:
            selection = replace(selection, names=[*names, person_column])
        result, record = transform_table(source, table_output, transform, selection, vector_type, force)
    else:
        protected = _transform_in_memory(source, transform, selection, label_options)
        protected = _add_columns_and_save(protected, source, selection, vector_type, output, force)
        result, record = protected.embeddings[0] if is_vector else protected, protected.record
    if record.drawn:
        log.info(SYNTHETIC_DATA_NOTE)
    return result


def _is_table_output(output: PathLike) -> bool:
    return Path(output).suffix.lower() in STREAMED_SUFFIXES


def _protect_and_aggregate(
    head: Head,
    source: TemplateSource,
    selection: ColumnSelection,
    label_options: LabelOptions,
    output: PathLike | None,
    force: bool,
) -> Templates:
    """Return one protected template for each subject of `source`, and write them to any `output`."""
    from faceveil.io.subject_rows import SubjectRows  # pyarrow is slow to import.

    if head.comparator.name != CosineComparator.name:
        raise FaceveilError(
            f"--aggregate needs templates that are compared by cosine similarity, and those of a "
            f"'{head.record.method}' head are not."
        )
    original = assign_subject_column(load_templates(source, reading=label_options), label_options)
    subjects = SubjectRows.read(source, original, selection, label_options.vector_type)
    if not selection:
        log.warning("No column identifies the aggregated subjects. Keep their key with --keep-column.")
    protected = head.protect(original)
    aggregated = Templates(aggregate_by_subject(protected.embeddings, subjects.indices), record=protected.record)
    if output is not None and _is_table_output(output):
        subjects.write_table(Path(output), aggregated, force)
        return aggregated
    if selection.labels:
        gender = original.attributes.get(GENDER)
        aggregated = replace(
            aggregated,
            identity=original.column(IDENTITY)[subjects.first_rows],
            attributes={} if gender is None else {GENDER: gender[subjects.first_rows]},
        )
    return _attach_columns(aggregated, subjects.get_arrays(selection.names), output, force)


def _check_outside_input_directory(output: Path, source: object) -> None:
    """Raise FaceveilError if `source` is a directory of part files, of which `output` would become one."""
    if isinstance(source, str | os.PathLike) and output.resolve().is_relative_to(Path(source).resolve()):
        raise FaceveilError(f"{output} is inside the input directory {source}. Choose an output path outside it.")


def _transform_in_memory(
    source: TemplateSource, transform: Callable[..., Templates], selection: ColumnSelection, label_options: LabelOptions
) -> Templates:
    """Return the transformed templates, with those of their labels that `selection` includes."""
    is_table_file = isinstance(source, str | os.PathLike) and has_table_suffix(Path(source))
    original = load_templates(source, selection.labels or (selection.all_columns and not is_table_file), label_options)
    transformed = transform(original)
    if not selection.all_columns and not selection.labels:
        return transformed.drop_labels()
    if selection.all_columns and original.views is not None:
        views = [transform(Templates(original.views[:, index], record=original.record)).embeddings for index in (0, 1)]
        transformed = replace(transformed, views=np.stack(views, axis=1))
    subject_column = normalize_column_name(label_options.person_column or "")
    attributes = transformed.attributes.items()
    return replace(
        transformed,
        attributes={name: values for name, values in attributes if selection.includes(name) or name == subject_column},
    )


def _add_columns_and_save(
    protected: Templates,
    source: TemplateSource,
    selection: ColumnSelection,
    vector_type: str | None,
    output: PathLike | None,
    force: bool,
) -> Templates:
    """Return `protected` with the selected columns as text. In `output`, they have their original types."""
    kept_columns = {}
    # `protected` has its labels already, and every column of a source that is in memory.
    selection = ColumnSelection(
        selection.names, all_columns=selection.all_columns and isinstance(source, str | os.PathLike)
    )
    if selection:
        from faceveil.io.streaming import read_columns

        kept_columns = read_columns(source, selection, vector_type)
    return _attach_columns(protected, kept_columns, output, force)


def _attach_columns(
    protected: Templates, kept_columns: dict[str, np.ndarray], output: PathLike | None, force: bool
) -> Templates:
    """Return `protected` with `kept_columns` as text, after saving both to any `output`."""
    if output is not None:
        protected.save(output, kept_columns, force=force)
    text_columns: dict[str, Any] = {
        normalize_column_name(name): convert_to_text(values) for name, values in kept_columns.items()
    }
    label_columns = {name: text_columns.pop(name) for name in TEXT_COLUMNS if name in text_columns}
    return (
        replace(protected, **label_columns, attributes=protected.attributes | text_columns)
        if kept_columns
        else protected
    )


def _convert_to_array(values: object) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise FaceveilError("The vectors in `templates` differ in dimension.") from None


def rekey(head: Head | PathLike, output: PathLike | None = None, *, force: bool = False) -> Head:
    """Return the same head with a new secret key. Scores and thresholds do not change.

    `protect` with `moved_from` converts stored templates from the old key to the new one, and needs both heads.

    Args:
        head: The head, or its ONNX file.
        output: The ONNX file to write.
        force: Whether to replace an `output` that holds a key.

    Returns:
        The head with the new key.

    Raises:
        FaceveilError: If the head's method supports no key, or if `output` cannot be written.
    """
    if output is not None:
        check_output_path(output, (".onnx",), head, force=force)
    rekeyed = load_head(head).with_new_key()
    if output is not None:
        rekeyed.save(output, force=force)
    return rekeyed
