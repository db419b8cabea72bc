"""The entry point of a stage script."""

import inspect
import sys
from collections.abc import Callable

from faceveil.core.errors import FaceveilError
from faceveil.core.program import run_as_program


def run_stage(main: Callable[..., None]) -> None:
    """Call `main` with the command-line arguments, as strings.

    Log messages go to stderr. Invalid input ends the process with a one-line message and exit status 2.
    """
    with run_as_program():
        signature = inspect.signature(main)
        try:
            signature.bind(*sys.argv[1:])
        except TypeError:
            usage = " ".join(signature.parameters).upper() or "no arguments"
            raise FaceveilError(f"{sys.argv[0]} takes {usage}.") from None
        main(*sys.argv[1:])
