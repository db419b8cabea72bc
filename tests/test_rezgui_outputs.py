"""The tables and figures of Rezgui et al., through the pipeline's stage scripts."""

import csv
import re
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import wilcoxon
from sklearn.model_selection import StratifiedGroupKFold

from faceveil import FaceveilError
from faceveil.attacks.rezgui_protocol import run_rezgui_classifiers
from faceveil.pipeline import Cohorts, load_head, load_params, load_results
from faceveil.report.rezgui import write_rezgui_outputs
from faceveil.report.rezgui.results import RezguiResults
from tests.conftest import ROOT
from tests.populations import generate_population
from tests.projects import run_script, update_params

pytestmark = pytest.mark.slow

METHODS = ["angular", "alpha-0"]
OUTPUT_DIRECTORY = Path("metrics/paper/ieee/rezgui")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A finished run under `protocol: rezgui`. Only the flipped view of the test set depends on gender."""
    train, test = (generate_population(50, 70, 2, 16, seed=seed, mean=mean) for seed, mean in ((0, 2), (1, 0)))
    views = np.stack([test.embeddings, generate_population(50, 70, 2, 16, seed=1, mean=4).embeddings], 1)
    datasets = {"train": train, "test": replace(test, embeddings=views.mean(axis=1), views=views)}
    with chdir(directory := tmp_path_factory.mktemp("project")):
        shutil.copy(ROOT / "params.yaml", directory)
        update_params(
            directory,
            protocol="rezgui",
            attributes=["gender"],
            datasets={},
            templates={name: {"file": f"{name}.npz", "labels": f"{name}.npz", "backbone": "x"} for name in datasets},
            backbones={"x": None},
            train_on=["train"],
            methods=METHODS,
            options={"angular": {"epochs": 3}, "alpha-0": {"method": "angular", "alpha": 0, "epochs": 3}},
            paper={"ieee": 89},
        )
        for name, templates in datasets.items():
            templates.save(f"{name}.npz")
            run_script("templates", name)
        run_script("unprotected", "x")
        for method in METHODS:
            run_script("train", "x", method)
            run_script("evaluate", "x", method)
        run_script("paper", "ieee")
        yield directory


@pytest.fixture(scope="module")
def audits(project):
    return load_results(load_params(), Path("metrics/evaluations")).audits


@pytest.fixture(scope="module")
def held_out_templates(project):
    return Cohorts(load_params(), Path("data/index"), Path("data/templates/x")).get_test_templates("test", "everyone")


def read_values(name, key_column):
    """Return the values of the output table `name`, by `key_column` and measure."""
    with (OUTPUT_DIRECTORY / f"{name}.csv").open() as file:
        return {(row[key_column], row["measure"]): float(row["value"] or "nan") for row in csv.DictReader(file)}


def test_every_mapped_file_is_written(project):
    section = (ROOT / "docs/reference/papers.md").read_text(encoding="utf-8").partition("## Albiero")[0]
    stems = re.findall(r"`((?:table|figure)-[\w-]+)`", section.replace("BACKBONE-SET", "x-train"))
    assert len(set(stems)) == 7
    for stem in stems:
        suffixes = (".tex", ".csv") if stem.startswith("table") else (".pdf", ".svg")
        assert all((OUTPUT_DIRECTORY / f"{stem}{suffix}").stat().st_size for suffix in suffixes)


def test_gender_test_uses_the_unflipped_view_and_attackers_use_the_stored_template(audits, held_out_templates):
    head = load_head(load_params(), "angular", Path("models/x/angular/train.onnx"))
    unflipped = held_out_templates.views[:, 0]
    for audit, embeddings in ((audits[0].unprotected, unflipped), (audits[0], head.transform(unflipped))):
        expected = run_rezgui_classifiers(replace(held_out_templates, embeddings=embeddings, views=None)).mean
        assert audit.leakage.paper == pytest.approx(expected, abs=0.005)
    assert audits[0].unprotected.leakage.paper < 0.65
    assert audits[0].unprotected.leakage.strongest > 0.9


def test_table_1_counts_the_folds(held_out_templates):
    values, is_female = read_values("table-1", "part"), held_out_templates.gender == "female"
    assert (values["All", "Female subjects"], values["All", "Male samples"]) == (50, 140)
    folds = StratifiedGroupKFold(3).split(is_female, is_female, held_out_templates.person)
    for number, (_, rows) in enumerate(folds, 1):
        assert values[f"Fold {number}", "Female samples"] == is_female[rows].sum()


def test_table_2_compares_each_alpha_with_the_angular_head(audits):
    values, (baseline, variant) = read_values("table-2", "quantity"), audits
    expected = wilcoxon(variant.answers["rbf_svm"], baseline.answers["rbf_svm"]).pvalue
    assert values["p, RBF SVM", "alpha 0"] == pytest.approx(expected)
    assert np.isnan(values["p, RBF SVM", "alpha 20"])
    assert values["ACC_G (%)", "alpha 0"] == variant.leakage.paper


def test_figure_6_has_the_pic_of_the_protocol_pairs(audits):
    values, after, before = read_values("figure-6", "method"), audits[0], audits[0].unprotected
    privacy_gain = (before.leakage.paper - after.leakage.paper) / (1 - before.leakage.paper)
    identity_loss = after.protocol.eer / before.protocol.eer - 1
    assert {method for method, _ in values} == {"angular"}
    assert values["angular", "PIC"] == pytest.approx(privacy_gain - identity_loss)


def test_figure_7_averages_test_sets_and_excludes_joined_training_sets(audits):
    other = audits[0].copy_with(tested_on="other", protocol=audits[0].protocol.copy_with(eer=0.4))
    averages = RezguiResults.from_audits([audits[0], other, other.copy_with(trained_on="a+b")]).average_test_sets()
    assert list(averages) == [("x", "train", "angular")]
    assert averages["x", "train", "angular"].after.eer_v == pytest.approx((audits[0].protocol.eer + 0.4) / 2)


def test_results_without_verification_pairs_are_rejected(audits, tmp_path):
    with pytest.raises(FaceveilError, match="with verification pairs"):
        write_rezgui_outputs([audits[0].copy_with(protocol=None)], tmp_path, 89)
