"""Creating a project with `faceveil init`."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import faceveil
from faceveil import FaceveilError
from faceveil.pipeline import import_templates, load_params
from faceveil.pipeline.params import read_yaml
from faceveil.pipeline.project import DEFAULT_FILES, PIPELINE_FILES, TEMPLATE_DIRECTORY, list_project_files
from tests.conftest import ROOT, SYNTHETIC_BACKBONE_PATH
from tests.populations import generate_population


def read_files(project):
    return {name: (project / name).read_bytes() for name in list_project_files()}


def run_git(project, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=project, text=True)


def test_new_project_is_committed_with_its_scripts_readme_and_data_directory(tmp_path):
    project = faceveil.init(tmp_path / "project")
    committed_files = set(run_git(project, "ls-files").split())
    scripts = {f"stages/{stage}.py" for stage in read_yaml(project / "dvc.yaml")["stages"]}
    assert {"README.md", "data/README.md", "methods/README.md", "studies/alpha.py", *scripts} <= committed_files
    assert committed_files == list_project_files().keys()
    assert "analytics = false" in (project / ".dvc/config").read_text()
    for name in ("dvc_plots/index.html", "data/crops/drawn.h5"):
        (project / name).parent.mkdir()
        (project / name).touch()
    assert not run_git(project, "status", "--porcelain")


@pytest.mark.parametrize("pipeline_file", PIPELINE_FILES)
def test_project_stages_equal_the_checkouts_without_library_dependencies(tmp_path, pipeline_file):
    expected = read_yaml(ROOT / pipeline_file)
    for stage in expected["stages"].values():
        if dependencies := stage.get("do", stage).get("deps"):
            dependencies[:] = [path for path in dependencies if not path.startswith("faceveil/")]
    assert read_yaml(faceveil.init(tmp_path / "project") / pipeline_file) == expected


def test_lfw_study_downloads_only_missing_inputs_and_keeps_each_comment_once(tmp_path):
    def read_comments(file):
        return [line for line in file.read_text().splitlines() if line.startswith("#")]

    project = faceveil.init(tmp_path / "study", "lfw", backbone=SYNTHETIC_BACKBONE_PATH)
    assert load_params(project / "params.yaml").downloads == ["lfw", "lfw-labels"]
    assert load_params(project / "params.yaml").reference == ["fairface"]
    assert read_comments(project / "params.yaml") == read_comments(DEFAULT_FILES["params.yaml"])


def test_lfw_study_with_own_copies_of_all_inputs_downloads_nothing(sample, tmp_path):
    inputs = {"photos": sample / "images", "labels": sample / "labels.csv", "backbone": SYNTHETIC_BACKBONE_PATH}
    params = load_params(faceveil.init(tmp_path / "study", "lfw", **inputs) / "params.yaml")
    assert (params.downloads, params.reference) == ([], [])


def test_attributes_are_top_level_and_label_options_belong_to_the_dataset(sample, tmp_path):
    subjects = [directory.name for directory in (sample / "images").iterdir() if directory.is_dir()]
    rows = [f"{name},{'FM'[number % 2]},{'xyz'[number % 3]}" for number, name in enumerate(subjects)]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["who,gender,Site", *rows]))
    options = {
        "photos": sample / "images",
        "labels": labels,
        "backbone": SYNTHETIC_BACKBONE_PATH,
        "person_column": "who",
    }
    params = read_yaml(faceveil.init(tmp_path / "project", **options, attributes=["Site"]) / "params.yaml")
    assert params["attributes"] == ["gender", "site"]
    assert params["datasets"]["photos"].keys() == {"photos", "labels", "person_column"}


def test_project_on_templates_has_no_backbone_stage_and_rejects_a_missing_attribute(tmp_path):
    generate_population(20, 20, 2, width=16).save(templates := tmp_path / "templates.npz")
    project = faceveil.init(tmp_path / "project", templates=templates)
    assert read_yaml(project / "params.yaml")["attributes"] == ["gender"]
    assert read_yaml(ROOT / "dvc.yaml")["stages"].keys() - read_yaml(project / "dvc.yaml")["stages"] == {"backbone"}
    with pytest.raises(FaceveilError, match="age"):
        faceveil.init(tmp_path / "mistyped", templates=templates, attributes=["age"])


def test_existing_file_or_non_empty_directory_is_rejected(tmp_path):
    (file := tmp_path / "notes.txt").touch()
    for path in (tmp_path, file):
        with pytest.raises(FaceveilError, match="is not empty"):
            faceveil.init(path)
    assert list(tmp_path.iterdir()) == [file]


def test_wheel_includes_every_file_of_a_project():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    included = build["targets"]["wheel"]["force-include"]
    assert included == {name: f"faceveil/_project/{name}" for name in included}
    copied = [name for name, source in list_project_files().items() if not source.is_relative_to(TEMPLATE_DIRECTORY)]
    assert [name for name in copied if not any(map(Path(name).is_relative_to, included))] == []


def test_new_project_is_independent_of_changes_from_running_a_checkout(tmp_path, monkeypatch):
    expected, checkout = read_files(faceveil.init(tmp_path / "expected")), tmp_path / "checkout"
    for name, source in list_project_files().items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, checkout / name)
    (checkout / "params.yaml").write_text("alpha: 26\n")
    (checkout / ".dvc/config").write_text("[core]\n    remote = shared\n")
    (checkout / "studies/balance/.dvcignore").unlink()
    monkeypatch.setattr("faceveil.pipeline.project.get_project_files_directory", lambda: checkout)
    assert read_files(faceveil.init(tmp_path / "project")) == expected


def test_repeated_templates_flag_keeps_every_file(cli, tmp_path):
    files = {name: tmp_path / f"{name}.npz" for name in ("a", "b")}
    for width, file in zip((16, 24), files.values(), strict=True):
        generate_population(20, 20, 2, width=width).save(file)
    assert cli("init", tmp_path / "project", "--templates", files["a"], "--templates", files["b"])[0] == 0
    params = load_params(tmp_path / "project/params.yaml")
    assert {name: source.file for name, source in params.templates.items()} == files
    assert {name: params.get_training_sets(name) for name in params.backbones} == {"a": {"a": ["a"]}, "b": {"b": ["b"]}}


@pytest.mark.parametrize(("flag", "message"), [("--photos", "Give --photos once"), ("--labels", "given 2 times")])
def test_repeated_dataset_flag_is_rejected(cli, sample, tmp_path, flag, message):
    arguments = {
        "--photos": sample / "images",
        "--labels": sample / "labels.csv",
        "--backbone": SYNTHETIC_BACKBONE_PATH,
    }
    flags = [item for pair in (*arguments.items(), (flag, arguments[flag])) for item in pair]
    status, _, error = cli("init", tmp_path / "project", *flags)
    assert (status, message in error) == (2, True)


def test_vector_type_is_used_to_import_a_directory_of_raw_bytes(cli, tmp_path):
    templates = generate_population(20, 20, 2, width=16)
    embeddings = templates.embeddings.astype("<f2")
    columns = {"identity": templates.identity, "gender": templates.gender, "embedding": list(map(bytes, embeddings))}
    (directory := tmp_path / "store.parquet").mkdir()
    parquet.write_table(pa.table(columns), directory / "part-0.parquet")
    status, _, error = cli("init", tmp_path / "project", "--templates", directory, "--vector-type", "float16")
    assert status == 0, error
    params = load_params(tmp_path / "project/params.yaml")
    imported = import_templates(params.templates["templates"], params.split)[1]
    np.testing.assert_array_equal(imported.embeddings, embeddings)
