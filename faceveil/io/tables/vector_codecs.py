"""Codecs for the representations of a vector in one table cell: a list of numbers, text, or raw bytes."""

import re
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
from pyarrow import compute

from faceveil.io.array_files import INTEGER_TYPES, VECTOR_TYPE_HINT, decode_bytes, encode_bytes

BRACKETS = {"[": "]", "{": "}", "(": ")"}
NUMBER_PATTERN = r"(?i:[-+]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|nan|inf|infinity))"
WHITESPACE = " \t\r\n"
# What Python prints around numpy's and torch's values.
REPR_WRAPPER_PATTERN = r"(np\.\w+|array|tensor)\(|,\s*(dtype|device)=.*|\)"
DEEPFACE_PATTERN = r"""["']embedding["']:\s*\[(?P<values>[^\]]*)\]"""
# The prefix of a PostgreSQL `bytea` in text.
HEX_PREFIX = "\\x"
# A list of this many integers from 0 to 255 can be either quantised values or the bytes of a vector.
MIN_BYTE_LIST_LENGTH = 32
# With fewer integers than this, every second one can be unsigned by chance.
MIN_SIGN_TEST_LENGTH = 32


class VectorCodec(Protocol):
    """A conversion between table cells and vectors."""

    def decode(self, cells: pa.Array) -> np.ndarray:
        """Return N cells as an array of shape (N, D). Raise InvalidCellError for a malformed cell."""
        ...

    def encode(self, vectors: np.ndarray) -> pa.Array:
        """Return `vectors` of shape (N, D) as N cells."""
        ...


class InvalidCellError(ValueError):
    """A cell holds no valid vector. `row_index` is relative to the first cell that was being decoded."""

    def __init__(self, row_index: int, message: str) -> None:
        super().__init__(message)
        self.row_index = row_index


@dataclass(frozen=True)
class ListCodec:
    """Vectors as Arrow lists of `value_type`."""

    value_type: pa.DataType
    fixed_size: bool = True

    def decode(self, cells: pa.Array) -> np.ndarray:
        values = _flatten_lists(cells)
        # A model's output often keeps a batch axis of length 1.
        if is_list_type(values.type) and compute.all(compute.equal(compute.list_value_length(cells), 1)).as_py():
            return self.decode(values)
        return values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).reshape(len(cells), -1)

    def encode(self, vectors: np.ndarray) -> pa.Array:
        lists = to_list_array(vectors.astype(self.value_type.to_pandas_dtype(), copy=False))
        return lists if self.fixed_size else lists.cast(pa.list_(self.value_type))


@dataclass(frozen=True)
class TextCodec:
    """Vectors as text, such as pgvector's `[1.5,2]`, PostgreSQL's `{1.5,2}` or numpy's `[1.5 2.]`."""

    opening: str = "["
    separator: str = ","
    decimal_mark: str = "."

    @classmethod
    def from_cell(cls, cell: str) -> "TextCodec":
        """Return the codec with the bracket, the separator and the decimal mark of `cell`."""
        opening = next(
            (bracket for bracket in BRACKETS if cell.lstrip().startswith(bracket)), "[" if "[" in cell else ""
        )
        content = _strip_wrappers(pa.array([cell]))[0].as_py()
        if "..." in content:
            raise InvalidCellError(0, "was truncated with '...' when it was printed. Save it with `.tolist()`")
        if match := re.search(r"[;|] ?|, ", content) or re.search(r"\s(?!\s*,)", content) or re.search(",", content):
            separator = " " if match[0].isspace() else match[0]
        else:
            raise InvalidCellError(0, "has no list of numbers")
        if separator == ",":
            check_decimal_commas(content.split(","))
        decimal_comma = separator != "," and "." not in content and re.search(r"\d,\d", content)
        return cls(opening, separator, "," if decimal_comma else ".")

    def decode(self, cells: pa.Array) -> np.ndarray:
        cells = _strip_wrappers(cells)
        if self.separator == " ":
            lists = compute.ascii_split_whitespace(cells)
        else:
            # With decimal commas, only the following space identifies a separating comma.
            keep_space = self.decimal_mark in self.separator
            lists = compute.split_pattern(cells, self.separator if keep_space else self.separator.strip(" "))
        tokens = compute.ascii_trim(_flatten_lists(lists), WHITESPACE + "+")
        if "," not in self.separator or self.decimal_mark == ",":
            # Embeddings have no values that need a thousands separator, so a comma is a decimal mark.
            tokens = compute.replace_substring(tokens, ",", ".")
        try:
            return tokens.cast(pa.float32()).to_numpy().reshape(len(cells), -1)
        except pa.ArrowInvalid:
            token_index = compute.index(compute.match_substring_regex(tokens, f"^{NUMBER_PATTERN}$"), False).as_py()
            message = f"has {tokens[token_index].as_py()[:40]!r} where a number is expected"
            raise InvalidCellError(token_index * len(cells) // len(tokens), message) from None

    def encode(self, vectors: np.ndarray) -> pa.Array:
        tokens = pa.array(vectors.ravel()).cast(pa.string())
        if self.decimal_mark != ".":
            tokens = compute.replace_substring(tokens, ".", self.decimal_mark)
        lists = pa.ListArray.from_arrays(np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32), tokens)
        joined = compute.binary_join(lists, self.separator)
        return compute.binary_join_element_wise(self.opening, joined, BRACKETS.get(self.opening, ""), "")


@dataclass(frozen=True)
class BinaryCodec:
    """Raw little-endian bytes, as numpy's `tobytes` gives them: binary, or hexadecimal text."""

    vector_type: str
    is_hexadecimal: bool = False

    def decode(self, cells: pa.Array) -> np.ndarray:
        packed = [_parse_bytes(cell or b"", row) for row, cell in enumerate(cells.to_pylist())]
        _check_lengths(np.array(list(map(len, packed))), "bytes")
        return decode_bytes(np.frombuffer(b"".join(packed), np.uint8).reshape(len(cells), -1), self.vector_type)

    def encode(self, vectors: np.ndarray) -> pa.Array:
        # Protected values are fractions, which an integer type cannot hold.
        if self.vector_type in INTEGER_TYPES:
            return TextCodec().encode(vectors) if self.is_hexadecimal else FLOAT32_LIST_CODEC.encode(vectors)
        packed = [row.tobytes() for row in encode_bytes(vectors, self.vector_type)]
        return pa.array([HEX_PREFIX + row.hex() for row in packed] if self.is_hexadecimal else packed)


@dataclass(frozen=True, kw_only=True)
class ByteListCodec(ListCodec):
    """Raw bytes as a list of integers, as Milvus stores 16-bit floats in Parquet."""

    vector_type: str

    def decode(self, cells: pa.Array) -> np.ndarray:
        return decode_bytes(super().decode(cells), self.vector_type)

    def encode(self, vectors: np.ndarray) -> pa.Array:
        if self.vector_type in INTEGER_TYPES:
            return ListCodec(pa.float32(), self.fixed_size).encode(vectors)
        return super().encode(encode_bytes(vectors, self.vector_type))


@dataclass(frozen=True, kw_only=True)
class ByteTextCodec(TextCodec):
    """Raw bytes as a list of integers in text."""

    vector_type: str

    def decode(self, cells: pa.Array) -> np.ndarray:
        return decode_bytes(super().decode(cells), self.vector_type)

    def encode(self, vectors: np.ndarray) -> pa.Array:
        is_integer = self.vector_type in INTEGER_TYPES
        return super().encode(vectors if is_integer else encode_bytes(vectors, self.vector_type))


FLOAT32_LIST_CODEC = ListCodec(pa.float32())


def select_codec(cells: pa.Array, vector_type: str | None = None) -> VectorCodec:
    """Return the codec of a vector column, from its type and its first cell.

    Args:
        cells: The first cells of the column.
        vector_type: The element type of raw bytes. It applies to binary cells, hexadecimal cells and lists of
            integers. Lists of floats state their own type.

    Raises:
        InvalidCellError: If the cells are, or can be, raw bytes and `vector_type` is None.
    """
    if is_list_type(data_type := cells.type):
        while is_list_type(data_type):
            data_type = data_type.value_type
        lists = ListCodec(
            data_type if pa.types.is_floating(data_type) else pa.float32(), pa.types.is_fixed_size_list(cells.type)
        )
        if pa.types.is_integer(data_type) and vector_type:
            return ByteListCodec(data_type, lists.fixed_size, vector_type=vector_type)
        if pa.types.is_integer(data_type):
            _check_not_bytes(lists.decode(cells[:1]), 0 if data_type == pa.uint8() else MIN_BYTE_LIST_LENGTH)
        return lists
    if not isinstance(first_cell := cells[0].as_py(), bytes | str) or not first_cell:
        raise InvalidCellError(0, "has no list of numbers")
    if isinstance(first_cell, bytes) or first_cell.startswith(HEX_PREFIX):
        if vector_type is None:
            raise InvalidCellError(0, f"holds raw bytes, which do not record their element type. {VECTOR_TYPE_HINT}")
        return BinaryCodec(vector_type, isinstance(first_cell, str))
    text = TextCodec.from_cell(first_cell)
    if text.decimal_mark == "." and re.fullmatch(r"[-\d\s,;|]+", _strip_wrappers(cells[:1])[0].as_py()):
        if vector_type:
            return ByteTextCodec(text.opening, text.separator, vector_type=vector_type)
        _check_not_bytes(text.decode(cells[:1]), MIN_BYTE_LIST_LENGTH)
    return text


def _check_not_bytes(integers: np.ndarray, min_length: int) -> None:
    if integers.size >= min_length and integers.min() >= 0 and integers.max() <= 255:
        raise InvalidCellError(
            0,
            f"holds integers from 0 to 255, which can be uint8 values or the bytes of another type. {VECTOR_TYPE_HINT}",
        )


def to_list_array(vectors: np.ndarray) -> pa.Array:
    """Return `vectors` of shape (N, D) as N Arrow lists of the fixed size D."""
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), vectors.shape[1])


def is_list_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a variable-size, large or fixed-size Arrow list."""
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)


def check_decimal_commas(tokens: list[str]) -> None:
    """Raise InvalidCellError if `tokens` look like numbers that were split at their decimal commas."""
    if not all(re.fullmatch(r"-?\d+", token) for token in tokens):
        return
    has_unsigned_fractions = (
        len(tokens) >= MIN_SIGN_TEST_LENGTH and "-" in "".join(tokens[::2]) and "-" not in "".join(tokens[1::2])
    )
    if has_unsigned_fractions or any(re.fullmatch(r"-0|0\d+", token) for token in tokens):
        raise InvalidCellError(0, "seems to use commas both between numbers and as decimal marks. Write decimal points")


def _strip_wrappers(cells: pa.Array) -> pa.Array:
    """Return `cells` without brackets and Python reprs, so that only numbers and separators remain."""
    first_cell = cells[0].as_py() or ""
    if re.search(DEEPFACE_PATTERN, first_cell):
        face_counts = compute.count_substring_regex(cells, DEEPFACE_PATTERN).fill_null(0).to_numpy()
        if (face_counts != 1).any():
            raise InvalidCellError(int((face_counts != 1).argmax()), "does not hold exactly one face")
        cells = compute.struct_field(compute.extract_regex(cells, DEEPFACE_PATTERN), "values")
    elif re.search(r"\w\(", first_cell):
        cells = compute.replace_substring_regex(cells, REPR_WRAPPER_PATTERN, "")
    return compute.ascii_trim(cells, WHITESPACE + "".join([*BRACKETS, *BRACKETS.values()]))


def _flatten_lists(lists: pa.Array) -> pa.Array:
    _check_lengths(compute.list_value_length(lists).fill_null(0).to_numpy())
    return lists.flatten()


def _check_lengths(lengths: np.ndarray, unit: str = "values") -> None:
    if not lengths.all():
        raise InvalidCellError(int(lengths.argmin()), "is empty. Remove the rows that have no vector")
    if (is_mismatched := lengths != lengths[0]).any():
        raise InvalidCellError(
            int(is_mismatched.argmax()),
            f"has {lengths[is_mismatched][0]} {unit}, and the row before it has {lengths[0]}",
        )


def _parse_bytes(cell: bytes | str, row_index: int) -> bytes:
    try:
        return bytes.fromhex(cell.removeprefix(HEX_PREFIX)) if isinstance(cell, str) else cell
    except ValueError:
        raise InvalidCellError(row_index, "is not valid hexadecimal text") from None
