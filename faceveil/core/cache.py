"""A content-addressed cache of per-photo results, and the directories for models and temporary files.

The cache holds face crops and templates, which are biometric data, so only its owner can open the directory.
"""

import hashlib
import os
import re
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

import platformdirs

from faceveil.core.errors import FaceveilError

LOCK_TIMEOUT_SECONDS = 600
DATABASE_NAME = "results.sqlite"
# The entries that faceveil writes in `work`: the database, its journal, training checkpoints, and FairFace's photos
# and templates. The directory may also hold the user's files, which are never modified.
CACHE_ENTRY_PATTERN = re.compile(rf"{re.escape(DATABASE_NAME)}(-journal)?|(training|fairface)-[0-9a-f]{{24}}")

_is_enabled = ContextVar("cache_in_use", default=True)


class UncachedValue(bytes):
    """A value that is returned but not stored, because its cache key does not determine it."""


@contextmanager
def set_cache_enabled(enabled: bool) -> Iterator[None]:
    """Enable or disable the cache in this context. While it is disabled, `get_or_compute` always computes."""
    token = _is_enabled.set(enabled)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def get_cache_directory(subdirectory: str) -> Path:
    """Create and return a cache `subdirectory`: `work` for data derived from faces, or `models` for networks."""
    path = _get_cache_root() / subdirectory
    path.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    if subdirectory == "work":
        path.chmod(stat.S_IRWXU)  # The directory may already have existed with wider permissions.
    return path


def get_model_path(name: str) -> Path:
    """Return the path of the entry `name` in `models`. A missing entry of a read-only cache gets a temporary path."""
    cached_path = _get_cache_root() / "models" / name
    return cached_path if os.access(cached_path, os.R_OK) else get_writable_directory("models") / name


def get_writable_directory(subdirectory: str) -> Path:
    """Return the cache `subdirectory`, or if it is read-only, a private temporary directory that is deleted at exit."""
    with suppress(OSError):
        if os.access(path := get_cache_directory(subdirectory), os.W_OK):
            return path
    return Path(_create_temporary_directory().name)


@lru_cache
def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="faceveil-")


def _get_cache_root() -> Path:
    return Path(os.environ.get("FACEVEIL_CACHE") or platformdirs.user_cache_path("faceveil"))


def _list_cache_entries() -> list[Path]:
    return [entry for entry in get_cache_directory("work").iterdir() if CACHE_ENTRY_PATTERN.fullmatch(entry.name)]


def get_cache_size() -> int:
    """Return the total size in bytes of the cached results and training checkpoints."""
    return sum(file.stat().st_size for entry in _list_cache_entries() for file in (entry, *entry.rglob("*")))


def clear_cache() -> None:
    """Delete the cached results and training checkpoints. Models and files of other programs are kept."""
    for entry in _list_cache_entries():
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def compute_cache_key(*parts: object) -> bytes:
    """Return the SHA-256 digest of `parts`. A part that is not `bytes` is represented by its `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        content = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(len(content).to_bytes(8))
        digest.update(content)
    return digest.digest()


def get_or_compute(keys: Sequence[bytes], compute: Callable[[list[int]], Sequence[bytes]]) -> list[bytes]:
    """Return the value of each of `keys`, computing and storing those that are not cached.

    Args:
        keys: The cache keys, from `compute_cache_key`.
        compute: Takes the indices of the missing keys, and returns their values in the same order.
    """
    if not _is_enabled.get():
        return list(compute(list(range(len(keys)))))
    if (database_path := get_writable_directory("work") / DATABASE_NAME).parent != _get_cache_root() / "work":
        raise FaceveilError(f"The cache {_get_cache_root()} is read-only. Use --no-cache, or set FACEVEIL_CACHE.")
    try:
        with closing(sqlite3.connect(database_path, timeout=LOCK_TIMEOUT_SECONDS)) as database:
            database_path.chmod(stat.S_IRUSR | stat.S_IWUSR)
            database.execute("PRAGMA page_size = 16384")
            database.execute("CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, value BLOB)")
            query = f"SELECT key, value FROM results WHERE key IN ({','.join('?' * len(keys))})"
            stored = dict(database.execute(query, keys))
            values = {index: stored[key] for index, key in enumerate(keys) if key in stored}
            if missing_indices := [index for index in range(len(keys)) if index not in values]:
                values.update(zip(missing_indices, compute(missing_indices), strict=True))
                new_rows = [
                    (keys[index], values[index])
                    for index in missing_indices
                    if not isinstance(values[index], UncachedValue)
                ]
                with database:
                    database.executemany("INSERT OR IGNORE INTO results VALUES (?, ?)", new_rows)
    except sqlite3.DatabaseError as error:
        raise FaceveilError(
            f"The cache {database_path} failed: {error}. `faceveil cache --clear` empties it."
        ) from None
    return [values[index] for index in range(len(keys))]


@lru_cache
def hash_source_code(package: Path) -> bytes:
    """Return a digest of the Python files that are directly in the directory `package`."""
    return compute_cache_key(*(file.read_bytes() for file in sorted(package.glob("*.py"))))
