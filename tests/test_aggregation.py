"""`protect --aggregate`: one averaged template for each subject."""

import csv
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import faceveil
from faceveil import FaceveilError, Templates
from faceveil.core import arrays
from faceveil.core.aggregation import aggregate_by_subject, aggregate_templates


def compute_expected_mean(vectors):
    mean = np.mean([vector / np.linalg.norm(vector) for vector in vectors], axis=0)
    return mean / np.linalg.norm(mean)


@pytest.fixture(scope="module")
def store(people):
    """The samples of 40 subjects, in shuffled order."""
    return people.select(np.random.default_rng(0).permutation(np.flatnonzero(people.person < 40)))


def write_export(path, store, **columns):
    columns = {"id": range(len(store)), "user_id": store.identity.tolist(), "gender": store.gender, **columns}
    with path.open("w", newline="") as file:
        rows = zip(*columns.values(), store.embeddings.tolist(), strict=True)
        csv.writer(file).writerows([[*columns, "embedding"], *rows])
    return path


def test_mean_weighs_samples_equally_across_blocks(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 7 * 4 * 8)
    rng = np.random.default_rng(0)
    vectors, subjects = rng.standard_normal((50, 8)) * rng.uniform(1, 9, (50, 1)), rng.permutation(50) % 11
    expected = [compute_expected_mean(vectors[subjects == subject]) for subject in range(11)]
    assert np.allclose(aggregate_by_subject(vectors, subjects), expected, atol=1e-6)
    assert np.allclose(aggregate_templates(vectors), compute_expected_mean(vectors), atol=1e-6)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".h5"])
def test_output_has_each_subjects_mean_protected_template_in_order(head, store, cli, tmp_path, suffix):
    head.save(tmp_path / "head.onnx")
    export, output = write_export(tmp_path / "export.csv", store), tmp_path / f"out{suffix}"
    status, _, error = cli("protect", tmp_path / "head.onnx", export, "--aggregate", "--keep-labels", "-o", output)
    assert (status, "Wrote 40 protected" in error) == (0, True)
    aggregated, protected = Templates.load(output), head.transform(store.embeddings)
    subjects = list(dict.fromkeys(store.identity.tolist()))
    assert len(store) > len(subjects)
    assert aggregated.identity.tolist() == subjects
    assert aggregated.gender.tolist() == [store.gender[store.identity == name][0] for name in subjects]
    expected = [compute_expected_mean(protected[store.identity == name]) for name in subjects]
    assert np.allclose(aggregated.embeddings, expected, atol=1e-5)


def test_only_requested_columns_are_kept_with_their_types(head, store, tmp_path):
    columns = {"user_id": store.person, "floor": np.full(len(store), np.nan), "embedding": store.embeddings.tolist()}
    parquet.write_table(pa.table(columns | {"gender": store.gender}), export := tmp_path / "export.parquet")
    options = {"aggregate": True, "keep_columns": ["user_id", "floor"]}
    assert faceveil.protect(head, export, tmp_path / "out.parquet", **options) == 40
    table = parquet.read_table(tmp_path / "out.parquet")
    assert table.column_names == ["user_id", "floor", "embedding"]
    assert table["user_id"].to_pylist() == list(dict.fromkeys(store.person.tolist()))
    unlabelled = faceveil.protect(head, store, aggregate=True)
    assert (len(unlabelled), unlabelled.identity, unlabelled.attributes) == (40, None, {})


def test_rows_without_a_subject_are_not_merged(head, store, tmp_path, caplog):
    names = ["", "NULL", "", *store.identity[3:].tolist()]
    export = write_export(tmp_path / "export.csv", store, user_id=names)
    aggregated = faceveil.protect(head, export, aggregate=True, keep_columns="user_id")
    assert len(aggregated) == 3 + len(set(names[3:]))
    assert np.allclose(aggregated.embeddings[:3], head.transform(store.embeddings[:3]), atol=1e-5)
    assert "3 of" in caplog.text


def test_invalid_requests_are_refused_and_write_nothing(head, store, tmp_path):
    export, output = write_export(tmp_path / "export.csv", store), tmp_path / "out.csv"
    for source, options, message in (
        (export, {"keep_columns": "id"}, r"column 'id', because it differs between rows \d+, \d+"),
        (store.embeddings, {}, "identifies the subject"),
        (export, {"moved_from": head}, "keeps every row"),
    ):
        with pytest.raises(FaceveilError, match=message):
            faceveil.protect(head, source, output, aggregate=True, **options)
    shuffling_head = head.with_record(method="pe-miu", layout={"block": 16})
    with pytest.raises(FaceveilError, match="cosine similarity"):
        faceveil.protect(shuffling_head, export, output, aggregate=True)
    assert not output.exists()


def test_key_renewal_accepts_aggregated_rows_and_commutes_with_aggregation(head, store, tmp_path):
    export, new_head = write_export(tmp_path / "export.csv", store), faceveil.rekey(head)
    faceveil.protect(head, export, stored := tmp_path / "stored.csv", aggregate=True, keep_columns="user_id")
    faceveil.protect(new_head, stored, renewed := tmp_path / "renewed.csv", moved_from=head)
    actual = [json.loads(row["embedding"]) for row in csv.DictReader(renewed.read_text().splitlines())]
    assert np.allclose(actual, faceveil.protect(new_head, store, aggregate=True).embeddings, atol=1e-4)
    with pytest.raises(FaceveilError, match="not protected by"):
        faceveil.protect(head, stored, moved_from=new_head)
