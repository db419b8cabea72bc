"""Open a table of templates by its file suffix. Parquet, JSON and arrays, whose columns are typed, are read here."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from faceveil.core.arrays import release_pages, validate_embeddings
from faceveil.core.attributes import Attribute, normalize_column_name
from faceveil.core.errors import FaceveilError
from faceveil.core.records import Json
from faceveil.core.similarity import has_matching_groups
from faceveil.io.cells import convert_to_text, normalize_unicode
from faceveil.io.column_roles import may_identify_subjects
from faceveil.io.files import check_format_version
from faceveil.io.tables.csv_reader import open_csv
from faceveil.io.tables.table import (
    BATCH_VALUE_COUNT,
    DEFAULT_VECTOR_COLUMN,
    TemplateTable,
    cast_to_strings,
    count_cell_values,
    find_numbered_columns,
    find_vector_column,
    is_vector_column_name,
    select_codec_from_first_row,
)
from faceveil.io.tables.vector_codecs import (
    BRACKETS,
    FLOAT32_LIST_CODEC,
    InvalidCellError,
    ListCodec,
    TextCodec,
    VectorCodec,
    to_list_array,
)
from faceveil.io.template_files import list_template_files
from faceveil.io.text_tables import read_text

# Under this key, a Parquet file's metadata holds the format's version and the record.
METADATA_KEY = b"faceveil"
# With buffered reads, a row group does not need to fit in memory.
BUFFER_BYTES = 64 << 10
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

# Yields the named columns in batches of the given row count.
BatchScanner = Callable[[list[str], int], Iterator[pa.RecordBatch]]

# The objects in which vector databases keep a record's other columns.
PAYLOAD_KEYS = ("payload", "metadata")
NO_RECORDS_MESSAGE = "it must hold vectors, or objects that have an 'embedding' or a 'vector'."

# The keys of the objects that enclose a record, outermost first, and the record.
NestedRecord = tuple[tuple[str, ...], Json]


def open_parquet(path: Path, vector_type: str | None = None) -> TemplateTable:
    """Open a Parquet file, or a directory of part files with optional `column=value` partition directories."""
    partition_by_file = {file: _parse_partition(file.relative_to(path)) for file in list_template_files(path)}
    first_file = next(iter(partition_by_file))
    schema = parquet.read_schema(first_file)
    metadata = _read_metadata(schema)
    for file, partition in partition_by_file.items():
        part_schema = parquet.read_schema(file)
        if (
            not part_schema.equals(schema)
            or partition.keys() != partition_by_file[first_file].keys()
            or _read_metadata(part_schema) != metadata
        ):
            raise ValueError(f"the part files {first_file} and {file} differ in their columns or their protection.")

    def scan_batches(names: list[str], batch_size: int) -> Iterator[pa.RecordBatch]:
        stored = [name for name in names if name in schema.names]
        for file, partition in partition_by_file.items():
            with parquet.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False) as reader:
                for batch in reader.iter_batches(batch_size, columns=stored, use_threads=False):
                    constants = {name: pa.repeat(partition[name], len(batch)) for name in names if name not in stored}
                    yield pa.record_batch({name: batch[name] for name in stored} | constants)

    header = list(dict.fromkeys([*schema.names, *partition_by_file[first_file]]))
    return _open_typed_table(header, scan_batches, metadata["record"], metadata.get("vector_type") or vector_type)


def _read_metadata(schema: pa.Schema) -> Json:
    metadata = dict(json.loads((schema.metadata or {}).get(METADATA_KEY, '{"format_version": 1, "record": {}}')))
    check_format_version(int(metadata["format_version"]), "It")
    return metadata


def _parse_partition(relative_path: Path) -> dict[str, pa.Scalar]:
    """Return the values that Hive-style directories encode, as text so that ids keep their leading zeros."""
    pairs = (directory.split("=", 1) for directory in relative_path.parts[:-1] if "=" in directory)
    return {name: pa.scalar(None if value == HIVE_NULL else unquote(value), pa.string()) for name, value in pairs}


def open_json(path: Path, vector_type: str | None = None) -> TemplateTable:
    """Open a JSON list of vectors or objects, as deepface and Qdrant write it, or a `.jsonl` file with one a line."""
    text = read_text(path)
    lines = filter(str.strip, text.split("\n")) if path.suffix.lower() == ".jsonl" else [text]
    rows = flatten_records(map(json.loads, lines))
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = pa.table({name: _convert_json_column([row.get(name) for row in rows]) for name in names})
    return _open_typed_table(
        names, lambda names, batch_size: iter(table.select(names).to_batches(batch_size)), {}, vector_type
    )


def open_arrays(vectors: np.ndarray, columns: Mapping[str, np.ndarray], record: Json) -> TemplateTable:
    """Return a table over `vectors` of shape (N, D) and `columns` of shape (N,), with the provenance `record`."""

    def iterate_batches(names: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        batch_size = BATCH_VALUE_COUNT // vectors.shape[1]
        for rows in (slice(start, start + batch_size) for start in range(0, len(vectors), batch_size)):
            yield {
                name: to_list_array(vectors[rows]) if name == DEFAULT_VECTOR_COLUMN else pa.array(columns[name][rows])
                for name in names
            }
            release_pages(vectors)

    names = [name for name in columns if name != DEFAULT_VECTOR_COLUMN]
    return TemplateTable(
        [*names, DEFAULT_VECTOR_COLUMN], DEFAULT_VECTOR_COLUMN, iterate_batches, FLOAT32_LIST_CODEC, record=record
    )


def _open_typed_table(
    header: list[str], scan_batches: BatchScanner, record: Json, vector_type: str | None
) -> TemplateTable:
    """Return a table whose vector column and codec are selected from the first row."""
    if (first_batch := next((batch for batch in scan_batches(header, 1) if len(batch)), None)) is None:
        raise ValueError("it has no rows.")
    cells = {name: _unwrap_array(first_batch[name]) for name in header}
    # Only the column name distinguishes the bytes of a vector from those of an image.
    value_counts = {
        name: count_cell_values(value) if is_vector_column_name(name) or not isinstance(value, bytes) else 0
        for name in header
        for value in cells[name].to_pylist()
    }
    numbering = find_numbered_columns(header)
    codec: VectorCodec
    if vector_column := find_vector_column(value_counts, numbering):
        numbering, numbered_names, codec = None, [], select_codec_from_first_row(cells[vector_column], vector_type)
    else:
        numbered_names = [header[index] for index in numbering.column_indices] if numbering else []
        vector_column, value_type = numbered_names[0], cells[numbered_names[0]].type
        codec = ListCodec(value_type) if pa.types.is_floating(value_type) else FLOAT32_LIST_CODEC
    batch_size = max(1, BATCH_VALUE_COUNT // max(1, len(numbered_names), value_counts[vector_column]))

    def iterate_batches(names: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        for batch in filter(
            len, scan_batches([*names, *numbered_names[1:]] if vector_column in names else list(names), batch_size)
        ):
            columns = {name: _unwrap_array(batch[name]) if name == vector_column else batch[name] for name in names}
            if numbered_names and vector_column in names:
                values = [batch[name].cast(pa.float32(), safe=False).to_numpy(False) for name in numbered_names]
                columns[vector_column] = to_list_array(np.column_stack(values))
            yield columns

    retained_names = set(header) - set(numbered_names[1:])
    return TemplateTable(
        [name for name in header if name in retained_names],
        vector_column,
        iterate_batches,
        codec,
        numbering,
        record=record,
    )


def _unwrap_array(cells: pa.Array) -> pa.Array:
    """Return `cells` without a tensor, dictionary or string-view encoding."""
    if isinstance(cells, pa.ExtensionArray):
        return _unwrap_array(cells.storage)
    if pa.types.is_dictionary(cells.type):
        return _unwrap_array(cells.dictionary_decode())
    is_text = pa.types.is_string_view(cells.type) or pa.types.is_large_string(cells.type)
    return cells.cast(pa.string()) if is_text else cells


def _convert_json_column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # JSON lets a column mix its types.
        return pa.array([value if isinstance(value, str | None) else json.dumps(value) for value in values])


# A column with more bytes a cell than this, on average, holds images and not labels.
MAX_MEAN_LABEL_BYTES = 1024


def open_table(path: Path, vector_type: str | None = None) -> TemplateTable:
    """Open a table of templates for streaming. `vector_type` is the element type of vectors stored as raw bytes."""
    openers = {".parquet": open_parquet, ".json": open_json, ".jsonl": open_json}
    return openers.get(".parquet" if path.is_dir() else path.suffix.lower(), open_csv)(path, vector_type)


def parse_vector(text: str) -> np.ndarray | None:
    """Parse one vector in text form, such as pgvector's `[1.5,2]` or PostgreSQL's `{1.5,2}`.

    Returns:
        A float32 array of shape (D,), or None if `text` is not enclosed in brackets and so can be a path.
    """
    text = text.strip()
    if not text or BRACKETS.get(text[0]) != text[-1]:
        return None
    try:
        return TextCodec.from_cell(text).decode(pa.array([text]))[0].copy()
    except InvalidCellError as error:
        raise FaceveilError(f"The vector {error}.") from None


def convert_to_labels(cells: pa.Array) -> np.ndarray | None:
    """Return a column as normalised strings, empty for nulls. Return None if it holds images, lists or records."""
    if pa.types.is_floating(cells.type):
        return convert_to_text(cells.to_numpy(zero_copy_only=False))
    # Hugging Face stores an image as a record of its bytes and its path.
    if pa.types.is_struct(cells.type) and cells.type.get_field_index("path") >= 0:
        return convert_to_labels(cells.field("path"))
    if cells.nbytes > MAX_MEAN_LABEL_BYTES * len(cells) and not pa.types.is_dictionary(cells.type):
        return None
    if (text := cast_to_strings(cells)) is None:
        return None
    return np.array([normalize_unicode(cell.strip()) for cell in text.fill_null("").to_pylist()], str)


def flatten_records(documents: Iterable[Any]) -> list[Json]:
    """Return the records of parsed JSON documents, with the keys of enclosing objects as columns.

    A key that encloses every record is a wrapper, and is dropped. Keys that enclose one record each, or samples that
    match each other, become the column `name`. Any other keys, such as `train` and `test`, become the column `key`,
    which identifies subjects only if `--person-column` names it.
    """
    nested_records = [nested_record for document in documents for nested_record in _find_records(document)]
    columns = {}
    for depth in range(max((len(keys) for keys, _ in nested_records), default=0)):
        values = [keys[depth] if depth < len(keys) else None for keys, _ in nested_records]
        if (distinct_count := len(set(values))) > 1:
            identifies_subjects = distinct_count == len(values) or _has_matching_samples(values, nested_records)
            columns["name" if identifies_subjects else "key"] = values
    return [
        {name: values[index] for name, values in columns.items()} | record
        for index, (_, record) in enumerate(nested_records)
    ]


def _has_matching_samples(keys: list[str | None], nested_records: list[NestedRecord]) -> bool:
    name = next(filter(is_vector_column_name, nested_records[0][1]), DEFAULT_VECTOR_COLUMN)
    vectors = [record.get(name, []) for _, record in nested_records]
    if not all(map(_is_vector, vectors)) or len(set(map(len, vectors))) > 1:
        return False
    return has_matching_groups(Attribute.of([key or "" for key in keys]), validate_embeddings(np.array(vectors)))


def _find_records(content: Any) -> list[NestedRecord]:
    if _is_vector(content):
        return [((), {DEFAULT_VECTOR_COLUMN: content})]
    if isinstance(content, list):
        return [nested_record for item in content for nested_record in _find_records(item)]
    if not isinstance(content, dict):
        raise ValueError(NO_RECORDS_MESSAGE)
    containers = {key: value for key, value in content.items() if isinstance(value, list | dict)}
    if any(map(is_vector_column_name, content)) or (not containers and find_numbered_columns(list(content))):
        return [((), _flatten_record(content))]
    if scalar_keys := content.keys() - containers.keys():
        # A response has fields such as `status` beside its one result. Any other scalar is data that would be lost.
        has_subject_key = any(may_identify_subjects(normalize_column_name(key.strip("_"))) for key in scalar_keys)
        if len(containers) != 1 or has_subject_key or any(map(_is_vector, containers.values())):
            raise ValueError(NO_RECORDS_MESSAGE)
    return [((key, *keys), record) for key, value in containers.items() for keys, record in _find_records(value)]


def _flatten_record(content: Json) -> Json:
    record: Json = {}
    for key, value in content.items():
        if isinstance(value, dict) and key in PAYLOAD_KEYS:
            record |= {f"{key}_{name}" if name in content else name: cell for name, cell in value.items()}
        elif isinstance(value, dict) and is_vector_column_name(key):
            if len(value) != 1:
                raise ValueError(f"'{key}' holds {len(value)} named vectors. Export only the face templates.")
            [record[key]] = value.values()
        else:
            record[key] = value
    return record


def _is_vector(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(isinstance(item, int | float) for item in content)
