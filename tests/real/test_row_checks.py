"""Under a head fitted on LFW, the row checks refuse no valid template, and they find another backbone's."""

import shutil

import numpy as np
import pytest

import faceveil
from faceveil import FaceveilError, Head, Templates
from faceveil.methods.distribution_check import find_foreign_rows, summarize_distribution
from tests.real.conftest import DATA, LFW, LONDON, get_backbone_path

OTHER_BACKBONE = {"mobilefacenet": "edgeface", "edgeface": "mobilefacenet"}
TABLE_ROW_COUNT, FOREIGN_ROW_STEP = 4000, 20
LFW_SUBSET_SUBJECT_COUNT = 800


def load_embeddings(dataset, backbone_name):
    return np.load(DATA / "data" / dataset / f"{backbone_name}.npz")["embeddings"]


def make_head(training):
    """Return a keyed projection with the summary of `training`, which is all that the checks use of a fit."""
    projection = Head.affine(np.random.default_rng(0).standard_normal((training.width, 48)), np.zeros(48))
    record = {"method": "veil", "people": {"all": training.person_count}, "summary": summarize_distribution(training)}
    return projection.pad_output(training.width).with_record(**record).with_new_key()


@pytest.fixture(scope="module", params=OTHER_BACKBONE)
def backbone_name(request):
    return request.param


@pytest.fixture(scope="module")
def lfw(backbone_name, request, tmp_path_factory):
    """All of LFW where the session has its templates anyway, and otherwise its first subjects."""
    if backbone_name == "mobilefacenet":
        return request.getfixturevalue("lfw_templates")
    images = tmp_path_factory.mktemp("lfw")
    for subject in sorted((LFW / "images").iterdir())[:LFW_SUBSET_SUBJECT_COUNT]:
        shutil.copytree(subject, images / subject.name)
    return faceveil.embed(images, get_backbone_path(backbone_name))


@pytest.fixture(scope="module")
def valid_tables(backbone_name, lfw):
    return {
        "lfw": lfw.embeddings,
        "london": faceveil.embed(LONDON / "images", get_backbone_path(backbone_name)).embeddings,
        "reference": load_embeddings("reference", backbone_name),
        "fairface": load_embeddings("fairface", backbone_name),
    }


@pytest.mark.parametrize("subject_count", [200, 400, None])
def test_no_valid_row_is_refused(lfw, valid_tables, subject_count):
    head = make_head(lfw.select(lfw.person < (subject_count or lfw.person_count)))
    for embeddings in valid_tables.values():
        head.check_protected(Templates(faceveil.protect(head, embeddings).embeddings))


def test_no_foreign_row_is_found_in_a_table_of_one_backbone(valid_tables):
    tables = valid_tables | {"mixed": np.vstack([table[:1000] for table in valid_tables.values()])}
    assert [name for name, table in tables.items() if find_foreign_rows(table).any()] == []


@pytest.mark.parametrize("kind", ["protected", "other backbone"])
def test_five_percent_of_foreign_rows_are_found(backbone_name, lfw, kind):
    head, table = make_head(lfw), load_embeddings("reference", backbone_name)[:TABLE_ROW_COUNT].astype(np.float32)
    foreign_rows = (
        head.transform(table) if kind == "protected" else load_embeddings("reference", OTHER_BACKBONE[backbone_name])
    )
    indices = np.arange(0, len(table), FOREIGN_ROW_STEP)
    table[indices] = foreign_rows[indices]
    with pytest.raises(FaceveilError, match=rf"{len(indices)} templates \(rows 1, 21, 41,"):
        faceveil.protect(head, table)
    for is_flagged in (head.input_check.find_invalid_rows(table), find_foreign_rows(table)):
        np.testing.assert_array_equal(np.flatnonzero(is_flagged), indices)
