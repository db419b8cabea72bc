"""The pydantic base classes of results and settings, and the provenance record of a templates file."""

import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from faceveil.core.errors import FaceveilError

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]
Json = dict[str, Any]

# The lower and upper bounds of a 95 % confidence interval.
Interval = tuple[float, float]


def optional_field() -> Any:
    """Return a field that defaults to None, and is omitted from the JSON when it is None."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Record(BaseModel):
    """An immutable model that is stored as JSON. Unknown keys, which a later release may add, are ignored."""

    model_config = ConfigDict(frozen=True, defer_build=True, use_attribute_docstrings=True)

    def copy_with(self, **fields: Any) -> Self:
        """Return a copy in which `fields` are replaced, without validation."""
        return self.model_copy(update=fields)

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-compatible dictionary."""
        return self.model_dump(mode="json")

    def __getitem__(self, key: str) -> Any:
        """Return the JSON value of the field `key`, as in `head.record["held_out"]`."""
        return self.model_dump(mode="json", include={key})[key]


class BackboneRecord(Record):
    """The identity and the preprocessing of the backbone that computed a set of templates."""

    name: str
    sha256: str
    licence: str = "not stated"
    channels: str = "rgb"
    mean: float = 127.5
    deviation: float = 127.5
    crop: str = "five-point"
    engine: str | None = None
    precision: str | None = None

    def __str__(self) -> str:
        return f"'{self.name}' ({self.sha256[:8]})"

    def is_equivalent(self, other: "BackboneRecord") -> bool:
        """Return whether `other` has the same weights and preprocessing."""
        ignored_fields = {"name", "licence", "engine", "precision"}
        return self.model_dump(exclude=ignored_fields) == other.model_dump(exclude=ignored_fields)


class Protection(Record):
    """The head and the key that protected a set of templates."""

    method: str
    layout: dict[str, int] = {}
    """The sizes of a template's parts, which the method's comparator and attackers need."""
    head: str | None = None
    """The identifier of the head's weights, independent of its key. None in files of release 0.1."""
    key: str | None = None
    """The identifier of the head's key, which does not reveal the key. None if the head is unkeyed."""

    def __str__(self) -> str:
        head = f"the {self.method} head {self.head}" if self.head else f"a {self.method} head"
        return f"{head} with the key {self.key}" if self.key else f"{head} with no key"

    def matches(self, other: "Protection") -> bool:
        """Return whether templates with this protection and with `other` are comparable, according to the records."""
        same_head = self.head == other.head or None in (self.head, other.head)
        return same_head and (self.method, self.layout, self.key) == (other.method, other.layout, other.key)


class Provenance(Record):
    """The origin of a set of templates. It is empty for templates from another system."""

    backbone: BackboneRecord | None = None
    drawn: bool = False
    protection: Protection | None = None
    source_sha256: str | None = None
    """The SHA-256 hash of the file from which the pipeline imported these templates."""


def is_same_backbone(first: BackboneRecord | None, second: BackboneRecord | None) -> bool:
    """Return False only if both backbones are known, and differ in their weights or preprocessing."""
    return first is None or second is None or first.is_equivalent(second)


class Settings(BaseModel):
    """The base class of an immutable group of settings, which rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any] | None, section: str = "") -> Self:
        """Validate `values`, or raise FaceveilError that names the first invalid key with the prefix `section`."""
        try:
            return cls.model_validate({} if values is None else values)
        except ValidationError as validation_error:
            # A mistyped key also shows up as a missing one; the typo is the cause.
            first_error = min(validation_error.errors(), key=lambda error: error["type"] != "extra_forbidden")
            key = ".".join(str(part) for part in (section, *first_error["loc"]) if part != "")
            if first_error["type"] == "extra_forbidden":
                known_keys = f" Known: {', '.join(cls.model_fields)}." if len(first_error["loc"]) == 1 else ""
                raise FaceveilError(f"Unknown setting '{key}'.{known_keys}") from None
            if first_error["type"] == "missing":
                raise FaceveilError(f"The setting '{key}' is missing.") from None
            raise FaceveilError(f"The setting '{key}' is {first_error['input']!r}: {first_error['msg']}.") from None
