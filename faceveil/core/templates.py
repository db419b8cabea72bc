"""The `Templates` container: embeddings with their labels and provenance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from faceveil.core.arrays import compute_sample_ranks, concatenate_blocks, take_rows, validate_embeddings
from faceveil.core.attributes import GENDER, GROUP, IDENTITY, Attribute, normalize_column_name
from faceveil.core.errors import FaceveilError
from faceveil.core.records import Json, PathLike, Provenance

if TYPE_CHECKING:
    from faceveil.io.labels import LabelOptions

SYNTHETIC_DATA_NOTE = "These results come from synthetic faces, and do not apply to real subjects."
EMBEDDING_ARRAYS = ("embeddings", "views")
TEXT_COLUMNS = ("path", "identity")
FAILURE_COLUMNS = ("path", "identity", "gender", "status")


@dataclass(frozen=True, init=False)
class Templates:
    """Immutable templates of shape (N, D), with one row per sample.

    Each additional keyword is an attribute, as in `Templates(values, identity=names, age=ages)`.
    """

    embeddings: np.ndarray
    # `path` and `identity` are None if no row has a value.
    path: np.ndarray | None
    identity: np.ndarray | None
    attributes: dict[str, Attribute]
    # Shape (N, 2, D): the embeddings of each photo and of its horizontal flip. `embeddings` is then their mean.
    views: np.ndarray | None
    # The photos for which extraction failed, with the columns FAILURE_COLUMNS.
    failures: dict[str, np.ndarray]
    record: Provenance
    # The columns that the file or its labels have, and that were not read.
    unread: tuple[str, ...]
    # The name of `identity` in the table that it was read from, and that table's other keys. Labels are joined on
    # them, and they are never saved.
    identity_column: str
    key_columns: dict[str, Attribute]

    def __init__(
        self,
        embeddings: np.ndarray,
        path: np.ndarray | None = None,
        identity: np.ndarray | None = None,
        gender: Attribute | np.ndarray | None = None,
        *,
        attributes: Mapping[str, Attribute | np.ndarray | None] | None = None,
        views: np.ndarray | None = None,
        failures: dict[str, np.ndarray] | None = None,
        record: Provenance | Json | None = None,
        unread: Sequence[str] = (),
        identity_column: str = IDENTITY,
        key_columns: Mapping[str, Attribute | np.ndarray] | None = None,
        **labels: Attribute | np.ndarray | None,
    ) -> None:
        embeddings = validate_embeddings(embeddings)
        labels = {**(attributes or {}), **labels} | ({} if gender is None else {GENDER: gender})
        for name, values in (labels | {"path": path, "identity": identity}).items():
            shape = np.shape(values.codes if isinstance(values, Attribute) else values)  # type: ignore[arg-type]
            if values is not None and shape != (len(embeddings),):
                raise FaceveilError(f"There are {len(embeddings):,} embeddings, but '{name}' has shape {shape}.")
        if views is not None and views.shape != (len(embeddings), 2, embeddings.shape[1]):
            raise FaceveilError(f"'views' has shape {views.shape}, and must be (N, 2, D) for {embeddings.shape}.")
        vars(self).update(
            embeddings=embeddings,
            path=None if path is None else np.asarray(path).astype(str, copy=False),
            identity=None if identity is None else np.asarray(identity).astype(str, copy=False),
            attributes={name: Attribute.of(values) for name, values in labels.items() if values is not None},
            views=views,
            failures=failures or {},
            record=Provenance.model_validate(record or {}),
            unread=tuple(unread),
            identity_column=identity_column,
            key_columns={name: Attribute.of(values) for name, values in (key_columns or {}).items()},
        )

    def __len__(self) -> int:
        return len(self.embeddings)

    @property
    def width(self) -> int:
        """The template dimension D."""
        return self.embeddings.shape[1]

    @property
    def gender(self) -> np.ndarray | None:
        return self.column(GENDER) if GENDER in self.attributes else None

    @property
    def group(self) -> np.ndarray | None:
        return self.column(GROUP) if GROUP in self.attributes else None

    @cached_property
    def person(self) -> np.ndarray:
        """Each row's subject index, from 0. A row without an identity is a separate subject."""
        identities = Attribute.of(self.column("identity"))
        return np.where(identities.known, identities.codes, len(identities.classes) - 1 + np.cumsum(~identities.known))

    @property
    def person_count(self) -> int:
        """The number of subjects."""
        return int(self.person.max(initial=-1)) + 1

    def column(self, name: str) -> np.ndarray:
        """Return the paths, the identities or the attribute `name` as strings. A missing value is empty."""
        if name in self.attributes:
            return self.attributes[name].text()
        values = getattr(self, name) if name in TEXT_COLUMNS else None
        return np.full(len(self), "") if values is None else values

    def select(self, rows: np.ndarray | slice) -> "Templates":
        """Return the templates at `rows`, which is a mask, an array of indices or a slice."""
        rows = np.arange(len(self))[rows]
        if len(rows) == len(self) and (rows == np.arange(len(rows))).all():
            return self
        changes: Json = {name: values[rows] for name in TEXT_COLUMNS if (values := getattr(self, name)) is not None}
        changes |= {
            name: take_rows(values, rows) for name in EMBEDDING_ARRAYS if (values := getattr(self, name)) is not None
        }
        changes["key_columns"] = {name: values[rows] for name, values in self.key_columns.items()}
        return replace(self, attributes={name: values[rows] for name, values in self.attributes.items()}, **changes)

    def select_failures(self, rows: np.ndarray) -> "Templates":
        """Return a copy that keeps only the failures at `rows`, or none if the failures have no identities."""
        has_identity = "identity" in self.failures
        return replace(self, failures={name: values[rows] for name, values in self.failures.items() if has_identity})

    def drop_labels(self) -> "Templates":
        """Return a copy with only the embeddings and the provenance record."""
        return Templates(self.embeddings, record=self.record)

    def select_first_samples(self, sample_count: int) -> "Templates":
        """Return the first `sample_count` samples of each subject."""
        return self.select(compute_sample_ranks(self.person) < sample_count)

    def save(self, path: PathLike, beside: Mapping[str, np.ndarray] | None = None, *, force: bool = False) -> None:
        """Write an `.h5` or `.npz` file.

        Args:
            path: The output file.
            beside: Further columns, which keep their type and replace any of the same name.
            force: Whether to replace a file that holds protected templates.
        """
        from faceveil.io.array_files import ARRAY_FILE_SUFFIXES, check_attribute_names, write_array_file
        from faceveil.io.files import check_output_path

        check_output_path(path, ARRAY_FILE_SUFFIXES, force=force)
        beside = beside or {}
        check_attribute_names(
            [*self.attributes, *(name for name in beside if normalize_column_name(name) not in TEXT_COLUMNS)]
        )
        arrays = {
            name: values for name in (*EMBEDDING_ARRAYS, *TEXT_COLUMNS) if (values := getattr(self, name)) is not None
        }
        arrays |= {name: values.text() for name, values in self.attributes.items()}
        arrays |= {f"failed_{name}": values for name, values in self.failures.items()}
        arrays = {name: values for name, values in arrays.items() if name not in map(normalize_column_name, beside)}
        write_array_file(
            Path(path), {**arrays, **beside}, self.record.model_dump(mode="json", exclude_none=True), force
        )

    @classmethod
    def load(cls, path: PathLike, labels: bool = True, reading: "LabelOptions | None" = None) -> "Templates":
        """Read a templates file.

        Args:
            path: The input file.
            labels: If False, only the embeddings and the provenance record are read.
            reading: The options that select and decode a table's label columns.
        """
        from faceveil.io.labels import LabelOptions
        from faceveil.io.template_files import read_template_fields, translate_read_errors

        with translate_read_errors(Path(path)):
            return cls(**read_template_fields(Path(path), labels, reading or LabelOptions()))


TemplateSource = Templates | np.ndarray | PathLike


def load_templates(source: TemplateSource, labels: bool = True, reading: "LabelOptions | None" = None) -> Templates:
    """Return `source` as Templates. A path is read by `Templates.load` with `labels` and `reading`."""
    if isinstance(source, Templates):
        return source
    return Templates(source) if isinstance(source, np.ndarray) else Templates.load(source, labels, reading)


def concatenate_templates(parts: Sequence[Templates]) -> Templates:
    """Concatenate the rows of `parts`, which must come from one backbone. Failures are not retained."""
    columns: Json = {name: np.concatenate([part.column(name) for part in parts]) for name in TEXT_COLUMNS}
    names = dict.fromkeys(name for part in parts for name in part.attributes)
    row_count = sum(map(len, parts))
    views = [part.views for part in parts if part.views is not None]
    return Templates(
        concatenate_blocks([part.embeddings for part in parts], row_count),
        **columns,
        attributes={name: np.concatenate([part.column(name) for part in parts]) for name in names},
        views=concatenate_blocks(views, row_count) if len(views) == len(parts) else None,
        record=parts[0].record.copy_with(drawn=any(part.record.drawn for part in parts)),
    )
