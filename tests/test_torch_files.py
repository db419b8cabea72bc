"""Reading `torch.save` files without torch and without executing their code."""

import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch

from faceveil import FaceveilError
from faceveil.io.torch_files import read_tensors
from tests.test_datasets import CodeExecutingPickle

both_formats = pytest.mark.parametrize("zipped", [True, False])


@both_formats
def test_all_dtypes_and_views_round_trip(tmp_path, zipped):
    original = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.uint8, torch.bool)
    tensors = {str(dtype): (9 * original.abs()).to(dtype) for dtype in dtypes} | {
        "whole": original,
        "view": original.T[1::2, 2:],
        "scalar": original[3, 5],
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(original + 1),
    }
    content = {
        "epoch": np.float64(3),
        "a": {"b": tensors},
        "hook": CodeExecutingPickle(tmp_path / "ran"),
        "state": {0: original},
    }
    torch.save(content, tmp_path / "t.pt", _use_new_zipfile_serialization=zipped)
    loaded = read_tensors(tmp_path / "t.pt")
    assert list(loaded) == [f"a.b.{name}" for name in tensors]
    for name, values in tensors.items():
        np.testing.assert_array_equal(loaded[f"a.b.{name}"].astype(float), values.detach().double(), strict=True)
    assert not (tmp_path / "ran").exists()


@both_formats
def test_corrupt_file_raises_only_faceveil_error(tmp_path, zipped):
    torch.save({"w": torch.ones(3, 50)}, file := tmp_path / "t.pt", _use_new_zipfile_serialization=zipped)
    original, rng = file.read_bytes(), np.random.default_rng(0)
    for length in range(0, len(original), 7):
        file.write_bytes(original[:length])
        with pytest.raises(FaceveilError, match="damaged"):
            read_tensors(file)
    for offset in rng.integers(len(original), size=300):
        file.write_bytes(original[:offset] + rng.bytes(1) + original[offset + 1 :])
        with suppress(FaceveilError):
            assert all(isinstance(values, np.ndarray) for values in read_tensors(file).values())


def test_detector_loads_without_torch(tmp_path, monkeypatch):
    """Its weights are in a format that torch 2.16 does not load safely."""
    monkeypatch.setenv("FACEVEIL_CACHE", str(tmp_path))
    program = (
        "import sys; sys.modules['torch'] = None; "
        "from faceveil.extraction.alignment.mtcnn_networks import load_network; load_network('onet')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert list(tmp_path.rglob("mtcnn-onet*"))
