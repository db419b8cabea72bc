"""Normalise the cells of label columns: missing values, identifiers, class names and conventional column names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from faceveil.core.attributes import UNKNOWN_CODE, Attribute

# The element types of vectors that cells store as raw bytes.
VECTOR_TYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8")
# Conventional column names, in order of priority.
GENDER_COLUMNS = ("gender", "sex")
PATH_COLUMNS = (
    "path",
    "file",
    "filename",
    "file_name",
    "filepath",
    "file_path",
    "photo",
    "image",
    "image_path",
    "img_path",
)


def find_column(header: Collection[str], names: Sequence[str]) -> str | None:
    """Return the first of `names` that is in `header`, or None."""
    return next((name for name in names if name in header), None)


# How databases, spreadsheets, R and pandas write a missing value or a failed formula.
# `none` is not among them, because it can be a class, for example of the attribute `glasses`.
MISSING_VALUES = frozenset(
    ("", "nan", "na", "n/a", "n.a.", "n.a", "#n/a", "<na>", "null", "(null)", "\\n", "unknown", "?", "-")
) | frozenset(("#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!"))
NAMES_RESEMBLING_MISSING_VALUES = frozenset(("Nan", "Na"))
INTEGRAL_FLOAT_PATTERN = re.compile(r"(-?\d+)[.,]0+")

Cells = Attribute | np.ndarray | Sequence[str]


def convert_to_text(values: np.ndarray) -> np.ndarray:
    """Return an array of strings, bytes or numbers as strings. NaN becomes empty, and 7.0 becomes `7`."""
    if values.dtype.kind in "OS":
        return np.array([value.decode() for value in values.ravel().tolist()], str).reshape(values.shape)
    if values.dtype.kind != "f":
        return values.astype(str, copy=False)
    text = values.astype(str)
    return np.where(np.isnan(values), "", np.where(np.strings.endswith(text, ".0"), _strip_zero_fraction(text), text))


def parse_identities(cells: Cells) -> np.ndarray:
    """Return the subject identifier of each cell, as strings of shape (N,). A missing value becomes empty."""
    column = Attribute.of(cells)
    names = ["" if _is_missing_identity(name) else name for name in column.classes]
    # If one id is missing, pandas writes all the others as floats.
    if all(INTEGRAL_FLOAT_PATTERN.fullmatch(name) for name in names if name):
        names = [INTEGRAL_FLOAT_PATTERN.sub(r"\1", name) for name in names]
    return np.array([*names, ""])[column.codes]


def parse_classes(cells: Cells) -> Attribute:
    """Return `cells` as a categorical attribute in which missing values are unknown.

    Spellings that differ only in case or spacing form one class, which is named by the most frequent spelling.
    """
    column = Attribute.of(cells)
    counts = Counter(column.codes[column.known].tolist())
    spelling_by_key: dict[str, str] = {}
    for code in sorted(counts, key=lambda code: (-counts[code], code)):
        spelling_by_key.setdefault(_normalize_class_name(column.classes[code]), " ".join(column.classes[code].split()))
    spelling_by_key |= dict.fromkeys(MISSING_VALUES, "")
    merged = Attribute.of([spelling_by_key.get(_normalize_class_name(name), "") for name in column.classes])
    return Attribute(merged.classes, np.append(merged.codes, np.int32(UNKNOWN_CODE))[column.codes])


def normalize_unicode(text: str) -> str:
    """Return `text` in Unicode form NFC, with no-break spaces replaced by spaces."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def normalize_identifier(name: str) -> str:
    """Return a comparison key for `name` that ignores case, spacing and the leading zeros that spreadsheets drop."""
    number = re.fullmatch(r"0*(\d+)([.,]0+)?", name)
    return number[1] if number else re.sub(r"[\s_]+", "_", name.strip().casefold())


def _strip_zero_fraction(text: np.ndarray) -> np.ndarray:
    return np.strings.rstrip(np.strings.rstrip(text, "0"), ".")


def _is_missing_identity(name: str) -> bool:
    return name == "None" or (name.strip().lower() in MISSING_VALUES and name not in NAMES_RESEMBLING_MISSING_VALUES)


def _normalize_class_name(name: str) -> str:
    key = "".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
    return match[1] if (match := INTEGRAL_FLOAT_PATTERN.fullmatch(key)) else key
