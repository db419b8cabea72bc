"""Exports of vector databases: raw bytes, JSON responses and Parquet directories."""

import json
import struct

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import faceveil
from faceveil import FaceveilError, Templates
from faceveil.io.labels import LabelOptions
from faceveil.io.template_labels import load_labelled_templates
from tests.test_tables import write_csv

# Multiples of 1/64 below 2 in magnitude, which every floating-point type holds exactly.
VALUES = (np.random.default_rng(0).integers(-127, 128, (24, 64)) / 64).astype(np.float32)
SUBJECTS = [f"{index // 2:03}" for index in range(24)]
GENDERS = ["female", "male", "male"] * 8
STRUCT_CODES = {"float16": "e", "float32": "f", "float64": "d", "int8": "b", "uint8": "B"}


def pack_vector(vector, vector_type):
    if vector_type == "bfloat16":
        return b"".join(struct.pack("<f", value)[2:] for value in vector.tolist())
    return struct.pack(f"<{len(vector)}{STRUCT_CODES[vector_type]}", *vector.tolist())


def unpack_vector(data, vector_type):
    if vector_type == "bfloat16":
        return [struct.unpack("<f", b"\0\0" + data[start : start + 2])[0] for start in range(0, len(data), 2)]
    return [value for (value,) in struct.iter_unpack(f"<{STRUCT_CODES[vector_type]}", data)]


def write_bytes(directory, container, values, vector_type):
    cells = [pack_vector(vector, vector_type) for vector in values]
    if container in ("bytea", "text list"):
        texts = ["\\x" + cell.hex() if container == "bytea" else str(list(cell)) for cell in cells]
        return write_csv(directory / "store.csv", [["id", "embedding"], *enumerate(texts)])
    column = pa.array(cells) if container == "binary" else pa.array(list(map(list, cells)), pa.list_(pa.uint8()))
    parquet.write_table(pa.table({"embedding": column}), directory / "store.parquet")
    return directory / "store.parquet"


@pytest.mark.parametrize("container", ["binary", "uint8 list", "bytea", "text list"])
@pytest.mark.parametrize("vector_type", ["bfloat16", *STRUCT_CODES])
def test_raw_bytes_need_a_stated_type(tmp_path, container, vector_type):
    integers = (VALUES * 64).astype(int)
    values = {"int8": integers, "uint8": integers + 128}.get(vector_type, VALUES)
    path = write_bytes(tmp_path, container, values, vector_type)
    with pytest.raises(FaceveilError, match="--vector-type"):
        Templates.load(path)
    np.testing.assert_array_equal(
        Templates.load(path, reading=LabelOptions(vector_type=vector_type)).embeddings, values
    )


@pytest.mark.parametrize("container", ["binary", "uint8 list", "bytea"])
@pytest.mark.parametrize(("vector_type", "tolerance"), [("bfloat16", 2**-8), ("float16", 2**-11), ("float32", 1e-5)])
def test_protect_writes_the_byte_type_that_it_read(tmp_path, head, people, container, vector_type, tolerance):
    source = write_bytes(tmp_path, container, people.embeddings[:60], vector_type)
    output = source.with_stem("protected")
    faceveil.protect(head, source, output, vector_type=vector_type)
    if container == "bytea":
        cells = [bytes.fromhex(line.removeprefix("\\x")) for line in output.read_text().split()[1:]]
    else:
        assert parquet.read_schema(output).types == parquet.read_schema(source).types
        cells = map(bytes, parquet.read_table(output)["embedding"].to_pylist())
    stored = [unpack_vector(pack_vector(vector, vector_type), vector_type) for vector in people.embeddings[:60]]
    expected = faceveil.protect(head, np.array(stored)).embeddings
    np.testing.assert_allclose([unpack_vector(cell, vector_type) for cell in cells], expected, tolerance, 1e-6)


def test_vector_type_is_validated(tmp_path, cli):
    path = write_bytes(tmp_path, "binary", VALUES[:, :63], "float16")
    assert json.loads(cli("inspect", path, "--vector-type", "float16", "--json")[1])["width"] == 63
    for vector_type, message in (("float32", "126 bytes"), ("half", "Use one of float16")):
        exit_code, _, error = cli("inspect", path, "--vector-type", vector_type)
        assert (exit_code, message in error) == (2, True)


def write_json(directory, content):
    (directory / "store.json").write_text(json.dumps(content))
    return directory / "store.json"


@pytest.mark.parametrize("is_named_vector", [False, True])
@pytest.mark.parametrize("status", [{}, {"status": "ok", "time": 0.01}])
def test_qdrant_response_gives_ids_payload_and_vectors(tmp_path, status, is_named_vector):
    points = [
        {"id": index, "payload": {"person": subject, "site": "a"}, "vector": {"face": row} if is_named_vector else row}
        for index, (subject, row) in enumerate(zip(SUBJECTS, VALUES.tolist(), strict=True))
    ]
    path = write_json(
        tmp_path, {"result": {"points": points} | ({"next_page_offset": None} if status else {})} | status
    )
    templates = Templates.load(path)
    assert templates.identity.tolist() == SUBJECTS
    np.testing.assert_array_equal(templates.embeddings, VALUES)
    assert faceveil.inspect(path)["columns"] == ["id", "person", "site"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: {"data": rows},
        lambda rows: {"train": rows[:12], "test": rows[12:]},
        lambda rows: [{"values": row} for row in rows],
    ],
    ids=["one key", "splits", "one key a row"],
)
def test_json_wrapper_key_is_never_a_subject(tmp_path, wrap):
    with pytest.raises(FaceveilError, match="--person-column"):
        load_labelled_templates(write_json(tmp_path, wrap(VALUES.tolist())))


def test_json_keys_are_subjects_if_their_samples_match(tmp_path):
    samples = np.stack([VALUES, VALUES + 0.1 * VALUES[::-1]], axis=1).tolist()
    path = write_json(tmp_path, {"gallery": {f"s{index}": pair for index, pair in enumerate(samples)}})
    assert Templates.load(path).identity.tolist() == [f"s{index // 2}" for index in range(48)]
    assert faceveil.inspect(path)["columns"] == ["name"]


@pytest.mark.parametrize("partition_columns", [None, ["person"]])
def test_parquet_directory_is_one_table(tmp_path, partition_columns):
    table, path = pa.table({"person": SUBJECTS, "embedding": VALUES.tolist()}), tmp_path / "parts.parquet"
    for index in range(12):
        name = f"part.{index}.{{i}}.parquet"
        parquet.write_to_dataset(table.slice(2 * index, 2), path, partition_columns, basename_template=name)
    (path / "_SUCCESS").touch()
    templates = Templates.load(path)
    assert templates.identity.tolist() == SUBJECTS
    np.testing.assert_array_equal(templates.embeddings, VALUES)
    parquet.write_table(table.drop_columns("person").append_column("sex", [GENDERS]), path / "part.99.parquet")
    with pytest.raises(FaceveilError, match="differ in their columns"):
        Templates.load(path)


@pytest.mark.parametrize("cell", ["[0,0]", "[nan,1]", "[1,2,3]", "[1,x]", ""])
def test_messages_count_rows_from_one(tmp_path, cell):
    path = write_csv(tmp_path / "store.csv", [["id", "embedding"], [7, "[0.5,1]"], [8, "[0.5,2]"], [9, cell]])
    with pytest.raises(FaceveilError, match=r"row 3\b"):
        Templates.load(path)


def test_rows_without_an_identity_are_not_counted_as_subjects(tmp_path):
    np.savez(tmp_path / "store.npz", embeddings=VALUES, identity=[*SUBJECTS[:18], "", "", "", "#REF!", "#REF!", ""])
    assert faceveil.inspect(tmp_path / "store.npz")["people"] == 9
