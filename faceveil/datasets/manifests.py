"""Reading a manifest: a table with a row per photo and optional bounding boxes, as in MORPH and IJB-B.

Bounding boxes are in pixels of the upright photo, with the origin at its top left corner.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from faceveil.core.errors import FaceveilError, format_truncated_list, log
from faceveil.datasets.listing import Box, PhotoListing
from faceveil.io.cells import GENDER_COLUMNS, PATH_COLUMNS, find_column, parse_identities
from faceveil.io.column_roles import create_subject_column_error, find_subject_column, find_subject_column_candidates
from faceveil.io.label_table import index_path_suffixes, normalize_path, to_posix_path
from faceveil.io.labels import LabelOptions
from faceveil.io.text_tables import read_spreadsheet

MISSING_BOX, INVALID_BOX = (math.nan,) * 4, (0.0,) * 4
# Column names are compared without underscores. Corners come first: beside them, `width` and `height` are the photo's.
CORNER_COLUMNS = (("xmin", "ymin", "xmax", "ymax"), ("left", "top", "right", "bottom"), ("x1", "y1", "x2", "y2"))
SIZE_COLUMNS = tuple(
    (*origin, *size)
    for origin in (("x", "y"), ("xmin", "ymin"), ("left", "top"), ("x1", "y1"))
    for size in (("width", "height"), ("w", "h"))
)
BOX_COLUMN_PREFIXES = ("face", "facebox", "bbox", "box", "boundingbox", "")
# A column that holds a whole box or one of its coordinates, whether or not its convention is known.
BOX_COLUMN = re.compile(
    r"(face)?(bb|b?box|boundingbox|rect(angle)?|facialarea)(x|y|w|h|xywh|xyxy|width|height|left|top|\d)?"
    r"|(face|b?box)?([xy](min|max|cent(er|re))|(cent(er|re)|min|max)[xy]|c[xy])|face[xy]"
)
BOX_CONVENTION_MESSAGE = (
    "A bounding box needs the columns x, y, width, height or x_min, y_min, x_max, y_max, in pixels from the top left "
    "of the upright photo."
)


def find_box_columns(header: Collection[str]) -> tuple[list[str], bool]:
    """Return the names of the box's four columns, and whether the last two are a corner rather than a size.

    The list is empty if `header` has no complete set.
    """
    names = {name.replace("_", ""): name for name in header}
    for prefix in BOX_COLUMN_PREFIXES:
        for suffixes in (*CORNER_COLUMNS, *SIZE_COLUMNS):
            is_landmarks = suffixes[2] == "x2" and f"{prefix}x3" in names
            if not is_landmarks and all(prefix + suffix in names for suffix in suffixes):
                return [names[prefix + suffix] for suffix in suffixes], suffixes in CORNER_COLUMNS
    return [], False


def read_boxes(file: Path, columns: Mapping[str, Sequence[str]]) -> list[Box] | None:
    """Return each row's left, top, width and height in pixels, or None if the table has no box columns.

    A row with four empty cells gives MISSING_BOX, and an incomplete or degenerate box gives INVALID_BOX.

    Raises:
        FaceveilError: If the columns or the unit of the boxes are ambiguous.
    """
    names, has_corners = find_box_columns(columns)
    if not names:
        if unknown := [name for name in columns if BOX_COLUMN.fullmatch(name.replace("_", ""))]:
            raise FaceveilError(
                f"{file} has bounding boxes of an unknown convention: {format_truncated_list(unknown)}. "
                f"{BOX_CONVENTION_MESSAGE}"
            )
        return None
    rows = [_parse_coordinates(file, cells) for cells in zip(*(columns[name] for name in names), strict=True)]
    # A detector's normalized coordinates can exceed 1 slightly.
    if 0 < max((value for row in rows for value in row if math.isfinite(value)), default=0) < 2:
        raise FaceveilError(f"{file} has bounding boxes from 0 to 1, in {', '.join(names)}. {BOX_CONVENTION_MESSAGE}")
    return [_convert_to_box(row, has_corners) for row in rows]


def _convert_to_box(coordinates: list[float], has_corners: bool) -> Box:
    if all(map(math.isnan, coordinates)):
        return MISSING_BOX
    left, top, width, height = coordinates
    box = (left, top, width - left, height - top) if has_corners else (left, top, width, height)
    return box if all(map(math.isfinite, box)) and min(box[2:]) > 1 else INVALID_BOX


def _parse_coordinates(file: Path, cells: tuple[str, ...]) -> list[float]:
    # Among whole numbers, 1,300 is more likely thousands than a fraction.
    has_integer = any(cell.isdecimal() for cell in cells)
    if ambiguous := [cell for cell in cells if has_integer and re.fullmatch(r"[1-9][.,]\d{3}", cell)]:
        raise FaceveilError(
            f"{file} has the box coordinate '{ambiguous[0]}', which may be thousands. Use integer pixels."
        )
    try:
        return [float(cell.replace(",", ".")) if cell else math.nan for cell in cells]
    except ValueError:
        raise FaceveilError(f"{file} has the bounding box {', '.join(cells)}, which is not four numbers.") from None


def read_manifest(file: Path, photos: list[str], label_options: LabelOptions) -> PhotoListing | None:
    """List the photos of the manifest `file`, or return None unless it has a path column and a subject column.

    Args:
        file: A CSV, TSV or Excel table.
        photos: The photos in the directory of `file`, against which its paths are resolved.
        label_options: The subject column and the requested attributes.
    """
    table = read_spreadsheet(
        file,
        lambda row: bool(
            find_column(row, PATH_COLUMNS) and find_subject_column_candidates(row, label_options.person_column)
        ),
    )
    if table is None:
        return None
    if not table.rows:
        raise FaceveilError(f"{file} has a header and no rows.")
    columns, paths_by_suffix = table.columns, index_path_suffixes(photos)
    paths = [
        paths_by_suffix.get(normalize_path(path), to_posix_path(path))
        for path in columns[find_column(columns, PATH_COLUMNS) or ""]
    ]
    if (subject_column := find_subject_column(columns, label_options.person_column)) is None:
        raise create_subject_column_error(file, list(columns))
    identity = parse_identities(columns[subject_column]).tolist()
    if missing_identity_count := identity.count(""):
        log.warning(
            f"{missing_identity_count:,} of {len(identity):,} rows of {file} have no identity, and are skipped."
        )
    box_names, boxes = (
        find_box_columns(columns)[0],
        _invalidate_ambiguous_boxes(paths, identity, read_boxes(file, columns)),
    )
    # One photo may show several subjects, and a row that is merely repeated counts once.
    faces, face_counts = {}, Counter[str]()
    for row_index, face in enumerate(zip(paths, identity, map(str, boxes or paths), strict=True)):
        if face[1] and face not in faces:
            face_counts[face[0]] += 1
            faces[face] = (row_index, face[0] if face_counts[face[0]] == 1 else f"{face[0]}#{face_counts[face[0]]}")
    rows = [row_index for row_index, _ in faces.values()]
    gender_column = find_column(columns, GENDER_COLUMNS)
    return PhotoListing(
        [path for _, path in faces.values()],
        [identity[row_index] for row_index in rows],
        [row for row in zip(identity, columns[gender_column], strict=True) if row[0]] if gender_column else (),
        boxes and [boxes[row_index] for row_index in rows],
        attributes={
            name: [columns[name][row_index] for row_index in rows]
            for name in label_options.requested_attributes
            if name in columns
        },
        unread=[name for name in columns if name not in box_names],
    )


def _invalidate_ambiguous_boxes(paths: list[str], identity: list[str], boxes: list[Box] | None) -> list[Box] | None:
    """Invalidate each row that has no box although its photo is listed for several subjects."""
    subject_counts = Counter(path for path, _ in set(zip(paths, identity, strict=True)))
    if max(subject_counts.values()) == 1:
        return boxes
    return [
        INVALID_BOX if box is MISSING_BOX and subject_counts[path] > 1 else box
        for path, box in zip(paths, boxes or [MISSING_BOX] * len(paths), strict=True)
    ]
