"""The public functions of faceveil. Each command of the command line calls one of them."""

from typing import Any


def to_source_list(sources: Any) -> list[Any]:
    """Normalize an argument that accepts several sources.

    Args:
        sources: None, one source, or a list or tuple of sources.

    Returns:
        A list of the sources, which is empty for None.
    """
    return list(sources) if isinstance(sources, list | tuple) else [] if sources is None else [sources]
