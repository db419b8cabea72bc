"""Files from commits 0fdeede and 5b99875 load completely and give the same outputs. See `make.py` beside them."""

import json
import re

import numpy as np
import onnx
import pytest
from pyarrow import parquet

import faceveil
from faceveil import FaceveilError, Head, Templates
from tests.conftest import ROOT

FIXTURES_0FDEEDE = ROOT / "tests" / "released"
FIXTURES_5B99875 = FIXTURES_0FDEEDE / "5b99875"
METHODS = ("veil", "angular", "ive", "multi-ive", "pe-miu", "leace", "random-projection")
OUTPUTS = dict(np.load(FIXTURES_0FDEEDE / "outputs.npz"))
AUDITS = json.loads((FIXTURES_0FDEEDE / "audits.json").read_text())
ROW_COUNT = len(OUTPUTS["veil"])
# Processors differ in how they round float32 sums.
TOLERANCE = 1e-4


def assert_contains(actual, expected, location="record"):
    """Assert that `actual` has every key and value of `expected`, recursively. It may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{location}[{index}]")
    else:
        assert actual == expected, location


def find_missing_keys(result, tree, location=""):
    if isinstance(tree, list):
        return find_missing_keys(result[0], tree[0], f"{location}[0]") if result else [f"{location}[0]"]
    return [
        missing
        for key, branch in (tree or {}).items()
        for missing in (
            find_missing_keys(result[key], branch, f"{location}.{key}")
            if key in (result or {})
            else [f"{location}.{key}"]
        )
    ]


def read_stored_record(model):
    record = json.loads({entry.key: entry.value for entry in onnx.load(model).metadata_props}["faceveil"])
    assert record.pop("format_version") == 1
    return record


def load_first_rows():
    return Templates.load(FIXTURES_0FDEEDE / "templates.h5").select(slice(ROW_COUNT))


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", ["templates.h5", "templates.npz"])
def test_templates_load_completely(name, saved_again, tmp_path):
    stored, templates = dict(np.load(FIXTURES_0FDEEDE / "templates.npz")), Templates.load(FIXTURES_0FDEEDE / name)
    if saved_again:
        templates.save(tmp_path / name)
        templates = Templates.load(tmp_path / name)
    assert stored.pop("format_version") == 1
    assert_contains(templates.record, json.loads(str(stored.pop("record"))))
    assert {"views", "group", "failed_status"} <= stored.keys()
    for key, values in stored.items():
        failed = key.startswith("failed_")
        loaded = templates.failures[key.removeprefix("failed_")] if failed else getattr(templates, key)
        np.testing.assert_array_equal(loaded, values, key)


def test_protected_templates_load_and_are_not_protected_twice():
    stored, protected = np.load(file := FIXTURES_0FDEEDE / "protected-veil.npz"), Templates.load(file)
    np.testing.assert_array_equal(protected.embeddings, OUTPUTS["veil"])
    assert_contains(protected.record, json.loads(str(stored["record"])))
    assert protected.record["protection"]["layout"]["folded"] > 0
    with pytest.raises(FaceveilError, match="already protected"):
        faceveil.protect(FIXTURES_0FDEEDE / "veil.onnx", file)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_head_loads_completely_and_gives_the_same_output(method, saved_again, tmp_path):
    head = Head.load(file := FIXTURES_0FDEEDE / f"{method}.onnx")
    if saved_again:
        head.save(tmp_path / "head.onnx")
        head = Head.load(tmp_path / "head.onnx")
    assert_contains(head.record, read_stored_record(file))
    actual, expected = faceveil.protect(head, load_first_rows()).embeddings, OUTPUTS[method]
    if method == "pe-miu":
        # PE-MIU permutes the blocks randomly on each call.
        actual, expected = np.sort(actual), np.sort(expected)
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)


def embed_crops(model):
    return faceveil.embed(FIXTURES_0FDEEDE / "crops", model, aligned=True, float32=True)


def test_fused_model_gives_the_same_protected_templates():
    protected = embed_crops(FIXTURES_0FDEEDE / "fused.onnx")
    np.testing.assert_allclose(protected.embeddings, OUTPUTS["fused"], atol=TOLERANCE)
    assert_contains(protected.record["protection"], read_stored_record(FIXTURES_0FDEEDE / "fused.onnx")["protection"])


def test_head_accepts_and_fuses_with_its_backbone(tmp_path):
    templates = embed_crops(FIXTURES_0FDEEDE / "backbone.onnx")
    np.testing.assert_allclose(templates.embeddings, OUTPUTS["backbone"], atol=TOLERANCE)
    faceveil.fuse(FIXTURES_0FDEEDE / "veil.onnx", FIXTURES_0FDEEDE / "backbone.onnx", tmp_path / "fused.onnx")
    for protected in (
        faceveil.protect(FIXTURES_0FDEEDE / "veil.onnx", templates),
        embed_crops(tmp_path / "fused.onnx"),
    ):
        np.testing.assert_allclose(protected.embeddings, OUTPUTS["fused"], atol=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "files"),
    [("plain", ["templates.h5"]), ("veil", ["templates.h5", "veil.onnx"]), ("pe-miu", ["protected-pe-miu.h5"])],
)
def test_audit_keeps_its_json_keys_and_metrics(name, files):
    audited, heads = (
        faceveil.Templates.load(FIXTURES_0FDEEDE / files[0]),
        [FIXTURES_0FDEEDE / file for file in files[1:]],
    )
    # Commit 0fdeede excluded the head's training subjects from an audit.
    for head in heads:
        audited = audited.select(~faceveil.Head.load(head).find_training_subjects(audited))
    result = json.loads(json.dumps(faceveil.audit(audited if heads else FIXTURES_0FDEEDE / files[0], *heads)))
    result["inputs"].setdefault("templates", "")
    # The changelog names the attackers that were deleted.
    missing_keys = find_missing_keys(result, AUDITS[name]["keys"])
    assert [key for key in missing_keys if not re.search(r"\.attackers\.\w*(wide_rbf|vote_of_1)$", key)] == []
    expected = AUDITS[name]["figures"]
    assert result["people"] == expected["people"]
    assert result["verification"]["eer"] == pytest.approx(expected["eer"], abs=0.003)
    assert result["leakage"]["paper"] == pytest.approx(expected["paper"], abs=0.01)
    # Attackers may be added, and a different fold assignment changes the accuracy by this much for 90 subjects.
    assert result["leakage"]["strongest"] > expected["strongest"] - 0.06


def load_5b99875_output(name):
    return np.load(FIXTURES_5B99875 / "outputs.npz")[name]


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
@pytest.mark.parametrize("stem", ["templates", "protected-veil"])
def test_5b99875_array_files_load_completely(stem, suffix):
    stored = dict(np.load(FIXTURES_5B99875 / f"{stem}.npz"))
    templates = Templates.load(FIXTURES_5B99875 / f"{stem}{suffix}")
    assert stored.pop("format_version") == 1
    assert_contains(templates.record, json.loads(str(stored.pop("record"))))
    assert {"embeddings", "identity", "gender", "age"} <= stored.keys()
    for key, expected in stored.items():
        if key.startswith("failed_"):
            actual = templates.failures[key.removeprefix("failed_")]
        else:
            actual = getattr(templates, key) if key in ("embeddings", "views") else templates.column(key)
        np.testing.assert_array_equal(actual, expected, key)


def test_5b99875_parquet_store_loads_completely():
    path = FIXTURES_5B99875 / "protected-veil.parquet"
    table, templates = parquet.read_table(path), Templates.load(path)
    assert_contains(templates.record, json.loads(table.schema.metadata[b"faceveil"])["record"])
    np.testing.assert_array_equal(templates.embeddings, load_5b99875_output("veil"))
    for name in ("path", "identity", "gender"):
        assert templates.column(name).tolist() == table[name].to_pylist()


@pytest.mark.parametrize("method", ["veil", "leace"])
def test_5b99875_head_loads_completely_and_gives_the_same_output(method, tmp_path):
    path = FIXTURES_5B99875 / f"{method}.onnx"
    Head.load(path).save(tmp_path / "head.onnx")
    for head in (Head.load(path), Head.load(tmp_path / "head.onnx")):
        assert_contains(head.record, read_stored_record(path))
        protected = faceveil.protect(head, FIXTURES_5B99875 / "templates.h5")
        np.testing.assert_allclose(protected.embeddings, load_5b99875_output(method), atol=TOLERANCE)


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".parquet"])
def test_5b99875_keyed_store_matches_its_head_and_can_be_rekeyed(suffix):
    head, store = Head.load(FIXTURES_5B99875 / "veil.onnx"), FIXTURES_5B99875 / f"protected-veil{suffix}"
    assert head.record.key is not None
    assert Templates.load(store).record.protection.key == head.record.key
    new_head = faceveil.rekey(head)
    expected = faceveil.protect(new_head, FIXTURES_5B99875 / "templates.h5").embeddings
    assert not np.allclose(expected, load_5b99875_output("veil"), atol=TOLERANCE)
    np.testing.assert_allclose(faceveil.protect(new_head, store, moved_from=head).embeddings, expected, atol=TOLERANCE)


def test_5b99875_fused_model_gives_the_same_protected_templates():
    protected = embed_crops(path := FIXTURES_5B99875 / "fused.onnx")
    np.testing.assert_allclose(protected.embeddings, load_5b99875_output("fused"), atol=TOLERANCE)
    assert_contains(protected.record["protection"], read_stored_record(path)["protection"])
