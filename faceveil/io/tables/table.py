"""The format-independent interface to a table of templates, and the rule that selects its vector columns."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from faceveil.core.arrays import validate_embeddings
from faceveil.core.attributes import normalize_column_name
from faceveil.core.errors import FaceveilError, describe_rows, format_truncated_list
from faceveil.core.records import Json
from faceveil.io.cells import find_column
from faceveil.io.tables.vector_codecs import (
    HEX_PREFIX,
    BinaryCodec,
    ByteListCodec,
    ByteTextCodec,
    InvalidCellError,
    VectorCodec,
    select_codec,
)

# The number of values in one batch. As Python strings they take about 60 MB.
BATCH_VALUE_COUNT = 1 << 20
DEFAULT_VECTOR_COLUMN = "embedding"
MAX_LISTED_COLUMN_COUNT = 20

PREFERRED_VECTOR_COLUMNS = ("embeddings", "embedding", "template", "vector", "features")
# Such as `face_encoding`.
VECTOR_COLUMN_PATTERN = re.compile(
    r"(.*_|face)?(embedding|template|vector|feature|encoding|descriptor|representation|emb|vec)s?"
)
# Such as `0`, `e0` or `dim_0`.
NUMBERED_COLUMN_PATTERN = re.compile(r"(\D*)(\d{1,9})")
# A column of any other name is the vector column if its cells have this many values. Boxes and landmarks have fewer.
MIN_UNNAMED_VECTOR_DIMENSION = 32
NO_VECTORS_MESSAGE = (
    "it has no numbered columns, such as e0, e1 and so on, and none named 'embedding' that holds vectors."
)


@dataclass(frozen=True)
class NumberedColumns:
    """The columns of a table that stores each dimension separately, such as `e0`, `e1` and so on."""

    # The indices of the columns in the table, sorted by the numbers in their names.
    column_indices: list[int]
    prefix: str = "e"
    # The number of the first column as written, with any leading zeros.
    first_number: str = "0"

    def get_column_names(self, dimension: int) -> list[str]:
        """Return the names of `dimension` columns with this prefix and numbering."""
        return [
            f"{self.prefix}{int(self.first_number) + index:0{len(self.first_number)}}" for index in range(dimension)
        ]


def is_vector_column_name(name: str) -> bool:
    """Return whether `name` is a conventional name for a column of vectors."""
    return VECTOR_COLUMN_PATTERN.fullmatch(normalize_column_name(name)) is not None


def find_vector_column(value_counts: Mapping[str, int], numbering: NumberedColumns | None) -> str | None:
    """Return the name of the column that holds one vector a cell, or None if the numbered columns hold them.

    Args:
        value_counts: The approximate number of values in the first cell of each column.
        numbering: The numbered columns of the table, if it has any.

    Raises:
        ValueError: If no column or several columns can hold the vectors.
    """
    vector_columns = {
        normalize_column_name(name): name
        for name, value_count in value_counts.items()
        if value_count > 1 and is_vector_column_name(name)
    }
    if preferred := find_column(vector_columns, PREFERRED_VECTOR_COLUMNS):
        return vector_columns[preferred]
    min_dimension = max(MIN_UNNAMED_VECTOR_DIMENSION, len(numbering.column_indices) if numbering else 0)
    names = list(vector_columns.values()) or [
        name for name, value_count in value_counts.items() if value_count >= min_dimension
    ]
    if len(names) > 1:
        raise ValueError(
            f"several columns hold vectors: {format_truncated_list(names)}. Rename the face templates to 'embedding'."
        )
    if names or numbering:
        return next(iter(names), None)
    # The first cell of this column is invalid, and decoding it reports the cause.
    if invalid_columns := [name for name in value_counts if normalize_column_name(name) in PREFERRED_VECTOR_COLUMNS]:
        return invalid_columns[0]
    raise ValueError(NO_VECTORS_MESSAGE)


def find_numbered_columns(header: Sequence[str]) -> NumberedColumns | None:
    """Return the largest set of columns with one prefix, if their numbers are consecutive from 0 or 1."""
    columns_by_prefix: dict[str, list[tuple[int, int, str, str]]] = {}
    for index, name in enumerate(header):
        if match := NUMBERED_COLUMN_PATTERN.fullmatch(name.strip()):
            columns_by_prefix.setdefault(normalize_column_name(match[1]), []).append(
                (int(match[2]), index, match[1], match[2])
            )
    columns = max(map(sorted, columns_by_prefix.values()), key=len) if columns_by_prefix else []
    numbers = [number for number, *_ in columns]
    if len(columns) < 2 or numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(columns))):
        return None
    return NumberedColumns([index for _, index, *_ in columns], *columns[0][2:])


def count_cell_values(cell: object) -> int:
    """Return the approximate number of values in `cell`, which suffices to distinguish a vector from a label."""
    if isinstance(cell, list):
        return sum(
            count_cell_values(item) if isinstance(item, list) else isinstance(item, int | float) for item in cell
        )
    if isinstance(cell, bytes):
        return len(cell) // 4
    if not isinstance(cell, str):
        return 0
    return len(cell) // 8 if cell.startswith("\\x") else len(re.findall(r"\d\.?[\s,;|\]})]+|\d$", cell))


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of a table. `vectors` has the shape (N, D)."""

    vectors: np.ndarray
    # The requested columns other than the vectors, with their stored types.
    columns: dict[str, pa.Array]


@dataclass(frozen=True)
class TemplateTable:
    """An open table of templates, whose rows are read on demand."""

    # The column names as written, in order. Numbered columns count as one, with the name of the first.
    names: list[str]
    vector_column: str
    # Yields the named columns in batches of rows.
    iterate_batches: Callable[[Sequence[str]], Iterator[dict[str, pa.Array]]]
    codec: VectorCodec
    numbering: NumberedColumns | None = None
    # None unless the file is text.
    separator: str | None = None
    has_header: bool = True
    record: Json = field(default_factory=dict)

    @property
    def other_column_names(self) -> list[str]:
        """The names of all columns except the vector column."""
        return [name for name in self.names if name != self.vector_column]

    @property
    def vector_type(self) -> str | None:
        """The element type, if the vectors are stored as raw bytes."""
        return self.codec.vector_type if isinstance(self.codec, BinaryCodec | ByteListCodec | ByteTextCodec) else None

    def resolve_column_name(self, requested_name: str) -> str:
        """Return the stored name of a non-vector column that equals `requested_name`, exactly or once normalised."""
        if matches := [name for name in self.other_column_names if name == requested_name] or [
            name
            for name in self.other_column_names
            if normalize_column_name(name) == normalize_column_name(requested_name)
        ]:
            return matches[0]
        available_columns = (
            f"The columns are: {format_truncated_list(self.other_column_names, MAX_LISTED_COLUMN_COUNT)}"
            if self.other_column_names
            else "It has no other column"
        )
        raise FaceveilError(
            f"There is no column named '{requested_name}' to keep beside the vectors. {available_columns}."
        )

    def iterate_blocks(self, names: Sequence[str]) -> Iterator[RowBlock]:
        """Yield the validated vectors in blocks, with the columns `names`."""
        first_row_index, dimension = 0, None
        for batch in self.iterate_batches([self.vector_column, *names]):
            with add_row_number_to_errors(first_row_index):
                vectors = self.codec.decode(batch.pop(self.vector_column))
                if vectors.shape[1] != (dimension := dimension or vectors.shape[1]):
                    raise InvalidCellError(0, f"has {vectors.shape[1]} values, and the row before it has {dimension}")
            yield RowBlock(validate_embeddings(vectors, first_row_index), batch)
            first_row_index += len(vectors)


@contextmanager
def add_row_number_to_errors(first_row_index: int) -> Iterator[None]:
    """Convert an InvalidCellError to a ValueError that names the row, for cells that start at `first_row_index`."""
    try:
        yield
    except InvalidCellError as error:
        raise ValueError(f"{describe_rows([first_row_index + error.row_index])} {error}.") from None


def select_codec_from_first_row(cells: pa.Array, vector_type: str | None) -> VectorCodec:
    """Return the result of `select_codec` for the first cells of a column, with a row number in any error."""
    with add_row_number_to_errors(0):
        return select_codec(cells, vector_type)


def cast_to_strings(cells: pa.Array) -> pa.Array | None:
    """Return a column as strings with its nulls, or None if it holds lists or records."""
    if pa.types.is_nested(cells.type):
        return None
    first_value = next((cell.as_py() for cell in cells if cell.is_valid), None)
    if isinstance(first_value, uuid.UUID):
        return pa.array([cell and str(cell) for cell in cells.to_pylist()], pa.string())
    if isinstance(first_value, bytes) and not all(_is_utf8_text(cell) for cell in cells.drop_null().to_pylist()):
        return pa.array([None if cell is None else HEX_PREFIX + cell.hex() for cell in cells.to_pylist()], pa.string())
    return cells.cast(pa.string())


def require_strings(name: str, cells: pa.Array) -> pa.Array:
    """Return the column `name` as strings. Raise FaceveilError if it holds lists or records."""
    if (text := cast_to_strings(cells)) is None:
        raise FaceveilError(f"The column '{name}' holds lists or records, which only a Parquet output can keep.")
    return text


def _is_utf8_text(cell: bytes) -> bool:
    return cell.decode(errors="ignore").encode() == cell and b"\0" not in cell
