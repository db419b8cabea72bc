"""Categorical attributes of subjects, such as gender or ethnicity, and the binning of numeric ones, such as age."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from faceveil.core.errors import FaceveilError


def normalize_column_name(column_name: str) -> str:
    """Return `column_name` in lower case, with each run of spaces, hyphens and underscores replaced by `_`."""
    return re.sub(r"[\s_-]+", "_", column_name.strip().lower())


IDENTITY = "identity"

# The default sensitive attribute.
GENDER = "gender"
# The attribute by which accuracy is broken down, beside gender.
GROUP = "group"
UNKNOWN_CODE = -1
DEFAULT_BIN_EDGES = {"age": (30.0, 50.0)}
# A numeric column with at most this many distinct values is categorical. Any other numeric column is binned.
MAX_NUMERIC_CLASS_COUNT = 10
DEFAULT_BIN_COUNT = 3


@dataclass(frozen=True)
class Attribute:
    """A categorical attribute: the class names, and an integer code for each row."""

    classes: tuple[str, ...]
    # Shape (N,). Each row's index into `classes`, or UNKNOWN_CODE.
    codes: np.ndarray

    @classmethod
    def of(cls, values: "Attribute | np.ndarray | Sequence[str]") -> "Attribute":
        """Encode one value per row as an attribute. An empty string is a missing value."""
        if isinstance(values, Attribute):
            return values
        classes, codes = np.unique(np.asarray(values).astype(str, copy=False), return_inverse=True)
        unknown_offset = int(len(classes) > 0 and classes[0] == "")
        return cls(tuple(classes[unknown_offset:].tolist()), (codes - unknown_offset).astype(np.int32))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray | slice) -> "Attribute":
        return Attribute(self.classes, self.codes[rows])

    @property
    def known(self) -> np.ndarray:
        """The mask of the rows that have a value."""
        return self.codes != UNKNOWN_CODE

    def text(self) -> np.ndarray:
        """Return each row's class name, or an empty string for a missing value."""
        return np.array([*self.classes, ""])[self.codes]

    def with_classes(self, classes: Sequence[str]) -> "Attribute":
        """Return this attribute encoded with `classes`. A row of any other class becomes a missing value."""
        code_by_class = {name: code for code, name in enumerate(classes)}
        codes = np.array([*(code_by_class.get(name, UNKNOWN_CODE) for name in self.classes), UNKNOWN_CODE], np.int32)
        return Attribute(tuple(classes), codes[self.codes])

    def count_subjects_by_class(self, subject_indices: np.ndarray) -> dict[str, int]:
        """Return the subject count of each class. A subject with samples in several classes counts in each."""
        class_count = max(1, len(self.classes))
        memberships = np.unique(subject_indices[self.known].astype(np.int64) * class_count + self.codes[self.known])
        return dict(
            zip(self.classes, np.bincount(memberships % class_count, minlength=class_count).tolist(), strict=False)
        )

    def parse_numeric_classes(self) -> np.ndarray | None:
        """Return each class as a float (NaN for text such as `n/a`), or None unless most rows are numeric."""
        numbers = np.array(list(map(_parse_number, self.classes)))
        return numbers if np.isfinite(numbers[self.codes[self.known]]).sum() > self.known.sum() / 2 else None

    def get_default_edges(self, name: str) -> tuple[float, ...] | None:
        """Return the default bin edges of the attribute `name`, or None if it is categorical."""
        if (numbers := self.parse_numeric_classes()) is None:
            return None
        if name in DEFAULT_BIN_EDGES or len(self.classes) <= MAX_NUMERIC_CLASS_COUNT:
            return DEFAULT_BIN_EDGES.get(name)
        quantiles = np.arange(1, DEFAULT_BIN_COUNT) / DEFAULT_BIN_COUNT
        return tuple(np.unique(np.nanquantile(numbers[self.codes[self.known]], quantiles, method="higher")).tolist())

    def apply_bins(self, edges: Sequence[float]) -> "Attribute":
        """Return this attribute binned at the increasing `edges`. A value on an edge is in the upper bin."""
        numbers = np.array([*map(_parse_number, self.classes), np.nan])
        codes = np.where(np.isfinite(numbers), np.searchsorted(edges, numbers, side="right"), UNKNOWN_CODE)
        inner_bin_names = (f"{low:g} to under {high:g}" for low, high in pairwise(edges))
        return Attribute(
            (f"under {edges[0]:g}", *inner_bin_names, f"{edges[-1]:g} and over"), codes.astype(np.int32)[self.codes]
        )


def _parse_number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return np.nan


BinEdges = Mapping[str, Sequence[float]]


def parse_bin_edges(bands: BinEdges | Sequence[str], attributes: Collection[str]) -> dict[str, list[float]]:
    """Return the validated bin edges by normalised attribute name.

    Args:
        bands: A mapping from attribute name to edges, or command-line entries such as `age=25,45,65`.
        attributes: The attribute names for which edges are allowed.
    """
    entries = [bands] if isinstance(bands, str) else bands
    edges_by_name = (
        entries
        if isinstance(entries, Mapping)
        else {entry.partition("=")[0]: entry.partition("=")[2].split(",") for entry in entries}
    )
    parsed = {}
    for name, values in edges_by_name.items():
        if normalize_column_name(name) not in attributes:
            raise FaceveilError(
                f"'bands' has bin edges for '{name}', which is not among the attributes: {', '.join(attributes)}."
            )
        try:
            edges = [float(value) for value in values]
        except (TypeError, ValueError):
            edges = []
        if not edges or not all(map(math.isfinite, edges)) or any(low >= high for low, high in pairwise(edges)):
            raise FaceveilError(
                f"The bin edges of '{name}' are {values}, and must be increasing numbers, such as {name}=30,50."
            )
        parsed[normalize_column_name(name)] = edges
    return parsed
