"""Key renewal keeps every column, and `--keep-labels` keeps only the subject, the path and gender."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import faceveil
from faceveil import FaceveilError, Head, Templates
from tests.test_protect import read_non_vector_columns
from tests.test_tables import write_csv

ROW_COUNT = 60
SUFFIXES = [".h5", ".npz", ".csv", ".tsv", ".parquet"]
COLUMNS = {
    "Row ID": [str(2**62 + index) for index in range(ROW_COUNT)],
    "identity": [f"{index:04}" for index in range(ROW_COUNT)],
    "path": [f"{index}.jpg" for index in range(ROW_COUNT)],
    "gender": ["female", "male"] * (ROW_COUNT // 2),
    "age": ["30", "40"] * (ROW_COUNT // 2),
    "ethnicity": ["a", "b"] * (ROW_COUNT // 2),
    "group": ["c", "d"] * (ROW_COUNT // 2),
}


@pytest.fixture(autouse=True)
def embeddings(head, people, tmp_path, monkeypatch):
    """Return unprotected embeddings, which are in `source.csv` with COLUMNS, beside `old.onnx` and `new.onnx`."""
    monkeypatch.chdir(tmp_path)
    head.save("old.onnx")
    faceveil.rekey(head, "new.onnx")
    values = people.embeddings[:: len(people) // ROW_COUNT]
    write_csv(Path("source.csv"), [[*COLUMNS, "embedding"], *zip(*COLUMNS.values(), values.tolist(), strict=True)])
    return values


@pytest.mark.parametrize("source_suffix", SUFFIXES)
@pytest.mark.parametrize("output_suffix", SUFFIXES)
def test_key_renewal_keeps_every_column(cli, embeddings, source_suffix, output_suffix):
    store, output = Path(f"store{source_suffix}"), Path(f"renewed{output_suffix}")
    faceveil.protect("old.onnx", "source.csv", store, keep_columns=list(COLUMNS))
    assert cli("protect", "new.onnx", store, "--from", "old.onnx", "-o", output)[0] == 0
    assert read_non_vector_columns(output) == COLUMNS
    expected = faceveil.protect("new.onnx", embeddings).embeddings
    np.testing.assert_allclose(Templates.load(output, labels=False).embeddings, expected, atol=1e-5)


@pytest.mark.parametrize("in_memory", [False, True])
def test_key_renewal_keeps_failures_and_renews_views(embeddings, in_memory):
    protected = faceveil.protect("old.onnx", embeddings)
    failures = {name: np.array([name]) for name in ("path", "identity", "gender", "status")}
    views = np.stack([protected.embeddings] * 2, axis=1)
    store = replace(protected, views=views, failures=failures, attributes={"age": np.array(COLUMNS["age"])})
    store.save("store.h5")
    faceveil.protect("new.onnx", store if in_memory else "store.h5", "renewed.h5", moved_from="old.onnx")
    renewed = Templates.load("renewed.h5")
    assert (renewed.failures, renewed.column("age").tolist()) == (failures, COLUMNS["age"])
    np.testing.assert_allclose(renewed.views[:, 1], faceveil.protect("new.onnx", embeddings).embeddings, atol=1e-5)


def test_key_renewal_refuses_to_drop_a_column(embeddings):
    protected = faceveil.protect("old.onnx", embeddings).embeddings
    np.savez("store.npz", embeddings=protected, boxes=np.zeros((ROW_COUNT, 4)))
    write_csv(Path("store.csv"), [["", "embedding"], *enumerate(protected.tolist())])
    for store, message in (("store.npz", "cannot keep boxes"), ("store.csv", "column 1 has no unique name")):
        with pytest.raises(FaceveilError, match=message):
            faceveil.protect("new.onnx", store, "renewed.csv", moved_from="old.onnx")
    assert not Path("renewed.csv").exists()


def test_key_renewal_accepts_a_csv_file_of_vectors_without_a_header(embeddings):
    write_csv(Path("store.csv"), faceveil.protect("old.onnx", embeddings).embeddings.tolist())
    assert faceveil.protect("new.onnx", "store.csv", "renewed.csv", moved_from="old.onnx") == ROW_COUNT


def test_unverifiable_key_must_be_asserted(cli, embeddings):
    dimension = embeddings.shape[1]
    full_rank = Head.affine(np.eye(dimension), np.zeros(dimension)).with_record(method="leace")
    for name in ("right", "wrong", "target"):
        faceveil.rekey(full_rank, f"{name}.onnx")
    faceveil.protect("right.onnx", embeddings, "store.csv")
    exit_code, _, error = cli("protect", "target.onnx", "store.csv", "--from", "wrong.onnx", "-o", "renewed.csv")
    assert (exit_code, "--assume-key" in error, Path("renewed.csv").exists()) == (2, True, False)
    assert (
        cli("protect", "target.onnx", "store.csv", "--from", "right.onnx", "--assume-key", "-o", "renewed.csv")[0] == 0
    )
    expected = faceveil.protect("target.onnx", embeddings).embeddings
    np.testing.assert_allclose(Templates.load("renewed.csv").embeddings, expected, atol=1e-5)

    # A store's record verifies the key, and no assertion overrides it.
    faceveil.protect("right.onnx", embeddings, "store.h5")
    assert cli("protect", "target.onnx", "store.h5", "--from", "wrong.onnx", "--assume-key", "-o", "renewed.h5")[0] == 2
    assert cli("protect", "target.onnx", "store.h5", "--from", "right.onnx", "-o", "renewed.h5")[0] == 0


@pytest.mark.parametrize("source", ["source.npz", "source.h5", "source.csv"])
@pytest.mark.parametrize("output", ["protected.h5", "protected.csv"])
def test_keep_labels_writes_only_subject_path_and_gender(cli, embeddings, source, output):
    if source != "source.csv":
        Templates(embeddings, **{name: np.array(COLUMNS[name]) for name in list(COLUMNS)[1:]}).save(source)
    assert cli("protect", "old.onnx", source, "--keep-labels", "-o", output)[0] == 0
    assert read_non_vector_columns(Path(output)) == {name: COLUMNS[name] for name in ("identity", "path", "gender")}
