"""Readers for the public datasets that are recognised by their file names.

FairFace and UTKFace have no identities, so each of their photos is a separate subject.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from faceveil.core.attributes import normalize_column_name
from faceveil.core.errors import FaceveilError, format_truncated_list, log
from faceveil.datasets.listing import PhotoListing
from faceveil.datasets.pairs import sample_age_gap_pairs
from faceveil.io.cells import PATH_COLUMNS
from faceveil.io.genders import FEMALE, MALE, resolve_genders_by_majority
from faceveil.io.label_table import NOTRE_DAME_NAME_PATTERN, RACE, ListedPhoto, read_photo_list
from faceveil.io.labels import LabelOptions
from faceveil.io.text_tables import SPREADSHEET_SUFFIXES, Spreadsheet, read_spreadsheet, read_text

AGEDB_AGE_GAP_YEARS = 30
# The download has each photo up to this many times: whole, and cropped in two formats.
MAX_CELEBA_COPY_COUNT = 3
CELEBA_IDENTITIES = "identity_celeba.txt"
# The second is Kaggle's copy.
CELEBA_ATTRIBUTES = ("list_attr_celeba.txt", "list_attr_celeba.csv")
AGE, ETHNICITY = "age", "ethnicity"
# They are published as train_labels.csv or fairface_label_train.csv, and likewise for val.
FAIRFACE_FILES = "*label*.csv"
FAIRFACE_COLUMNS = {"file", AGE, "gender", RACE, "service_test"}
# Age, gender, race and timestamp. A few published names lack a field, or have a space before the suffix.
UTKFACE_NAME = re.compile(r"(?i)(\d{1,3})_(\d?)_(?:(\d?)_)?(\d{14,}) ?\.?jpe?g(?:\.chip\.jpg)?")
UTKFACE_GENDERS = {"0": MALE, "1": FEMALE}
UTKFACE_RACES = {"0": "White", "1": "Black", "2": "Asian", "3": "Indian", "4": "Others"}


def read_agedb(
    root: Path, photos: list[str], files: Sequence[Path], label_options: LabelOptions
) -> PhotoListing | None:
    """List AgeDB's photos with the labels in their names, or return None for another dataset."""
    if not (matches := _match_file_names(photos, r"(?i)\d+_(.+)_(\d+)_([mf])\.jpe?g")):
        return None
    identity = [match[1].strip() for match in matches.values()]
    ages = np.array([int(match[2]) for match in matches.values()])
    genders = [(name, match[3]) for name, match in zip(identity, matches.values(), strict=True)]
    pairs = sample_age_gap_pairs(np.array(identity), ages, AGEDB_AGE_GAP_YEARS)
    return PhotoListing(list(matches), identity, genders, pairs=pairs, attributes={"age": list(map(str, ages))})


def read_colorferet(
    root: Path, photos: list[str], files: Sequence[Path], label_options: LabelOptions
) -> PhotoListing | None:
    """List ColorFERET's photos with their ground-truth labels, or return None for another dataset."""
    ground_truth_directories = (
        sorted(root.glob("**/ground_truths/name_value")) if any(".ppm" in path for path in photos) else []
    )
    if not ground_truth_directories:
        return None
    copies = defaultdict(list)
    for path in photos:
        if match := re.fullmatch(r"(\d{5}_\d{6}_\w+)\.ppm(\.bz2)?", PurePosixPath(path).name):
            copies[match[1]].append(path)
    # The downscaled copies of a photo are in sibling directories of `images`.
    paths = [
        max(duplicates, key=lambda path: ("images" in path.split("/"), (root / path).stat().st_size))
        for duplicates in copies.values()
    ]
    genders, race = [], {}
    for file in (file for directory in ground_truth_directories for file in directory.glob("*/?????.txt")):
        values = dict(re.findall(r"(?m)^(\w+)=(.*)$", read_text(file)))
        genders.append((file.stem, values.get("gender", "")))
        race[file.stem] = values.get("race", "")
    identity = [name[:5] for name in copies]
    return PhotoListing(paths, identity, genders, attributes={RACE: [race.get(name, "") for name in identity]})


def read_notre_dame(
    root: Path, photos: list[str], files: Sequence[Path], label_options: LabelOptions
) -> PhotoListing | None:
    """List the Notre Dame photos, restricted to any published lists, or return None for another dataset."""
    # A photo has its original name, or the long one by which Albiero et al. list it.
    if not (matches := _match_file_names(photos, rf"{NOTRE_DAME_NAME_PATTERN.pattern}|(?P<photo>\d{{5}}d\d+)\.\w+")):
        return None
    entries = {
        path: ListedPhoto(match["photo"] or match[4], "", match[2] or "", match[3] or "")
        for path, match in matches.items()
    }
    sources = files or sorted([*root.glob("*.txt"), *root.glob("nd_subset/*.txt")])
    if listed := {line.photo: line for file in sources for line in read_photo_list(file) or ()}:
        # The lists also select a subset of the photos.
        entries = {path: listed[line.photo] for path, line in entries.items() if line.photo in listed}
    genders = [(line.subject, line.gender) for line in entries.values()]
    return PhotoListing(
        list(entries),
        [row[0] for row in genders],
        genders,
        attributes={RACE: [entry.race for entry in entries.values()]},
    )


def read_celeba(
    root: Path, photos: list[str], files: Sequence[Path], label_options: LabelOptions
) -> PhotoListing | None:
    """List CelebA's photos with their identities and attributes, or return None for another dataset."""
    files_by_name = {file.name.lower(): file for file in (*root.iterdir(), *root.glob("Anno/*.txt"), *files)}
    table = next((files_by_name[name] for name in CELEBA_ATTRIBUTES if name in files_by_name), None)
    if CELEBA_IDENTITIES not in files_by_name:
        if table and len({path.rpartition("/")[0] for path in photos}) <= MAX_CELEBA_COPY_COUNT:
            raise FaceveilError(
                f"{table} has no identities. Put identity_CelebA.txt beside it: CelebA's authors "
                "publish that file, and Kaggle's copy lacks it."
            )
        return None
    identity_by_stem = {
        Path(row[0]).stem: row[1] for row in _read_tokenized_lines(files_by_name[CELEBA_IDENTITIES]) if len(row) == 2
    }
    paths = {stem: path for path in reversed(photos) if (stem := PurePosixPath(path).stem) in identity_by_stem}
    listing = PhotoListing(list(paths.values()), [identity_by_stem[stem] for stem in paths])
    if table is None:
        return listing
    header, rows = _read_celeba_attributes(table, identity_by_stem)
    column_index = header.index("male")
    gender = resolve_genders_by_majority(
        [identity_by_stem[stem] for stem in rows], [row[column_index] == "-1" for row in rows.values()]
    )
    requested_columns = {name: header.index(name) for name in label_options.requested_attributes if name in header}
    class_by_code = {"1": "yes", "-1": "no"}
    attributes = {
        name: [class_by_code.get(rows[stem][column_index], "") if stem in rows else "" for stem in paths]
        for name, column_index in requested_columns.items()
    }
    unread_columns = [name for name in header if name != "male"]
    return replace(listing, genders=list(gender.items()), attributes=dict(attributes), unread=unread_columns)


def _read_celeba_attributes(file: Path, photos: Collection[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the attribute names, and each photo's values by file stem."""
    if file.suffix.lower() == ".csv":
        table = read_spreadsheet(file, lambda row: "male" in row)
        rows = [table.first_row, *table.rows] if table else []
    else:
        rows = _read_tokenized_lines(file)
    if (
        header := next((names for row in rows[:3] if "male" in (names := list(map(normalize_column_name, row)))), None)
    ) is None:
        raise FaceveilError(f"{file} has no 'Male' column.")
    # The original's header does not name the column of files.
    path_index = next((index for index, name in enumerate(header) if name in (*PATH_COLUMNS, "image_id", "")), None)
    names = [name for index, name in enumerate(header) if index != path_index]
    values = {Path(row.pop(path_index or 0)).stem: row for row in rows if len(row) > max(1, path_index or 0)}
    values = {stem: row for stem, row in values.items() if stem in photos}
    if invalid_stem := next((stem for stem, row in values.items() if len(row) != len(names)), None):
        raise FaceveilError(f"{file}: {invalid_stem} does not have one value for each attribute.")
    if invalid_stem := next(
        (stem for stem, row in values.items() if row[names.index("male")] not in ("1", "-1")), None
    ):
        raise FaceveilError(f"{file}: 'Male' must be 1 or -1, and is not for {invalid_stem}.")
    return names, values


def find_fairface_tables(files: Sequence[Path]) -> dict[Path, Spreadsheet]:
    """Return the tables of those `files` that have FairFace's columns."""
    return {
        file: table
        for file in files
        if file.suffix.lower() in SPREADSHEET_SUFFIXES and (table := read_spreadsheet(file, _is_fairface_header))
    }


def _is_fairface_header(header: list[str]) -> bool:
    return set(header) - {""} == FAIRFACE_COLUMNS


def read_fairface(
    root: Path, photos: list[str], label_tables: dict[Path, Spreadsheet], label_options: LabelOptions
) -> PhotoListing:
    """List the `photos` that have a row in `label_tables`. The identity of `train/1.jpg` is `train_1`."""
    rows = {
        _get_fairface_identity(cells[table.header.index("file")]): dict(zip(table.header, cells, strict=False))
        for table in label_tables.values()
        for cells in table.rows
    }
    # The download has each photo twice, with two margins. The first in sorted order counts.
    root_name = root.resolve().name
    paths = {_get_fairface_identity(f"{root_name}/{path}"): path for path in reversed(photos)}
    identity = sorted(paths.keys() & rows.keys())
    sources = format_truncated_list(list(map(str, label_tables)))
    if not identity:
        raise FaceveilError(f"{root} has none of the photos in {sources}. Keep FairFace's directories train and val.")
    if unlisted_paths := sorted(paths[name] for name in paths.keys() - rows.keys()):
        log.warning(
            f"Skipped {len(unlisted_paths):,} photos that have no row in {sources}: "
            f"{format_truncated_list(unlisted_paths)}."
        )
    ages, genders, races = ([rows[name][column] for name in identity] for column in (AGE, "gender", RACE))
    return _build_listing([paths[name] for name in identity], identity, genders, ages, races, label_options)


def _get_fairface_identity(path: str) -> str:
    parsed = PurePosixPath(path.replace("\\", "/"))
    return f"{parsed.parent.name}_{parsed.stem}"


def read_utkface(
    root: Path, photos: list[str], files: Sequence[Path], label_options: LabelOptions
) -> PhotoListing | None:
    """List UTKFace's photos with the labels in their names, or return None unless most `photos` are named so."""
    matches = {path: match for path in photos if (match := UTKFACE_NAME.fullmatch(path.rpartition("/")[2]))}
    if 2 * len(matches) <= len(photos):
        return None
    # Kaggle's copy has a photo in up to four directories. The first in sorted order counts.
    paths = {"_".join(match.groups("")): path for path, match in reversed(matches.items())}
    if skipped := sorted(set(photos) - set(paths.values())):
        log.warning(
            f"Skipped {len(skipped):,} photos that are duplicates or not UTKFace's: {format_truncated_list(skipped)}."
        )
    fields = [matches[path] for path in paths.values()]
    # Where a name has one code instead of two, that code may be the gender or the race.
    genders = ["" if match[3] is None else UTKFACE_GENDERS.get(match[2], "") for match in fields]
    ages, races = [match[1] for match in fields], [UTKFACE_RACES.get(match[3], "") for match in fields]
    return _build_listing(list(paths.values()), list(paths), genders, ages, races, label_options)


def _build_listing(
    paths: list[str],
    identity: list[str],
    genders: list[str],
    ages: list[str],
    races: list[str],
    label_options: LabelOptions,
) -> PhotoListing:
    """Both datasets call the ethnicity `race`, so it is also available under that name."""
    attributes: dict[str, Sequence[str]] = {AGE: ages, ETHNICITY: races}
    if RACE in label_options.requested_attributes:
        attributes[RACE] = races
    return PhotoListing(paths, identity, list(zip(identity, genders, strict=True)), attributes=attributes)


LAYOUT_READERS = (read_agedb, read_utkface, read_colorferet, read_notre_dame, read_celeba)


def _match_file_names(photos: list[str], pattern: str) -> dict[str, re.Match[str]]:
    """Return the matches of `pattern` by path, or an empty dictionary unless most file names match."""
    match_name = re.compile(pattern).fullmatch
    matches = {path: match for path in photos if (match := match_name(path.rpartition("/")[2]))}
    if 2 * len(matches) <= len(photos):
        return {}
    if skipped := [path for path in photos if path not in matches]:
        log.warning(
            f"Skipped {len(skipped):,} photos whose names do not follow the dataset's pattern: "
            f"{format_truncated_list(skipped)}."
        )
    return matches


def _read_tokenized_lines(file: Path) -> list[list[str]]:
    return [tokens for line in read_text(file).splitlines() if (tokens := line.split())]
