"""The pipelines' definitions, their stage scripts, and the API that the scripts use."""

import ast
import importlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import faceveil
from faceveil.pipeline import write_plots
from faceveil.pipeline.params import read_yaml
from tests.conftest import ROOT, run_program
from tests.populations import generate_population
from tests.projects import run_script, update_params

SCRIPT_DIRECTORIES = {"dvc.yaml": "stages", "studies/balance/stages/dvc.yaml": "studies/balance/stages"}
PUBLIC_PACKAGES = ("faceveil", "faceveil.pipeline", "faceveil.balance")
STAGES_BEFORE_TRAINING = ("draw", "download", "backbone", "prepare", "align", "extract", "templates")


def read_stages(pipeline_file):
    return {name: stage.get("do", stage) for name, stage in read_yaml(ROOT / pipeline_file)["stages"].items()}


def list_scripts(directory):
    return sorted((ROOT / directory).glob("[!_]*.py"))


@pytest.mark.parametrize("pipeline_file", SCRIPT_DIRECTORIES)
def test_pipeline_file_is_within_the_size_limits(pipeline_file):
    content = (ROOT / pipeline_file).read_bytes()
    assert len(content) <= 5000
    assert max(map(len, content.splitlines())) <= 120


@pytest.mark.parametrize(("pipeline_file", "directory"), SCRIPT_DIRECTORIES.items())
def test_each_stage_depends_on_its_script_and_at_most_two_packages(pipeline_file, directory):
    stages = read_stages(pipeline_file)
    assert stages.keys() == {script.stem for script in list_scripts(directory)}
    for name, stage in stages.items():
        assert f"{directory}/{name}".replace("/", ".") in stage["cmd"].split()
        assert stage["deps"][0] == f"{directory}/{name}.py"
        packages = [path for path in stage["deps"] if path.startswith("faceveil/")]
        assert len(packages) == len(set(packages)) <= 2
        assert all((ROOT / package).is_dir() for package in packages), name


@pytest.mark.parametrize(
    "code", ["faceveil/evaluation/head_fitting.py", "faceveil/methods/angular/training.py", "stages/train.py"]
)
def test_no_stage_before_training_depends_on_training_code(code):
    stages = read_stages("dvc.yaml")
    dependent_stages = {name for name, stage in stages.items() if any(map(Path(code).is_relative_to, stage["deps"]))}
    assert "train" in dependent_stages
    assert dependent_stages.isdisjoint(STAGES_BEFORE_TRAINING)


def test_scripts_import_only_public_names_that_have_a_docstring():
    scripts = [script for directory in SCRIPT_DIRECTORIES.values() for script in list_scripts(directory)]
    for script in (*scripts, ROOT / "studies/alpha.py"):
        for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("faceveil"):
                assert node.module in PUBLIC_PACKAGES, script
                package = importlib.import_module(node.module)
                assert {name.name for name in node.names} <= set(package.__all__), script
    for package in map(importlib.import_module, PUBLIC_PACKAGES[1:]):
        assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []


def test_scripts_before_training_import_neither_torch_nor_scikit_learn():
    imports = "; ".join(f"import stages.{stage}" for stage in (*STAGES_BEFORE_TRAINING, "configure"))
    code = f"{imports}; import sys; print(sorted(sys.modules.keys() & {{'numpy', 'torch', 'sklearn'}}))"
    assert run_program("python", "-c", code, cwd=ROOT).stdout == "['numpy']\n"


def test_script_with_a_missing_argument_prints_its_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_script("train", "drawn")
    assert "train.py takes BACKBONE METHOD." in capsys.readouterr().err


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory whose params.yaml lists two built-in and two custom methods."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "params.yaml", tmp_path)
    (tmp_path / "methods").mkdir()
    for name in ("first", "second"):
        (tmp_path / "methods" / f"{name}.py").touch()
    update_params(tmp_path, methods=["veil", "angular", "first", "second"], own_methods={"first": {}, "second": None})
    return tmp_path


def test_configure_changes_only_the_files_of_affected_methods(project):
    configs = {}

    def list_changed_methods():
        run_script("configure")
        current = {file.stem: file.read_bytes() for file in (project / "data/methods").iterdir()}
        changed = {name for name in current if current[name] != configs.get(name)}
        configs.update(current)
        shutil.rmtree(project / "data/methods")
        return changed

    assert list_changed_methods() == {"veil", "angular", "first", "second"}
    update_params(project, alpha=26)
    assert list_changed_methods() == {"angular"}
    (project / "methods/first.py").write_text("# changed\n")
    assert list_changed_methods() == {"first"}
    update_params(project, own_methods={"first": {}, "second": {"rank": 3}})
    assert list_changed_methods() == {"second"}


def test_configure_warns_about_methods_that_are_defined_and_not_listed(project, capsys):
    update_params(project, methods=["veil", "first"])
    run_script("configure")
    warnings = capsys.readouterr().err.splitlines()
    assert [warning.split("'")[3] for warning in warnings] == ["angular", "second"]


def test_configure_names_the_missing_file_of_a_custom_method(project, capsys):
    (project / "methods/second.py").unlink()
    with pytest.raises(SystemExit, match="2"):
        run_script("configure")
    assert "there is no file methods/second.py" in capsys.readouterr().err


@pytest.mark.parametrize(("noise", "expected_file_count"), [(0.2, 0), (1.5, 2)])
def test_det_plot_is_written_only_if_it_has_points(tmp_path, kernel_attackers_only, noise, expected_file_count):
    audit = faceveil.Audit.model_validate(faceveil.audit(generate_population(20, 20, noise=noise)))
    write_plots(SimpleNamespace(audits=[audit]), tmp_path / "det", tmp_path / "training")
    assert len(list((tmp_path / "det").iterdir())) == expected_file_count
