"""Creating a project: the pipeline's files, its parameters and its git repository."""

import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise, takewhile
from pathlib import Path

from ruamel.yaml import YAML

from faceveil.core.errors import FaceveilError
from faceveil.core.records import Json
from faceveil.io.files import get_project_files_directory

PARAMS_FILE = "params.yaml"
PIPELINE_FILES = ("dvc.yaml", "studies/balance/dvc.yaml", "studies/balance/stages/dvc.yaml")
# Glob patterns of the files that a project copies from the checkout, or from the wheel's copy of them.
COPIED_PATTERNS = (
    *PIPELINE_FILES,
    ".dvcignore",
    ".gitignore",
    "data/README.md",
    "methods/README.md",
    "models/drawn.onnx",
    "stages/*.py",
    "studies/__init__.py",
    "studies/alpha.py",
    "studies/balance/.gitignore",
    "studies/balance/__init__.py",
    "studies/balance/stages/*.py",
)
TEMPLATE_DIRECTORY = Path(__file__).with_name("project_template")
# Running the pipeline in a checkout changes these files, so a project gets their defaults from TEMPLATE_DIRECTORY.
DEFAULT_FILES = {
    PARAMS_FILE: TEMPLATE_DIRECTORY / "params.yaml",
    ".dvc/config": TEMPLATE_DIRECTORY / "dvc-config",
    "studies/balance/params.yaml": TEMPLATE_DIRECTORY / "balance-params.yaml",
    "studies/balance/.dvcignore": TEMPLATE_DIRECTORY / "balance-dvcignore",
}
# An item of a stage's `deps` that names a package of the library. It always follows the stage's script.
LIBRARY_DEPENDENCY = re.compile(r",\s+faceveil/[\w./]+")
BACKBONE_STAGE = re.compile(r"^  backbone:\n(?:    .*\n)+\n", re.MULTILINE)
YAML_LINE_WIDTH = 120


def list_project_files() -> dict[str, Path]:
    """Return the source of each file of a new project, by its path in the project."""
    root = get_project_files_directory()
    copied = {file.relative_to(root).as_posix(): file for pattern in COPIED_PATTERNS for file in root.glob(pattern)}
    return copied | DEFAULT_FILES | {"README.md": TEMPLATE_DIRECTORY / "README.md"}


def create_project(directory: Path, overrides: Json) -> None:
    """Write a project to `directory`, and commit it to a new git repository.

    Args:
        directory: An empty directory, which is created if it does not exist.
        overrides: Top-level keys of `params.yaml`, with the values that replace their defaults.
    """
    for name, source in list_project_files().items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, directory / name)
    _override_params(directory / PARAMS_FILE, overrides)
    has_models = all(overrides.get("backbones", {}).values())
    for name in PIPELINE_FILES:
        _adapt_pipeline(directory / name, has_models)
    # DVC makes cached files world-readable, and they include face crops and templates.
    (directory / ".dvc" / "cache").mkdir(mode=0o700)
    if sys.prefix != sys.base_prefix and os.name == "posix":
        # The stages put `.venv/bin` on PATH, so they run in the environment that created the project.
        (directory / ".venv").symlink_to(sys.prefix)
    _initialize_repository(directory)


def print_baseline_hint(summary_file: Path) -> None:
    """Print how to give `dvc metrics diff` a baseline, unless the last commit contains `summary_file`."""
    if _run_git(summary_file.parent, "cat-file", "-e", f"HEAD:./{summary_file.name}").returncode:
        command = 'git add --all && git commit -m "Add the baseline"'
        print(f"`dvc metrics diff` compares with the last commit, which has no results yet. Run: {command}")


def _adapt_pipeline(file: Path, has_models: bool) -> None:
    """Remove from a `dvc.yaml` the dependencies on the library, which is installed outside a project.

    Without models the backbone stage is removed too, because DVC cannot interpolate the `model` of an empty entry.
    """
    text = LIBRARY_DEPENDENCY.sub("", file.read_text(encoding="utf-8"))
    file.write_text(text if has_models else BACKBONE_STAGE.sub("", text), encoding="utf-8")


def _override_params(file: Path, overrides: Json) -> None:
    """Replace top-level values of a YAML file, and keep its comments."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, YAML_LINE_WIDTH
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = file.read_text(encoding="utf-8")
    document, lines = yaml.load(text), text.splitlines()
    for key, next_key in pairwise([*document, None]):
        if key not in overrides or overrides[key] == document[key]:
            continue
        # ruamel attaches the comment above `next_key` to the value of `key`, or to `next_key` after a flow-style
        # collection. Both are cleared, and the comment is attached again from the text.
        document.ca.items.get(key, [None] * 3)[2] = None
        document[key] = overrides[key]
        if next_key:
            document.ca.items.get(next_key, [None] * 2)[1] = None
            comment = _get_comment_above(lines, document.lc.key(next_key)[0])
            document.yaml_set_comment_before_after_key(next_key, before=comment or None)
    yaml.dump(document, file)


def _get_comment_above(lines: list[str], line_index: int) -> str:
    """Return the comment lines and empty lines directly above `lines[line_index]`, without their `#`."""
    comment_lines = list(takewhile(lambda line: line[:1] in ("", "#"), reversed(lines[:line_index])))
    return "".join(f"{line.removeprefix('#').strip()}\n" for line in reversed(comment_lines))


def _initialize_repository(directory: Path) -> None:
    _run_git(directory, "init")
    # DVC experiments are commits too, so the repository needs a configured author.
    for key, value in (("user.name", "faceveil"), ("user.email", "faceveil@localhost")):
        if not _run_git(directory, "config", key).stdout.strip():
            _run_git(directory, "config", key, value)
    _run_git(directory, "add", "--all")
    if (commit := _run_git(directory, "commit", "--message", "Start a faceveil project")).returncode:
        raise FaceveilError(f"git could not commit the project: {commit.stderr.strip()}")


def _run_git(directory: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["git", *arguments], cwd=directory, capture_output=True, text=True, check=False)
