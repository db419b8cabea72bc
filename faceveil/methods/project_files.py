"""Running a Python file of the user's project, and reporting its errors by file name and line number."""

import runpy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from faceveil.core.errors import FaceveilError

CUSTOM_METHODS_DIRECTORY = Path("methods")


def run_project_file(file: Path, setting: str) -> dict[str, Any]:
    """Run `file`, which the parameter `setting` names, and return its global variables."""
    require_project_file(file, setting)
    with _report_errors_in(file):
        return runpy.run_path(str(file))


def require_project_file(file: Path, setting: str) -> None:
    """Raise FaceveilError unless `file`, which the parameter `setting` names, exists."""
    if not file.is_file():
        raise FaceveilError(f"'{setting}' names '{file.stem}', and there is no file {file}.")


def wrap_function(function: Any, file: Path) -> Callable[..., Any] | None:
    """Return `function` with its exceptions converted to FaceveilError, or None if it is not callable."""
    return _report_errors_in(file)(function) if callable(function) else None


@contextmanager
def _report_errors_in(file: Path) -> Iterator[None]:
    """Convert an exception in the user's code to a FaceveilError that names `file` and the line number."""
    try:
        yield
    except Exception as error:
        line_numbers = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        location = f"{file}, line {line_numbers[-1]}" if line_numbers else file
        raise FaceveilError(f"{location}: {type(error).__name__}: {error}") from None
