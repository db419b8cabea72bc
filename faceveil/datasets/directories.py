"""Finding photos in a directory tree, and inferring which directory level holds the subjects.

`group/subject/photo` and `subject/session/photo` have the same structure, so the labels, the directory names or the
faces decide between them.
"""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from faceveil.core.arrays import l2_normalize
from faceveil.core.attributes import GROUP, Attribute
from faceveil.core.errors import FaceveilError, format_truncated_list, log
from faceveil.core.similarity import has_matching_groups
from faceveil.datasets.listing import PhotoListing
from faceveil.io.labels import LabelOptions, read_label_tables

# RFW has 4 groups and BFW has 8.
MAX_GROUP_COUNT = 16
# FairFace's subjects of one ethnicity have a mean cosine similarity of up to 0.06, and the samples of any LFW or London
# subject at least 0.31. Wrong preprocessing raises all similarities.
MIN_MATED_SIMILARITY = 0.15
MIN_TESTED_SAMPLE_COUNT, MAX_TESTED_SAMPLE_COUNT = 5, 20


def is_grouped_by_labels(
    outer: Sequence[str], inner: Sequence[str], files: Sequence[Path], label_options: LabelOptions
) -> bool | None:
    """Return whether the label files name the `inner` directories. None if they name both levels or neither."""
    if not files:
        return None
    names_outer, names_inner = (_are_labelled(sorted(set(names)), files, label_options) for names in (outer, inner))
    return None if names_outer == names_inner else names_inner


def _are_labelled(names: list[str], files: Sequence[Path], label_options: LabelOptions) -> bool:
    try:
        read_label_tables(files, names, (), label_options)
    except FaceveilError:  # Any other cause than the names is raised again when the labels are joined.
        return False
    return True


def is_grouped_by_names(outer: Sequence[str], inner: Sequence[str]) -> bool:
    """Return whether there are few `outer` directories, with several `inner` ones each whose names never recur."""
    group_count, subject_count = len(set(outer)), len(set(zip(outer, inner, strict=True)))
    return group_count <= min(MAX_GROUP_COUNT, subject_count / 2) and subject_count == len(set(inner))


def is_grouped_by_faces(outer: Sequence[str], inner: Sequence[str], embeddings: np.ndarray) -> bool | None:
    """Return whether the faces match within each `inner` directory only. None if they match at neither level.

    Args:
        outer: The name of each photo's outer directory.
        inner: The name of each photo's inner directory.
        embeddings: N×D, one row a photo.
    """
    outer_column = Attribute.of(outer)
    inner_column = Attribute.of([f"{first}/{second}" for first, second in zip(outer, inner, strict=True)])
    # With one photo of each inner directory, only matches between inner directories count.
    codes, rows = np.full(len(outer), -1, np.int32), np.unique(inner_column.codes, return_index=True)[1]
    codes[rows] = outer_column.codes[rows]
    if has_matching_groups(Attribute(outer_column.classes, codes), embeddings):
        return False
    return True if len(rows) > len(outer_column.classes) and has_matching_groups(inner_column, embeddings) else None


def find_dissimilar_subjects(subject_indices: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of each subject whose unprotected `embeddings` are nearly orthogonal to each other.

    The threshold is absolute, so it needs no valid subject for comparison, as with the directories `female` and `male`.
    """
    counts, order = np.bincount(subject_indices), np.argsort(subject_indices, kind="stable")
    starts, is_dissimilar = counts.cumsum() - counts, np.zeros(len(counts), bool)
    for subject in np.flatnonzero(counts >= MIN_TESTED_SAMPLE_COUNT):
        step = 1 + counts[subject] // MAX_TESTED_SAMPLE_COUNT
        vectors = l2_normalize(embeddings[order[starts[subject] : starts[subject] + counts[subject] : step]])
        is_dissimilar[subject] = (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)].mean() < MIN_MATED_SIMILARITY
    return is_dissimilar[subject_indices]


# Some of these cannot be read. They are listed so that such photos get a status.
PHOTO_NAME = re.compile(
    r"(?i).*\.(jp(e?g|e)|jfif|mpo|png|bmp|webp|tiff?|p[pgn]m(\.bz2)?|gif|avif|hei[cf]|hif|jp2|jxl)", re.DOTALL
)
SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
# Dataset archives nest the subject directories in one or two wrapper directories, such as `lfw/lfw/`.
LFW_VARIANTS = {"lfw", "lfw_funneled", "lfw-deepfunneled"}
WRAPPER_DIRECTORIES = {
    "images",
    "photos",
    "data",
    "train",
    "val",
    "test",
    "vggface2_train",
    "vggface2_test",
    *LFW_VARIANTS,
}
SPLIT_DIRECTORY = re.compile(r"(?i)train|val|validation|test|part\d+")


def find_photos(root: Path) -> list[str]:
    """Return the sorted paths of the photos under `root`, relative to it."""
    photos = set(filter(PHOTO_NAME.fullmatch, _walk_files(root)))
    if invalid := {path for path in photos if path.encode(errors="replace").decode() != path}:
        names = format_truncated_list(sorted(map(ascii, invalid)))
        log.warning(f"Skipped {len(invalid):,} photos whose paths are not valid UTF-8: {names}. Rename them.")
    return sorted(photos - invalid)


def list_subject_directories(
    root: Path, photos: list[str], files: Sequence[Path], label_options: LabelOptions, grouped: bool | None = None
) -> PhotoListing:
    """List `subject/photo`, at any depth below the subject, or `group/subject/photo`.

    If every photo is two directories deep, the label `files` decide between the two. Failing that `grouped` does, and
    failing that the directories' names.
    """
    nested_paths = [path for path in photos if "/" in path]
    if not nested_paths:
        raise FaceveilError(
            f"{root} has no photos in subdirectories. It needs one subdirectory of photos per subject, "
            "or --labels with a 'path', an 'identity' and a 'gender' column."
        )
    if top_level_paths := [path for path in photos if "/" not in path]:
        log.warning(
            f"Skipped {len(top_level_paths):,} photos that are in no subject's directory: "
            f"{format_truncated_list(top_level_paths)}."
        )
    parent_directories = {path.rpartition("/")[0] for path in nested_paths}
    depth = _find_subject_depth([directory.split("/") for directory in parent_directories])
    _warn_about_non_photo_files(root, {"/".join(directory.split("/")[:depth]) for directory in parent_directories})
    # macOS stores accents decomposed, and label files have them composed.
    directories = [unicodedata.normalize("NFC", path).split("/")[depth:-1] for path in nested_paths]
    outer = [parts[0] for parts in directories]
    if any(len(parts) < 2 for parts in directories):
        return _list_subjects(root, nested_paths, outer, label_options)
    inner = [parts[1] for parts in directories]
    by_labels = is_grouped_by_labels(outer, inner, files, label_options)
    if next(choice for choice in (by_labels, grouped, is_grouped_by_names(outer, inner)) if choice is not None):
        qualified = [f"{group}/{name}" for group, name in zip(outer, inner, strict=True)]
        identity = inner if by_labels or len(set(inner)) == len(set(qualified)) else qualified
        listing = replace(
            _list_subjects(root, nested_paths, identity, label_options), attributes={GROUP: outer}, grouped=True
        )
    else:
        listing = _list_subjects(root, nested_paths, outer, label_options)
    return replace(listing, outer_depth=depth if by_labels is None else None)


def _list_subjects(
    root: Path, nested_paths: list[str], identity: list[str], label_options: LabelOptions
) -> PhotoListing:
    names = set(identity)
    if names != {"test"} and all(map(SPLIT_DIRECTORY.fullmatch, names)):
        raise FaceveilError(
            f"The directories {format_truncated_list(sorted(names))} in {root} are splits of a dataset, "
            "not subjects. Give --labels with a 'path' and an 'identity' column, or FairFace's label file."
        )
    if not all(re.fullmatch(r".+_[01]", name) for name in names):
        return PhotoListing(nested_paths, identity)
    # Rezgui et al.'s directory names end in a gender code.
    if not label_options.gender_by_code:
        log.warning("If the directory suffixes _0 and _1 are gender codes, define them with --gender-codes.")
        return PhotoListing(nested_paths, identity)
    return PhotoListing(
        nested_paths, [name[:-2] for name in identity], [(name[:-2], name[-1], "") for name in set(identity)]
    )


def _warn_about_non_photo_files(root: Path, wrappers: set[str]) -> None:
    """Warn about non-photo files in the subject directories, which are the children of `wrappers`."""
    non_photo_paths = [path for path in _walk_files(root) if not PHOTO_NAME.fullmatch(path)]
    prefixes = [f"{wrapper}/" if wrapper else "" for wrapper in wrappers]
    if nested_paths := sorted(
        path
        for path in non_photo_paths
        if any(path.startswith(prefix) and "/" in path[len(prefix) :] for prefix in prefixes)
    ):
        log.warning(
            f"Skipped {len(nested_paths):,} files whose names are not those of photos: "
            f"{format_truncated_list(nested_paths)}."
        )


def _find_subject_depth(parent_directories: list[list[str]]) -> int:
    """Return the number of leading path components that are wrapper directories."""
    depth = 0
    while all(len(parts) > depth + 1 and parts[depth].lower() in WRAPPER_DIRECTORIES for parts in parent_directories):
        if (
            len(
                variants := sorted(
                    {parts[depth] for parts in parent_directories if parts[depth].lower() in LFW_VARIANTS}
                )
            )
            > 1
        ):
            raise FaceveilError(
                f"The dataset has several variants of its photos: "
                f"{format_truncated_list(variants)}. Give the path of one."
            )
        depth += 1
    return depth


def _walk_files(directory: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the relative path of each file, skipping hidden files, system files and symbolic link cycles."""
    ancestors = ancestors or (directory.resolve(),)
    for entry in os.scandir(directory):
        if entry.name.startswith(".") or entry.name in SYSTEM_DIRECTORIES or entry.name.lower() in SYSTEM_FILES:
            continue
        # For a symbolic link that leads to itself, `entry.is_dir` raises and `Path.is_dir` is False.
        if (Path(entry) if entry.is_symlink() else entry).is_dir():
            resolved_path = Path(entry).resolve() if entry.is_symlink() else ancestors[-1] / entry.name
            if resolved_path not in ancestors:
                yield from _walk_files(Path(entry), f"{prefix}{entry.name}/", (*ancestors, resolved_path))
        else:
            yield prefix + entry.name
