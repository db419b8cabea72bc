"""The exceptions, the logger, and helpers that format messages."""

import logging
from collections.abc import Iterable, Sequence

log = logging.getLogger("faceveil")


class FaceveilError(Exception):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class PrivacyRequirementError(FaceveilError):
    """The input is valid, but the result does not meet a privacy requirement. The command line exits with 1."""


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` with commas, and append the count of the omitted names."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def describe_rows(indices: Iterable[int], max_count: int = 5) -> str:
    """Format 0-based row indices as `row 3` or `rows 3, 8 and 2 more`.

    Every message counts template rows from 1, without the header.
    """
    numbers = [str(index + 1) for index in indices]
    return f"{'row' if len(numbers) == 1 else 'rows'} {format_truncated_list(numbers, max_count)}"
