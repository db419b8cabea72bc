"""`reference: [fairface]` in params.yaml, with a loopback server that serves synthetic faces."""

import shutil
from pathlib import Path

import pytest

import faceveil
from faceveil import FaceveilError
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from faceveil.pipeline import Cohorts, load_params
from tests.conftest import ROOT, SYNTHETIC_BACKBONE_PATH
from tests.fairface import create_synthetic_rows, serve_fairface
from tests.projects import run_script, update_params


def test_fairface_is_auxiliary_data_without_the_subjects_of_the_datasets(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "params.yaml", tmp_path)
    faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, output="store.h5")
    entries = {"store": {"file": "store.h5", "labels": "store.h5", "backbone": "drawn"}}
    settings = {"datasets": {}, "templates": entries, "train_on": ["store"], "attributes": ["gender", "age"]}
    update_params(tmp_path, **settings, reference=["fairface"], backbones={"drawn": None})
    with pytest.raises(FaceveilError, match=r"backbones\.drawn\.model"):
        load_params()
    update_params(tmp_path, backbones={"drawn": {"model": str(SYNTHETIC_BACKBONE_PATH)}})
    run_script("templates", "store")
    write_synthetic_dataset(tmp_path / "others", 8, 1, seed=22)
    with serve_fairface(create_synthetic_rows(tmp_path / "others") + create_synthetic_rows(sample)[:1]):
        cohorts = Cohorts(load_params(), Path("data/index"), Path("data/templates/drawn"))
        auxiliary_data = cohorts.get_attacker_data("store", "store")["fairface"]
    assert "fairface_validation_3" in set(cohorts.fairface.identity) - set(auxiliary_data.identity)
    assert auxiliary_data.attributes["age"].classes == ("under 30", "30 to under 50", "50 and over")
    assert set(auxiliary_data.gender) == {"female", "male"}
    assert list(cohorts.get_test_scopes("store")) == ["store"]
