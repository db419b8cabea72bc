"""Backbones that must be refused, the outputs of a fused model, and an unusable cache or cluster."""

import h5py
import numpy as np
import pytest

import faceveil
from faceveil import FaceveilError
from faceveil.core import arrays
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.pipeline import Params, prepare_backbone_file
from tests.conftest import SYNTHETIC_BACKBONE_PATH, run_program
from tests.test_datasets import write_file_tree
from tests.test_onnx_backbones import create_head, write_model

EMBEDDING = "flat = Flatten(maps) raw = MatMul(flat, dense)"
ONES = np.ones(8)
# The last nodes of each faulty model, their constants, and the expected message.
FAULTY_MODELS = {
    "batch normalization": (
        "y, m, v = BatchNormalization<training_mode=1>(raw, ones, zeros, zeros, ones)",
        {"ones": ONES, "zeros": 0 * ONES},
        "depend on the other images",
    ),
    "batch mean": ("m = ReduceMean<axes=[0]>(raw) y = Sub(raw, m)", {}, "depend on the other images"),
    "dropout": ("y = Dropout(raw, ratio, training)", {"ratio": 0.5, "training": True}, "non-deterministic"),
    "collapsed": ("s = Mul(raw, tiny) y = Add(s, ones)", {"tiny": 1e-4, "ones": ONES}, "do not depend on the face"),
    "zero": ("y = Mul(raw, zeros)", {"zeros": 0 * ONES}, "do not depend on the face"),
}


@pytest.fixture
def photos(sample, tmp_path):
    """Three photos in UTKFace's layout, of which the last is unreadable."""
    contents = [file.read_bytes() for file in sorted(sample.glob("images/*/1.jpg"))[:2]] + [b""]
    files = {f"30_{index % 2}_0_2017010112000000{index}.jpg": content for index, content in enumerate(contents)}
    return write_file_tree(tmp_path / "photos", files)


@pytest.mark.parametrize("route", ["embed", "Recognizer", "fuse", "pipeline"])
@pytest.mark.parametrize("fault", FAULTY_MODELS)
def test_faulty_backbone_is_refused(sample, tmp_path, fault, route):
    nodes, constants, message = FAULTY_MODELS[fault]
    model, output = write_model(tmp_path / "m.onnx", tail=f"{EMBEDDING} {nodes}", **constants), tmp_path / "out.onnx"
    routes = {
        "embed": lambda: faceveil.embed(sample, model, people_each=1, photos_each=1),
        "Recognizer": lambda: faceveil.Recognizer(model, create_head()),
        "fuse": lambda: faceveil.fuse(create_head(), model, output),
        "pipeline": lambda: prepare_backbone_file(
            Params.model_construct(backbones={"m": Backbone(model=model)}), "m", output
        ),
    }
    with pytest.raises(FaceveilError, match=message):
        routes[route]()


def test_dynamically_quantized_backbone_does_not_depend_on_the_batch(sample, tmp_path):
    tail = f"{EMBEDDING} q, step, zero = DynamicQuantizeLinear(raw) y = DequantizeLinear(q, step, zero)"
    model = write_model(tmp_path / "m.onnx", tail=tail)
    small_batch, large_batch = (
        faceveil.embed(sample, model, people_each=count, photos_each=1, cache=False) for count in (1, 4)
    )
    np.testing.assert_array_equal(
        small_batch.embeddings, large_batch.embeddings[np.isin(large_batch.path, small_batch.path)]
    )


@pytest.fixture
def fused_model(tmp_path):
    faceveil.fuse(create_head(), write_model(tmp_path / "m.onnx"), tmp_path / "fused.onnx")
    return tmp_path / "fused.onnx"


def read_column_names(path):
    with h5py.File(path) as file:
        return set(file)


def test_fused_model_writes_no_labels_by_default(sample, fused_model, cli, tmp_path):
    assert cli("embed", sample, "--backbone", fused_model, "--people-each", 1, "-o", tmp_path / "t.h5")[0] == 0
    assert read_column_names(tmp_path / "t.h5") == {"embeddings"}


def test_fused_model_writes_only_the_requested_labels(photos, fused_model, cli, tmp_path):
    failures = {f"failed_{name}" for name in ("path", "identity", "gender", "status")}
    labelled = {"embeddings", "path", "identity", "gender", *failures}
    cases = [
        ([], {"embeddings"}),
        (["--keep-labels"], labelled),
        (["--keep-labels", "--attribute=age"], {*labelled, "age"}),
    ]
    for options, expected in cases:
        assert cli("embed", photos, "--backbone", fused_model, *options, "--force", "-o", tmp_path / "t.h5")[0] == 0
        assert read_column_names(tmp_path / "t.h5") == expected


def test_protected_output_is_replaced_only_with_force(sample, fused_model, cli, tmp_path):
    command = ("embed", sample, "--people-each", 1, "-o", output := tmp_path / "t.h5", "--backbone")
    assert cli(*command, fused_model)[0] == 0
    protected = output.read_bytes()
    status, _, stderr = cli(*command, SYNTHETIC_BACKBONE_PATH)
    assert (status, "--force" in stderr, output.read_bytes() == protected) == (2, True, True)
    assert cli(*command, SYNTHETIC_BACKBONE_PATH, "--force")[0] == 0
    assert not faceveil.Templates.load(output).record.protection


@pytest.fixture
def read_only_cache(tmp_path):
    """No user can create a directory below a file, whereas root ignores permissions."""
    (tmp_path / "file").touch()
    return str(tmp_path / "file" / "cache")


@pytest.mark.slow
def test_no_cache_runs_with_a_read_only_cache(sample, read_only_cache, monkeypatch, tmp_path):
    expected = faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, people_each=1).embeddings
    monkeypatch.setenv("FACEVEIL_CACHE", read_only_cache)
    run_program(
        "faceveil",
        "embed",
        sample,
        "--backbone",
        SYNTHETIC_BACKBONE_PATH,
        "--people-each=1",
        "--no-cache",
        "-o",
        tmp_path / "t.h5",
    )
    np.testing.assert_array_equal(faceveil.Templates.load(tmp_path / "t.h5").embeddings, expected)
    with pytest.raises(FaceveilError, match=r"read-only\. Use --no-cache"):
        faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH)


def test_large_output_needs_no_writable_cache(sample, read_only_cache, monkeypatch):
    expected = faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, people_each=1).embeddings
    monkeypatch.setenv("FACEVEIL_CACHE", read_only_cache)
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    np.testing.assert_array_equal(
        faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, people_each=1, cache=False).embeddings, expected
    )


@pytest.mark.slow
def test_scheduler_without_workers_times_out(sample, monkeypatch, caplog):
    from threading import Timer

    from distributed import LocalCluster

    monkeypatch.setenv("FACEVEIL_WORKER_TIMEOUT", "0.2")
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        # Without the timeout, this ends the wait and the test fails.
        (watchdog := Timer(20, cluster.scale, [1])).start()
        try:
            with pytest.raises(FaceveilError, match=r"had no workers for 0\.2 s"):
                faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, people_each=1, scheduler=cluster.scheduler_address)
        finally:
            watchdog.cancel()
    assert "has no workers" in caplog.text
