"""Atomic and private file output, validation of output paths, and versioned JSON files."""

import glob
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import h5py
import numpy as np

from faceveil.core.errors import FaceveilError
from faceveil.core.records import FORMAT_VERSION, Json, PathLike
from faceveil.io.overwrite import check_replaceable, publish_exclusively

TEXT_BLOCK_ROW_COUNT = 1 << 16


@contextmanager
def write_atomically(path: PathLike, private: bool = True, force: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is renamed to `path` only on success.

    Only the owner can open the output while it is written. If `path` is a symbolic link, its target is replaced.

    Args:
        path: The final path.
        private: If False, the output gets the permissions of the file that it replaces, or the default ones.
        force: If False, the output must be a file, and it does not replace a file that holds a key or protected
            templates, even one that a concurrent process has written meanwhile.
    """
    path = Path(os.path.realpath(path) if Path(path).is_symlink() else path)
    if path.exists() and not path.is_file() and not path.is_dir():
        raise FaceveilError(f"{path} is a device or a pipe, and an output must be a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    for stale_path in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        if (writer_pid := stale_path.name.split(".")[-2]).isdecimal() and _has_process_exited(int(writer_pid)):
            _remove_path(stale_path)  # A killed process could not remove it.
    # Only the owner can enter a temporary directory, whatever permissions a library gives to the files in it.
    with tempfile.TemporaryDirectory(f".{os.getpid()}.partial", f".{path.name}.", path.parent) as private_directory:
        partial = Path(private_directory, path.name)
        yield partial
        if private:
            for written_path in (partial, *partial.rglob("*")):
                if not written_path.is_symlink():
                    written_path.chmod(written_path.stat().st_mode & stat.S_IRWXU)
        elif path.exists():
            shutil.copymode(path, partial)
        if force:
            partial.replace(path)
        else:
            publish_exclusively(partial, path)


def _has_process_exited(pid: int) -> bool:
    """Return True if no process has the id `pid`. On Windows, where signal 0 interrupts a process, return False."""
    if os.name != "posix":
        return False
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return not isinstance(error, PermissionError)
    return False


def _remove_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def check_output_path(output: PathLike, suffixes: tuple[str, ...], *inputs: object, force: bool = False) -> None:
    """Raise FaceveilError if `output` cannot be written safely. Call this before the computation starts.

    Args:
        output: The output file, whose directory must be writable.
        suffixes: The allowed suffixes, in lower case.
        inputs: The inputs that `output` must not replace. Values that are not paths are ignored. A directory protects
            only files of other types, such as photos behind a link, so also list the tables that are read from it.
        force: Whether a file that holds a key or protected templates may be replaced. Pass the same value to
            `write_atomically`, which repeats the check when it publishes the file.
    """
    output = Path(output)
    if output.suffix.lower() not in suffixes or output.is_dir():
        raise FaceveilError(f"{output} must be a file whose name ends in {' or '.join(suffixes)}.")
    check_writable(Path(os.path.realpath(output)).parent)
    if not output.exists():
        return
    target = output.resolve()
    for source in (Path(source) for source in inputs if isinstance(source, str | os.PathLike)):
        if target.suffix.lower() not in suffixes and source.is_dir() and target.is_relative_to(source.resolve()):
            raise FaceveilError(f"{output} may also be an input, as it is in {source}. Choose another name for it.")
        if source.exists() and output.samefile(source):
            raise FaceveilError(f"{output} is also an input. Choose another name for the output.")
    if not force:
        check_replaceable(output)


def check_writable(output_directory: PathLike) -> None:
    """Raise FaceveilError unless files can be created in `output_directory`, which need not exist yet."""
    directory = Path(output_directory).absolute()
    try:
        existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
        Path(tempfile.mkdtemp(prefix=".faceveil.", dir=existing_ancestor)).rmdir()
    except OSError as error:
        raise FaceveilError(f"The output directory {directory} is not writable: {error.strerror}.") from None


def check_empty_directory(directory: PathLike) -> None:
    """Raise FaceveilError unless `directory` is new or empty, and is writable."""
    if (path := Path(directory)).exists() and (not path.is_dir() or any(path.iterdir())):
        raise FaceveilError(f"{directory} is not empty. Choose a new directory.")
    check_writable(directory)


def fill_directory(directory: PathLike) -> AbstractContextManager[Path]:
    """Return a context that yields the path at which to write `directory`. A new directory is created atomically.

    An existing one may be a shell's working directory, so it is filled and never replaced.
    """
    return nullcontext(Path(directory)) if Path(directory).exists() else write_atomically(directory)


def check_format_version(version: int, path: PathLike) -> None:
    """Raise FaceveilError if the format `version` of the file `path` is newer than FORMAT_VERSION."""
    if version > FORMAT_VERSION:
        raise FaceveilError(
            f"{path} has format version {version}, and this faceveil reads up to {FORMAT_VERSION}. Upgrade faceveil."
        )


def write_json(path: PathLike, content: Json) -> None:
    """Write `content` and the format version to `path` atomically, with owner-only permissions."""
    with write_atomically(path) as partial:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, allow_nan=False)
        partial.write_text(text + "\n", encoding="utf-8")


def read_json(path: PathLike) -> Json:
    """Return the content of a file from `write_json`, after checking and removing its format version."""
    content = json.loads(Path(path).read_text(encoding="utf-8"))
    check_format_version(content.pop("format_version"), path)
    return content


def write_text_dataset(file: h5py.File, name: str, values: np.ndarray) -> None:
    """Write the strings `values`, of shape (N,), as the HDF5 dataset `name`."""
    dataset = file.create_dataset(name, values.shape, h5py.string_dtype(), track_times=False)
    for start in range(0, len(values), TEXT_BLOCK_ROW_COUNT):
        dataset[start : start + TEXT_BLOCK_ROW_COUNT] = values[start : start + TEXT_BLOCK_ROW_COUNT].astype(object)


def hash_file(path: PathLike) -> str:
    """Return the hexadecimal SHA-256 hash of the file `path`."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_project_files_directory() -> Path:
    """Return the directory of `dvc.yaml`, the stages and the sample backbone, in a wheel or in the checkout."""
    package = Path(__file__).parent.parent
    return package / "_project" if (package / "_project").is_dir() else package.parent


def to_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return one path or an iterable of paths as a list of `Path` objects."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
