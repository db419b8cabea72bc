"""What `dvc push` and `dvc exp push` upload to a remote, which is a local directory here."""

import subprocess
from pathlib import Path

import pytest
from dvc.repo import Repo

import faceveil
from tests.conftest import run_program
from tests.projects import commit_all, update_params

pytestmark = pytest.mark.slow

MARKER = "placeholder for "
PIPELINE_FILES = ("dvc.yaml", "studies/balance/stages/dvc.yaml")
REPORTS = {
    "metrics/report.html",
    "metrics/results.csv",
    "metrics/paper/ieee",
    "studies/balance/paper",
    "studies/balance/report.html",
    "studies/balance/results.csv",
}


def write_placeholder(path, label):
    """Write a file that names `label`. A `path` without a suffix becomes a directory that holds the file."""
    file = path if path.suffix else path / "placeholder.txt"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(MARKER + label)


def commit_placeholder_outputs(project):
    """Record a placeholder for each output of both pipelines, and return the paths of the cached outputs."""
    with Repo(str(project)) as repository:
        outputs = list(repository.index.outs)
        for output in outputs:
            write_placeholder(Path(output.fs_path), output.def_path)
        for dependency in repository.index.deps:
            if not dependency.exists:
                owner = next(output for output in outputs if Path(dependency.fs_path).is_relative_to(output.fs_path))
                write_placeholder(Path(dependency.fs_path), owner.def_path)
        repository.commit(force=True)
    commit_all(project)
    return {output.def_path for output in outputs if output.use_cache}


def list_uploaded_outputs(remote):
    contents = (file.read_text() for file in remote.rglob("*") if file.is_file())
    return {content.removeprefix(MARKER) for content in contents if content.startswith(MARKER)}


def test_push_commands_upload_only_reports_until_the_project_opts_in(tmp_path, monkeypatch):
    project = faceveil.init(tmp_path / "project")
    monkeypatch.chdir(project)
    (templates_file := tmp_path / "templates.npz").touch()
    entry = {"file": str(templates_file), "labels": str(templates_file), "backbone": "drawn"}
    update_params(project, templates={"store": entry}, downloads=["lfw"], paper={"ieee": 89})
    (project / "studies/balance/.dvcignore").unlink()
    subprocess.run(["git", "init", "--quiet", "--bare", git_remote := tmp_path / "origin.git"], check=True)
    for name in ("default", "experiments"):
        run_program("dvc", "remote", "add", name, tmp_path / name, *["--default"] * (name == "default"))
    cached_outputs = commit_placeholder_outputs(project)
    assert {"data/crops/drawn.h5", "data/templates/drawn/store.h5", "data/balance/datasets/drawn"} < cached_outputs

    run_program("dvc", "push", "--run-cache", "--all-branches")
    assert list_uploaded_outputs(tmp_path / "default") == REPORTS
    run_program("dvc", "exp", "save")
    run_program("dvc", "exp", "push", "--run-cache", "--remote", "experiments", git_remote)
    assert list_uploaded_outputs(tmp_path / "experiments") == REPORTS

    for file in map(Path, PIPELINE_FILES):
        file.write_text(file.read_text().replace("{push: false}", "{push: true}"))
    run_program("dvc", "push")
    assert list_uploaded_outputs(tmp_path / "default") == cached_outputs
