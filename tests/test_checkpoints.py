"""Each checkpoint format, compared with an independent forward pass over its weight names."""

import argparse
import os
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional

import faceveil
from faceveil import FaceveilError
from faceveil.extraction.backbones.catalogue import find_backbone
from faceveil.extraction.backbones.engine_selection import generate_probe_crops
from faceveil.extraction.backbones.networks import IRESNET_DEPTHS, build_iresnet

CROPS = np.random.default_rng(0).integers(0, 256, (2, 112, 112, 3), np.uint8)
PIXELS = torch.from_numpy(CROPS.transpose(0, 3, 1, 2)).float()
# Each block's stage, index in the stage, input channels and output channels.
BLOCKS = [(1, 0, 64, 64), (2, 0, 64, 128), (2, 1, 128, 128), (3, 0, 128, 256), (4, 0, 256, 512)]
DIMENSION = 16


class Hostile:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


class ReferenceNetwork:
    """An independent forward pass that creates each random weight on first use."""

    def __init__(self, epsilon=1e-5):
        self.weights, self.epsilon, self.generator = {}, epsilon, torch.Generator().manual_seed(0)

    def create_weight(self, name, *shape, scale=1.0, offset=-0.5):
        self.weights[name] = (torch.rand(shape, generator=self.generator) + offset) * scale
        return self.weights[name]

    def apply_conv(self, name, x, channels, size=3, stride=1):
        weight = self.create_weight(
            f"{name}.weight", channels, x.shape[1], size, size, scale=0.03 / size / x.shape[1] ** 0.5
        )
        return functional.conv2d(x, weight, None, stride, size // 2)

    def apply_norm(self, name, x, affine=True, variance=1.0):
        channels = x.shape[1]
        mean = self.create_weight(f"{name}.running_mean", channels, scale=variance**0.5)
        running_variance = self.create_weight(f"{name}.running_var", channels, scale=variance, offset=0.5)
        learned = (
            [self.create_weight(f"{name}.weight", channels, offset=0.5), self.create_weight(f"{name}.bias", channels)]
            if affine
            else []
        )
        return functional.batch_norm(x, mean, running_variance, *learned, eps=self.epsilon)

    def apply_conv_norm(self, conv, norm, x, *shape):
        # With variances this small, a wrong epsilon changes the output measurably.
        return self.apply_norm(norm, self.apply_conv(conv, x, *shape), variance=5e-5)

    def apply_prelu(self, name, x):
        return functional.prelu(x, self.create_weight(f"{name}.weight", x.shape[1]))

    def apply_residual_branch(self, names, x, channels, stride):
        x = self.apply_prelu(names[3], self.apply_conv_norm(names[1], names[2], self.apply_norm(names[0], x), channels))
        return self.apply_conv_norm(names[4], names[5], x, channels, 3, stride)

    def apply_dense(self, name, x):
        weight = self.create_weight(f"{name}.weight", DIMENSION, x[0].numel(), scale=0.01)
        return functional.linear(x.flatten(1), weight, self.create_weight(f"{name}.bias", DIMENSION))

    def run_insightface(self, x):
        x = self.apply_prelu("prelu", self.apply_conv_norm("conv1", "bn1", x, 64))
        for stage, block_index, _, channels in BLOCKS:
            prefix = f"layer{stage}.{block_index}."
            names = [prefix + name for name in ("bn1", "conv1", "bn2", "prelu", "conv2", "bn3")]
            shortcut = (
                x
                if block_index
                else self.apply_conv_norm(f"{prefix}downsample.0", f"{prefix}downsample.1", x, channels, 1, 2)
            )
            x = shortcut + self.apply_residual_branch(names, x, channels, 1 if block_index else 2)
        return self.apply_norm("features", self.apply_dense("fc", self.apply_norm("bn2", x)))

    def run_adaface(self, x):
        x = self.apply_prelu("input_layer.2", self.apply_conv_norm("input_layer.0", "input_layer.1", x, 64))
        for number, (_, block_index, in_channels, out_channels) in enumerate(BLOCKS):
            prefix, stride = f"body.{number}.", 1 if block_index else 2
            if in_channels == out_channels:
                shortcut = x[:, :, ::stride, ::stride]
            else:
                shortcut = self.apply_conv_norm(
                    f"{prefix}shortcut_layer.0", f"{prefix}shortcut_layer.1", x, out_channels, 1, stride
                )
            x = shortcut + self.apply_residual_branch(
                [f"{prefix}res_layer.{layer}" for layer in range(6)], x, out_channels, stride
            )
        return self.apply_norm(
            "output_layer.4", self.apply_dense("output_layer.3", self.apply_norm("output_layer.0", x)), affine=False
        )

    def get_prefixed_weights(self, prefix):
        return {prefix + name: values for name, values in self.weights.items()}


def assert_embeddings_match(file, expected):
    embeddings = find_backbone(file).embed(CROPS)
    np.testing.assert_allclose(embeddings, expected, atol=1e-4 * expected.abs().max().item())


@pytest.mark.slow
def test_adaface_checkpoint_uses_bgr_and_executes_no_pickled_code(tmp_path):
    expected = (reference := ReferenceNetwork()).run_adaface(PIXELS.flip(1) / 127.5 - 1)
    content = {
        "state_dict": reference.get_prefixed_weights("model.") | {"head.kernel": torch.ones(DIMENSION, 9)},
        "callbacks": {argparse.ArgumentParser: {"best": torch.tensor(0.9)}},
        "hyper_parameters": argparse.Namespace(arch="ir_50", hook=Hostile(tmp_path / "ran")),
    }
    torch.save(content, tmp_path / "adaface.ckpt")
    assert_embeddings_match(tmp_path / "adaface.ckpt", expected)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_cvlface_from_safetensors_takes_rgb(tmp_path):
    expected = (reference := ReferenceNetwork()).run_adaface(PIXELS / 127.5 - 1)
    safetensors.torch.save_file(reference.get_prefixed_weights("model.net."), tmp_path / "model.safetensors")
    assert_embeddings_match(tmp_path / "model.safetensors", expected)


@pytest.mark.slow
def test_magface_uses_bgr_unit_range_and_its_own_epsilon(tmp_path):
    expected = (reference := ReferenceNetwork(epsilon=2e-5)).run_insightface(PIXELS.flip(1) / 255)
    content = {
        "epoch": 25,
        "state_dict": reference.get_prefixed_weights("features.module.") | {"fc.weight": torch.ones(DIMENSION, 9)},
    }
    torch.save(content, tmp_path / "magface.pth", _use_new_zipfile_serialization=False)
    assert_embeddings_match(tmp_path / "magface.pth", expected)


@pytest.mark.slow
def test_opensphere_is_read_and_exported_once(tmp_path):
    expected = (reference := ReferenceNetwork()).run_insightface(PIXELS / 127.5 - 1)
    torch.save({"backbone": reference.weights, "head": {"w": torch.ones(DIMENSION, 9)}}, file := tmp_path / "model.pth")
    assert_embeddings_match(file, expected)
    assert find_backbone(file).model.stat().st_mtime_ns == find_backbone(file).model.stat().st_mtime_ns


@pytest.mark.parametrize(
    ("prefix", "format_name"),
    [
        ("", "InsightFace"),
        ("module.", "InsightFace"),
        ("backbone.", "InsightFace"),
        ("_orig_mod.module.", "InsightFace"),
        ("model.net.", "InsightFace"),
        ("state_dict.module.features.", "MagFace"),
    ],
)
def test_wrapper_prefix_is_removed_and_moving_average_is_ignored(prefix, format_name):
    from faceveil.extraction.backbones.checkpoints import detect_checkpoint_format

    (reference := ReferenceNetwork()).run_insightface(PIXELS[:1])
    moving_average = (
        {name: values + 1 for name, values in reference.get_prefixed_weights("ema.").items()}
        if "state_dict" in prefix
        else {}
    )
    checkpoint_format, _, weights = detect_checkpoint_format(
        moving_average | reference.get_prefixed_weights(prefix), "file"
    )
    assert checkpoint_format.name == format_name
    torch.testing.assert_close(weights, reference.weights)


@pytest.mark.slow
def test_facenet_uses_160_pixel_box_crops(sample, tmp_path):
    from facenet_pytorch import InceptionResnetV1

    # With the initial batch normalization statistics, the output would not depend on the face.
    network = InceptionResnetV1(classify=True, num_classes=5)
    batch = (torch.tensor(generate_probe_crops(160, 4)).permute(0, 3, 1, 2) - 127.5) / 128
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([batch], network)
    weights = network.state_dict()
    torch.save(weights, tmp_path / "facenet.pt", _use_new_zipfile_serialization=False)
    backbone = find_backbone(tmp_path / "facenet.pt")
    assert (backbone.crop_geometry.side, backbone.crop, backbone.deviation) == (160, "box", 128)
    assert faceveil.embed(sample, backbone, photos_each=1, float32=True).embeddings.shape == (16, 512)


def test_iresnet_has_the_published_size_and_weight_names():
    with torch.device("meta"):
        networks = {name: build_iresnet(IRESNET_DEPTHS[name]) for name in ("iresnet50", "iresnet100")}
    assert [
        round(sum(parameter.numel() for parameter in network.parameters()) / 1e6, 1) for network in networks.values()
    ] == [43.6, 65.2]
    layers = {re.sub(r"layer\d\.\d+\.", "block.", key.rpartition(".")[0]) for key in networks["iresnet50"].state_dict()}
    blocks = ("bn1", "conv1", "bn2", "prelu", "conv2", "bn3", "downsample.0", "downsample.1")
    assert layers == {"conv1", "bn1", "prelu", "bn2", "fc", "features", *(f"block.{name}" for name in blocks)}


def test_malicious_or_unsupported_checkpoint_is_rejected(tmp_path):
    weights = build_iresnet((1, 1, 1, 1), 8).state_dict()
    torch.save({"fc.weight": Hostile(tmp_path / "ran")}, tmp_path / "hostile.pth")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pth")
    torch.save(weights | {"layer1.0.se.weight": torch.ones(1)}, tmp_path / "se.pth")
    torch.save({"teacher": weights, "student": weights}, tmp_path / "two.pth")
    torch.save({"blocks.0.attn.weight": torch.ones(1)}, tmp_path / "vit.pth")
    for suffix in ("onnx", "ckpt", "safetensors"):
        (tmp_path / f"text.{suffix}").write_text("no model")
    for name, message in {
        "hostile.pth": "would run code",
        "module.pth": "state_dict",
        "se.pth": "layer1.0.se",
        "two.pth": "several networks: teacher., student.",
        "vit.pth": "Export it to ONNX",
        "text.onnx": "not an ONNX",
        "text.ckpt": "damaged",
        "text.safetensors": "damaged",
    }.items():
        with pytest.raises(FaceveilError, match=message):
            find_backbone(tmp_path / name)
    assert not (tmp_path / "ran").exists()
