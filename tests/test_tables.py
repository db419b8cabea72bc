"""Tables of templates load identically from every supported format, and corrupt files raise FaceveilError."""

import csv
import json
import random

import h5py
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from faceveil import FaceveilError, Templates
from faceveil.io.labels import LabelOptions
from faceveil.io.template_labels import load_labelled_templates
from faceveil.io.text_tables import read_spreadsheet


def generate_vectors(seed=0, row_count=6, dimension=40):
    """Return vectors that every format stores exactly, including float16."""
    return (np.random.default_rng(seed).integers(-500, 500, (row_count, dimension)) / 1024 + 1 / 2048).astype(
        np.float32
    )


def write_csv(file, rows, separator=",", **options):
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator, **options).writerows(rows)
    return file


def format_with_decimal_comma(value):
    return str(value).replace(".", ",")


def format_as_numpy(row):
    return np.array2string(row, precision=12, threshold=len(row))


TEXT_CELLS = {
    "python": lambda row: str(row.tolist()),
    "pgvector": lambda row: str(row.tolist()).replace(" ", ""),
    "postgres array": lambda row: "{" + ",".join(map(str, row.tolist())) + "}",
    "tuple": lambda row: str(tuple(row.tolist())),
    "numpy": format_as_numpy,
    "numpy scalars": lambda row: str(list(row)),
    "tensor": lambda row: f"tensor([{row.tolist()}], device='cuda:0')",
    "batch of one": lambda row: str([row.tolist()]),
    "spaces": lambda row: " ".join(map(str, row.tolist())),
    "decimal commas": lambda row: "[" + "; ".join(map(format_with_decimal_comma, row.tolist())) + "]",
    "decimal commas and commas": lambda row: "[" + ", ".join(map(format_with_decimal_comma, row.tolist())) + "]",
    "decimal commas and spaces": lambda row: " ".join(map(format_with_decimal_comma, row.tolist())),
    "deepface": lambda row: str([{"facial_area": {"left_eye": [3, 4]}, "embedding": row.tolist()}]),
}
PARQUET_COLUMNS = {
    "doubles": lambda values: pa.array(values.tolist()),
    "large list": lambda values: pa.array(values.tolist(), pa.large_list(pa.float32())),
    "fixed size": lambda values: pa.array(values.tolist(), pa.list_(pa.float32(), values.shape[1])),
    "halves": lambda values: pa.array(list(values.astype("f2"))),
    "batch of one": lambda values: pa.array(values[:, None].tolist()),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray,
    "text": lambda values: pa.array([str(row) for row in values.tolist()], pa.large_string()),
}
IDENTITIES = ["Ann", "Ann", "O'Neil, Jr", "O'Neil, Jr", "007", 'Zoë "Z"']


def assert_loads_as(file, values, identities=IDENTITIES):
    loaded = Templates.load(file)
    np.testing.assert_array_equal(loaded.embeddings, values)
    assert identities is None or loaded.identity.tolist() == identities


@pytest.mark.parametrize("vector_format", TEXT_CELLS)
@pytest.mark.parametrize("seed", range(4))
def test_vector_in_one_text_cell_is_parsed(tmp_path, vector_format, seed):
    rng, values = random.Random(f"{vector_format}{seed}"), generate_vectors(seed)
    name = rng.choice(
        ["Embedding", "face_encoding", "vec", *(["face"] if vector_format in ("python", "numpy") else [])]
    )
    rows = [
        ["Identity", name, "box"],
        *([n, TEXT_CELLS[vector_format](vector), "[1, 2, 3, 4]"] for n, vector in zip(IDENTITIES, values, strict=True)),
    ]
    order = rng.sample(range(3), 3)
    rows = rng.choice([[], [["Templates"], []]]) + [[row[index] for index in order] for row in rows]
    options = {
        "lineterminator": rng.choice(["\n", "\r\n"]),
        "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
    assert_loads_as(write_csv(tmp_path / "t.csv", rows, rng.choice(",;\t|"), **options), values)


@pytest.mark.parametrize("vector_format", PARQUET_COLUMNS)
@pytest.mark.parametrize("seed", range(3))
def test_parquet_vector_column_types_are_loaded(tmp_path, vector_format, seed):
    values = generate_vectors(seed)
    photos = [{"bytes": b"\xff\xd8", "path": f"{n}.jpg"} for n in range(6)]
    table = pa.table(
        {
            "image": photos,
            "photo_bytes": [b"\xff" * 999] * 6,
            "embedding": PARQUET_COLUMNS[vector_format](values),
        }
    )
    parquet.write_table(table.append_column("user_id", [IDENTITIES]), tmp_path / "t.parquet", row_group_size=seed + 2)
    assert_loads_as(tmp_path / "t.parquet", values)
    assert Templates.load(tmp_path / "t.parquet").path[1] == "1.jpg"


@pytest.mark.parametrize("separator", [",", " ", "\t", ";"])
@pytest.mark.parametrize("header", ["", "numbered", "our faces"])
def test_savetxt_output_is_loaded(tmp_path, separator, header):
    header = separator.join(f"e{n}" for n in range(40)) if header == "numbered" else header
    np.savetxt(tmp_path / "t.csv", generate_vectors(), delimiter=separator, header=header)
    assert_loads_as(tmp_path / "t.csv", generate_vectors(), None)


@pytest.mark.parametrize("numbers", [range(6), range(1, 7), [0, 2, 3, 7, 8, 9]])
def test_row_numbers_in_headerless_csv_are_excluded_from_vectors(tmp_path, numbers):
    rows = [[number, *row] for number, row in zip(numbers, generate_vectors().tolist(), strict=True)]
    assert_loads_as(write_csv(tmp_path / "t.csv", rows), generate_vectors(), None)


def test_duplicate_of_first_row_in_headerless_csv_is_kept(tmp_path):
    values = generate_vectors()[[0, 1, 2, 0, 3]]
    assert_loads_as(write_csv(tmp_path / "t.csv", values.tolist()), values, None)


def test_unicode_variants_of_an_identity_are_one_subject(tmp_path):
    rows = [["person", "e0", "e1"], ["Zoë A", 1.5, 2], ["Zoe\u0308\u00a0A ", 1.5, 3]]
    assert_loads_as(write_csv(tmp_path / "t.csv", rows), [[1.5, 2], [1.5, 3]], ["Zoë A"] * 2)


def test_repeated_header_of_concatenated_files_is_skipped(tmp_path):
    rows = [["embedding"], *([str(row)] for row in generate_vectors().tolist())]
    assert_loads_as(write_csv(tmp_path / "t.csv", rows * 2), np.tile(generate_vectors(), (2, 1)), None)


@pytest.mark.parametrize("single_column", [False, True])
def test_templates_of_dimension_8192_are_loaded(tmp_path, single_column):
    values = np.random.default_rng(0).standard_normal((2, 8192)).astype(np.float32)
    rows = [["embedding", "id"], *([str(row), 1] for row in values.tolist())] if single_column else values.tolist()
    assert_loads_as(write_csv(tmp_path / "t.csv", rows), values, None)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".h5"])
def test_batch_axis_of_length_one_is_removed(tmp_path, suffix):
    np.save(tmp_path / "t.npy", generate_vectors()[:, None])
    np.savez(tmp_path / "t.npz", embeddings=generate_vectors()[:, None])
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file["embeddings"] = generate_vectors()[:, None]
    assert_loads_as(tmp_path / f"t{suffix}", generate_vectors(), None)


def build_deepface_records(values):
    return [{"embedding": row, "facial_area": {"x": 1, "left_eye": None}, "face_confidence": 1} for row in values]


@pytest.mark.parametrize(
    "build_document",
    [
        build_deepface_records,
        list,
        lambda values: {"results": build_deepface_records(values)},
        lambda values: [[record] for record in build_deepface_records(values)],
    ],
)
def test_deepface_json_is_loaded(tmp_path, build_document):
    (tmp_path / "t.json").write_text(json.dumps(build_document(generate_vectors().tolist())))
    assert_loads_as(tmp_path / "t.json", generate_vectors(), None)


def test_json_keys_and_fields_identify_subjects(tmp_path):
    values = generate_vectors().tolist()
    (tmp_path / "t.json").write_text(json.dumps({"p1": build_deepface_records(values[:4]), "p2": values[4:]}))
    loaded = Templates.load(tmp_path / "t.json", reading=LabelOptions(person_column="key"))
    assert (loaded.embeddings.tolist(), loaded.identity.tolist()) == (values, ["p1"] * 4 + ["p2"] * 2)
    lines = (
        json.dumps(face | {"person": name})
        for face, name in zip(build_deepface_records(values), IDENTITIES, strict=True)
    )
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    assert_loads_as(tmp_path / "t.jsonl", values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('id,embedding\n1,"[0.5,0.25]"\n2,\n', "row 2 is empty"),
        ('id,embedding\n1,"[0.5,0.25]"\n2,"[1,2,3]"\n', "row 2 has 3 values"),
        ("id,e0,e1\n1,0.5,0.25\n2,0.5,oops\n", "row 2 has 'oops'"),
        ('id,embedding\n1,"[0,05,-0,25]"\n', "decimal marks"),
        ("0,05,-0,25\n0,5,0,125\n", "decimal marks"),
        ("id,e0,e1\nann,0,05,-0,25\n", "5 cells for 3 columns"),
        ("id,embedding\n1,[0.1 0.2 ... 0.3 0.4]\n", "truncated"),
        ("7,0.5,0.25,0.1\n7,0.1,0.2,0.3\n3,0.3,0.2,0.1\n", "column 1 holds integers"),
        ("0.5,0.25,0.1,1\n0.1,0.2,0.3,0\n0.3,0.2,0.1,1\n", "column 4 holds integers"),
        ("ann,0.5,0.25,0.1\n7,0.1,0.2,0.3\n", "Add a header row"),
        ('1,"[0.5,0.25]"\n2,"[0.5,0.5]"\n', "no header row"),
        ("age,e0,e2,e3\n30,0.5,0.25,0.1\n", "no numbered columns"),
        ('old_vector,new_vector\n"[1,2]","[3,4]"\n', "old_vector, new_vector"),
        ("id,embedding\n", "no rows"),
    ],
)
def test_ambiguous_table_error_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(FaceveilError, match=message):
        Templates.load(tmp_path / "t.csv")


def test_raw_bytes_require_vector_type(tmp_path):
    packed = [row.tobytes() for row in (generate_vectors(dimension=512) * 256).astype("i1")]
    parquet.write_table(pa.table({"embedding": packed}), tmp_path / "t.parquet")
    with pytest.raises(FaceveilError, match="--vector-type"):
        Templates.load(tmp_path / "t.parquet")


def corrupt_bytes(content, rng):
    index, end_index = sorted(rng.randrange(len(content)) for _ in range(2))
    noise = rng.choice([rng.randbytes(rng.randint(1, 4)), *(bytes([byte]) for byte in b'",;\n[]{}\0 -e9')])
    return rng.choice(
        [
            content[:index],
            content[:index] + content[end_index:],
            content[:index] + noise + content[index:],
            content[:index] + noise + content[index + len(noise) :],
            content[:end_index] + content[index:],
        ]
    )


def write_valid_files(directory):
    values, gender = generate_vectors(dimension=4), list("ffmmfm")
    labelled = {"identity": IDENTITIES, "gender": gender, "embedding": values.tolist()}
    write_csv(directory / "cell.csv", [list(labelled), *zip(*labelled.values(), strict=True)])
    write_csv(
        directory / "numbered.csv", [["id", "e0", "e1", "e2", "e3"], *([n, *vector] for n, vector in enumerate(values))]
    )
    write_csv(directory / "headerless.csv", values.tolist())
    write_csv(directory / "labels.csv", [["id", "name", "sex"], *zip(range(6), IDENTITIES, gender, strict=True)])
    parquet.write_table(pa.table(labelled), directory / "t.parquet", compression="none")
    (directory / "t.json").write_text(json.dumps(pa.table(labelled).to_pylist()))
    np.save(directory / "t.npy", values)
    Templates(values, identity=IDENTITIES, gender=gender).save(directory / "t.npz")
    np.save(directory / "intact.npy", values)


@pytest.mark.parametrize(
    "name", ["cell.csv", "numbered.csv", "headerless.csv", "labels.csv", "t.parquet", "t.json", "t.npy", "t.npz"]
)
def test_corrupt_file_loads_or_raises_one_line_error(tmp_path, name, round_count=120):
    write_valid_files(tmp_path)
    file, rng, error_count = tmp_path / name, random.Random(name), 0
    original_content = file.read_bytes()
    for _ in range(round_count):
        file.write_bytes(corrupt_bytes(original_content, rng))
        try:
            loaded = load_labelled_templates(
                tmp_path / "intact.npy" if name == "labels.csv" else file, [tmp_path / "labels.csv"]
            )
            assert np.isfinite(loaded.embeddings).all()
        except FaceveilError as error:
            error_count += 1
            assert "\n" not in str(error)
    assert error_count


@pytest.mark.parametrize("separator", ",;\t|")
def test_spaces_before_quotes_and_short_rows_are_parsed_alike_in_labels_and_templates(tmp_path, separator):
    rows = [["Export"], ["identity", "embedding", "gender"], ["ann", '"[0.5, 1]"', "f"], ["bob", '"[1, 0.5]"']]
    (path := tmp_path / "t.csv").write_text("\n".join(f"{separator} ".join(row) for row in rows))
    assert_loads_as(path, [[0.5, 1], [1, 0.5]], ["ann", "bob"])
    assert read_spreadsheet(path, lambda header: "gender" in header).columns == {
        "identity": ["ann", "bob"],
        "embedding": ["[0.5, 1]", "[1, 0.5]"],
        "gender": ["f", ""],
    }
