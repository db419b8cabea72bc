"""Determine the role of a table's columns: which one identifies the subject, and which ones are labels.

Label tables, manifests and tables of templates share these rules.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from faceveil.core.attributes import IDENTITY, Attribute, normalize_column_name
from faceveil.core.errors import FaceveilError, format_truncated_list
from faceveil.core.similarity import has_matching_groups, has_repeated_faces
from faceveil.io.cells import GENDER_COLUMNS, PATH_COLUMNS, Cells, parse_identities

_SUBJECT_WORDS = "identity|person|subject|individual|user|customer|client|employee|member|patient|student|account"
# By rank: names of a subject column, names of either a subject column or a row key, and names of any other key.
KEY_NAME_PATTERNS = (
    re.compile(rf"({_SUBJECT_WORDS})(_?(id|uuid|key|no|number|name))?|class_id|id_num"),
    re.compile(r"id|uu?id|(full_?)?name"),
    re.compile(r".+_(id|uuid|key)|key|label|class"),
)
SUBJECT_RANK, SUBJECT_OR_ROW_RANK = 0, 1
FILE_NAME_PATTERN = re.compile(r"(?i).+\.(jpe?g|jfif|png|bmp|webp|tiff?|p[pg]m|gif|avif|hei[cf]|mpo|npy|bz2)")
# If a smaller fraction of the rows repeats a value and their faces differ, they are different subjects with one name.
MIN_REPEATED_FRACTION = 0.5


def may_identify_subjects(name: str) -> bool:
    """Return whether the normalised column `name` denotes subjects (`user_id`), or subjects or rows (`id`)."""
    return _rank_column_name(name) in (SUBJECT_RANK, SUBJECT_OR_ROW_RANK)


def is_subject_column(name: str) -> bool:
    """Return whether a column's name says that it holds subjects, as `user_id` does and `id` does not."""
    return _rank_column_name(name) == SUBJECT_RANK


def find_subject_column_candidates(header: Iterable[str], person_column: str | None = None) -> list[str]:
    """Return the columns of `header` that can identify subjects, the most likely first.

    If `header` contains `person_column`, the value of `--person-column`, it is the only candidate.
    """
    header = list(header)
    if person_column and normalize_column_name(person_column) in header:
        return [normalize_column_name(person_column)]
    return sorted(
        (name for name in header if _rank_column_name(name) is not None),
        key=lambda name: (_rank_column_name(name), name != IDENTITY),
    )


def find_subject_column(
    columns: Mapping[str, Cells],
    person_column: str | None = None,
    *,
    vectors: np.ndarray | None = None,
) -> str | None:
    """Return the name of the column that identifies the subject.

    Args:
        columns: The N cells of each column, by normalised name.
        person_column: The value of `--person-column`.
        vectors: The templates of shape (N, D), if available. Rows of one subject must have similar templates.

    Returns:
        The name, or None if there is no such column or if equally likely columns group the rows differently.
    """
    names = find_subject_column_candidates(columns, person_column)
    if person_column and normalize_column_name(person_column) in names:
        return normalize_column_name(person_column)
    values = {name: Attribute.of(parse_identities(columns[name])) for name in names}
    names = [name for name in names if values[name].classes and not has_file_names(values[name])]
    repeating_names = [name for name in names if _compute_repeated_fraction(values[name])]
    if IDENTITY in repeating_names:
        return IDENTITY
    if vectors is not None and (
        matching_names := [name for name in repeating_names if has_matching_groups(values[name], vectors)]
    ):
        return _select_unambiguous_column(matching_names, values)
    names = [name for name in names if may_identify_subjects(name)]
    if vectors is not None:
        unique_names = [name for name in names if name not in repeating_names]
        if unique_names and has_repeated_faces(vectors):
            names = [name for name in names if name in repeating_names]
        elif unique_names:
            names = [
                name
                for name in names
                if name in unique_names or _compute_repeated_fraction(values[name]) >= MIN_REPEATED_FRACTION
            ]
            if any(map(is_subject_column, unique_names)) and any(
                is_subject_column(name) for name in names if name in repeating_names
            ):
                return None  # Such as `user_id` beside a `client_id` whose samples do not match each other.
    elif (
        not any(_rank_column_name(name) == SUBJECT_RANK or name in repeating_names for name in names)
        and repeating_names
    ):
        return None  # A row key beside another key, which can identify subjects or, for example, cameras.
    preferred_names = [name for name in names if _rank_column_name(name) == SUBJECT_RANK] or names
    return _select_unambiguous_column(
        [name for name in preferred_names if name in repeating_names] or preferred_names, values
    )


def create_subject_column_error(source: object, header: Collection[str]) -> FaceveilError:
    """Return the error for a table `source` whose subject column is ambiguous. It lists the candidates in `header`."""
    candidates = find_subject_column_candidates(header)
    return FaceveilError(
        f"It is not clear which column of {source} identifies the subject: a key of the rows or a file name does not. "
        f"The {'candidates' if candidates else 'columns'} are: "
        f"{format_truncated_list(candidates or list(header), 12)}. "
        "Name one with --person-column, or add an 'identity' column."
    )


def has_file_names(column: Attribute) -> bool:
    """Return whether most distinct values of `column` are file names."""
    return 2 * sum(FILE_NAME_PATTERN.fullmatch(name) is not None for name in column.classes) > len(column.classes)


def _rank_column_name(name: str) -> int | None:
    """Return the index of the first of KEY_NAME_PATTERNS that matches `name`, or None."""
    return next((rank for rank, pattern in enumerate(KEY_NAME_PATTERNS) if pattern.fullmatch(name)), None)


def _compute_repeated_fraction(column: Attribute) -> float:
    counts = np.bincount(column.codes[column.known])
    return counts[counts > 1].sum() / counts.sum()


def _select_unambiguous_column(names: list[str], values: Mapping[str, Attribute]) -> str | None:
    """Return the first of `names`, or None if another of the same rank groups the rows differently."""
    candidate_codes = [values[name].codes for name in names if _rank_column_name(name) == _rank_column_name(names[0])]
    if not candidate_codes or any(not _is_same_partition(candidate_codes[0], other) for other in candidate_codes[1:]):
        return None
    return names[0]


def _is_same_partition(first: np.ndarray, second: np.ndarray) -> bool:
    return len(np.unique(first)) == len(np.unique(second)) == len(np.unique(np.c_[first, second], axis=0))


@dataclass(frozen=True)
class ColumnSelection:
    """The union of the columns in `names`, the label columns if `labels`, and every column if `all_columns`."""

    names: Sequence[str] = ()
    labels: bool = False
    all_columns: bool = False

    def __bool__(self) -> bool:
        return bool(self.names) or self.labels or self.all_columns

    def includes(self, name: str) -> bool:
        """Return whether `labels` or `all_columns` selects the column `name`."""
        return self.all_columns or (self.labels and is_label_column(name))


def is_label_column(name: str) -> bool:
    """Return whether `name` is that of a subject, path or gender column, which are all that `keep_labels` writes."""
    name = normalize_column_name(name)
    return name in (*GENDER_COLUMNS, *PATH_COLUMNS) or may_identify_subjects(name)
