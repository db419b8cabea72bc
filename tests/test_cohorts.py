"""The training, test and auxiliary subjects of the pipeline, through its stage scripts."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from faceveil import Head
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.results import InconclusiveReason
from faceveil.io.files import read_json
from faceveil.pipeline import Cohorts, load_params
from tests.conftest import ROOT
from tests.populations import generate_population
from tests.projects import edit_params, run_script, update_params


@pytest.fixture
def import_datasets(tmp_path, monkeypatch):
    """A function that imports templates by name, and returns the cohorts of the backbone x.

    The last character of each name is its backbone.
    """
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "params.yaml", tmp_path)

    def run_import(datasets, **overrides):
        entries = {name: {"file": f"{name}.npz", "labels": f"{name}.npz", "backbone": name[-1]} for name in datasets}
        backbones = {name[-1]: None for name in datasets}
        overrides = {"attributes": ["gender"]} | overrides
        update_params(tmp_path, datasets={}, templates=entries, backbones=backbones, **overrides)
        for name, templates in datasets.items():
            templates.save(f"{name}.npz")
            run_script("templates", name)
        return Cohorts(load_params(), Path("data/index"), Path("data/templates/x"))

    return run_import


def add_ages(templates):
    return replace(templates, attributes=templates.attributes | {"age": (20 + templates.person % 40).astype(str)})


@pytest.mark.parametrize("training_set", ["a-x", "a-x+b-x"])
def test_no_subject_is_in_both_training_and_test_under_any_spelling(import_datasets, training_set):
    datasets = {}
    for seed, (name, spelling) in enumerate({"a-x": "Ann Lée {}", "b-x": "ann_lee_{}", "c-x": "AnnLee{}"}.items()):
        templates = generate_population(40, 40, 1, width=8, seed=seed)
        shared_names = [spelling.format(number) for number in range(80)]
        datasets[name] = replace(templates, identity=np.where(np.arange(80) % 2, shared_names, templates.identity))
    cohorts = import_datasets(datasets, train_on=[training_set])
    training_subjects = {name.partition("/")[2] for name in cohorts.get_training_templates(training_set)[0].identity}
    assert training_subjects
    assert all(name.startswith("p") for name in training_subjects)
    scopes = cohorts.get_test_scopes(training_set)
    for dataset, scope in scopes.items():
        assert not training_subjects & set(cohorts.get_test_templates(dataset, scope).identity)
    assert len(cohorts.get_test_templates("c-x", scopes["c-x"])) == 80


@pytest.mark.slow
def test_auxiliary_data_reaches_the_head_and_the_attackers_and_is_never_tested(import_datasets):
    store, auxiliary = (add_ages(generate_population(60, 60, 2, width=16, mean=2, seed=seed)) for seed in (0, 1))
    # Five of the store's subjects are in the auxiliary data too, under other names.
    auxiliary = replace(auxiliary, embeddings=np.r_[store.embeddings[:10], auxiliary.embeddings[10:]])
    datasets = {"store-x": store, "others-x": auxiliary, "store-y": generate_population(30, 30, 1, width=8)}
    roles = {"train_on": ["store-x", "store-y"], "reference": ["others-x"]}
    cohorts = import_datasets(datasets, **roles, attributes=["gender", "age"], bands={"age": [40]})
    assert cohorts.training_sets == {"store-x": ["store-x"]}
    assert list(cohorts.get_test_scopes("store-x")) == ["store-x"]
    assert not set(auxiliary.identity[:10]) & set(cohorts.auxiliary_data["others-x"].identity)

    run_script("unprotected", "x")
    run_script("train", "x", "veil")
    run_script("evaluate", "x", "veil")
    assert Head.load("models/x/veil/store-x.onnx").record.reference_people == 115
    (result,) = read_json("metrics/evaluations/x/veil.json")["results"]
    assert result["people"] == cohorts.get_test_templates("store-x", "test people").person.max() + 1
    for audit in (result, result["unprotected"]):
        leakages = audit["attributes"].values()
        assert [len(leakage["classes"]) for leakage in leakages] == [2, 2]
        assert all(leakage["other_datasets"]["others-x"]["attacker_people"] == 115 for leakage in leakages)

    # No method of this run has a training curve.
    update_params(Path(), methods=["veil"], backbones={"x": None}, train_on=["store-x"])
    edit_params(Path(), lambda params: params["templates"].pop("store-y"))
    run_script("report")
    assert read_json("metrics/summary.json")["x"].keys() == {"unprotected", "veil"}
    assert Path("metrics/plots/training").is_dir()


def test_rezgui_protocol_overrides_the_split_the_flip_and_the_options(import_datasets):
    train, test = (generate_population(40, 40, 2, width=16, mean=2, seed=seed) for seed in (0, 1))
    flipped = test.embeddings + np.random.default_rng(0).standard_normal(test.embeddings.shape, np.float32)
    views = np.stack([test.embeddings, flipped], 1)
    datasets = {"train-x": train, "test-x": replace(test, embeddings=views.mean(axis=1), views=views)}
    options = {"angular": {"epochs": 1}, "pe-miu": {"blocks": [64]}}
    cohorts = import_datasets(datasets, train_on=["train-x"], protocol="rezgui", options=options)
    assert cohorts.get_test_scopes("train-x") == {"test-x": "everyone"}
    assert len(cohorts.get_training_templates("train-x")[0]) == len(train)
    assert cohorts.params.mirror
    assert cohorts.params.resolve_method("pe-miu")[1].blocks == [16]
    assert cohorts.params.resolve_method("multi-ive")[1].most == 432

    run_script("train", "x", "angular")
    head = Head.load("models/x/angular/train-x.onnx")
    assert head.record.selection.by == "paper"
    protected = head.protect(cohorts.get_test_templates("test-x", "everyone")).embeddings
    assert protected == pytest.approx(l2_normalize(head.transform(test.embeddings) + head.transform(flipped)), abs=1e-6)
    assert protected != pytest.approx(head.transform(views.mean(axis=1)), abs=1e-3)


def test_unprotected_stage_fails_the_positive_control_for_random_labels(import_datasets):
    import_datasets({"store-x": generate_population(80, 80, 2, width=16)}, train_on=["store-x"])
    run_script("unprotected", "x")
    result = read_json("metrics/evaluations/x/unprotected.json")["results"]["store-x"]["store-x"]
    assert InconclusiveReason.CONTROL_FAILED in result["attributes"]["gender"]["doubts"]
