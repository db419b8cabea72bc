"""Logging, signal handling and exit codes for the command line and the pipeline's stages."""

import atexit
import gc
import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from faceveil.core.errors import FaceveilError, PrivacyRequirementError, log
from faceveil.core.lazy import reduce_garbage_collection

# Exit code 1 is reserved for an unmet privacy requirement, so that a script cannot mistake a crash for a verdict.
EXIT_PRIVACY_REQUIREMENT, EXIT_BAD_INPUT, EXIT_CRASH = 1, 2, 3
# Shells add this to the number of the signal that stopped a program.
SIGNAL_EXIT_OFFSET = 128


@contextmanager
def run_as_program() -> Iterator[None]:
    """Log to stderr, and convert exceptions to exit codes.

    An unmet privacy requirement prints one line and exits with 1. Invalid input, an OS error or a lack of memory
    prints one line and exits with 2. Any other exception prints its traceback and exits with 3.
    """
    # Skip the final garbage collection, which takes over a second once torch and scikit-learn are imported.
    atexit.register(gc.freeze)
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # Raising SystemExit on SIGTERM runs the cleanup that removes partial outputs.
    previous_sigterm_handler = signal.signal(
        signal.SIGTERM, lambda signal_number, _: sys.exit(SIGNAL_EXIT_OFFSET + signal_number)
    )
    try:
        with reduce_garbage_collection():
            yield
    except (FaceveilError, OSError) as error:
        print(f"faceveil: {error}", file=sys.stderr)
        sys.exit(EXIT_PRIVACY_REQUIREMENT if isinstance(error, PrivacyRequirementError) else EXIT_BAD_INPUT)
    except MemoryError as error:
        print(f"faceveil: There is not enough memory. {error}".strip(), file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(SIGNAL_EXIT_OFFSET + signal.SIGINT)
    except Exception:
        traceback.print_exc()
        sys.exit(EXIT_CRASH)
    finally:
        signal.signal(signal.SIGTERM, previous_sigterm_handler)
        log.removeHandler(handler)
