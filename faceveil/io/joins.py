"""Join a label table to templates or photos: on a key, on the path, or by row order.

The number of matches never selects a key, because a serial `id` matches any set of small integers. Candidates are
selected by name, and candidates that assign different label rows are an error that `--join-on` resolves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from faceveil.core.attributes import IDENTITY, normalize_column_name
from faceveil.core.errors import FaceveilError, format_truncated_list
from faceveil.io.cells import GENDER_COLUMNS, PATH_COLUMNS, Cells, normalize_identifier, parse_identities
from faceveil.io.column_roles import find_subject_column_candidates, is_subject_column
from faceveil.io.label_table import (
    Columns,
    LabelTable,
    build_subject_table,
    find_path_column,
    match_identities,
    match_rows_by_path,
)

PATH_KEY, ROW_ORDER = "path", "row_order"


@dataclass(frozen=True)
class SampleKeys:
    """The columns of templates or photos on which a label table can be joined. Each has one value a sample."""

    # Empty text where the subject is unknown.
    identity: Sequence[str]
    paths: Sequence[str] = ()
    # The name that `identity` has in its file. None if the samples name no subject.
    subject_column: str | None = IDENTITY
    columns: Mapping[str, Cells] = field(default_factory=dict)
    # The names of the file's columns that were not loaded.
    unread: Sequence[str] = ()
    # Subjects that have no sample, such as those whose photos all failed.
    other_subjects: Sequence[str] = ()

    def get_values(self, name: str) -> list[str]:
        """Return one key column as normalised text."""
        return list(self.identity) if name == self.subject_column else parse_identities(self.columns[name]).tolist()


@dataclass(frozen=True)
class Join:
    """A sample and a label row belong together if their keys are equal and not empty."""

    column: str
    label_column: str
    # One key a sample, and one a label row. A key is empty if the other side does not have it.
    keys: list[str]
    label_keys: list[str]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the keys are integers, which can match by coincidence."""
        return self.column != PATH_KEY and _are_integers(self.label_keys)

    @property
    def cli_option(self) -> str:
        """The command-line option that selects this join."""
        return f"--join-on {self.column}" + f"={self.label_column}" * (self.label_column != self.column)

    def agrees_with(self, other: "Join") -> bool:
        """Return whether the two joins overlap, and give a common label row to every sample that both match."""
        pairs = {pair for pair in zip(self.keys, other.keys, strict=True) if all(pair)}
        return bool(pairs) and pairs <= set(zip(self.label_keys, other.label_keys, strict=True))


def parse_join_on(join_on: str | None) -> tuple[str, str]:
    """Return the samples' column and the labels' column of `COLUMN[=LABEL_COLUMN]`. Both are empty for None."""
    column, _, label_column = (join_on or "").partition("=")
    return normalize_column_name(column), normalize_column_name(label_column or column)


def select_join(
    samples: SampleKeys, table: Columns, source: str, join_on: str | None, person_column: str | None
) -> Join:
    """Return the one way in which `table` joins to `samples`.

    Args:
        samples: The keys of the templates or photos.
        table: The label table's columns.
        source: The table's name in messages.
        join_on: The value of `--join-on`.
        person_column: The value of `--person-column`.

    Raises:
        FaceveilError: If no key matches, or if several plausible keys disagree.
    """
    if join_on:
        return _build_stated_join(samples, table, source, *parse_join_on(join_on))
    if samples.subject_column is None:
        joins = _find_row_joins(samples, table) + _find_path_joins(samples, table)
        if not joins:
            _check_row_order(samples, table, source)
            return _build_order_join(samples, table, source)
    elif not (
        joins := _find_subject_joins(samples, samples.subject_column, table, normalize_column_name(person_column or ""))
    ):
        raise FaceveilError(
            f"No identity in {source} is among the subjects in '{samples.subject_column}', which are named "
            f"{format_truncated_list(sorted(set(samples.identity) - {''}), 3)}. "
            f"If another column is the key, name it with --join-on {samples.subject_column}=LABEL_COLUMN. "
            f"Its columns are: {format_truncated_list(list(table), 12)}."
        )
    if not all(joins[0].agrees_with(other) for other in joins[1:]):
        raise FaceveilError(
            f"{source} can be joined on several columns, which assign different labels. Select one (`join_on`): "
            f"{' or '.join(join.cli_option for join in joins)}."
        )
    return joins[0]


def apply_join(join: Join, samples: SampleKeys, table: Columns, source: str) -> LabelTable:
    """Return the labels of `samples`. Unless the key is the subject, the result has one row a sample."""
    if join.column == samples.subject_column:
        return build_subject_table(table, join.label_keys, samples.identity, samples.paths)
    return align_rows(join, samples.identity, table, source)


def align_rows(join: Join, identity: Sequence[str], table: Columns, source: str) -> LabelTable:
    """Return a table with one row for each sample, which is empty where `join` matches no label row."""
    index_by_key: dict[str, int] = {}
    for index, key in enumerate(join.label_keys):
        first_index = index_by_key.setdefault(key, index)
        if key and first_index != index and any(cells[first_index] != cells[index] for cells in table.values()):
            raise FaceveilError(f"{source} has different rows whose '{join.label_column}' is '{key}'. Keep one.")
    columns = {name: [cells[index_by_key[key]] if key else "" for key in join.keys] for name, cells in table.items()}
    subjects = [subject if key else "" for subject, key in zip(identity, join.keys, strict=True)]
    return LabelTable(subjects, columns, [index if key else None for index, key in enumerate(join.keys)])


def _find_subject_joins(samples: SampleKeys, subject: str, table: Columns, person_column: str) -> list[Join]:
    """Return the plausible joins for samples that name their subjects, those on the subject column first."""
    names = dict.fromkeys(
        [name for name in (subject, person_column) if name in table] + find_subject_column_candidates(table)
    )
    if subject in table and not _has_repeats(samples.identity):
        # Both files name a key of the samples, so a repeating label column groups them, and is no key.
        names = {name: None for name in names if name == subject or not _has_repeats(table[name])}
    join_by_name = {name: _build_key_join(samples, table, subject, name) for name in names}
    matching_joins = {name: join for name, join in join_by_name.items() if any(join.label_keys)}
    if person_column in matching_joins:
        return [matching_joins[person_column]]
    if subject in matching_joins and is_subject_column(subject):
        subject_columns = {name: cells for name, cells in table.items() if is_subject_column(name)}
        return [matching_joins[subject], *_find_row_joins(samples, subject_columns)]
    row_joins = _find_row_joins(samples, table)
    joins = [
        join
        for name, join in matching_joins.items()
        if subject not in matching_joins or name == subject or is_subject_column(name)
    ]
    # A serial number does not replace a subject column that matches text, nor one that should match and does not.
    if any(not join.is_numeric and is_subject_column(join.label_column) for join in joins):
        return [join for join in joins + row_joins if not join.is_numeric]
    joins += row_joins
    unmatched = [name for name in join_by_name if name not in matching_joins and is_subject_column(name)]
    if subject not in matching_joins and any(name == subject or _are_integers(table[name]) for name in unmatched):
        joins = [join for join in joins if not join.is_numeric]
    # One photo can show several subjects, so its path does not contradict a subject column.
    return (
        joins
        if any(is_subject_column(join.label_column) for join in joins)
        else joins + _find_path_joins(samples, table)
    )


def _find_row_joins(samples: SampleKeys, table: Columns) -> list[Join]:
    """Return the joins on keys that both sides name, and that identify a row of `table`."""
    names = [
        name
        for name in find_subject_column_candidates(samples.columns)
        if name in table and not _has_repeats(table[name])
    ]
    return [join for name in names if any((join := _build_key_join(samples, table, name, name)).keys)]


def _find_path_joins(samples: SampleKeys, table: Columns) -> list[Join]:
    if not (row_indices := match_rows_by_path(table, samples.paths)):
        return []
    keys = ["" if row_index is None else str(row_index) for row_index in row_indices]
    matched = set(row_indices)
    return [
        Join(
            PATH_KEY,
            PATH_KEY,
            keys,
            [str(row_index) * (row_index in matched) for row_index in range(_count_rows(table))],
        )
    ]


def _build_key_join(samples: SampleKeys, table: Columns, column: str, label_column: str) -> Join:
    keys = samples.get_values(column)
    known_keys = {*keys, *(samples.other_subjects if column == samples.subject_column else ())} - {""}
    label_keys = match_identities(known_keys, parse_identities(table[label_column]).tolist())
    matched = set(label_keys)
    return Join(column, label_column, [key if key in matched else "" for key in keys], label_keys)


def _build_order_join(samples: SampleKeys, table: Columns, source: str) -> Join:
    if (row_count := _count_rows(table)) != len(samples.identity):
        raise FaceveilError(
            f"{source} is joined by row order, so it needs one row for each template. "
            f"It has {row_count:,} rows for {len(samples.identity):,} templates."
        )
    keys = list(map(str, range(row_count)))
    return Join(ROW_ORDER, ROW_ORDER, keys, keys)


def _build_stated_join(samples: SampleKeys, table: Columns, source: str, column: str, label_column: str) -> Join:
    if column == ROW_ORDER:
        return _build_order_join(samples, table, source)
    if label_column not in table and label_column != PATH_KEY:
        raise FaceveilError(
            f"--join-on names '{label_column}', but {source} has: {format_truncated_list(list(table), 12)}."
        )
    if column == samples.subject_column or column in samples.columns:
        joins = [_build_key_join(samples, table, column, label_column)] if label_column in table else []
    elif column in PATH_COLUMNS and samples.paths:
        joins = _find_path_joins(samples, {PATH_KEY: table[label_column]} if label_column in table else table)
    else:
        names = filter(None, [samples.subject_column, *samples.columns, *samples.unread, "row-order"])
        raise FaceveilError(
            f"--join-on names '{column}', but the samples have: {format_truncated_list(list(names), 12)}."
        )
    if not joins or not any(joins[0].keys):
        raise FaceveilError(f"No value of '{label_column}' in {source} matches a value of '{column}'.")
    return joins[0]


def _check_row_order(samples: SampleKeys, table: Columns, source: str) -> None:
    """Raise FaceveilError if a column of both sides contradicts a join by row order, or could replace it."""
    row_order_hint = "or --join-on row-order if the rows are in the same order"
    if samples.paths and find_path_column(table):
        raise FaceveilError(f"No path in {source} matches a template's path. Correct the paths, {row_order_hint}.")
    for name in table:
        if name in (*GENDER_COLUMNS, *PATH_COLUMNS) or name not in (*samples.columns, *samples.unread):
            continue
        if name not in samples.columns or _normalize_keys(samples.columns[name]) != _normalize_keys(table[name]):
            raise FaceveilError(
                f"The templates and {source} both have the column '{name}', but no key that joins them. "
                f"Use --join-on {name} if it identifies a label row, {row_order_hint}."
            )
    for name in find_subject_column_candidates(samples.columns):
        keys = _normalize_keys(samples.columns[name])
        for label_name in find_subject_column_candidates(table):
            if keys != (label_keys := _normalize_keys(table[label_name])) and sorted(keys) == sorted(label_keys):
                raise FaceveilError(
                    f"The column '{label_name}' of {source} has the values of the templates' '{name}' in another "
                    f"order. Use --join-on {name}={label_name}, {row_order_hint}."
                )


def _normalize_keys(cells: Cells) -> list[str]:
    return list(map(normalize_identifier, parse_identities(cells).tolist()))


def _has_repeats(cells: Sequence[str]) -> bool:
    keys = list(filter(None, parse_identities(cells).tolist()))
    return len(set(keys)) < len(keys)


def _are_integers(cells: Sequence[str]) -> bool:
    """Return whether most values are integers. A stray cell, such as a spreadsheet's `Total`, does not count."""
    keys = set(filter(None, cells))
    return 2 * sum(normalize_identifier(key.removeprefix("-")).isdecimal() for key in keys) > len(keys)


def _count_rows(table: Columns) -> int:
    return len(next(iter(table.values())))
