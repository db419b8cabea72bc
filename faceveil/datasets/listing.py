"""The result type of every dataset reader."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from faceveil.datasets.pairs import Pairs
from faceveil.io.labels import GenderRow

# The left, top, width and height of the target face in pixels, or four NaNs.
Box = Sequence[float]


@dataclass(frozen=True)
class PhotoListing:
    """A dataset's photos, in any order. Paths are relative to its root, and the suffix `#N` selects part of a file."""

    path: list[str]
    identity: list[str]
    genders: Sequence[GenderRow] = ()
    boxes: list[Box] | None = None
    aligned: bool = False
    pairs: Pairs | None = None
    # Each attribute has one value per photo.
    attributes: dict[str, Sequence[str]] = field(default_factory=dict)
    # The columns of a manifest that were not read.
    unread: Sequence[str] = ()
    # Set if the paths may be `group/subject/photo` or `subject/session/photo`: the index of the outer path component.
    outer_depth: int | None = None
    # Whether they were read as `group/subject/photo`.
    grouped: bool = False
