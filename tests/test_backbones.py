"""Embedding crops, and selecting an inference engine."""

import numpy as np
import pytest
from PIL import Image

import faceveil
from faceveil.core.arrays import l2_normalize
from faceveil.datasets.index import read_dataset
from faceveil.extraction.alignment.crop_files import CropFileShard, write_crops
from faceveil.extraction.backbones import engine_selection
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.embedding import embed_crops
from faceveil.extraction.backbones.engine_selection import generate_probe_crops, select_engine
from faceveil.extraction.backbones.engines import PORTABLE_ENGINE, Engine, _load_model, list_fast_engines
from faceveil.io.onnx_models import build_model
from tests.conftest import SYNTHETIC_BACKBONE_PATH, run_program

CROPS = np.random.default_rng(0).integers(0, 256, (11, 112, 112, 3), np.uint8)


@pytest.fixture(scope="module")
def crop_file(sample, tmp_path_factory):
    index, photo_files = read_dataset(sample)
    write_crops(photo_files, index.identity, True, file := tmp_path_factory.mktemp("crops") / "crops.h5")
    return file


def test_crop_file_and_photos_give_same_templates(sample, crop_file):
    from_crops, from_photos = (
        embed_crops(crop_file, Backbone(model=SYNTHETIC_BACKBONE_PATH), True),
        faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, mirror=True),
    )
    np.testing.assert_array_equal(from_crops.views, from_photos.views)
    np.testing.assert_allclose(from_photos.embeddings, from_photos.views.mean(axis=1))
    np.testing.assert_array_equal(faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH).embeddings, from_photos.views[:, 0])
    assert from_photos.record["drawn"]


def test_aligned_crops_skip_the_detector(crop_file, tmp_path):
    crops = CropFileShard(crop_file, range(4)).align().crops
    (tmp_path / "a").mkdir()
    for index, values in enumerate([*crops, CROPS[0]]):
        Image.fromarray(values).save(tmp_path / "a" / f"{index}.png")
    templates = faceveil.embed(tmp_path, SYNTHETIC_BACKBONE_PATH, aligned=True)
    assert len(templates) == 5
    np.testing.assert_array_equal(
        templates.embeddings[:4], embed_crops(crop_file, Backbone(model=SYNTHETIC_BACKBONE_PATH), False).embeddings[:4]
    )


@pytest.mark.parametrize("shape", ["N,3,112,112", "1,3,112,112", "4,112,112,3", "N,3,112,96", "N,3,H,W"])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_embed_supports_each_input_layout(tmp_path, shape, channels):
    axes = "1,2" if shape.endswith(",3") else "2,3"
    text = f"colour (float[{shape}] x) => (float[?,3] y) {{ y = ReduceMean<axes=[{axes}], keepdims=0>(x) }}"
    (tmp_path / "m.onnx").write_bytes(build_model(text, {}))
    backbone = Backbone(model=tmp_path / "m.onnx", channels=channels, mean=100, deviation=2, float32=True)
    crops = CROPS // np.array([1, 2, 4], np.uint8)
    expected = ((crops[:, :, 8:-8] if "96" in shape else crops).mean(axis=(1, 2)) - 100) / 2
    for engine in (PORTABLE_ENGINE, select_engine(backbone)):
        np.testing.assert_allclose(
            backbone.embed(crops, engine), expected[:, :: -1 if channels == "bgr" else 1], rtol=1e-3
        )


def test_engine_is_selected_only_if_it_matches_float32(monkeypatch):
    backbone, original_embed = Backbone(model=SYNTHETIC_BACKBONE_PATH), Backbone.embed
    faces = generate_probe_crops(112)[::-1, :, ::-1]
    selected_engine = select_engine(backbone)
    assert (l2_normalize(backbone.embed(faces, selected_engine)) * l2_normalize(backbone.embed(faces))).sum(
        axis=1
    ).min() > 0.999
    np.testing.assert_array_equal(
        backbone.embed(faces[5:], selected_engine), backbone.embed(faces, selected_engine)[5:]
    )

    def embed_with_error(self, crops, engine=PORTABLE_ENGINE):
        exact = original_embed(self, crops)
        return exact + 0.1 * np.roll(exact, 1, axis=1) * (engine.precision != "float32")

    inexact_engine, exact = Engine("other", "1", "bfloat16"), Engine("other", "1")
    monkeypatch.setattr(Backbone, "embed", embed_with_error)
    monkeypatch.setattr(engine_selection, "list_fast_engines", lambda: [inexact_engine, exact])
    assert select_engine(backbone) == exact


def test_failed_engine_is_retried_and_success_is_cached(monkeypatch):
    backbone, fast_engine, pending_errors = Backbone(model=SYNTHETIC_BACKBONE_PATH), Engine("other", "2"), [MemoryError]

    def load_or_fail(engine, *model):
        if engine == fast_engine and pending_errors:
            raise pending_errors[0]
        return _load_model(PORTABLE_ENGINE, *model)

    monkeypatch.setattr(Engine, "load", load_or_fail)
    monkeypatch.setattr(engine_selection, "list_fast_engines", lambda: [fast_engine])
    assert select_engine(backbone) == PORTABLE_ENGINE
    pending_errors.clear()
    assert select_engine(backbone) == fast_engine
    monkeypatch.delattr(engine_selection, "generate_probe_crops")
    assert select_engine(backbone) == fast_engine


CONCURRENT_FIRST_CALL_SCRIPT = """
import faulthandler, sys, threading
from pathlib import Path
from faceveil.extraction.backbones import engines
from faceveil.extraction.backbones.backbone import Backbone

backbone = Backbone(model=Path(sys.argv[1]))
engines.list_fast_engines()[-1].load(backbone.model, 0, backbone.output, (8, 3, 112, 112))
barrier, float32_type = threading.Barrier(8), engines._import_openvino().Type.f32
faulthandler.dump_traceback_later(20, exit=True)
sys.setswitchinterval(1e-6)
threads = [threading.Thread(target=lambda: (barrier.wait(), float32_type.to_dtype())) for _ in range(8)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print("all ended")
"""


@pytest.mark.skipif(not list_fast_engines(), reason="OpenVINO is for x86-64")
def test_concurrent_first_inference_does_not_deadlock():
    assert run_program("python", "-c", CONCURRENT_FIRST_CALL_SCRIPT, SYNTHETIC_BACKBONE_PATH).stdout == "all ended\n"


def test_wrong_preprocessing_is_reported(sample, caplog):
    faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH)
    assert "barely separate" not in caplog.text
    faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, mean=1500)
    assert "barely separate" in caplog.text
    with pytest.raises(faceveil.FaceveilError, match=r"do not depend on the face.*mean=-5000"):
        faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, mean=-5000)
