"""Saving and loading template files, and the errors for invalid ones."""

import csv
import random
import subprocess
import sys

import h5py
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import faceveil
from faceveil import FaceveilError, Head, Templates
from faceveil.io.template_labels import load_labelled_templates
from tests.populations import generate_population, is_female

POPULATION = generate_population(3, 3, 2, width=12)


def assert_equals_population(loaded):
    np.testing.assert_array_equal(loaded.embeddings, POPULATION.embeddings)
    assert (loaded.identity.tolist(), loaded.gender.tolist()) == (
        POPULATION.identity.tolist(),
        POPULATION.gender.tolist(),
    )


@pytest.mark.parametrize("name", ["t.h5", "t.npz"])
def test_array_files_round_trip_byte_identically(tmp_path, name):
    POPULATION.save(tmp_path / name)
    assert_equals_population(Templates.load(tmp_path / name))
    Templates.load(tmp_path / name).save(tmp_path / f"again {name}")
    assert (tmp_path / name).read_bytes() == (tmp_path / f"again {name}").read_bytes()


def test_numpy_and_h5py_read_saved_files(tmp_path):
    POPULATION.save(tmp_path / "t.npz"), POPULATION.save(tmp_path / "t.h5")
    with np.load(tmp_path / "t.npz") as archive, h5py.File(tmp_path / "t.h5") as file:
        assert archive["gender"].tolist() == file["gender"].asstr()[:].tolist() == POPULATION.gender.tolist()
        assert archive["format_version"] == file.attrs["format_version"] == 1
        np.testing.assert_array_equal(archive["embeddings"], file["embeddings"])


def test_npz_with_other_dtype_order_and_case_is_loaded(tmp_path):
    values = np.asfortranarray(POPULATION.embeddings.astype(">f8"))
    gender = np.where(is_female(POPULATION), "F", "M").astype(bytes)
    np.savez_compressed(tmp_path / "t.npz", Embeddings=values, identity=POPULATION.identity, gender=gender)
    assert_equals_population(load_labelled_templates(tmp_path / "t.npz"))


def test_npy_is_joined_to_labels_by_row_order(tmp_path):
    np.save(tmp_path / "t.npy", POPULATION.embeddings)
    rows = [
        f"{index},{name},{gender}\n"
        for index, (name, gender) in enumerate(zip(POPULATION.identity, POPULATION.gender, strict=True))
    ]
    (tmp_path / "l.csv").write_text("id,name,gender\n" + "".join(rows))
    assert_equals_population(load_labelled_templates(tmp_path / "t.npy", [tmp_path / "l.csv"]))
    (tmp_path / "l.csv").write_text("id,name,gender\n" + "".join(rows[1:]))
    with pytest.raises(FaceveilError, match="11 rows for 12 templates"):
        load_labelled_templates(tmp_path / "t.npy", [tmp_path / "l.csv"])


@pytest.mark.parametrize("seed", range(20))
def test_csv_dialect_and_column_order_do_not_change_templates(tmp_path, seed):
    rng = random.Random(seed)
    separator, prefix = rng.choice(",;\t"), rng.choice(["", "e", "Dim_", None])
    decimal_mark = "," if separator == ";" and prefix is not None else "."
    header = ["Embedding"] if prefix is None else [f"{prefix}{index + seed % 2}" for index in range(12)]
    rows = [["", "Identity", "Sex", "age", *header]]
    for number, (values, name, gender) in enumerate(
        zip(POPULATION.embeddings.tolist(), POPULATION.identity, POPULATION.gender, strict=True)
    ):
        rows.append(
            [
                number,
                name,
                gender,
                30,
                *([values] if prefix is None else (str(value).replace(".", decimal_mark) for value in values)),
            ]
        )
    order = rng.sample(range(len(rows[0])), len(rows[0]))
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=separator).writerows(
            [["Templates"], [], *([row[index] for index in order] for row in rows)]
        )
    assert_equals_population(Templates.load(tmp_path / "t.csv"))


def test_headerless_csv_keeps_every_row(tmp_path):
    np.savetxt(tmp_path / "t.csv", POPULATION.embeddings, delimiter=",")
    np.testing.assert_array_equal(Templates.load(tmp_path / "t.csv").embeddings, POPULATION.embeddings)


@pytest.mark.parametrize("numbered_columns", [False, True])
def test_parquet_with_list_or_numbered_columns_is_loaded(tmp_path, numbered_columns):
    values = (
        {f"e{index}": value for index, value in enumerate(POPULATION.embeddings.T)}
        if numbered_columns
        else {"embedding": POPULATION.embeddings.tolist()}
    )
    labels = {"person": POPULATION.identity, "gender": pyarrow.array(POPULATION.gender).dictionary_encode()}
    parquet.write_table(pyarrow.table(values | labels), tmp_path / "t.parquet")
    assert_equals_population(Templates.load(tmp_path / "t.parquet"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"embeddings": np.array([[1, np.nan]])}, "NaN"),
        ({"embeddings": np.zeros((2, 4))}, "all zeros"),
        ({"embeddings": np.ones(4)}, "numeric array of shape (N, D)"),
        ({"vectors": np.ones((2, 4))}, "no array named 'embeddings'"),
        ({"embeddings": np.ones((2, 4)), "identity": np.array(["a"])}, "'identity' has shape"),
        ({"embeddings": np.ones((2, 4)), "identity": np.array(["a", None])}, "pickled"),
        ({"embeddings": np.ones((2, 4)), "format_version": 2}, "Upgrade faceveil"),
    ],
)
def test_invalid_npz_exits_with_one_line_error(cli, tmp_path, arrays, message):
    np.savez(tmp_path / "t.npz", **arrays)
    exit_code, _, error = cli("audit", tmp_path / "t.npz")
    assert (exit_code, error.count("\n")) == (2, 1)
    assert message in error


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".npy", ".csv", ".parquet"])
def test_corrupt_file_raises_faceveil_error(tmp_path, suffix):
    (tmp_path / f"t{suffix}").write_bytes(b"PK\x03\x04 not what it says")
    with pytest.raises(FaceveilError, match="cannot be read as templates"):
        Templates.load(tmp_path / f"t{suffix}")
    with pytest.raises(FaceveilError, match="is not a head"):
        Head.load(tmp_path / f"t{suffix}")


def test_corrupt_hdf5_heap_exits_without_hanging(tmp_path):
    Templates(np.eye(2), identity=["ann", "bob"]).save(file := tmp_path / "t.h5")
    content = bytearray(file.read_bytes())
    first_object = content.index(b"GCOL") + 16
    content[first_object : first_object + 16] = bytes(16)
    file.write_bytes(content)
    # A subprocess is needed, because no timeout can interrupt an infinite loop in C code in this process.
    result = subprocess.run([sys.executable, "-m", "faceveil", "inspect", file], capture_output=True, timeout=60)
    assert result.returncode == 2
    assert b"its text is damaged" in result.stderr


def test_file_above_size_limit_is_rejected_before_reading(tmp_path):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file.create_dataset("embeddings", (10**9, 512), np.float32, chunks=(8, 512))
    with pytest.raises(FaceveilError, match="limit"):
        Templates.load(tmp_path / "t.h5")


def test_protect_omits_labels_and_does_not_overwrite_input(people, head, tmp_path):
    people.save(tmp_path / "t.npz")
    faceveil.protect(head, tmp_path / "t.npz", tmp_path / "p.npz")
    assert set(np.load(tmp_path / "p.npz")) == {"embeddings", "format_version", "record"}
    assert faceveil.protect(head, tmp_path / "t.npz", keep_labels=True).path.tolist() == people.path.tolist()
    (tmp_path / "link.npz").symlink_to(tmp_path / "t.npz")
    with pytest.raises(FaceveilError, match="also an input"):
        faceveil.protect(head, tmp_path / "link.npz", tmp_path / "t.npz")


def test_final_row_of_totals_is_skipped(tmp_path):
    (tmp_path / "t.csv").write_text("identity,e0,e1\nann,1,2\nbob,3,4\nTotal,4,6\n")
    assert Templates.load(tmp_path / "t.csv").identity.tolist() == ["ann", "bob"]
