"""`protect` and `rekey` on every file format: vectors, kept columns and streaming."""

import csv
import datetime
import decimal
import json
import uuid

import h5py
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import faceveil
from faceveil import FaceveilError, Templates
from faceveil.io import streaming
from faceveil.io.column_roles import ColumnSelection
from faceveil.io.labels import LabelOptions
from faceveil.io.streaming import transform_table
from faceveil.io.tables import csv_reader, readers
from tests import test_tables
from tests.conftest import run_program
from tests.test_tables import format_with_decimal_comma, write_csv

ROW_COUNT = 60
# Too large for a float to hold.
IDS = [2**62 + row for row in range(ROW_COUNT)]
TEXT_CELLS = test_tables.TEXT_CELLS | {"bytea": lambda row: "\\x" + row.astype("<f4").tobytes().hex()}
PARQUET_COLUMNS = test_tables.PARQUET_COLUMNS | {
    "bytes": lambda embeddings: pa.array([row.astype("<f4").tobytes() for row in embeddings]),
    "bytes of halves": lambda embeddings: pa.array([row.astype("<f2").tobytes() for row in embeddings]),
}


@pytest.fixture(scope="module")
def embeddings(people):
    """Embeddings of `ROW_COUNT` subjects, with values that every encoding represents exactly."""
    return people.embeddings[:: len(people) // ROW_COUNT].astype("f2").astype("f4")


@pytest.fixture(scope="module")
def expected(head, embeddings):
    return faceveil.protect(head, embeddings).embeddings


def write_store(file, embeddings):
    columns = {"id": IDS, "gender": ["f"] * ROW_COUNT, "embedding": embeddings.tolist()}
    if file.suffix == ".npz":
        np.savez(file, embeddings=embeddings, id=IDS, gender=columns["gender"])
    elif file.suffix == ".parquet":
        parquet.write_table(pa.table(columns), file)
    elif file.suffix == ".json":
        file.write_text(json.dumps(pa.table(columns).to_pylist()))
    else:
        write_csv(file, [list(columns), *zip(*columns.values(), strict=True)])
    return file


def read_non_vector_columns(file):
    if file.suffix == ".npz":
        return {name: array.tolist() for name, array in np.load(file).items() if array.ndim == 1}
    if file.suffix == ".h5":
        with h5py.File(file) as stored:
            return {
                name: (array.asstr() if array.dtype == object else array)[:].tolist()
                for name, array in stored.items()
                if array.ndim == 1
            }
    if file.suffix == ".parquet":
        return parquet.read_table(file).drop_columns("embedding").to_pydict()
    with file.open(newline="") as text:
        rows = csv.reader(text, delimiter="\t" if file.suffix == ".tsv" else ",")
        return {name: list(cells) for name, *cells in zip(*rows, strict=True) if name != "embedding"}


@pytest.mark.parametrize("source", [".npz", ".csv", ".parquet", ".json"])
@pytest.mark.parametrize("output", [".h5", ".npz", ".csv", ".tsv", ".parquet"])
def test_conversion_between_any_formats_keeps_only_requested_columns(
    head, embeddings, expected, tmp_path, source, output
):
    source, output = write_store(tmp_path / f"in{source}", embeddings), tmp_path / f"out{output}"
    faceveil.protect(head, source, output)
    assert read_non_vector_columns(output) == {}
    faceveil.protect(head, source, output, keep_columns=["ID"], force=True)
    keeps_types = source.suffix != ".csv" and output.suffix not in (".csv", ".tsv")
    assert read_non_vector_columns(output) == {"id": IDS if keeps_types else list(map(str, IDS))}
    np.testing.assert_allclose(Templates.load(output).embeddings, expected, atol=1e-6)
    faceveil.protect(head, source, output, keep_labels=True, force=True)
    assert read_non_vector_columns(output)["gender"] == ["f"] * ROW_COUNT


@pytest.mark.parametrize("encoding", ["python", "pgvector", "postgres array", "spaces", "decimal commas", "bytea"])
def test_text_vectors_keep_their_encoding(head, embeddings, expected, tmp_path, encoding):
    write_csv(
        tmp_path / "in.csv", [["Face Vector", "id"], *([TEXT_CELLS[encoding](row), 1] for row in embeddings)], ";"
    )
    label_options = LabelOptions(vector_type="float32" if encoding == "bytea" else None)
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    assert faceveil.protect(head, source, output, keep_columns="id", vector_type=label_options.vector_type) == ROW_COUNT
    header, first, *_ = csv.reader((tmp_path / "out.csv").read_text().splitlines(), delimiter=";")
    punctuation = "[]{},.; \\x"
    assert header == ["Face Vector", "id"]
    assert set(first[0]) & set(punctuation) == set(TEXT_CELLS[encoding](expected[0])) & set(punctuation)
    np.testing.assert_allclose(Templates.load(output, reading=label_options).embeddings, expected, atol=1e-6)


@pytest.mark.parametrize("encoding", ["doubles", "halves", "bytes", "bytes of halves"])
def test_parquet_output_keeps_the_vector_type_and_stores_the_record(head, embeddings, expected, tmp_path, encoding):
    parquet.write_table(table := pa.table({"vector": PARQUET_COLUMNS[encoding](embeddings)}), tmp_path / "in.parquet")
    vector_type = {"bytes": "float32", "bytes of halves": "float16"}.get(encoding)
    faceveil.protect(head, tmp_path / "in.parquet", output := tmp_path / "out.parquet", vector_type=vector_type)
    assert parquet.read_schema(output).types == table.schema.types
    np.testing.assert_allclose(Templates.load(output).embeddings, expected, atol=1e-3)
    assert Templates.load(output).record == faceveil.protect(head, embeddings).record
    with pytest.raises(FaceveilError, match="already protected"):
        faceveil.protect(head, output, tmp_path / "again.csv")


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_numbered_columns_stay_numbered(head, embeddings, expected, tmp_path, suffix):
    rows = [
        [*(f"F_{index + 1:03}" for index in range(embeddings.shape[1])), "id"],
        *([*map(format_with_decimal_comma, row), 1] for row in embeddings),
    ]
    faceveil.protect(
        head, write_csv(tmp_path / "in.csv", rows, ";"), output := tmp_path / f"o{suffix}", keep_columns="id"
    )
    header = parquet.read_schema(output).names if suffix == ".parquet" else output.read_text().split()[0].split(";")
    assert header == [*(f"F_{index + 1:03}" for index in range(expected.shape[1])), "id"]
    np.testing.assert_allclose(Templates.load(output).embeddings, expected, atol=1e-6)


def test_headerless_csv_gives_headerless_output(head, embeddings, expected, tmp_path):
    faceveil.protect(head, write_csv(tmp_path / "in.csv", embeddings.tolist()), tmp_path / "out.csv")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out.csv", delimiter=","), expected, atol=1e-6)


def test_kept_csv_cells_are_byte_identical(head, embeddings, tmp_path):
    cells = ["007", "7.0", "1e5", "NaN", "\\N", "", '""', '" a "', '"a,"",b"', '"two\r\nlines"', "Zoe\u0308"] * 5
    rows = (f'{cell},"{row}"\n' for cell, row in zip(cells, embeddings.tolist(), strict=False))
    (tmp_path / "in.csv").write_bytes(("note,embedding\n" + "".join(rows)).encode())
    faceveil.protect(head, tmp_path / "in.csv", tmp_path / "out.csv", keep_columns=["note"])
    written = (tmp_path / "out.csv").read_bytes().decode().removeprefix("note,embedding\n").split(']"\n')[:-1]
    assert [line.partition(',"[')[0] for line in written] == cells


def test_kept_parquet_columns_keep_their_types(head, embeddings, tmp_path):
    kept = {
        "key": pa.array([uuid.UUID(int=number).bytes for number in IDS], pa.binary(16)),
        "seen": [datetime.datetime(2020, 1, 2, 3, 4, 5, 6), None] * (ROW_COUNT // 2),
        "fee": [decimal.Decimal("1.10")] * ROW_COUNT,
        "site": pa.array(["a", "b", None] * (ROW_COUNT // 3)).dictionary_encode(),
        "tags": [["x"], []] * (ROW_COUNT // 2),
    }
    parquet.write_table(pa.table(kept | {"embedding": embeddings.tolist()}), source := tmp_path / "in.parquet")
    faceveil.protect(head, source, tmp_path / "out.parquet", keep_columns=list(kept))
    assert parquet.read_table(tmp_path / "out.parquet", columns=list(kept)).equals(
        parquet.read_table(source, columns=list(kept))
    )
    with pytest.raises(FaceveilError, match="'tags' holds lists"):
        faceveil.protect(head, source, tmp_path / "out.csv", keep_columns=["tags"])


@pytest.mark.parametrize("name", ["embedding", "nothing"])
def test_keep_column_rejects_the_vector_column_and_unknown_columns(cli, head, embeddings, tmp_path, name):
    head.save(tmp_path / "head.onnx")
    source = write_store(tmp_path / "in.csv", embeddings)
    status, _, error = cli("protect", tmp_path / "head.onnx", source, "--keep-column", name, "-o", tmp_path / "o.csv")
    assert (status, "The columns are: id, gender." in error) == (2, True)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_streaming_uses_full_blocks_and_an_invalid_last_row_leaves_no_output(embeddings, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(streaming, "MIN_BLOCK_ROW_COUNT", 14)
    for reader in (readers, csv_reader):
        monkeypatch.setattr(reader, "BATCH_VALUE_COUNT", 7 * embeddings.shape[1])
    source, output, blocks = write_store(tmp_path / f"in{suffix}", embeddings), tmp_path / f"out{suffix}", []

    def record_block(templates, first_row):
        blocks.append((first_row, len(templates)))
        return templates

    transform_table(source, output, record_block, ColumnSelection(["id"]))
    assert blocks == [(0, 14), (14, 14), (28, 14), (42, 18)]
    assert list(map(int, read_non_vector_columns(output)["id"])) == IDS
    np.testing.assert_array_equal(Templates.load(output).embeddings, embeddings)
    output.unlink()
    write_store(source, np.r_[embeddings[:-1], embeddings[:1] * np.nan])
    with pytest.raises(FaceveilError, match="row 60"):
        transform_table(source, output, record_block, ColumnSelection())
    assert list(tmp_path.iterdir()) == [source]


def test_one_vector_gives_one_vector(head, embeddings, expected):
    for vector in (embeddings[3], embeddings[3].tolist()):
        np.testing.assert_allclose(faceveil.protect(head, vector), expected[3], atol=1e-6, strict=True)


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".parquet"])
def test_key_renewal_matches_protection_with_the_new_key_and_keeps_columns(cli, head, embeddings, tmp_path, suffix):
    old, new, store, moved = (tmp_path / name for name in ("old.onnx", "new.onnx", f"a{suffix}", f"b{suffix}"))
    head.save(old)
    faceveil.protect(old, write_store(tmp_path / f"in{suffix}", embeddings), store, keep_columns="id")
    assert cli("rekey", old, "-o", new)[0] == 0
    assert cli("protect", new, store, "--from", old, "-o", moved)[0] == 0
    np.testing.assert_allclose(
        Templates.load(moved).embeddings, faceveil.protect(new, embeddings).embeddings, atol=1e-5
    )
    assert not np.allclose(Templates.load(moved).embeddings, Templates.load(store).embeddings, atol=0.01)
    assert read_non_vector_columns(moved) == read_non_vector_columns(store)


def test_protecting_imports_no_library_for_fitting(head, embeddings, tmp_path):
    """Importing any of them takes longer than protecting thousands of templates."""
    head.save(tmp_path / "head.onnx")
    np.savez(tmp_path / "store.npz", embeddings=embeddings)
    script = """
import sys, faceveil
faceveil.protect("head.onnx", "store.npz", "protected.h5")
print(sorted({"onnx", "scipy", "sklearn", "torch", "h5py"} & sys.modules.keys()))
"""
    assert run_program("python", "-c", script, cwd=tmp_path).stdout == "['h5py']\n"
