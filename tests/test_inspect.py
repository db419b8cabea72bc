"""`inspect`, `schema` and `--version`."""

import json
import tomllib

import h5py
import jsonschema
import pytest

import faceveil
from faceveil.io.onnx_models import RECORD_METADATA_KEY, create_session
from tests.audits import generate_store, get_fitted_head, get_head_audit, get_unlabelled_audit, get_unprotected_audit
from tests.conftest import ROOT

RELEASED = ROOT / "tests" / "released"
RELEASED_HEADS = ("veil", "angular", "ive", "multi-ive", "pe-miu", "leace", "random-projection")


def read_stored_record(model):
    return json.loads(create_session(model).get_modelmeta().custom_metadata_map[RECORD_METADATA_KEY])


def list_schema_errors(kind, *documents):
    validator = jsonschema.Draft202012Validator(faceveil.schema(kind))
    return [
        error.message for document in documents for error in validator.iter_errors(json.loads(json.dumps(document)))
    ]


@pytest.fixture
def head_file(tmp_path):
    get_fitted_head().save(tmp_path / "head.onnx")
    return tmp_path / "head.onnx"


def test_version_matches_pyproject(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version") == (0, f"faceveil {version}\n", "")


def test_head_description_has_ids_and_thresholds_and_no_secret(cli, head_file):
    head, (status, text, _) = get_fitted_head(), cli("inspect", head_file)
    expected_fragments = [
        head.id,
        head.record.key,
        "dimension 16 to dimension 32",
        f"{head.threshold(0.01):.3f} for 1 % FMR",
    ]
    assert status == 0 and all(part in " ".join(text.split()) for part in expected_fragments)
    description = faceveil.inspect(head_file)
    assert json.loads(cli("inspect", head_file, "--json")[1]) == description
    secrets = [head.record.fingerprints, head.record.fingerprint_centre, head.record.summary.axes, "p1_0"]
    secrets.append(f"{head.key[0, 0]:.8f}"[:-2])
    assert not [secret for secret in secrets if secret in text + json.dumps(description)]


def test_fused_model_is_distinguished_from_a_head(cli):
    description = faceveil.inspect(RELEASED / "fused.onnx")
    assert (description["kind"], description["input_shape"][1:], description["output_width"]) == (
        "fused model",
        [3, 112, 112],
        128,
    )
    text = cli("inspect", RELEASED / "fused.onnx")[1]
    assert all(part in text for part in ("unkeyed", "folds its output", "synthetic faces", "at the EER"))


@pytest.mark.parametrize("name", RELEASED_HEADS)
def test_released_head_is_described_and_validates_against_the_schema(cli, name):
    assert f"Method      {name}" in cli("inspect", RELEASED / f"{name}.onnx")[1]
    assert list_schema_errors("head", read_stored_record(RELEASED / f"{name}.onnx")) == []


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".parquet", ".csv"])
def test_templates_description_has_head_and_columns_and_no_identity(cli, tmp_path, suffix):
    head, file = get_fitted_head(), tmp_path / f"store{suffix}"
    faceveil.protect(head, generate_store(20, 7), output=file, keep_labels=True)
    description, text = faceveil.inspect(file), cli("inspect", file)[1]
    assert (description["kind"], description["templates"], description["width"]) == ("templates", 40, 32)
    assert "identity" in description["columns"] and "p7_0" not in text + json.dumps(description)
    assert (head.id in text and head.record.key in text) == (suffix != ".csv")


@pytest.mark.parametrize("name", ["missing.h5", "junk.onnx", "junk.npz", "junk.csv", "junk.docx"])
def test_missing_or_invalid_file_gives_a_one_line_error(cli, tmp_path, name):
    if name.startswith("junk"):
        (tmp_path / name).write_text("junk")
    status, output, error = cli("inspect", tmp_path / name)
    assert (status, output, error.count("\n")) == (2, "", 1) and name in error


@pytest.mark.slow
def test_schema_accepts_audits_and_rejects_corrupted_ones():
    results = [audit().to_json() for audit in (get_head_audit, get_unprotected_audit, get_unlabelled_audit)]
    assert list_schema_errors("audit", *results) == []
    results[0]["unprotected"]["attributes"]["site"]["verdict"] = "fine"
    del results[1]["leakage"]["worst"]
    assert [bool(list_schema_errors("audit", result)) for result in results] == [True, True, False]


def test_current_and_released_records_validate_against_the_schema(head_file, tmp_path):
    record = read_stored_record(head_file)
    assert list_schema_errors("head", record) == [] != list_schema_errors("head", record | {"people": 3})
    faceveil.protect(head_file, generate_store(20, 7), output=tmp_path / "store.h5")
    for path in (tmp_path / "store.h5", RELEASED / "templates.h5", RELEASED / "protected-pe-miu.h5"):
        with h5py.File(path) as file:
            record = json.loads(file.attrs["record"])
        assert (
            list_schema_errors("templates", record)
            == []
            != list_schema_errors("templates", record | {"protection": {}})
        )


def test_schema_command_prints_a_valid_schema(cli):
    printed = json.loads(cli("schema")[1])
    jsonschema.Draft202012Validator.check_schema(printed)
    assert printed == faceveil.schema("audit") != json.loads(cli("schema", "head")[1])
    assert cli("schema", "other")[0] == 2
