"""The dataset index, which has one row per photo with its subject, labels and partition, and its JSON files."""

import hashlib
import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from faceveil.core.arrays import compute_sample_ranks
from faceveil.core.attributes import GENDER, GROUP, Attribute
from faceveil.core.errors import FaceveilError
from faceveil.datasets.directories import find_photos, list_subject_directories
from faceveil.datasets.layouts import (
    CELEBA_ATTRIBUTES,
    CELEBA_IDENTITIES,
    FAIRFACE_FILES,
    LAYOUT_READERS,
    find_fairface_tables,
    read_fairface,
)
from faceveil.datasets.listing import PhotoListing
from faceveil.datasets.manifests import MISSING_BOX, find_box_columns, read_manifest
from faceveil.datasets.packs import PACK_SUFFIXES, read_pack
from faceveil.datasets.pairs import Pairs, read_lfw_pairs
from faceveil.datasets.photo_files import PhotoFiles
from faceveil.datasets.splits import EXCLUDED, Split
from faceveil.io.files import read_json, write_json
from faceveil.io.genders import GENDERS, UNKNOWN_GENDER
from faceveil.io.label_table import LFW_LABEL_FILES, VGGFACE2_LABEL_FILE, LabelTable, read_vggface2
from faceveil.io.labels import LabelOptions, find_label_files, join_labels, list_label_files, read_label_tables
from faceveil.io.text_tables import SPREADSHEET_SUFFIXES

SYNTHETIC_NOTICE_FILE = "DRAWN.txt"
INDEX_COLUMNS = ("path", "identity", "split")


@dataclass(frozen=True)
class DatasetIndex:
    """The photos of a dataset, sorted by path. Each array has shape (N,)."""

    path: np.ndarray
    identity: np.ndarray
    attributes: dict[str, Attribute]
    split: np.ndarray
    conflicts: list[str]
    official_pairs: Pairs | None
    drawn: bool
    # Real names, where identities are codes.
    names: dict[str, str] = field(default_factory=dict)
    # The columns of the labels that were not read.
    unread: tuple[str, ...] = ()
    # As in `PhotoListing`. These two fields are not saved.
    outer_depth: int | None = None
    grouped: bool = False

    @cached_property
    def gender(self) -> np.ndarray:
        return self._get_attribute_values(GENDER)

    @cached_property
    def group(self) -> np.ndarray:
        return self._get_attribute_values(GROUP)

    @property
    def labels(self) -> dict[str, np.ndarray]:
        """The identities and all attributes as strings. Gender is included even if all its values are missing."""
        return {"identity": self.identity} | {
            name: self._get_attribute_values(name) for name in (GENDER, *self.attributes)
        }

    def _get_attribute_values(self, name: str) -> np.ndarray:
        return self.attributes[name].text() if name in self.attributes else np.full(len(self.path), "")

    @cached_property
    def name(self) -> np.ndarray:
        """Each photo's subject name, by which subjects are matched between datasets."""
        return (
            np.array([self.names.get(code, code) for code in self.identity.tolist()]) if self.names else self.identity
        )

    def save(self, file: Path) -> None:
        """Write the index to the JSON `file`."""
        pairs = self.official_pairs and {
            key: np.asarray(values).tolist() for key, values in asdict(self.official_pairs).items()
        }
        columns = {name: getattr(self, name).tolist() for name in INDEX_COLUMNS}
        metadata = {"drawn": self.drawn, "conflicts": self.conflicts, "names": self.names, "unread": self.unread}
        attributes = {name: values.text().tolist() for name, values in self.attributes.items()}
        write_json(file, {**metadata, **columns, "attributes": attributes, "official_pairs": pairs})

    @classmethod
    def load(cls, file: Path) -> "DatasetIndex":
        """Read an index from the JSON `file` that `save` wrote."""
        stored = read_json(file)
        if pairs := stored["official_pairs"]:
            source = pairs.pop("source")
            stored["official_pairs"] = Pairs(**{key: np.array(values) for key, values in pairs.items()}, source=source)
        stored.update({name: np.array(stored[name]) for name in INDEX_COLUMNS})
        # Release 0.1 kept its two attributes beside the other columns.
        attributes = stored.pop("attributes", {}) | {
            name: stored.pop(name) for name in (GENDER, GROUP) if name in stored
        }
        stored["attributes"] = {name: Attribute.of(values) for name, values in attributes.items() if any(values)}
        stored["unread"] = tuple(stored.get("unread", ()))
        return cls(**stored)


def read_dataset(
    photos: Path,
    labels: Sequence[Path] = (),
    reading: LabelOptions | None = None,
    split: Split | None = None,
    *,
    optional: bool = False,
    grouped: bool | None = None,
) -> tuple[DatasetIndex, PhotoFiles]:
    """List a dataset's photos, join their labels, and assign their subjects to partitions.

    Args:
        photos: A directory, a manifest or an InsightFace pack.
        labels: The label files or directories. By default, the label files in `photos` are read.
        reading: The options that select and decode labels, and that subsample the dataset.
        split: The fractions and the seed of the partitions.
        optional: Whether an attribute that `reading` requests may be absent.
        grouped: Whether two directory levels mean `group/subject`, if the labels do not determine that.

    Returns:
        The index, and the photo files in the same row order.
    """
    reading, split, root = reading or LabelOptions(), split or Split(), get_dataset_root(photos)
    label_sources = [source for source in labels if source.resolve() != photos.resolve()]
    files, pair_file = find_label_files(label_sources or (list_label_files(photos) if photos.is_dir() else []))
    listing, files = _list_photos(photos, files, reading, grouped)
    if not listing.path:
        raise FaceveilError(f"{photos} has none of the photos that its label files list.")
    label_tables = read_label_tables(files, listing.identity, listing.path, reading)
    _check_boxes_are_used(photos, listing, label_tables, reading)
    joined_labels = join_labels(
        label_tables,
        listing.identity,
        reading,
        listing.genders,
        dataset_attributes=listing.attributes,
        unread=listing.unread,
        optional=optional,
    )
    identity = np.array(listing.identity)
    gender = np.array([joined_labels.gender.get(name, UNKNOWN_GENDER) for name in listing.identity])
    rows = np.argsort(listing.path)
    rows = rows[_select_subsample(identity[rows], gender[rows], reading, split.seed)]
    path, identity, gender = np.array(listing.path)[rows], identity[rows], gender[rows]
    # LFW's reference split also excludes the subjects that are in neither gender list.
    is_lfw = any(file.name.lower() in LFW_LABEL_FILES for file in files)
    is_excluded = gender == UNKNOWN_GENDER if is_lfw else np.isin(identity, joined_labels.conflicts)
    pairs = read_lfw_pairs(pair_file, listing.path) if pair_file else listing.pairs
    is_subsampled = reading.people_each or reading.photos_each
    index = DatasetIndex(
        path=path,
        identity=identity,
        attributes={name: values[rows] for name, values in joined_labels.attributes.items()},
        split=np.where(is_excluded, EXCLUDED, split.assign(identity.tolist())),
        conflicts=joined_labels.conflicts,
        # An official protocol is valid only with all of its photos.
        official_pairs=pairs.reindex_to_subset(rows, len(listing.path)) if pairs and not is_subsampled else None,
        drawn=any((directory / SYNTHETIC_NOTICE_FILE).exists() for directory in (root, root / "images")),
        names={
            row.identity: row.name
            for file in files
            if file.name.lower() == VGGFACE2_LABEL_FILE
            for row in read_vggface2(file)
        },
        unread=joined_labels.unread,
        outer_depth=listing.outer_depth,
        grouped=listing.grouped,
    )
    boxes = None if listing.boxes is None else np.array(listing.boxes)[rows]
    return index, PhotoFiles(root.resolve(), path, boxes, listing.aligned or reading.aligned)


def _check_boxes_are_used(
    photos: Path, listing: PhotoListing, label_tables: Sequence[LabelTable], label_options: LabelOptions
) -> None:
    has_boxes = any(find_box_columns(table.columns)[0] for table in label_tables)
    if has_boxes and listing.boxes is None:
        raise FaceveilError(
            "The labels have bounding boxes, which only a manifest can apply. Give that table an 'identity' column, "
            f"and a 'path' column that is relative to {get_dataset_root(photos)}."
        )
    if label_options.aligned and listing.boxes is not None and np.greater(listing.boxes, 0).any():
        raise FaceveilError(f"--aligned would ignore the bounding boxes of {photos}. Remove the option or the columns.")


def get_dataset_root(photos: Path) -> Path:
    """Return the directory to which the paths of the dataset `photos` are relative."""
    if not photos.exists():
        raise FaceveilError(f"{photos} does not exist. Give a directory with one subdirectory of photos per subject.")
    return photos if photos.is_dir() else photos.parent


def _list_photos(
    source: Path, files: list[Path], label_options: LabelOptions, grouped: bool | None
) -> tuple[PhotoListing, list[Path]]:
    """Return the photo listing, and the label `files` that the listing did not consume."""
    if source.suffix.lower() in PACK_SUFFIXES and source.is_file():
        return read_pack(source), files
    if source.is_file():
        if fairface := find_fairface_tables([source]):
            return read_fairface(source.parent, find_photos(source.parent), fairface, label_options), files
        listing = (
            read_manifest(source, find_photos(source.parent), label_options)
            if source.suffix.lower() in SPREADSHEET_SUFFIXES
            else None
        )
        if listing is None:
            raise FaceveilError(f"{source} is not a directory, a pack, or a table with 'path' and 'identity' columns.")
        return listing, files
    photos = find_photos(source)
    if not photos and (source / "train.rec").is_file():
        return read_pack(source / "train.rec"), files
    for file in (
        file
        for file in files
        if file.suffix.lower() in SPREADSHEET_SUFFIXES and file.name.lower() != VGGFACE2_LABEL_FILE
    ):
        if (listing := read_manifest(file, photos, label_options)) and _is_manifest_of_dataset(listing, source, photos):
            return listing, [other for other in files if other != file]
    if fairface := find_fairface_tables(files) or find_fairface_tables(sorted(source.glob(FAIRFACE_FILES))):
        return read_fairface(source, photos, fairface, label_options), [file for file in files if file not in fairface]
    for read_layout in LAYOUT_READERS:
        if listing := read_layout(source, photos, files, label_options):
            return listing, [file for file in files if file.name.lower() not in (CELEBA_IDENTITIES, *CELEBA_ATTRIBUTES)]
    return list_subject_directories(source, photos, files, label_options, grouped), files


def _is_manifest_of_dataset(listing: PhotoListing, root: Path, photos: list[str]) -> bool:
    """Return False for a table of subjects that names only one example photo in each subject's directory."""
    directories = {path.rpartition("/")[0] for path in listing.path}
    is_subject_table = len(set(listing.identity)) == len(listing.path) == len(directories) < len(photos)
    return (listing.boxes is not None or not is_subject_table) and any((root / path).is_file() for path in listing.path)


def _select_subsample(identity: np.ndarray, gender: np.ndarray, label_options: LabelOptions, seed: int) -> np.ndarray:
    """Return the mask of the rows that the options `people_each` and `photos_each` select."""
    is_selected = np.ones(len(identity), bool)
    if label_options.people_each:
        selected_subjects = []
        for members in (set(identity[gender == name].tolist()) for name in GENDERS):
            if len(members) < label_options.people_each:
                raise FaceveilError(
                    f"'people_each' is {label_options.people_each:,}, but one gender has {len(members):,} subjects."
                )
            shuffled = sorted(members, key=lambda name: hashlib.sha256(f"sample {seed}:{name}".encode()).digest())
            selected_subjects += shuffled[: label_options.people_each]
        is_selected = np.isin(identity, selected_subjects)
    return (
        is_selected & (compute_sample_ranks(identity) < label_options.photos_each)
        if label_options.photos_each
        else is_selected
    )


def find_shared_identities(identity: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the mask of the entries of `identity` that occur in `others`, ignoring case, accents and punctuation."""
    other_names = {_normalize_identity(name) for name in set(others.tolist())}
    names, name_indices = np.unique(identity, return_inverse=True)
    return np.array([_normalize_identity(name) in other_names for name in names.tolist()], dtype=bool)[name_indices]


def _normalize_identity(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name).casefold()) or name


def save_photo_files(photo_files: PhotoFiles, index: DatasetIndex, file: Path) -> None:
    """Write the input of the align stage to `file`. It omits the attributes, so editing them does not rerun it."""
    # One hash of every photo's content, so that this file changes when a photo does.
    digest, checksums = hashlib.sha256(), []
    for row in range(len(photo_files)):
        digest.update(hashlib.sha256(content := photo_files.read(row)).digest())
        checksums.append(zlib.crc32(content))
    boxes = None if photo_files.boxes is None else [photo_files.box(row) for row in range(len(photo_files))]
    columns = {
        "path": photo_files.path.tolist(),
        "identity": index.identity.tolist(),
        "boxes": boxes,
        "crc32": checksums,
    }
    write_json(file, {"drawn": index.drawn, "aligned": photo_files.aligned, "sha256": digest.hexdigest(), **columns})


def load_photo_files(photos: Path, file: Path) -> tuple[PhotoFiles, np.ndarray, bool]:
    """Return the photo files, identities and synthetic flag that `save_photo_files` wrote to `file`."""
    stored = read_json(file)
    boxes = stored["boxes"] and np.array([box or MISSING_BOX for box in stored["boxes"]])
    checksums = np.array(stored["crc32"]) if "crc32" in stored else None  # The first release wrote none.
    photo_files = PhotoFiles(
        get_dataset_root(photos).resolve(), np.array(stored["path"]), boxes, stored["aligned"], checksums
    )
    return photo_files, np.array(stored["identity"]), stored["drawn"]
