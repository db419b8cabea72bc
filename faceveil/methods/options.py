"""The options that all methods share, and those of a method in a user's file."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from faceveil.core.attributes import GENDER, normalize_column_name
from faceveil.core.records import Settings


def _parse_list(value: Any) -> Any:
    """Convert a scalar, a sequence or a command-line string such as `0,3,5` to a list."""
    if isinstance(value, str):
        items = (item.strip() for item in value.strip("[] ").split(","))
        return [int(item) if item.isdecimal() else item for item in items]
    return value if isinstance(value, list | tuple) else [value]


NON_EMPTY_LIST = (BeforeValidator(_parse_list), Field(min_length=1))


AttributeName = Annotated[str, BeforeValidator(lambda name: normalize_column_name(str(name))), Field(min_length=1)]


class MethodOptions(Settings):
    """The options that every method accepts."""

    # The attributes to hide. Only veil accepts more than one.
    hide: Annotated[list[AttributeName], *NON_EMPTY_LIST, Field(max_length=1)] = [GENDER]
    select_by: Literal["strongest", "paper"] = "strongest"
    seed: int = Field(default=0, ge=0)

    @property
    def attribute(self) -> str:
        """The first attribute in `hide`, for which the head is tuned."""
        return self.hide[0]


class CustomMethodOptions(MethodOptions):
    """The options of a method that is defined in a file of the user's project."""

    file: Path
    # The keyword arguments of the file's `fit` function.
    settings: dict[str, Any] = {}
