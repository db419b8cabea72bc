"""Selecting the GPU route or falling back from it. torch's CPU device is a mock of the GPU."""

import itertools
import logging
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import faceveil
from faceveil.core.arrays import l2_normalize
from faceveil.extraction.alignment import torch_runner
from faceveil.extraction.backbones import backbone, embedding, engine_selection, engines
from faceveil.io.torch_graph import TorchGraph
from faceveil.io.torch_operators import OPERATORS
from tests.conftest import SYNTHETIC_BACKBONE_PATH


@pytest.fixture
def mock_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("FACEVEIL_CACHE", str(tmp_path))
    monkeypatch.setattr(engine_selection, "list_gpu_engines", lambda: [engines.Engine("cuda", "mock", device="cpu")])
    monkeypatch.setattr(embedding, "MIN_GPU_PHOTO_COUNT", 48)
    monkeypatch.setattr(backbone, "GPU_BATCH_SIZE", 8)
    monkeypatch.setattr(torch_runner, "BATCH_PIXEL_COUNT", 1 << 15)
    engines._load_model.cache_clear()


def embed_sample(sample, **options):
    return faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, **options)


def test_gpu_route_is_recorded_cached_and_close_to_cpu_route(sample, mock_gpu, monkeypatch):
    actual = embed_sample(sample)
    assert actual.record.backbone.engine == "cuda"
    monkeypatch.delattr(torch_runner, "TorchRunner")
    np.testing.assert_array_equal(embed_sample(sample).embeddings, actual.embeddings)
    with pytest.raises(ImportError, match="TorchRunner"):
        embed_sample(sample, cache=False)
    monkeypatch.setattr(embedding, "MIN_GPU_PHOTO_COUNT", 49)
    expected = embed_sample(sample)
    assert expected.record.backbone.engine != "cuda"
    assert np.median((l2_normalize(actual.embeddings) * l2_normalize(expected.embeddings)).sum(axis=1)) > 0.98


@pytest.mark.parametrize("fault", ["missing operator", "wrong result"])
def test_faulty_conversion_falls_back_to_cpu(fault, sample, mock_gpu, monkeypatch):
    if fault == "missing operator":
        monkeypatch.delitem(OPERATORS, "Relu")
    else:
        monkeypatch.setitem(OPERATORS, "Relu", torch.tanh)
    monkeypatch.delattr(torch_runner, "TorchRunner")
    assert embed_sample(sample).record.backbone.engine in ("openvino", "onnxruntime")


def list_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("owner", "name", "successful_call_count", "error"),
    [
        (torch_runner.TorchRunner, "__init__", 1, torch.OutOfMemoryError("CUDA out of memory.")),
        (torch_runner.TorchRunner, "run_patches", 0, torch.AcceleratorError("CUDA error: launch failure\nAdvice.")),
        (TorchGraph, "run", 0, RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED")),
        (engines.Engine, "load", 2, torch.OutOfMemoryError("CUDA out of memory.")),
    ],
    ids=["second shard", "cascade", "probe", "backbone after probe"],
)
def test_cuda_error_gives_cpu_templates_and_one_warning(
    owner, name, successful_call_count, error, sample, mock_gpu, monkeypatch, caplog, tmp_path
):
    for subject_directory in sorted(sample.glob("images/*/"))[:2]:
        shutil.copytree(subject_directory, tmp_path / "images" / subject_directory.name)
    expected = embed_sample(tmp_path / "images")
    function, call_counter = getattr(owner, name), itertools.count()

    def fail_on_gpu(self, *arguments, **options):
        is_cpu_engine = isinstance(self, engines.Engine) and not self.device
        if not is_cpu_engine and next(call_counter) >= successful_call_count:
            raise error
        return function(self, *arguments, **options)

    monkeypatch.setattr(owner, name, fail_on_gpu)
    monkeypatch.setattr(embedding, "MIN_GPU_PHOTO_COUNT", 1)
    monkeypatch.setattr(embedding, "GPU_SHARD_SIZE", 3)
    monkeypatch.setattr(embedding, "GPU_THREAD_COUNT", 1)
    caplog.clear()
    actual = embed_sample(tmp_path / "images")
    assert actual.record.backbone == expected.record.backbone
    np.testing.assert_array_equal(actual.embeddings, expected.embeddings)
    (warning,) = list_warnings(caplog)
    assert "on the CPU" in warning and warning.endswith(str(error).splitlines()[0])


def test_cuda_initialization_error_gives_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(engines, "_has_cuda_device", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", mock.Mock(side_effect=RuntimeError("CUDA error: busy")))
    assert engines.list_gpu_engines() == []
    (warning,) = list_warnings(caplog)
    assert "CUDA error: busy" in warning


def test_torch_without_cuda_gives_warning(monkeypatch, caplog):
    monkeypatch.setattr(engines, "_has_cuda_device", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert engines.list_gpu_engines() == []
    assert "cannot use this machine's GPU" in caplog.text


@pytest.mark.slow
def test_embed_without_gpu_does_not_import_torch(sample, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = (
        "import sys, faceveil; from faceveil.extraction.backbones import embedding; embedding.MIN_GPU_PHOTO_COUNT = 1;"
        "faceveil.embed(*sys.argv[1:], cache=False); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, sample, SYNTHETIC_BACKBONE_PATH], check=True)
