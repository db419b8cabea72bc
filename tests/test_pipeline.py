"""Real DVC on a copy of the checkout. The tests share one project, and each leaves it up to date."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

import faceveil
from faceveil import FaceveilError
from faceveil.pipeline.params import load_params
from tests.conftest import ROOT, run_program
from tests.populations import generate_population
from tests.projects import (
    add_backbone,
    add_custom_method,
    commit_all,
    create_checkout_project,
    edit_params,
    parse_executed_stages,
    read_summary,
    run_dvc,
    run_stages,
    update_options,
    update_params,
)

ANGULAR_STAGES = {"configure", "train@drawn-angular", "evaluate@drawn-angular", "report"}
VEIL_STAGES = {"train@drawn-veil", "evaluate@drawn-veil"}
CUSTOM_STAGES = {"configure", "train@own-mine", "evaluate@own-mine", "report"}


def get_changed_stages(project):
    return set(json.loads(run_dvc(project, "status", "--json", "dvc.yaml")))


def read_report(project):
    return (project / "metrics" / "report.html").read_text(encoding="utf-8")


def get_documented_command(start):
    """Return the arguments of the manual's only DVC command that begins with `start`."""
    (command,) = re.findall(rf"(?m)^dvc ({start}.*)", (ROOT / "docs/how-to/experiments.md").read_text(encoding="utf-8"))
    return shlex.split(command, comments=True)


@pytest.fixture(scope="module")
def project(tmp_path_factory, private_cache):
    project = create_checkout_project(tmp_path_factory.mktemp("pipeline"))
    run_stages(project, "repro")
    commit_all(project)
    return project


@pytest.mark.slow
def test_summary_has_every_method_and_is_marked_as_synthetic(project):
    metrics = read_summary(project)
    assert metrics["drawn_faces"]
    assert set(metrics["drawn"]) == {"unprotected", "veil", "angular"}
    assert metrics["drawn"]["unprotected"]["photos"]["accuracy"] > 0.9
    assert all(results["photos"]["leakage_complexion"] >= 0.333 for results in metrics["drawn"].values())
    assert metrics["drawn"]["unprotected"]["photos"]["leakage_complexion"] > 0.5
    assert "synthetic faces" in read_report(project)
    assert run_stages(project, "repro") == set()
    assert [file.name for file in (project / "data" / "crops").iterdir()] == ["photos.h5"]
    plots = json.loads(run_dvc(project, "plots", "diff", "--json"))["data"]
    assert all(any(f"metrics/plots/{kind}" in name for name in plots) for kind in ("det", "training"))


@pytest.mark.slow
def test_alpha_reruns_only_the_angular_head_and_reverting_uses_the_run_cache(project):
    before = read_summary(project)
    assert run_stages(project, "exp", "run", "-S", "alpha=26") == ANGULAR_STAGES
    changed = json.loads(run_dvc(project, "metrics", "diff", "--json"))["metrics/summary.json"]
    assert changed
    assert all(key.startswith("drawn.angular.") for key in changed)
    assert any({"old", "new"} <= change.keys() for change in changed.values())
    table = run_dvc(project, *get_documented_command("exp show"))
    assert re.search(r"Experiment .*leakage .*eer .*alpha", table)
    assert max(map(len, table.splitlines())) <= 160
    assert run_stages(project, "exp", "run", "-S", "alpha=20") == set()
    assert read_summary(project) == before


@pytest.mark.slow
def test_alpha_study_queues_experiments_that_rerun_only_the_angular_head(project):
    table = run_program("python", "-m", "studies.alpha", "11", cwd=project).stdout
    assert re.search(r"(?m)^alpha +11 +20$", table)
    assert len(re.findall(r"(?m)^p, ", table)) == 4
    names = re.findall(r"alpha-11-\w+", run_program("dvc", "queue", "status", cwd=project).stdout)
    assert run_stages(project, "queue", "logs", names[0]) == ANGULAR_STAGES


@pytest.mark.slow
def test_changed_gender_label_reruns_neither_align_nor_extract(project):
    labels = project.parent / "own" / "labels.csv"
    labels.write_text((before := labels.read_text()).replace(",male", ",female", 1))
    assert run_stages(project, "repro", "extract") == {"prepare@photos"}
    assert get_changed_stages(project) == {"unprotected@drawn", *VEIL_STAGES, *ANGULAR_STAGES} - {"configure", "report"}
    labels.write_text(before)
    assert run_stages(project, "repro") == set()


@pytest.mark.slow
def test_training_code_reruns_no_stage_before_the_templates(project):
    code = project / "faceveil" / "evaluation" / "head_fitting.py"
    code.write_text((before := code.read_text()) + "# changed\n")
    assert get_changed_stages(project) == {"unprotected@drawn", *VEIL_STAGES, *ANGULAR_STAGES} - {"configure", "report"}
    code.write_text(before)


@pytest.mark.slow
def test_new_backbone_or_dataset_runs_only_its_dependent_stages(project):
    expected_stages = add_backbone(project)
    assert get_changed_stages(project) == expected_stages

    def add_dataset(params):
        del params["backbones"]["bgr"]
        params["drawings"] = {"other": {"people": 30, "photos_each": 2, "seed": 8}}
        params["datasets"]["other"] = {"photos": "data/sources/other/images", "labels": "data/sources/other/labels.csv"}

    edit_params(project, add_dataset)
    dataset_stages = {"draw@other", "prepare@other", "align@other", "extract@other-drawn"}
    assert run_stages(project, "repro") == dataset_stages | {"unprotected@drawn"} | ANGULAR_STAGES
    assert set(read_summary(project)["drawn"]["angular"]) == {"photos", "photos_to_other"}
    assert set(read_summary(project)["drawn"]) == {"unprotected", "angular"}


@pytest.mark.slow
def test_custom_method_is_trained_compared_and_shared_without_a_warning(tmp_path):
    generate_population(70, 70, 2, width=32, mean=2).save(tmp_path / "t.npz")
    project = faceveil.init(tmp_path / "project", templates=tmp_path / "t.npz")
    update_options(project, "angular", epochs=2)
    update_params(project, seeds=[0, 1])
    method = add_custom_method(project)
    stdout = run_dvc(project, "repro")
    assert {"templates@templates", *CUSTOM_STAGES} <= set(parse_executed_stages(stdout))
    metrics = {name: results["templates"] for name, results in read_summary(project)["own"].items()}
    assert metrics["mine"]["leakage"] < 0.8 < metrics["unprotected"]["leakage"]
    assert [name for name in metrics if "eer_std" in metrics[name]] == ["angular"]
    assert re.search(r"<th>unprotected</th><td><span>mine</span></td>\s*<td><span>\+\d\d\.\d\*", read_report(project))
    subprocess.run(re.search(r"no results yet\. Run: (.+)", stdout)[1], shell=True, cwd=project, check=True)

    # Only the comparator changes, so the head stays as it was.
    method.write_text(method.read_text().replace("norm(first - second,", "norm((first - second)[:, :4],"))
    stdout = run_dvc(project, "repro")
    assert set(parse_executed_stages(stdout)) == CUSTOM_STAGES
    assert "no results yet" not in stdout
    assert read_summary(project)["own"]["mine"]["templates"]["eer"] > 2 * metrics["mine"]["eer"]

    run_dvc(project, "remote", "add", "--default", "shared", remote := tmp_path / "remote")
    commit_all(project)
    subprocess.run(["git", "clone", "--quiet", project, clone := tmp_path / "clone"], check=True)
    run_dvc(project, "push", "--run-cache")
    assert len([file for file in (remote / "files").rglob("*") if file.is_file()]) == 2
    assert b"p0_0001" in (project / "data/index/templates.json").read_bytes()
    assert not any(b"p0_0" in file.read_bytes() for file in remote.rglob("*") if file.is_file())
    run_dvc(clone, *get_documented_command("pull report"))
    assert (clone / "metrics/results.csv").read_text() == (project / "metrics/results.csv").read_text()
    assert '"mine"' in (clone / "metrics/results.csv").read_text()
    assert (read_summary(clone), read_report(clone)) == (read_summary(project), read_report(project))
    pipeline_file = project / "dvc.yaml"
    pipeline_file.write_text(pipeline_file.read_text().replace("{push: false}", "{push: true}"))
    run_dvc(project, "push")
    run_dvc(clone, "pull")
    assert get_changed_stages(clone) == set()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpah": 3}, "Unknown setting 'alpah'"),
        ({"alpha": "high"}, "'alpha' is 'high'"),
        ({"methods": ["vail"]}, "no method 'vail'"),
        ({"downloads": ["LFW"]}, "'downloads' names 'LFW'"),
        ({"train_on": ["lfw"]}, "'train_on' names 'lfw'"),
        ({"own_methods": {"veil": {}}}, "Choose a unique name"),
        ({"seeds": [1, 1]}, "'seeds' repeats a value"),
        ({"options": {"angular": {"terms": {"lp1": 1}}}, "methods": ["angular"]}, "options.angular.terms.lp1"),
        ({"methods": []}, "'methods' is empty"),
        ({"methods": ["mine"], "own_methods": {"mine": {"hide": "age"}}}, "'mine' hides 'age'"),
        ({"protocol": "rezgui"}, "tests on another dataset than 'drawn'"),
        ({"reference": ["drawn"]}, "in both 'train_on' and 'reference'"),
        ({"options": {"veil": {"budget": -1}}}, "options.veil.budget"),
    ],
)
def test_error_names_the_invalid_parameter(tmp_path, change, message):
    shutil.copy(ROOT / "params.yaml", tmp_path)
    update_params(tmp_path, **change)
    with pytest.raises(FaceveilError, match=message):
        load_params(tmp_path / "params.yaml")
