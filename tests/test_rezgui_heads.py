"""Heads in the file format that Rezgui et al. publish."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from faceveil import Audit, FaceveilError, Head
from tests.populations import generate_population

DIMENSION = 16


@pytest.fixture
def module():
    torch.manual_seed(0)
    layers = nn.Linear(DIMENSION, DIMENSION), nn.LeakyReLU(0.2), nn.Linear(DIMENSION, DIMENSION)
    return nn.ModuleDict({"proj": nn.Sequential(*layers)})


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_loaded_head_matches_torch(module, tmp_path, prefix, is_zip):
    file = tmp_path / "100ftn_layers.pth"
    torch.save(module.state_dict(prefix=prefix), file, _use_new_zipfile_serialization=is_zip)
    embeddings = 5 * torch.randn(20, DIMENSION)
    expected = normalize(module["proj"](normalize(embeddings))).detach().numpy()
    assert Head.load(file).transform(embeddings.numpy()) == pytest.approx(expected, abs=1e-6)


def test_loading_does_not_call_a_function_that_the_file_names(module, tmp_path):
    class DirectoryCreation:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"backbone": module.state_dict(), "extra": DirectoryCreation()}, file := tmp_path / "ftn_layers.pth")
    assert Head.load(file).width == DIMENSION
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": torch.ones(2)}, "is not a head of Rezgui et al., whose tensors are proj.0.weight"),
        ({"proj.2.bias": torch.ones(3)}, "must be D×D with D biases each"),
        ({"proj.0.bias": torch.full([DIMENSION], np.nan)}, "contain NaN or infinity"),
    ],
)
def test_invalid_tensors_are_rejected(module, tmp_path, changes, message):
    torch.save(module.state_dict() | changes, file := tmp_path / "ftn_layers.pth")
    with pytest.raises(FaceveilError, match=message):
        Head.load(file)


@pytest.mark.slow
def test_audit_command_accepts_the_head(cli, module, tmp_path):
    torch.save(module.state_dict(), file := tmp_path / "ftn_layers.pth")
    generate_population(60, 60, 2, DIMENSION, noise=0.3, mean=2).save(tmp_path / "templates.npz")
    status, output, error = cli("audit", tmp_path / "templates.npz", "--head", file, "--json")
    assert status == 0, error
    result = Audit.model_validate_json(output)
    assert (result.method, result.leakage.verdict) == ("external", "leaks")
