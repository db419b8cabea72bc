"""Checks on real faces. FACEVEIL_DATA names their directory, which docs/code.md describes."""

import os
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import faceveil
from faceveil import Templates
from faceveil.datasets.index import DatasetIndex
from tests.conftest import run_program

DATA = Path(os.environ["FACEVEIL_DATA"]).resolve()
LFW, LONDON = DATA / "data" / "lfw", DATA / "data" / "london"


def get_backbone_path(name):
    return DATA / "backbones" / f"{name}.onnx"


@pytest.fixture(scope="session")
def study(tmp_path_factory, private_cache):
    """The whole pipeline with mobilefacenet, and the auxiliary data."""
    project = tmp_path_factory.mktemp("study")
    faceveil.init(project, "lfw", photos=LFW / "images", labels=LFW, backbone=get_backbone_path("mobilefacenet"))
    params = YAML().load(project / "params.yaml")
    params["options"]["angular"].update(epochs=40, checkpoint_every=20)  # Enough to show the effect.
    reference = str(DATA / "data/reference/mobilefacenet.npz")
    entry = {"file": reference, "labels": reference, "backbone": "mobilefacenet", "own_ids": True}
    params.update(templates={"reference": entry}, reference=["reference"])
    YAML().dump(params, project / "params.yaml")
    run_program("dvc", "repro", cwd=project)
    return project


@pytest.fixture(scope="session")
def lfw_templates(study):
    """All of LFW through mobilefacenet, with identity and gender."""
    index = DatasetIndex.load(study / "data/index/lfw.json")
    embeddings = Templates.load(study / "data/templates/mobilefacenet/lfw.h5").embeddings
    return Templates(embeddings, identity=index.identity, gender=index.gender)
