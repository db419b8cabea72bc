"""The torch code of the GPU route, run on the CPU and compared with onnxruntime and OpenCV."""

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from faceveil import FaceveilError
from faceveil.core.arrays import l2_normalize
from faceveil.extraction.alignment import cropping, torch_runner
from faceveil.extraction.alignment.decoding import decode_photo
from faceveil.extraction.alignment.face_selection import select_faces
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.checkpoints import export_backbone
from faceveil.extraction.backbones.engine_selection import generate_probe_crops
from faceveil.extraction.backbones.engines import FLOAT16, FLOAT32, Engine
from faceveil.extraction.backbones.networks import build_iresnet
from faceveil.io.onnx_models import build_model, create_session
from faceveil.io.torch_graph import TorchGraph
from tests.conftest import SYNTHETIC_BACKBONE_PATH

TORCH_ENGINE = Engine("torch", torch.__version__, FLOAT32, "cpu")
FLOAT16_ENGINE = Engine("torch", torch.__version__, FLOAT16, "cpu")
RNG = np.random.default_rng(0)
WEIGHTS = {
    "kernel": RNG.normal(size=(6, 1, 3, 3)),
    "channels": RNG.uniform(0.5, 2, 3),
    "slopes": RNG.normal(size=(3, 1, 1)),
    "vector": RNG.normal(size=6),
    "matrix": RNG.normal(size=(6, 108)),
    "half": np.array(0.5),
    "first": np.array(0),
    "one": np.array([1]),
    "last": np.array([-1]),
    "axes": np.array([-1, 0]),
    "shape": np.array([0, -1, 6]),
}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Conv<group=3, strides=[2,1], pads=[1,0,1,0], dilations=[1,2]>(x, kernel, vector)",
        "a = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x) y = GlobalAveragePool(a)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
        "a = BatchNormalization<epsilon=0.1>(x, channels, channels, channels, channels) y = LeakyRelu(a)",
        "a = PRelu(x, slopes) y = PRelu(a, vector)",
        "a = Flatten(x) y = Gemm<transB=1, alpha=0.5, beta=2.0>(a, matrix, vector)",
        "a = LayerNormalization(x, vector, vector) b = Erf(a) c = Softmax<axis=1>(b) y = MatMul(c, x)",
        "a = ReduceL2<axes=[-1]>(x) b = Clip(a, half) c = Shape(x) d = Expand(b, c) y = Div(x, d)",
        "a = ReduceSum<keepdims=0>(x, one) b = ReduceMean(x) c = Sub(a, b) d = Sigmoid(c) y = Pow(d, half)",
        "a = Slice(x, one, last, last) b = Gather<axis=1>(a, first) c = Unsqueeze(b, axes) y = Squeeze(c, last)",
        "a = Reshape(x, shape) b = Transpose(a) c = Tanh(b) y = Concat<axis=-1>(b, c)",
    ],
)
def test_operators_match_onnxruntime(nodes):
    model = build_model(f"graph (float[2,3,6,6] x) => (float[] y) {{ {nodes} }}", WEIGHTS)
    batch = np.random.default_rng(1).normal(size=(2, 3, 6, 6)).astype(np.float32)
    (expected,) = create_session(model).run(None, {"x": batch})
    actual = TorchGraph(onnx.load_from_string(model), "cpu").run(torch.from_numpy(batch)).numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


def test_unsupported_operator_is_named():
    model = build_model("graph (float[2] x) => (float[2] y) { y = Cos(x) }", {})
    with pytest.raises(FaceveilError, match="Cos"):
        TorchGraph(onnx.load_from_string(model), "cpu")


def assert_matches_onnxruntime(model_file, engine=TORCH_ENGINE, min_cosine=0.99999):
    backbone, crops = Backbone(model=model_file), generate_probe_crops(112, 2)
    actual, expected = backbone.embed(crops, engine, 2), backbone.embed(crops, batch_size=2)
    assert (l2_normalize(actual) * l2_normalize(expected)).sum(axis=1).min() >= min_cosine


@pytest.mark.parametrize(("engine", "min_cosine"), [(TORCH_ENGINE, 0.99999), (FLOAT16_ENGINE, 0.999)])
def test_synthetic_backbone_matches_onnxruntime(engine, min_cosine):
    assert_matches_onnxruntime(SYNTHETIC_BACKBONE_PATH, engine, min_cosine)


@pytest.mark.slow
def test_iresnet_matches_onnxruntime(tmp_path):
    torch.manual_seed(0)
    export_backbone(build_iresnet((1, 1, 1, 1), 16).eval(), tmp_path / "iresnet.onnx")
    assert_matches_onnxruntime(tmp_path / "iresnet.onnx")


def test_float16_overflow_is_recomputed_in_float32(tmp_path):
    nodes = "means = ReduceMean<axes=[2,3], keepdims=0>(x) y = MatMul(means, weights)"
    text = f"graph (float[N,3,112,112] x) => (float[N,3] y) {{ {nodes} }}"
    (tmp_path / "large.onnx").write_bytes(build_model(text, {"weights": np.full((3, 3), 3e4)}))
    crops = np.stack([np.full((112, 112, 3), value, np.uint8) for value in (153, 255)])
    embeddings = Backbone(model=tmp_path / "large.onnx").embed(crops, FLOAT16_ENGINE, 2)
    np.testing.assert_allclose(embeddings[:, 0], [1.8e4, 9e4], rtol=2e-3)


def test_resized_windows_match_opencv():
    photos = [RNG.integers(0, 256, shape, np.uint8) for shape in ((20, 9, 3), (31, 47, 3))]
    windows = np.array([[0, 0, 9, 20], [-5, 3, 40, 36]])
    actual = torch_runner.TorchRunner(photos, "cpu").resize_windows(np.arange(2), windows, 7, 6).numpy()
    for index, pixels in enumerate([photos[0], np.pad(photos[1][3:, :40], [(0, 5), (5, 0), (0, 0)])]):
        expected = cv2.resize(pixels.astype(np.float32), (7, 6), interpolation=cv2.INTER_AREA)
        np.testing.assert_allclose(actual[index], expected, atol=0.01)


def test_large_photo_is_searched_on_cpu_in_order(sample, monkeypatch):
    monkeypatch.setattr(torch_runner, "BATCH_PIXEL_COUNT", 1 << 14)
    small = decode_photo(min(sample.glob("images/*/*")).read_bytes()).pixels
    monkeypatch.setattr(cropping, "MAX_DEVICE_PHOTO_BYTES", small.nbytes)
    photos = [(Image.fromarray(pixels), None) for pixels in (small, np.pad(small, [(9, 9), (9, 9), (0, 0)]), small)]
    actual, expected = (
        [crop for crop, _ in cropping.crop_faces(photos, cropping.CropGeometry(), aligned=False, device=device)]
        for device in ("cpu", None)
    )
    assert list(map(np.array_equal, actual, expected)) == [False, True, False]


def test_cascade_matches_cpu_route_and_ignores_other_photos(sample, monkeypatch):
    monkeypatch.setattr(torch_runner, "BATCH_PIXEL_COUNT", 1 << 14)
    portraits = [decode_photo(file.read_bytes()).pixels for file in sorted(sample.glob("images/*/*"))[:12:3]]
    off_centre = np.pad(portraits[2], [(10, 30), (150, 0), (0, 0)])
    photos = [*portraits[:2], off_centre, np.zeros((60, 40, 3), np.uint8), portraits[3][:0], portraits[3]]
    actual_faces, expected_faces = select_faces(photos, device="cpu"), select_faces(photos)
    for faces in (actual_faces, expected_faces):
        assert [face is None for face in faces] == [False, False, False, True, True, False]
    for actual, expected in zip(filter(None, actual_faces), filter(None, expected_faces), strict=True):
        np.testing.assert_allclose(actual.landmarks, expected.landmarks, atol=0.05 * expected.size)
    np.testing.assert_allclose(select_faces(photos[2:3], device="cpu")[0].landmarks, actual_faces[2].landmarks, 1e-5)
