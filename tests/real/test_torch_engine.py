"""The torch code of the GPU route on real faces and backbones, run on the CPU."""

import numpy as np
import pytest

from faceveil.core.arrays import l2_normalize
from faceveil.extraction.alignment import torch_runner
from faceveil.extraction.alignment.cropping import CropGeometry, crop_faces
from faceveil.extraction.backbones.backbone import Backbone
from tests.real.conftest import LFW, get_backbone_path
from tests.test_torch_engine import TORCH_ENGINE


def crop_lfw_photos(step, device=None):
    photos = [(file.read_bytes(), None) for file in sorted(LFW.glob("images/*/*.jpg"))[::step]]
    return np.array([crop for crop, _ in crop_faces(photos, CropGeometry(), aligned=False, device=device)])


def compute_cosines(first, second):
    return (l2_normalize(first) * l2_normalize(second)).sum(axis=1)


@pytest.mark.parametrize("name", ["mobilefacenet", "edgeface"])
def test_backbone_matches_onnxruntime(name):
    backbone, crops = Backbone(model=get_backbone_path(name)), crop_lfw_photos(1700)
    assert compute_cosines(backbone.embed(crops, TORCH_ENGINE, 8), backbone.embed(crops)).min() >= 0.99999


def test_cascade_gives_templates_close_to_cpu_route(monkeypatch):
    monkeypatch.setattr(torch_runner, "BATCH_PIXEL_COUNT", 1 << 16)
    backbone = Backbone(model=get_backbone_path("mobilefacenet"))
    cosines = compute_cosines(backbone.embed(crop_lfw_photos(280, "cpu")), backbone.embed(crop_lfw_photos(280)))
    assert cosines.min() >= 0.9
    assert np.median(cosines) >= 0.98
