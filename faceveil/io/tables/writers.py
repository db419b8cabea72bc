"""Write a stream of templates as CSV or Parquet, with the column order and the vector codec of their source."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from faceveil.core.errors import FaceveilError
from faceveil.core.records import FORMAT_VERSION, Json
from faceveil.io.files import write_atomically
from faceveil.io.tables.csv_reader import SPACE
from faceveil.io.tables.readers import METADATA_KEY
from faceveil.io.tables.table import BATCH_VALUE_COUNT, RowBlock, TemplateTable, require_strings
from faceveil.io.tables.vector_codecs import FLOAT32_LIST_CODEC, BinaryCodec, ListCodec, TextCodec, VectorCodec


def write_table(path: Path, source: TemplateTable, blocks: Iterable[RowBlock], record: Json, force: bool) -> None:
    """Write `blocks` atomically as Parquet or delimited text, according to the suffix of `path`.

    Args:
        path: The output file.
        source: The table whose column order, separator and codec the output follows.
        blocks: At least one block of rows.
        record: The provenance. Only Parquet can store it.
        force: Whether to replace a file that may hold protected templates.
    """
    with write_atomically(path, force=force) as temporary_path:
        if path.suffix.lower() == ".parquet":
            _write_parquet(temporary_path, source, iter(blocks), record)
        else:
            _write_csv(temporary_path, source, blocks, _select_separator(path, source))


def _write_parquet(path: Path, source: TemplateTable, blocks: Iterator[RowBlock], record: Json) -> None:
    # Vectors that a CSV file held as text become typed lists.
    codec = source.codec if source.separator is None else FLOAT32_LIST_CODEC

    def convert_block(block: RowBlock) -> pa.Table:
        vectors = {source.vector_column: codec.encode(block.vectors)}
        if source.numbering and source.has_header:
            dimension = block.vectors.shape[1]
            values = vectors[source.vector_column].flatten().to_numpy().reshape(-1, dimension)
            vectors = dict(zip(source.numbering.get_column_names(dimension), map(pa.array, values.T), strict=True))
        return pa.table(_order_columns(source, block.columns, vectors))

    first_block = next(blocks)
    vector_type = {"vector_type": source.vector_type} if source.separator is None and source.vector_type else {}
    metadata = json.dumps({"format_version": FORMAT_VERSION, "record": record, **vector_type}, sort_keys=True)
    schema = convert_block(first_block).schema.with_metadata({METADATA_KEY: metadata})
    # Dictionaries and statistics are useless for vector values, which do not repeat and are not queried.
    kept_names = list(first_block.columns)
    with parquet.ParquetWriter(path, schema, use_dictionary=kept_names, write_statistics=kept_names) as writer:
        for block in chain([first_block], blocks):
            writer.write_table(convert_block(block))


def _write_csv(path: Path, source: TemplateTable, blocks: Iterable[RowBlock], separator: str) -> None:
    codec = _select_text_codec(source, separator)
    with path.open("wb") as file:
        for block in blocks:
            dimension = block.vectors.shape[1]
            if source.has_header and not file.tell():
                vectors = source.numbering.get_column_names(dimension) if source.numbering else [source.vector_column]
                names = _quote_cells(pa.array(_order_columns(source, block.columns, dict.fromkeys(vectors))), separator)
                file.write((separator.join(names.to_pylist()) + "\n").encode())
            kept_columns = {
                name: _quote_cells(require_strings(name, cells), separator) for name, cells in block.columns.items()
            }
            # Text takes several times the memory of floats, so it is encoded in smaller batches.
            for rows in np.array_split(np.arange(len(block.vectors)), -(-block.vectors.size // BATCH_VALUE_COUNT)):
                text = codec.encode(block.vectors[rows])
                vector = {source.vector_column: text if source.numbering else _quote_cells(text, separator)}
                cells = _order_columns(source, {name: cells.take(rows) for name, cells in kept_columns.items()}, vector)
                lines = compute.binary_join_element_wise(*cells.values(), separator)
                file.write(("\n".join(lines.to_pylist()) + "\n").encode())


def _select_separator(path: Path, source: TemplateTable) -> str:
    if path.suffix.lower() == ".tsv":
        return "\t"
    keep_separator = source.separator not in (None, "\t") and (source.separator != SPACE or not source.has_header)
    return source.separator if keep_separator and source.separator else ","


def _select_text_codec(source: TemplateTable, separator: str) -> VectorCodec:
    codec = source.codec
    if source.numbering:
        return TextCodec(
            "", separator, codec.decimal_mark if isinstance(codec, TextCodec) and separator != "," else "."
        )
    if isinstance(codec, BinaryCodec):
        return replace(codec, is_hexadecimal=True)
    return TextCodec() if isinstance(codec, ListCodec) else codec


def _order_columns(
    source: TemplateTable, kept_columns: dict[str, pa.Array], vectors: dict[str, pa.Array]
) -> dict[str, pa.Array]:
    """Return the kept columns and the vector columns in the order of `source`."""
    if conflicting_names := kept_columns.keys() & vectors.keys():
        raise FaceveilError(
            f"The column '{min(conflicting_names)}' cannot be kept, as the protected vectors need its name."
        )
    parts = (
        vectors if name == source.vector_column else {name: kept_columns[name]}
        for name in source.names
        if name in {*kept_columns, source.vector_column}
    )
    return {name: cells for part in parts for name, cells in part.items()}


def _quote_cells(cells: pa.Array, separator: str) -> pa.Array:
    """Quote the cells that need it. As in PostgreSQL's CSV format, empty text is `""` and NULL is unquoted."""
    quoted = compute.binary_join_element_wise('"', compute.replace_substring(cells, '"', '""'), '"', "")
    needs_quotes = compute.match_substring_regex(cells, rf'[{separator}"\r\n]|^\s|^$|^\\\.$')
    return compute.if_else(needs_quotes, quoted, cells).fill_null("")
