"""Stream stored templates through a transformation in blocks, and copy the selected columns to the output."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from faceveil.core.arrays import validate_embeddings
from faceveil.core.attributes import normalize_column_name
from faceveil.core.errors import FaceveilError, format_truncated_list
from faceveil.core.records import Provenance
from faceveil.core.templates import TEXT_COLUMNS, Templates, TemplateSource, load_templates
from faceveil.io.array_files import RESERVED_NAMES, list_array_names
from faceveil.io.cells import convert_to_text
from faceveil.io.column_roles import ColumnSelection
from faceveil.io.tables.csv_reader import detect_csv_layout
from faceveil.io.tables.readers import open_arrays, open_table
from faceveil.io.tables.table import RowBlock, TemplateTable, require_strings
from faceveil.io.tables.writers import write_table
from faceveil.io.template_files import has_table_suffix, read_arrays, translate_read_errors

# A head runs its distribution check on one block, which must be large enough to be representative.
MIN_BLOCK_ROW_COUNT = 4096


def transform_table(
    source: TemplateSource,
    output: Path,
    transform: Callable[..., Templates],
    selection: ColumnSelection,
    vector_type: str | None = None,
    force: bool = False,
) -> tuple[int, Provenance]:
    """Stream the templates of `source` through `transform` into the table `output`, with the selected columns.

    Args:
        transform: Called for each block as `transform(templates, first_row=index)`, with the index of its first row.
        vector_type: The element type of vectors that are stored as raw bytes.
        force: Whether to replace an `output` that may hold protected templates.

    Returns:
        The row count, and the record of the transformed templates.
    """
    with translate_source_errors(source):
        table, names = open_source(source, selection, vector_type)
        source_record = Provenance.model_validate(table.record)
    row_count = 0

    def read_blocks() -> Iterator[RowBlock]:
        with translate_source_errors(source):
            yield from table.iterate_blocks(names)

    def transform_block(block: RowBlock) -> tuple[RowBlock, Provenance]:
        nonlocal row_count
        transformed = transform(Templates(block.vectors, record=source_record), first_row=row_count)
        row_count += len(transformed)
        return RowBlock(transformed.embeddings, block.columns), transformed.record

    results = map(transform_block, _regroup_blocks(read_blocks()))
    if (first_result := next(results, None)) is None:
        raise FaceveilError("There are no templates.")
    record = first_result[1]
    blocks = (block for block, _ in chain([first_result], results))
    write_table(output, table, blocks, record.model_dump(mode="json", exclude_none=True), force)
    return row_count, record


def read_columns(
    source: TemplateSource, selection: ColumnSelection, vector_type: str | None = None
) -> dict[str, np.ndarray]:
    """Return the selected columns of `source` as arrays of shape (N,), by name.

    A numeric column without nulls keeps its type. Any other column becomes strings, which are empty for nulls.
    """
    with translate_source_errors(source):
        table, names = open_source(source, selection, vector_type)
        batches = list(table.iterate_batches(names)) if names else []
        return {name: convert_to_numpy(name, [batch[name] for batch in batches]) for name in names}


def translate_source_errors(source: TemplateSource) -> AbstractContextManager[None]:
    """Return the context of `translate_read_errors` for a file, or one that does nothing for templates in memory."""
    return nullcontext() if isinstance(source, Templates | np.ndarray) else translate_read_errors(Path(source))


def open_source(
    source: TemplateSource, selection: ColumnSelection, vector_type: str | None
) -> tuple[TemplateTable, list[str]]:
    """Return `source` as a table, and the names of its selected columns."""
    if isinstance(source, Templates | np.ndarray):
        templates = load_templates(source)
        names = [*(name for name in TEXT_COLUMNS if getattr(templates, name) is not None), *templates.attributes]
        columns = {name: templates.column(name) for name in names if selection}
        table = open_arrays(templates.embeddings, columns, templates.record.to_json())
    elif has_table_suffix(Path(source)):
        table = open_table(Path(source), vector_type)
        if selection.all_columns and table.separator is not None:
            _check_csv_columns_are_named(Path(source), table)
    else:
        table = _open_array_file(Path(source), selection, vector_type)
    names = [*map(table.resolve_column_name, selection.names), *filter(selection.includes, table.other_column_names)]
    return table, list(dict.fromkeys(names))


def _open_array_file(path: Path, selection: ColumnSelection, vector_type: str | None) -> TemplateTable:
    stored = read_arrays(path, bool(selection), vector_type)
    vectors = validate_embeddings(stored["embeddings"])
    columns = {
        name: convert_to_text(values) if values.dtype.kind in "OS" else values.astype(values.dtype.newbyteorder("="))
        for name, values in stored.items()
        if (name in TEXT_COLUMNS or name not in RESERVED_NAMES) and values.shape == (len(vectors),)
    }
    if selection.all_columns:
        # `read_arrays` normalises names, and skips an array that is no column.
        names = [
            name
            for name in list_array_names(path)
            if normalize_column_name(name) not in {*RESERVED_NAMES} - {*TEXT_COLUMNS}
        ]
        columns = {
            name: columns.pop(normalize_column_name(name)) for name in names if normalize_column_name(name) in columns
        }
        if skipped_names := [name for name in names if name not in columns]:
            raise FaceveilError(
                f"Key renewal keeps every column, and cannot keep {format_truncated_list(skipped_names)}. "
                "Each array must have a unique "
                f"name and hold one number or string for each of the {len(vectors):,} templates."
            )
    return open_arrays(vectors, columns, stored["record"])


def _check_csv_columns_are_named(path: Path, table: TemplateTable) -> None:
    """Raise FaceveilError for a column that has values and no unique name, since `table` does not read it."""
    layout = detect_csv_layout(path)
    read_indices = {layout.header.index(name) for name in table.names if name in layout.header}
    read_indices.update(table.numbering.column_indices if table.numbering else () if layout.header else [0])
    filled_indices = {index for row in layout.first_rows for index, cell in enumerate(row) if cell.strip()}
    if skipped_indices := filled_indices - read_indices:
        raise FaceveilError(
            f"Key renewal keeps every column, and column {min(skipped_indices) + 1} has no unique name. "
            "Add a header row that gives each column one."
        )


def _regroup_blocks(blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
    """Yield the rows of `blocks` in blocks of at least MIN_BLOCK_ROW_COUNT rows, or in one block if there are fewer."""
    complete_blocks: list[RowBlock] = []
    pending_blocks: list[RowBlock] = []
    for block in blocks:
        pending_blocks.append(block)
        if sum(len(part.vectors) for part in pending_blocks) >= MIN_BLOCK_ROW_COUNT:
            if complete_blocks:
                yield _concatenate_blocks(complete_blocks)
            complete_blocks, pending_blocks = pending_blocks, []
    if complete_blocks or pending_blocks:
        yield _concatenate_blocks(complete_blocks + pending_blocks)


def _concatenate_blocks(blocks: list[RowBlock]) -> RowBlock:
    columns = {name: pa.concat_arrays([block.columns[name] for block in blocks]) for name in blocks[0].columns}
    return RowBlock(np.concatenate([block.vectors for block in blocks]), columns)


def convert_to_numpy(name: str, parts: list[pa.Array]) -> np.ndarray:
    """Return the concatenated `parts` of the column `name`, with the type that `read_columns` describes."""
    cells = pa.concat_arrays(parts) if parts else pa.array([], pa.string())
    is_number = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_boolean(cells.type)
    if is_number and not cells.null_count:
        return cells.to_numpy(zero_copy_only=False)
    return np.array(require_strings(name, cells).fill_null("").to_pylist(), str)
