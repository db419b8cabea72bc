"""Read label tables and the label files of LFW, Notre Dame and VGGFace2, and match their rows to samples."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from faceveil.core.attributes import Attribute
from faceveil.core.errors import FaceveilError, format_truncated_list, log
from faceveil.io.cells import (
    GENDER_COLUMNS,
    PATH_COLUMNS,
    Cells,
    find_column,
    normalize_identifier,
    normalize_unicode,
    parse_classes,
)
from faceveil.io.column_roles import find_subject_column_candidates, has_file_names
from faceveil.io.genders import FEMALE, MALE
from faceveil.io.text_tables import read_spreadsheet, read_text

Columns = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class LabelTable:
    """Label columns whose rows are matched to the subjects of a dataset."""

    # The subject of each row as the dataset spells it. It is empty if the dataset has no such subject.
    subjects: list[str]
    columns: Columns
    # For each sample, the index of the row that describes that sample, or None.
    row_indices: Sequence[int | None] = ()

    def get_sample_values(self, name: str, identity: Sequence[str]) -> list[str]:
        """Return the column `name` for each sample: the value in its row, or else its subject's unanimous value.

        `identity` is the subject of each sample. An unknown value is empty.
        """
        cells = parse_classes(self.columns[name]).text().tolist()
        values_by_subject = defaultdict(set)
        for subject, value in zip(self.subjects, cells, strict=True):
            if subject and value:
                values_by_subject[subject].add(value)
        value_by_subject = {subject: min(values) for subject, values in values_by_subject.items() if len(values) == 1}
        sample_rows = list(zip(identity, self.row_indices or [None] * len(identity), strict=True))
        if ambiguous_subjects := sorted(
            {subject for subject, row_index in sample_rows if row_index is None and len(values_by_subject[subject]) > 1}
        ):
            log.warning(
                f"{len(ambiguous_subjects):,} subjects have several values of '{name}', and no 'path' column "
                f"assigns them to samples. Their value is unknown: {format_truncated_list(ambiguous_subjects)}."
            )
        return [
            value_by_subject.get(subject, "") if row_index is None else cells[row_index]
            for subject, row_index in sample_rows
        ]


def read_label_table(file: Path, person_column: str | None, join_column: str = "") -> Columns:
    """Return the columns of a CSV or Excel label table by normalised name.

    The header must contain a subject column, a path column, `person_column` or `join_column`.
    """

    def has_key_column(header: list[str]) -> bool:
        return bool(
            find_subject_column_candidates(header, person_column)
            or find_column(header, (*PATH_COLUMNS, *filter(None, [join_column])))
        )

    # A title can contain a word such as `name`, so a row that also names a gender column has priority.
    table = read_spreadsheet(
        file, lambda header: has_key_column(header) and find_column(header, GENDER_COLUMNS) is not None, has_key_column
    )
    if table is None:
        raise FaceveilError(
            f"{file} has no header row with an 'identity' column. If it has another name, give it with --person-column."
        )
    return table.columns


def build_subject_table(
    columns: Columns, label_subjects: list[str], identity: Sequence[str], paths: Sequence[str]
) -> LabelTable:
    """Return `columns` joined on the subject.

    Args:
        columns: The label columns.
        label_subjects: The subject of each label row.
        identity: The subject of each sample.
        paths: The path of each sample, or an empty sequence.
    """
    if row_indices := match_rows_by_path(columns, paths):
        # One photo can show two subjects, each with a row.
        row_indices = [
            index if index is not None and label_subjects[index] == sample_subject else None
            for index, sample_subject in zip(row_indices, identity, strict=True)
        ]
    return LabelTable(label_subjects, columns, row_indices or _match_rows_by_order(label_subjects, identity))


def _match_rows_by_order(label_subjects: list[str], identity: Sequence[str]) -> list[int | None]:
    """Return each sample's row index if the rows follow the sample order, or else an empty list.

    Unmatched rows, such as misspelt names and totals, are ignored.
    """
    if len(label_subjects) == len(identity) and all(
        name in ("", subject) for name, subject in zip(label_subjects, identity, strict=True)
    ):
        return [row_index if name else None for row_index, name in enumerate(label_subjects)]
    labelled_subjects = set(label_subjects) - {""}
    if [name for name in label_subjects if name] != [subject for subject in identity if subject in labelled_subjects]:
        return []
    row_indices = (row_index for row_index, name in enumerate(label_subjects) if name)
    return [next(row_indices) if subject in labelled_subjects else None for subject in identity]


def match_rows_by_path(columns: Columns, paths: Sequence[str]) -> list[int | None]:
    """Return the index of the row that names each of `paths`, or None. The list is empty if no path matches."""
    if not paths or (name := find_path_column(columns)) is None:
        return []
    label_paths = list(map(normalize_path, columns[name]))
    sample_path_by_suffix, label_path_by_suffix = index_path_suffixes(paths), index_path_suffixes(label_paths)
    # Either side may have the longer paths.
    index_by_path = {sample_path_by_suffix.get(path, path): row_index for row_index, path in enumerate(label_paths)}
    row_indices = [
        index_by_path.get(path, index_by_path.get(label_path_by_suffix.get(normalize_path(path), ""))) for path in paths
    ]
    return row_indices if any(row_index is not None for row_index in row_indices) else []


def find_path_column(columns: Mapping[str, Cells]) -> str | None:
    """Return the name of a path column, or else of a key column that holds file names, or None."""
    keys = (name for name in find_subject_column_candidates(columns) if has_file_names(Attribute.of(columns[name])))
    return find_column(columns, PATH_COLUMNS) or next(keys, None)


def index_path_suffixes(paths: Iterable[str]) -> dict[str, str]:
    """Map each normalised path suffix that is unique among `paths`, such as `b/c.jpg` of `a/b/c.jpg`, to its path."""
    suffixes = [
        ("/".join(parts[start:]), path)
        for path in paths
        for parts in [normalize_path(path).split("/")]
        for start in range(len(parts))
    ]
    counts = Counter(suffix for suffix, _ in suffixes)
    return {suffix: path for suffix, path in suffixes if counts[suffix] == 1}


def to_posix_path(path: str) -> str:
    """Return `path` with forward slashes and without redundant components."""
    return str(PurePosixPath(path.replace("\\", "/")))


def normalize_path(path: str) -> str:
    """Return a comparison key for `path` that ignores case, the Unicode form and the kind of slash."""
    return normalize_unicode(to_posix_path(path)).casefold()


def match_identities(subjects: Collection[str], names: Iterable[str]) -> list[str]:
    """Return the subject that each of `names` matches, exactly or once normalised. It is empty unless unique."""
    key_counts = Counter(map(normalize_identifier, subjects))
    subject_by_key = {key: subject for subject in subjects if key_counts[key := normalize_identifier(subject)] == 1}
    return [name if name in subjects else subject_by_key.get(normalize_identifier(name), "") for name in names]


LFW_LABEL_FILES = ("female_names.txt", "male_names.txt")
NOTRE_DAME_LABEL_FILES = ("c_f.txt", "c_m.txt")
VGGFACE2_LABEL_FILE = "identity_meta.csv"
RACE = "race"
# The subject, the gender, the race, the year of birth and the date, and then the photo.
NOTRE_DAME_NAME_PATTERN = re.compile(r"(?i)nd1S(\d{5})_(female|male)_(.+?)_\d{4}_.*?(\1d\d+)\.\w+(?:_\4\.\w+)?")


@dataclass(frozen=True)
class VggFace2Subject:
    """A row of VGGFace2's label file."""

    identity: str
    name: str
    gender: str
    sample_count: int
    is_training_subject: bool


@dataclass(frozen=True)
class ListedPhoto:
    """A line of a list of photos."""

    # The file name without its directory and suffix.
    photo: str
    directory: str
    gender: str
    race: str = ""

    @property
    def subject(self) -> str:
        """The subject. LFW and Notre Dame name a photo by its subject and a number."""
        return re.sub(r"(_\d{4}|(?<=^\d{5})d\d+)$", "", self.photo)


def read_photo_list(file: Path) -> list[ListedPhoto] | None:
    """Return the lines of a list of photos, or None if `file` is not such a list.

    The gender comes from the file name, as in `female_names.txt`, or from each line, as in Notre Dame's lists.
    """
    if file.suffix.lower() != ".txt":
        return None
    paths = [PureWindowsPath(line.strip()) for line in read_text(file).splitlines() if line.strip()]
    if matches := [match for path in paths if (match := NOTRE_DAME_NAME_PATTERN.fullmatch(path.name))]:
        if invalid_path := next((path for path in paths if not NOTRE_DAME_NAME_PATTERN.fullmatch(path.name)), None):
            raise FaceveilError(
                f"{file} lists Notre Dame's photos, and '{invalid_path}' does not follow their naming scheme."
            )
        return [ListedPhoto(match[4], "", match[2], match[3]) for match in matches]
    words = set(re.findall("[a-z]+", file.stem.lower()))
    genders = [gender for gender in (FEMALE, MALE) if words & {gender, f"{gender}s"}]
    if len(genders) != 1:
        return None
    return [ListedPhoto(re.sub(r"(?i)\.(jpe?g|png)$", "", path.name), path.parent.name, genders[0]) for path in paths]


def read_vggface2(file: Path) -> list[VggFace2Subject]:
    """Return the subjects in VGGFace2's label file.

    Some copies have no header or have rows shifted by one column, so each row is matched from both ends.
    """
    subjects = []
    for line in read_text(file).splitlines():
        if match := re.fullmatch(r"\W*(n\d{6})\W(.*?)(?:\W(\d+)\W+([01]))?\W+([a-z]+)\W*", line.lower()[:999]):
            subjects.append(VggFace2Subject(match[1], match[2], match[5], int(match[3] or 0), match[4] == "1"))
    return subjects
