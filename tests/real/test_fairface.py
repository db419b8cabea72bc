"""FairFace's download and embedding on real photos, which a loopback server serves as Parquet files."""

import csv
from itertools import permutations

import numpy as np
import pytest

from faceveil import FaceveilError, Templates
from faceveil.api.auxiliary_data import load_auxiliary_data
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.fairface_templates import CHECKED_PHOTO_COUNT, check_store_distribution
from faceveil.extraction.backbones.catalogue import find_backbone
from faceveil.io.labels import LabelOptions
from tests.fairface import create_row, serve_fairface
from tests.real.conftest import DATA, get_backbone_path

FAIRFACE = DATA / "data" / "fairface"
PHOTO_COUNT, REPEAT_COUNT = 200, 5
AGE_BINS = ["0-2", "3-9", "10-19", "20-29", "30-39", "40-49", "50-59", "60-69", "more than 70"]
RACES = ["East Asian", "Indian", "Black", "White", "Middle Eastern", "Latino_Hispanic", "Southeast Asian"]


@pytest.fixture(scope="module", autouse=True)
def server():
    """The first PHOTO_COUNT photos, followed by the first REPEAT_COUNT again."""
    labels = list(csv.DictReader((FAIRFACE / "photos/train_labels.csv").read_text().splitlines()))[:PHOTO_COUNT]
    rows = [
        create_row(
            (FAIRFACE / "photos" / row["file"]).read_bytes(),
            AGE_BINS.index(row["age"]),
            int(row["gender"] == "Female"),
            RACES.index(row["race"]),
        )
        for row in labels
    ]
    with serve_fairface(rows + rows[:REPEAT_COUNT]) as server:
        yield server


def load_fairface(store):
    label_options = LabelOptions(attributes=["age", "ethnicity"])
    return load_auxiliary_data(["fairface"], get_backbone_path("mobilefacenet"), store, label_options)[0]


def test_templates_and_labels_agree_with_an_independent_extraction():
    expected = Templates.load(FAIRFACE / "mobilefacenet.npz").select(slice(2 * PHOTO_COUNT))
    templates = load_fairface(Templates(expected.embeddings))
    assert 0.85 * PHOTO_COUNT <= len(templates) <= PHOTO_COUNT
    similarities = l2_normalize(templates.embeddings) @ l2_normalize(expected.embeddings).T
    rows, is_matched = similarities.argmax(axis=1), similarities.max(axis=1) > 0.8
    assert is_matched.mean() > 0.85
    assert len(np.unique(rows[is_matched])) == is_matched.sum()
    for name in ("gender", "age", "ethnicity"):
        assert np.array_equal(templates.column(name)[is_matched], expected.column(name)[rows[is_matched]])


@pytest.mark.parametrize("names", list(permutations(["mobilefacenet", "edgeface"])))
def test_first_photos_tell_whether_a_store_comes_from_the_backbone(names):
    backbone = find_backbone(get_backbone_path(names[0]))
    fairface = Templates.load(FAIRFACE / f"{names[0]}.npz", labels=False).select(slice(CHECKED_PHOTO_COUNT))
    matching, foreign = (Templates.load(DATA / f"data/reference/{name}.npz", labels=False) for name in names)
    check_store_distribution(backbone, fairface, matching.select(slice(600)))
    with pytest.raises(FaceveilError, match="do not come from --backbone"):
        check_store_distribution(backbone, fairface, foreign.select(slice(600)))
