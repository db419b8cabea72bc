"""ONNX models from different exporters. Each must give the embeddings of one baseline model."""

import os
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import faceveil
from faceveil import FaceveilError
from faceveil.core.arrays import l2_normalize
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.catalogue import find_backbone, prepare_backbone
from faceveil.extraction.backbones.engine_selection import generate_probe_crops, select_engine
from faceveil.extraction.backbones.engines import PORTABLE_ENGINE, list_fast_engines
from faceveil.io.files import hash_file
from faceveil.io.onnx_models import build_model, save_model_with_record
from faceveil.methods.head import Head
from tests.conftest import SYNTHETIC_BACKBONE_PATH

RNG = np.random.default_rng(0)
CROPS = generate_probe_crops(112)[:11]
WEIGHTS = {
    "kernel": RNG.normal(size=(4, 3, 28, 28)) / 50,
    "dense": RNG.normal(size=(64, 8)),
    "classifier": RNG.normal(size=(8, 8)),
}
# The nodes before and after the convolution of the baseline model.
INPUT_NODES, OUTPUT_NODES = "x = Identity(crops)", "flat = Flatten(maps) y = MatMul(flat, dense)"


def write_model(
    file, input_nodes=INPUT_NODES, tail=OUTPUT_NODES, input_type="float", outputs="float[N,8] y", **weights
):
    nodes = f"{input_nodes} maps = Conv<strides=[28,28]>(x, kernel) {tail}"
    text = f"m ({input_type}[N,3,112,112] crops) => ({outputs}) {{ {nodes} }}"
    used_weights = {name: values for name, values in (WEIGHTS | weights).items() if name in text}
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(build_model(text, used_weights))
    return file


def compute_expected_embeddings(pixels=CROPS / 127.5 - 1):
    patches = pixels.reshape(-1, 4, 28, 4, 28, 3)
    return np.einsum("niyjxc,kcyx->nkij", patches, WEIGHTS["kernel"]).reshape(-1, 64) @ WEIGHTS["dense"]


def assert_embeddings_match(backbone, expected):
    backbone = backbone.model_copy(update={"float32": True})
    selected_engine = select_engine(backbone)
    assert (selected_engine == PORTABLE_ENGINE) == (not list_fast_engines())
    for engine in (PORTABLE_ENGINE, selected_engine):
        np.testing.assert_allclose(backbone.embed(CROPS, engine), expected, atol=2e-3)


def externalize_weights(file):
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="model.onnx.data", size_threshold=0)
    return file


def test_single_file_model_is_identified_by_file_hash():
    assert find_backbone(SYNTHETIC_BACKBONE_PATH).record.sha256 == hash_file(SYNTHETIC_BACKBONE_PATH)


def test_external_weights_are_part_of_model_hash(sample, tmp_path):
    first = externalize_weights(write_model(tmp_path / "a" / "model.onnx"))
    second = externalize_weights(write_model(tmp_path / "b" / "model.onnx", dense=-WEIGHTS["dense"]))
    assert first.read_bytes() == second.read_bytes()
    first_templates, second_templates = (
        faceveil.embed(sample, model, photos_each=1, float32=True) for model in (first, second)
    )
    np.testing.assert_allclose(second_templates.embeddings, -first_templates.embeddings, atol=1e-4)
    assert first_templates.record["backbone"]["sha256"] != second_templates.record["backbone"]["sha256"]

    original_stat = (weights_file := first.with_suffix(".onnx.data")).stat()
    shutil.copyfile(second.with_suffix(".onnx.data"), weights_file)
    os.utime(weights_file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert_embeddings_match(find_backbone(first), -compute_expected_embeddings())
    weights_file.unlink()
    with pytest.raises(FaceveilError, match=r"model\.onnx\.data"):
        find_backbone(first)


@pytest.mark.parametrize("model_path", ["source/model.onnx", "source"])
def test_backbone_stage_copies_external_weights(tmp_path, caplog, model_path):
    from faceveil.pipeline import Params, prepare_backbone_file

    digest = Backbone(model=externalize_weights(write_model(tmp_path / "source" / "model.onnx"))).record.sha256
    source = Backbone(model=tmp_path / model_path)
    prepare_backbone_file(Params.model_construct(backbones={"own": source}), "own", tmp_path / "own.onnx")
    assert ("DVC does not watch" in caplog.text) == (model_path != "source")
    shutil.rmtree(tmp_path / "source")
    assert_embeddings_match(copy := find_backbone(tmp_path / "own.onnx"), compute_expected_embeddings())
    assert copy.record.sha256 == digest


def write_two_output_model(file, first, second):
    tail = f"flat = Flatten(maps) {second} = MatMul(flat, dense) {first} = MatMul({second}, classifier)"
    return write_model(file, tail=tail, outputs=f"float[N,8] {first}, float[N,8] {second}")


@pytest.mark.parametrize("names", [("logits", "embedding"), ("out", "features"), ("class_probs", "fc1")])
def test_embedding_output_is_preferred_to_logits(tmp_path, names):
    assert_embeddings_match(
        find_backbone(write_two_output_model(tmp_path / "m.onnx", *names)), compute_expected_embeddings()
    )


def test_norm_and_feature_map_outputs_are_ignored(tmp_path):
    outputs = "float[N,1] length, float[N,4,4,4] maps, float[N,8] y"
    file = write_model(tmp_path / "m.onnx", tail=f"{OUTPUT_NODES} length = ReduceL2<axes=[1]>(y)", outputs=outputs)
    assert_embeddings_match(find_backbone(file), compute_expected_embeddings())


def test_ambiguous_outputs_require_embedding_output(sample, tmp_path):
    file = write_two_output_model(tmp_path / "m.onnx", "a", "b")
    for settings in ({}, {"embedding_output": "c"}):
        with pytest.raises(FaceveilError, match=r"outputs a, b\. Specify the embedding"):
            faceveil.embed(sample, file, **settings)
    first, second = (faceveil.embed(sample, file, photos_each=1, float32=True, embedding_output=name) for name in "ab")
    np.testing.assert_allclose(first.embeddings, second.embeddings @ WEIGHTS["classifier"], atol=1e-3)
    assert first.record["backbone"]["sha256"] != second.record["backbone"]["sha256"]


CHANNEL_ONES = np.ones(3)
NORMALIZATION_VARIANTS = {
    "insightface": ("c = Sub(crops, a) x = Mul(c, b)", {"a": 127.5, "b": 1 / 127.5}),
    "keras": ("k = Constant<value=float {127.5}>() c = Div(crops, k) x = Sub(c, b)", {"b": 1.0}),
    "from 0 to 1": ("c = Sub(crops, a) x = Div(c, a)", {"a": 0.5 * CHANNEL_ONES[:, None, None]}),
    "batch norm": (
        "x = BatchNormalization(crops, gain, shift, centre, variance)",
        {
            "gain": CHANNEL_ONES,
            "shift": 0 * CHANNEL_ONES,
            "centre": 127.5 * CHANNEL_ONES,
            "variance": 127.5**2 * CHANNEL_ONES,
        },
    ),
    "only centred": ("x = Sub(crops, a)", {"a": 127.5, "kernel": WEIGHTS["kernel"] / 127.5}),
    "scaled and unscaled": ("c = Mul(crops, a) x = Div(c, a)", {"a": 255.0}),
}


@pytest.mark.parametrize("variant", NORMALIZATION_VARIANTS)
def test_built_in_normalization_is_not_applied_twice(tmp_path, variant):
    input_nodes, weights = NORMALIZATION_VARIANTS[variant]
    assert_embeddings_match(
        find_backbone(write_model(tmp_path / "m.onnx", input_nodes, **weights)), compute_expected_embeddings()
    )


def test_explicit_scaling_overrides_detected_scaling(tmp_path):
    input_nodes, weights = NORMALIZATION_VARIANTS["insightface"]
    backbone = prepare_backbone(Backbone(model=write_model(tmp_path / "m.onnx", input_nodes, **weights), mean=-127.5))
    assert_embeddings_match(backbone, compute_expected_embeddings(CROPS / 127.5))


def test_uint8_input_is_not_scaled(tmp_path):
    input_nodes = "f = Cast<to=1>(crops) c = Sub(f, a) x = Div(c, a)"
    assert_embeddings_match(
        find_backbone(write_model(tmp_path / "m.onnx", input_nodes, input_type="uint8", a=127.5)),
        compute_expected_embeddings(),
    )


@pytest.mark.parametrize(("shape", "batch"), [([1, -1], 1), ([1, 64], 1), ([2, -1], 2), ([-1, 64], None)])
def test_batch_size_fixed_by_reshape_is_detected(tmp_path, shape, batch):
    file = write_model(tmp_path / "m.onnx", tail="flat = Reshape(maps, rows) y = MatMul(flat, dense)", rows=shape)
    assert_embeddings_match(backbone := find_backbone(file), compute_expected_embeddings())
    assert backbone.signature.fixed_batch_size == batch


def test_reshape_that_mixes_samples_gives_per_sample_embeddings(tmp_path):
    tail = """pooled = Reshape(maps, one) m = ReduceMax<axes=[1], keepdims=0>(pooled) flat = Flatten(maps)
        less = Sub(flat, m) y = MatMul(less, dense)"""
    backbone = find_backbone(write_model(tmp_path / "m.onnx", tail=tail, one=[1, -1]))
    assert_embeddings_match(backbone, np.vstack([backbone.embed(crop_photo[None]) for crop_photo in CROPS.copy()]))


def create_head(backbone=None):
    head = Head.affine(WEIGHTS["classifier"], np.zeros(8)).with_record(method="random-projection")
    return head.with_record(backbone=backbone.record.to_json()) if backbone else head


@pytest.mark.parametrize("head_has_backbone", [True, False])
def test_fused_model_keeps_its_preprocessing(sample, tmp_path, head_has_backbone):
    file, settings = (
        externalize_weights(write_two_output_model(tmp_path / "m.onnx", "logits", "embedding")),
        {"channels": "bgr", "mean": 100},
    )
    head = create_head(Backbone(model=file, **settings) if head_has_backbone else None)
    faceveil.fuse(head, file, fused := tmp_path / "out" / "fused.onnx", **({} if head_has_backbone else settings))
    assert len(onnxruntime.InferenceSession(fused).get_outputs()) == 1
    assert_embeddings_match(
        find_backbone(fused),
        l2_normalize(compute_expected_embeddings((CROPS[..., ::-1] - 100.0) / 127.5) @ WEIGHTS["classifier"]),
    )
    assert faceveil.embed(sample, fused, photos_each=1).record["backbone"]["channels"] == "bgr"
    with pytest.raises(FaceveilError, match="fitted with channels bgr"):
        faceveil.embed(sample, fused, channels="rgb")


def test_fused_model_of_first_release_keeps_its_preprocessing(tmp_path):
    backbone = {"name": "m", "sha256": "0" * 64, "licence": "", "channels": "bgr", "mean": 0.0, "deviation": 255.0}
    record = {"backbone": backbone | {"crop": "box"}, "protection": {"method": "veil", "layout": {}}, "held_out": None}
    save_model_with_record(onnx.load(write_model(tmp_path / "m.onnx")), record, tmp_path / "fused.onnx")
    assert_embeddings_match(
        fused := find_backbone(tmp_path / "fused.onnx"), compute_expected_embeddings(CROPS[..., ::-1] / 255)
    )
    assert fused.crop == "box"


def test_fuse_rejects_preprocessing_that_differs_from_head(tmp_path):
    head = create_head(Backbone(model=(file := write_model(tmp_path / "m.onnx"))))
    with pytest.raises(FaceveilError, match="Fit a head for them"):
        faceveil.fuse(head, file, tmp_path / "fused.onnx", channels="bgr")
