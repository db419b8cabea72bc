"""FairFace as auxiliary data, downloaded from a loopback server that serves synthetic faces."""

import csv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet, table

import faceveil
from faceveil import FaceveilError, Templates
from faceveil.api.auxiliary_data import load_auxiliary_data
from faceveil.core.arrays import l2_normalize
from faceveil.core.cache import clear_cache
from faceveil.core.records import Protection
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from faceveil.evaluation import fairface_templates
from faceveil.io.labels import LabelOptions
from tests.conftest import SYNTHETIC_BACKBONE_PATH
from tests.fairface import create_row, create_synthetic_rows, serve_fairface

SUBJECT_COUNT = 12


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """The adults' rows, followed by a minor, a repeated photo and an unreadable photo."""
    write_synthetic_dataset(directory := tmp_path_factory.mktemp("fairface") / "drawn", SUBJECT_COUNT + 1, 1, seed=21)
    *adults, minor = create_synthetic_rows(directory)
    return [*adults, minor | {"age": 2}, adults[0], create_row(b"not a photo", 4, 0, 0)]


@pytest.fixture(scope="module")
def store(sample):
    return faceveil.embed(sample / "images", SYNTHETIC_BACKBONE_PATH)


@pytest.fixture
def server(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clear_cache()
    with serve_fairface(rows) as server:
        yield server


def load_fairface(store, backbone=SYNTHETIC_BACKBONE_PATH):
    return load_auxiliary_data(["fairface"], backbone, store, LabelOptions(attributes=["age", "ethnicity"]))[0]


def test_download_writes_the_adults_with_a_manifest_that_embed_reads(server, rows, cli):
    status, _, error = cli("download", "fairface", "-o", "fairface")
    assert status == 0
    assert "CC BY 4.0" in error
    manifest = list(csv.DictReader(Path("fairface/labels.csv").read_text().splitlines()))
    adults = [row for row in rows if row["age"] > 2]
    assert [Path("fairface", row["path"]).read_bytes() for row in manifest] == [row["image"]["bytes"] for row in adults]
    assert [row["gender"] for row in manifest] == [("male", "female")[row["gender"]] for row in adults]
    assert [(row["age"], row["ethnicity"]) for row in manifest[:2]] == [("25", "east asian"), ("35", "indian")]
    templates = faceveil.embed("fairface", SYNTHETIC_BACKBONE_PATH, attributes=["age", "ethnicity"])
    assert templates.person_count == len(templates) == SUBJECT_COUNT + 1
    assert set(templates.attributes) == {"gender", "age", "ethnicity"}
    assert len(load_fairface(templates)) == SUBJECT_COUNT - 1
    assert "not empty" in cli("download", "fairface", "-o", "fairface")[2]
    assert "Choose from: fairface" in cli("download", "lfw", "-o", "other")[2]


def test_templates_are_distinct_adults_and_are_cached_privately_until_cleared(server, store, cli, monkeypatch, caplog):
    templates = load_fairface(store)
    # The detector's score of one adult's face is below LIKELY_SCORE.
    assert "1 uncertain face, 1 unreadable" in caplog.text
    assert len(templates) == SUBJECT_COUNT - 1
    assert set(templates.attributes) == {"gender", "age", "ethnicity"}
    (cache_file,) = fairface_templates.get_fairface_cache_directory().glob("*.h5")
    assert not cache_file.stat().st_mode & 0o077
    monkeypatch.delattr(fairface_templates, "embed_photos")
    assert np.array_equal(load_fairface(store).embeddings, templates.embeddings)
    assert len(server.requested_paths) == 3
    cli("cache", "--clear")
    assert not cache_file.parent.exists()


def test_preprocessing_comes_from_the_store_and_has_its_own_cache_entry(server, store):
    record = store.record.copy_with(backbone=store.record.backbone.copy_with(channels="bgr"))
    rgb, bgr = load_fairface(store), load_fairface(replace(store, record=record))
    assert bgr.record.backbone.channels == "bgr"
    assert not np.allclose(rgb.embeddings[0], bgr.embeddings[0], atol=1e-3)
    assert len(server.requested_paths) == 3


def test_failed_download_resumes_and_a_wrong_hash_is_refused(server):
    first_path, second_path, third_path = server.content_by_path
    content = server.content_by_path.pop(second_path)
    with pytest.raises(FaceveilError, match=r"cannot be downloaded.*resume"):
        faceveil.download("fairface", "photos")
    server.content_by_path[second_path] = content + b"\0"
    with pytest.raises(FaceveilError, match="its hash is not"):
        faceveil.download("fairface", "photos")
    assert not Path("photos").exists()
    server.content_by_path[second_path] = content
    assert (faceveil.download("fairface", "photos") / "labels.csv").exists()
    assert server.requested_paths == [first_path, *[second_path] * 3, third_path]


def test_concurrent_downloads_request_each_file_once(server):
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(faceveil.download, ["fairface"] * 2, ["first", "second"])
    assert (first / "labels.csv").read_text() == (second / "labels.csv").read_text()
    assert len(server.requested_paths) == 3


def test_invalid_arguments_are_refused_before_the_download(server, store):
    other_backbone = store.record.backbone.copy_with(name="other", sha256="0" * 64)
    protection = Protection(method="veil")
    for templates, message in (
        (replace(store, record=store.record.copy_with(backbone=other_backbone)), "come from 'other'"),
        (replace(store, record=store.record.copy_with(protection=protection)), "faceveil fuse"),
        (Templates(store.embeddings[:, :-1]), f"the templates have {store.width - 1}"),
    ):
        with pytest.raises(FaceveilError, match=message):
            load_fairface(templates)
    for sources, backbone, message in (
        (["fairface"], None, "needs --backbone"),
        ([store], "drawn", "only embeds fairface"),
        (["fairface", "fairface"], "drawn", "Give it once"),
        (["fairface", "missing.h5"], "drawn", "missing.h5"),
    ):
        with pytest.raises(FaceveilError, match=message):
            load_auxiliary_data(sources, backbone, store)
    assert not server.requested_paths


def test_store_with_another_distribution_is_refused_after_the_first_photos(server, store, monkeypatch):
    monkeypatch.setattr(fairface_templates, "CHECKED_PHOTO_COUNT", 8)
    with pytest.raises(FaceveilError, match=r"do not come from --backbone.*offset"):
        load_fairface(Templates(store.embeddings + 10))
    assert not list(fairface_templates.get_fairface_cache_directory().glob("*.h5"))
    assert len(load_fairface(Templates(store.embeddings)))


def test_local_path_named_fairface_needs_an_explicit_path(server, store):
    Path("fairface").mkdir()
    columns = {"identity": store.identity, "embedding": store.embeddings.tolist()}
    parquet.write_table(table(columns), "fairface/part-0.parquet")
    with pytest.raises(FaceveilError, match=r"Give \./fairface"):
        load_fairface(store)
    for source in ("./fairface", Path("fairface")):
        assert len(load_auxiliary_data([source], None, store)[0]) == len(store)
    assert not server.requested_paths


def test_repeated_faces_are_found_within_and_between_blocks(monkeypatch):
    monkeypatch.setattr(fairface_templates, "BLOCK_SCORE_COUNT", 300 * 64)
    rng = np.random.default_rng(0)
    embeddings = l2_normalize(rng.standard_normal((300, 256)))
    for repeat, original in ((5, 4), (64, 63), (299, 0)):
        embeddings[repeat] = embeddings[original] + 0.6 * embeddings[repeat]
    assert np.flatnonzero(fairface_templates.find_repeated_faces(embeddings)).tolist() == [5, 64, 299]
