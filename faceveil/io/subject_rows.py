"""Reducing the kept columns of a table of templates to one row for each subject."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from faceveil.core.arrays import iterate_blocks
from faceveil.core.attributes import IDENTITY, normalize_column_name
from faceveil.core.errors import FaceveilError, describe_rows, log
from faceveil.core.templates import Templates, TemplateSource
from faceveil.io.cells import GENDER_COLUMNS, parse_identities
from faceveil.io.column_roles import ColumnSelection, create_subject_column_error
from faceveil.io.streaming import convert_to_numpy, open_source, translate_source_errors
from faceveil.io.tables.table import RowBlock, TemplateTable
from faceveil.io.tables.writers import write_table

COMPARED_ROW_COUNT = 1 << 16


@dataclass(frozen=True)
class SubjectRows:
    """The S subjects of a table with N rows, in the order of their first rows.

    Attributes:
        table: The source, whose format a written table follows.
        indices: Shape (N,). Each row's subject index. A row without an identity is a separate subject.
        first_rows: Shape (S,). The index of each subject's first row.
        columns: The S cells of each kept column, by its name in `table`.
    """

    table: TemplateTable
    indices: np.ndarray
    first_rows: np.ndarray
    columns: dict[str, pa.Array]

    @classmethod
    def read(
        cls, source: TemplateSource, templates: Templates, selection: ColumnSelection, vector_type: str | None
    ) -> "SubjectRows":
        """Group the rows of `source` by the identities of its loaded `templates`, and read the selected columns.

        `selection.labels` selects the subject and the gender, and not the path or key of a sample.

        Raises:
            FaceveilError: If no column identifies the subjects, or if a selected column varies within a subject.
        """
        identity = parse_identities(templates.column(IDENTITY))
        if (missing_count := int((identity == "").sum())) == len(identity):
            raise create_subject_column_error("the templates", [*templates.attributes, *templates.unread])
        if missing_count:
            log.warning(f"{missing_count:,} of {len(identity):,} templates have no subject, and are not aggregated.")
        subject_indices = replace(templates, identity=identity).person
        first_row_by_subject = np.unique(subject_indices, return_index=True)[1]
        first_rows, indices = np.unique(first_row_by_subject[subject_indices], return_inverse=True)
        with translate_source_errors(source):
            table = open_source(source, replace(selection, labels=True), vector_type)[0]
            stored_names = {normalize_column_name(name): name for name in reversed(table.other_column_names)}
            subject_name = stored_names.get(templates.identity_column, stored_names.get(IDENTITY))
            label_names = filter(None, (subject_name, *map(stored_names.get, GENDER_COLUMNS)))
            requested_names = map(table.resolve_column_name, selection.names)
            names = list(dict.fromkeys([*requested_names, *(label_names if selection.labels else ())]))
            batches = list(table.iterate_batches(names)) if names else []
            columns = {name: pa.concat_arrays([batch[name] for batch in batches]) for name in names}
        for name, cells in columns.items():
            if name != subject_name:  # One subject may be spelled in several ways, such as 7 and 7.0.
                _check_constant_within_subjects(name, cells, first_rows[indices])
        return cls(table, indices, first_rows, {name: cells.take(first_rows) for name, cells in columns.items()})

    def get_arrays(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the kept columns `names` as arrays of shape (S,), as `read_columns` does for all rows."""
        stored_names = map(self.table.resolve_column_name, names)
        return {name: convert_to_numpy(name, [self.columns[name]]) for name in stored_names}

    def write_table(self, output: Path, templates: Templates, force: bool) -> None:
        """Write the S `templates` and the kept columns to the CSV, TSV or Parquet file `output`."""
        blocks = (
            RowBlock(templates.embeddings[rows], {name: cells[rows] for name, cells in self.columns.items()})
            for rows in iterate_blocks(templates.embeddings)
        )
        write_table(output, self.table, blocks, templates.record.model_dump(mode="json", exclude_none=True), force)


def _check_constant_within_subjects(name: str, cells: pa.Array, first_row_by_row: np.ndarray) -> None:
    """Raise FaceveilError unless each of `cells` equals the cell in the first row of its subject."""
    for start in range(0, len(cells), COMPARED_ROW_COUNT):
        rows = slice(start, start + COMPARED_ROW_COUNT)
        actual, expected = cells[rows].to_pylist(), cells.take(first_row_by_row[rows]).to_pylist()
        for row, (actual_cell, expected_cell) in enumerate(zip(actual, expected, strict=True), start):
            if repr(actual_cell) != repr(expected_cell):  # Unlike the values, their representations equate two NaNs.
                raise FaceveilError(
                    f"--aggregate cannot keep the column '{name}', because it differs between "
                    f"{describe_rows([first_row_by_row[row], row])}, which have the same subject. Keep only columns "
                    "that are constant within a subject, or name the subject column with --person-column."
                )
