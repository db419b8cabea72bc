"""Combine label files into a gender for each subject and other attributes for each sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, field_validator

from faceveil.core.attributes import GENDER, GROUP, IDENTITY, Attribute, normalize_column_name
from faceveil.core.errors import FaceveilError, format_truncated_list, log
from faceveil.core.records import Settings
from faceveil.io.cells import GENDER_COLUMNS, PATH_COLUMNS, VECTOR_TYPES, Cells, find_column, parse_classes
from faceveil.io.column_roles import find_subject_column_candidates
from faceveil.io.genders import UNKNOWN_GENDER, parse_gender_codes, resolve_subject_genders
from faceveil.io.joins import SampleKeys, apply_join, parse_join_on, select_join
from faceveil.io.label_table import (
    LFW_LABEL_FILES,
    NOTRE_DAME_LABEL_FILES,
    RACE,
    VGGFACE2_LABEL_FILE,
    Columns,
    LabelTable,
    match_identities,
    read_label_table,
    read_photo_list,
    read_vggface2,
)
from faceveil.io.text_tables import SPREADSHEET_SUFFIXES

LABEL_FILES = (
    *(f"labels{suffix}" for suffix in SPREADSHEET_SUFFIXES),
    VGGFACE2_LABEL_FILE,
    *LFW_LABEL_FILES,
    *NOTRE_DAME_LABEL_FILES,
)
PAIR_FILES = ("pairs.txt", "pairs.csv")
# A subject and a gender value.
GenderRow = tuple[str, ...]
# The maximum number of column names in an error message.
MAX_LISTED_COLUMN_COUNT = 20


class LabelOptions(Settings):
    """Options that select the columns, the join key and the samples of a dataset or a file of templates."""

    # The column that identifies the subject, if that is ambiguous.
    person_column: str | None = None
    # The key on which label tables are joined: `COLUMN`, or `COLUMN=LABEL_COLUMN` if the names differ.
    join_on: str | None = None
    # The element type of vectors that are stored as raw bytes: one of VECTOR_TYPES.
    vector_type: str | None = None
    # The columns to read beside gender, such as age.
    attributes: list[str] = []
    # The column, such as race, by which accuracy is broken down.
    group: str | None = None
    gender_codes: str | None = None
    # True if the photos are face crops already.
    aligned: bool = False
    # The number of subjects to select of each gender, and of samples to select of each subject.
    people_each: int | None = Field(default=None, ge=1)
    photos_each: int | None = Field(default=None, ge=1)

    @field_validator("vector_type")
    @classmethod
    def _check_vector_type(cls, value: str | None) -> str | None:
        if value not in (None, *VECTOR_TYPES):
            raise FaceveilError(f"--vector-type (`vector_type`) is '{value}'. Use one of {', '.join(VECTOR_TYPES)}.")
        return value

    @property
    def gender_by_code(self) -> dict[str, str]:
        """The gender of each code in `gender_codes`."""
        return parse_gender_codes(self.gender_codes)

    @property
    def requested_attributes(self) -> list[str]:
        """The normalised names of the requested attributes, including `group`."""
        return list(dict.fromkeys(normalize_column_name(name) for name in (*self.attributes, self.group) if name))


@dataclass(frozen=True)
class Labels:
    """The labels of a dataset. `gender` maps each subject to a gender class."""

    gender: dict[str, str]
    conflicts: list[str]  # Subjects with more than one gender. Their gender is unknown.
    # One value for each sample. Gender is included if it is known for any subject.
    attributes: dict[str, Attribute]
    # The names of the columns that are present and were not read.
    unread: tuple[str, ...]


def find_label_files(sources: Sequence[Path]) -> tuple[list[Path], Path | None]:
    """Return the label files and the pairs file, or None, among `sources`, which are files or directories."""
    files: list[Path] = []
    for source in sources:
        if not source.is_dir():
            files.append(source)
        elif label_files := list_label_files(source):
            files += label_files
        else:
            raise FaceveilError(f"{source} contains none of {', '.join(LABEL_FILES)}. Name the label file itself.")
    pair_files = [file for name in PAIR_FILES for file in files if file.name.lower() == name]
    return [file for file in files if file not in pair_files], next(iter(pair_files), None)


def list_label_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that have the conventional name of a label file or a pairs file."""
    return sorted(file for file in directory.iterdir() if file.name.lower() in (*LABEL_FILES, *PAIR_FILES))


def list_label_inputs(sources: Sequence[Path]) -> list[Path]:
    """Return `sources`, and every file that is read from the directories among them."""
    return [*sources, *(file for source in sources if source.is_dir() for file in list_label_files(source))]


def read_label_tables(
    files: Sequence[Path], identity: Sequence[str], paths: Sequence[str], label_options: LabelOptions
) -> list[LabelTable]:
    """Return the label files, joined to the samples that have the subjects `identity` and the `paths`."""
    return join_label_files(files, SampleKeys(identity, paths), label_options)


def join_label_files(files: Sequence[Path], samples: SampleKeys, label_options: LabelOptions) -> list[LabelTable]:
    """Return the label files, joined to `samples`. Each table must match a sample, and so must one of the lists."""
    subjects = {*samples.identity, *samples.other_subjects} - {""}
    tables = [
        _join_table(file, samples, label_options) if is_label_table(file) else _read_label_list(file, subjects)
        for file in files
    ]
    if files and not any(any(table.subjects) for table in tables):
        raise FaceveilError(
            f"No identity in {format_truncated_list([str(file) for file in files])} is among the subjects, "
            f"which are named {format_truncated_list(sorted(subjects), 3)}."
        )
    return tables


def load_label_table(file: Path, label_options: LabelOptions) -> Columns:
    """Return the columns of a label table, whose header can contain the key columns that `label_options` names."""
    return read_label_table(file, label_options.person_column, parse_join_on(label_options.join_on)[1])


def join_labels(
    tables: Sequence[LabelTable],
    identity: Sequence[str],
    label_options: LabelOptions,
    genders: Sequence[GenderRow] = (),
    *,
    dataset_attributes: Mapping[str, Cells] | None = None,
    unread: Sequence[str] = (),
    optional: bool = False,
) -> Labels:
    """Merge label tables with the labels that the dataset or the file of templates contains.

    Args:
        tables: The joined label tables. They add to the dataset's labels, and override those of the same name.
        identity: The subject of each sample.
        label_options: The requested attributes and the gender coding.
        genders: The dataset's (subject, gender) rows.
        dataset_attributes: The dataset's attributes, with one value for each sample.
        unread: The names of the dataset's columns that were not loaded.
        optional: Whether a requested attribute may be absent.

    Raises:
        FaceveilError: If `person_column` or a required attribute is in no table.
    """
    gender_by_subject, conflicts = _resolve_genders(tables, genders, set(identity) - {""}, label_options)
    attributes = {name: parse_classes(values) for name, values in (dataset_attributes or {}).items() if name != GENDER}
    for name in label_options.requested_attributes:
        value_lists = [
            table.get_sample_values(name, identity) for table in tables if name in table.columns and name != GENDER
        ]
        if value_lists:
            attributes[name] = parse_classes(
                [next(filter(None, values), "") for values in zip(*value_lists, strict=True)]
            )
    if gender_by_subject:
        attributes[GENDER] = Attribute.of([gender_by_subject.get(name, UNKNOWN_GENDER) for name in identity])
    attributes = {name: values for name, values in attributes.items() if values.classes}
    available_names = dict.fromkeys([*attributes, *unread, *(name for table in tables for name in table.columns)])
    if label_options.person_column and normalize_column_name(label_options.person_column) not in (
        IDENTITY,
        *available_names,
    ):
        raise FaceveilError(
            f"There is no column named '{label_options.person_column}'. {_describe_columns(list(available_names))}"
        )
    if not optional and (missing := [name for name in label_options.requested_attributes if name not in attributes]):
        raise _create_missing_attribute_error(missing[0], list(available_names), label_options)
    if label_options.group:
        group = attributes.get(normalize_column_name(label_options.group))
        attributes = {name: values for name, values in attributes.items() if name != GROUP}
        attributes |= {} if group is None else {GROUP: group}
    used_names = {
        *attributes,
        *GENDER_COLUMNS,
        *PATH_COLUMNS,
        *find_subject_column_candidates(available_names, label_options.person_column),
    }
    return Labels(
        gender_by_subject, conflicts, attributes, tuple(name for name in available_names if name not in used_names)
    )


def _resolve_genders(
    tables: Sequence[LabelTable], dataset_genders: Sequence[GenderRow], subjects: set[str], label_options: LabelOptions
) -> tuple[dict[str, str], list[str]]:
    rows = [
        row
        for table in tables
        if (name := find_column(table.columns, GENDER_COLUMNS))
        for row in zip(table.subjects, table.columns[name], strict=True)
        if row[0]
    ] or dataset_genders
    gender_by_subject, conflicts = resolve_subject_genders(
        [row[0] for row in rows], [row[1] for row in rows], label_options.gender_by_code
    )
    if any(row[1] for row in rows) and (unlabelled := sorted(subjects - gender_by_subject.keys() - set(conflicts))):
        log.warning(
            f"{len(unlabelled):,} of {len(subjects):,} subjects have no gender label: "
            f"{format_truncated_list(unlabelled)}."
        )
    return gender_by_subject, conflicts


def _create_missing_attribute_error(
    name: str, available_names: list[str], label_options: LabelOptions
) -> FaceveilError:
    hint = "Give --labels with such a column."
    if GROUP in available_names and label_options.group and name == normalize_column_name(label_options.group):
        hint += f" The column '{GROUP}' does not record what it holds: if that is {name}, use `--group {GROUP}`."
    other_names = [other for other in available_names if other != name]
    return FaceveilError(
        f"No column named '{name}' has values for these subjects. {_describe_columns(other_names)} {hint}"
    )


def _describe_columns(names: list[str]) -> str:
    return (
        f"The columns are: {format_truncated_list(names, MAX_LISTED_COLUMN_COUNT)}."
        if names
        else "There are no other columns."
    )


def is_label_table(file: Path) -> bool:
    """Return whether `file` is a general label table, and not in a dataset-specific format."""
    return read_photo_list(file) is None and not (file.name.lower() == VGGFACE2_LABEL_FILE and read_vggface2(file))


def _join_table(file: Path, samples: SampleKeys, label_options: LabelOptions) -> LabelTable:
    table = load_label_table(file, label_options)
    join = select_join(samples, table, str(file), label_options.join_on, label_options.person_column)
    return apply_join(join, samples, table, str(file))


def _read_label_list(file: Path, subjects: set[str]) -> LabelTable:
    if (photos := read_photo_list(file)) is not None:
        names = [photo.subject if photo.subject in subjects else photo.directory or photo.subject for photo in photos]
        cells = {GENDER: [photo.gender for photo in photos]}
        cells |= {RACE: [photo.race for photo in photos]} if any(photo.race for photo in photos) else {}
        return LabelTable(match_identities(subjects, names), cells)
    rows = read_vggface2(file)
    return LabelTable(
        match_identities(subjects, [row.identity for row in rows]), {GENDER: [row.gender for row in rows]}
    )
