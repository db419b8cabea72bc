"""Open a CSV or TSV file of templates: recognise where its vectors start, and stream its rows in batches."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa

from faceveil.core.errors import describe_rows, log
from faceveil.io.tables.table import (
    BATCH_VALUE_COUNT,
    DEFAULT_VECTOR_COLUMN,
    NO_VECTORS_MESSAGE,
    NumberedColumns,
    TemplateTable,
    add_row_number_to_errors,
    count_cell_values,
    find_numbered_columns,
    find_vector_column,
    is_vector_column_name,
    select_codec_from_first_row,
)
from faceveil.io.tables.vector_codecs import NUMBER_PATTERN, TextCodec, VectorCodec, check_decimal_commas
from faceveil.io.text_tables import (
    SEPARATORS,
    CsvRecord,
    DelimitedReader,
    Row,
    TableStart,
    find_table_start,
    pad_row,
    trim_row,
)

# The default separator of `np.savetxt`.
SPACE = " "
# The values of numbered columns are passed to the codec as one cell, joined by this separator.
VALUE_SEPARATOR = "|"
MISSING_HEADER_HINT = "Add a header row that names the columns, such as id,e0,e1 and so on."
# Fewer integers than this can be consecutive by chance.
MIN_ROW_NUMBER_COUNT = 3
# A title can contain numbered words too, so a header must be followed by numbers within this many rows.
HEADER_LOOKAHEAD_ROW_COUNT = 2


@dataclass(frozen=True)
class CsvLayout:
    """The detected structure of a CSV file of templates."""

    reader: DelimitedReader
    # Empty if the file has no header.
    header: Row
    # The number of non-blank rows before the first template.
    skipped_row_count: int
    # The first rows of templates.
    first_rows: list[Row]


def open_csv(path: Path, vector_type: str | None = None) -> TemplateTable:
    """Open a delimited text file of templates. `vector_type` is the element type of vectors stored as raw bytes."""
    layout = detect_csv_layout(path)
    if not layout.first_rows:
        raise ValueError("it has a header and no rows.")
    header, first_row = layout.header, pad_row(layout.first_rows[0], len(layout.header))
    if header:
        numbering = find_numbered_columns(header)
        value_counts = dict(zip(header, map(count_cell_values, first_row), strict=False))
        vector_column = find_vector_column(value_counts, numbering)
    else:
        with add_row_number_to_errors(0):
            numbering = _find_headerless_columns(layout.first_rows) if len(first_row) > 1 else None
        header, vector_column = [""] * len(first_row), None if numbering else DEFAULT_VECTOR_COLUMN
        header[numbering.column_indices[0] if numbering else 0] = DEFAULT_VECTOR_COLUMN

    codec: VectorCodec
    if numbering and vector_column is None:
        vector_column = header[numbering.column_indices[0]]
        has_decimal_commas = any("," in first_row[index] for index in numbering.column_indices)
        codec = TextCodec("", VALUE_SEPARATOR, "," if has_decimal_commas else ".")
    else:
        numbering, vector_column = None, vector_column or DEFAULT_VECTOR_COLUMN
        codec = select_codec_from_first_row(pa.array([first_row[header.index(vector_column)]]), vector_type)

    merged_indices = set(numbering.column_indices[1:] if numbering else ())
    names = list(dict.fromkeys(name for index, name in enumerate(header) if name and index not in merged_indices))
    batch_size = max(1, BATCH_VALUE_COUNT // max(len(first_row), *map(count_cell_values, first_row)))
    iterate_batches = partial(_iterate_batches, layout, header, numbering, batch_size)
    return TemplateTable(
        names, vector_column, iterate_batches, codec, numbering, layout.reader.separator, bool(layout.header)
    )


def detect_csv_layout(path: Path) -> CsvLayout:
    """Return the separator, the header and the first rows of a file. Raise ValueError if it has no vectors."""
    readers = [
        DelimitedReader(path, separator, preprocess_line=_remove_comment_mark) for separator in SEPARATORS + SPACE
    ]
    readers_without_space = readers[:-1]
    match = find_table_start(
        [
            (_detect_numbered_header, readers),
            (_detect_named_header, readers_without_space),
            (_detect_bracketed_vectors, readers_without_space),
            (_detect_numeric_rows, readers),
            (_detect_single_column_header, readers_without_space),
        ]
    )
    if match is None:
        raise ValueError(NO_VECTORS_MESSAGE)
    reader, start = match
    header = reader.leading_rows[start.row_index - 1] if start.has_header else []
    # Leading spaces belong to a cell, unless the header has spaces after its separators too.
    skip_initial_space = (
        reader.separator == SPACE or not header or header not in replace(reader, skip_initial_space=False).leading_rows
    )
    first_rows = [trim_row(row) for row in reader.leading_rows[start.row_index :] if row != header]
    return CsvLayout(
        DelimitedReader(path, reader.separator, skip_initial_space), trim_row(header), start.row_index, first_rows
    )


def _remove_comment_mark(line: str) -> str:
    """Remove the `# ` with which `np.savetxt` starts its header."""
    return line.removeprefix("# ") if line[2:].strip() else line


def _detect_numbered_header(rows: list[Row]) -> TableStart | None:
    """Detect a header with one column for each dimension, such as `id,e0,e1`."""
    for index, row in enumerate(rows):
        if any(map(_is_bracketed, row)) or sum(_is_number(cell) and not cell.strip().isdecimal() for cell in row) > 1:
            return None  # This row holds a template.
        if not (numbering := find_numbered_columns(row)):
            continue
        next_rows = rows[index + 1 : index + 1 + HEADER_LOOKAHEAD_ROW_COUNT]
        next_cells = (
            cells[column] for cells in next_rows for column in numbering.column_indices if column < len(cells)
        )
        if not next_rows or any(map(_is_number, next_cells)):
            # Among other integers, 0 and 1 are values and not column names.
            is_data_row = not numbering.prefix and sum(map(_is_number, row)) > len(numbering.column_indices)
            return None if is_data_row else TableStart(index + 1, has_header=True)
    return None


def _detect_named_header(rows: list[Row]) -> TableStart | None:
    """Detect a header of several columns that names a vector column, such as `id,embedding`."""
    for index, row in enumerate(rows):
        if len(trim_row(row)) > 1 and any(map(is_vector_column_name, row)):
            return TableStart(index + 1, has_header=True)
    return None


def _detect_bracketed_vectors(rows: list[Row]) -> TableStart | None:
    """Detect the first row that has a vector in brackets."""
    index = next((index for index, row in enumerate(rows) if any(map(_is_bracketed, row))), None)
    if index is None:
        return None
    if index and len(trim_row(rows[index - 1])) >= len(trim_row(rows[index])):
        return TableStart(index, has_header=True)
    if len(trim_row(rows[index])) > 1:
        raise ValueError("it has no header row. Add one that names the columns, such as id,embedding.")
    return TableStart(index, has_header=False)


def _detect_numeric_rows(rows: list[Row]) -> TableStart | None:
    """Detect the first row of numbers in a file without a header."""
    for index, row in enumerate(map(trim_row, rows)):
        if len(row) > 1 and 2 * sum(map(_is_number, row)) > len(row):
            if index and len(trim_row(rows[index - 1])) == len(row):
                raise ValueError(NO_VECTORS_MESSAGE)
            if text_cells := [cell for cell in row if not _is_number(cell)]:
                raise ValueError(
                    f"it has no numbered header, and {text_cells[0][:40]!r} is not a number. {MISSING_HEADER_HINT}"
                )
            return TableStart(index, has_header=False)
    return None


def _detect_single_column_header(rows: list[Row]) -> TableStart | None:
    """Detect a header that consists of the name of the vector column."""
    starts = (TableStart(index + 1, has_header=True) for index, row in enumerate(rows) if is_vector_column_name(row[0]))
    return next(starts, None)


def _find_headerless_columns(first_rows: list[Row]) -> NumberedColumns:
    """Return the vector columns of a file without a header: all of them, except a first column of row numbers."""
    check_decimal_commas(first_rows[0])
    rows = [row for row in first_rows if len(row) == len(first_rows[0]) and all(map(_is_number, row))]
    values = np.array([[float(cell.replace(",", ".")) for cell in row] for row in rows])
    column_count = values.shape[1]
    is_integer_column = (values == values.round()).all(axis=0) & values.any(axis=0)
    has_fractions = (values != values.round()).any()
    has_enough_rows = len(rows) >= MIN_ROW_NUMBER_COUNT
    increments = np.diff(values[:, 0])
    is_ascending = (has_enough_rows and (increments == 1).all()) or (has_fractions and (increments > 0).all())
    first_index = int(is_integer_column[0] and column_count > 2 and is_ascending)
    for index in (first_index, column_count - 1):
        # Such a column is an id or a label. A vector's value is an integer by chance in at most a row or two.
        if has_fractions and is_integer_column[index] and (has_enough_rows or first_rows[0][index].isdecimal()):
            raise ValueError(
                f"it has no header, and column {index + 1} holds integers while other columns hold fractions. "
                f"{MISSING_HEADER_HINT}"
            )
    return NumberedColumns(list(range(first_index, column_count)))


def _is_number(cell: str) -> bool:
    return re.fullmatch(NUMBER_PATTERN, cell.strip()) is not None


def _is_bracketed(cell: str) -> bool:
    cell = cell.strip()
    return cell.endswith(("]", "}", ")")) and re.match(r"[\[{(][\[{(\s]*[-+.\d][^,;\s]*[,;\s]", cell) is not None


def _iterate_batches(
    layout: CsvLayout, header: Row, numbering: NumberedColumns | None, batch_size: int, names: Sequence[str]
) -> Iterator[dict[str, pa.Array]]:
    """Yield the columns `names` as string arrays of at most `batch_size` rows."""
    with closing(layout.reader.iterate_records()) as records:
        template_records = _iterate_template_records(records, layout, len(header))
        while batch := list(islice(template_records, batch_size)):
            columns = {}
            for name in names:
                index = header.index(name)
                if numbering and index == numbering.column_indices[0]:
                    get_values = itemgetter(*numbering.column_indices)
                    cells: list[str | None] = [VALUE_SEPARATOR.join(get_values(row)) for row, _ in batch]
                else:
                    cells = [layout.reader.get_nullable_cell(record, index) for record in batch]
                columns[name] = pa.array(cells, pa.string())
            yield columns


def _iterate_template_records(
    records: Iterator[CsvRecord], layout: CsvLayout, column_count: int
) -> Iterator[CsvRecord]:
    """Yield the records below the header, padded to `column_count` cells, without a final row of totals."""
    skipped_rows = [row for row, _ in islice(records, layout.skipped_row_count)]
    # Concatenated files repeat their header.
    header = skipped_rows[-1] if layout.header else None
    last_record = None
    for index, (row, text) in enumerate(record for record in records if record[0] != header):
        if len(row) > column_count and len(trim_row(row)) > column_count:
            raise ValueError(
                f"{describe_rows([index])} has {len(trim_row(row)):,} cells for {column_count:,} columns. "
                "A value that contains the separator, such as a decimal comma, must be quoted."
            )
        if last_record:
            yield last_record
        last_record = pad_row(row, column_count), text
    if last_record and next(filter(None, map(str.strip, last_record[0]))).lower() == "total":
        log.warning(f"The last row of {layout.reader.path} is a spreadsheet's total, and is skipped.")
    elif last_record:
        yield last_record
