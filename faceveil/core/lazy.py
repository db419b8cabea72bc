"""Exporting a package's public names without importing the modules that define them."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

# The number of new objects between two garbage collections. Python's default is 700 or 2,000.
GC_THRESHOLD = 30_000


@contextmanager
def reduce_garbage_collection() -> Iterator[None]:
    """Collect garbage less often in this context. The collector otherwise takes a seventh of the time of imports."""
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        # Another thread's context may have overlapped this one. The context that raised the threshold restores it.
        if thresholds[0] != GC_THRESHOLD:
            gc.set_threshold(*thresholds)


def export_lazily(package: str, exports: Mapping[str, Sequence[str]]) -> tuple[Callable[[str], Any], list[str]]:
    """Return the `__getattr__` and `__all__` of `package`. Each name is imported on its first use.

    Args:
        package: The exporting package's `__name__`.
        exports: The exported names, by the absolute name of the module that defines them.
    """
    module_names = {name: module_name for module_name, names in exports.items() for name in names}

    def get_attribute(name: str) -> Any:
        if name not in module_names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with reduce_garbage_collection():
            return getattr(import_module(module_names[name]), name)

    return get_attribute, sorted(module_names)
