"""The networks that faceveil trains or loads. Each takes 112×112 crops."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

EMBEDDING_DIMENSION = 512
STAGE_CHANNELS = (64, 128, 256, 512)
# The blocks in each of an IResNet's four stages.
IRESNET_DEPTHS = {"iresnet18": (2, 2, 2, 2), "iresnet50": (3, 4, 14, 3), "iresnet100": (3, 13, 30, 3)}


def build_small_network() -> nn.Module:
    """Return an untrained network of about 370,000 parameters, which can be trained on a CPU."""
    layers: list[nn.Module] = [nn.AvgPool2d(2)]
    for in_channels, out_channels, stride in ((3, 24, 2), (24, 48, 2), (48, 48, 1), (48, 64, 2), (64, 64, 1)):
        layers += [
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        ]
    layers += [nn.Conv2d(64, 32, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(
        *layers, nn.Linear(32 * 7 * 7, 128), nn.Linear(128, EMBEDDING_DIMENSION), nn.BatchNorm1d(EMBEDDING_DIMENSION)
    )


def build_iresnet(depths: Sequence[int], dimension: int = EMBEDDING_DIMENSION, epsilon: float = 1e-5) -> nn.Module:
    """Return ArcFace's untrained ResNet (Deng et al. 2019), with the parameter names of its published checkpoints.

    Args:
        depths: The number of blocks in each of the four stages.
        dimension: The embedding dimension.
        epsilon: The epsilon of batch normalization.
    """
    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 3, 1, 1, bias=False), bn1=nn.BatchNorm2d(64), prelu=PReLU(64))
    for stage, (depth, in_channels, out_channels) in enumerate(
        zip(depths, (64, *STAGE_CHANNELS), STAGE_CHANNELS, strict=False)
    ):
        remaining_blocks = (_ResidualBlock(out_channels, out_channels, 1) for _ in range(depth - 1))
        layers[f"layer{stage + 1}"] = nn.Sequential(_ResidualBlock(in_channels, out_channels, 2), *remaining_blocks)
    layers.update(bn2=nn.BatchNorm2d(512), flatten=nn.Flatten(), fc=nn.Linear(512 * 7 * 7, dimension))
    layers.update(features=nn.BatchNorm1d(dimension))
    network = nn.Sequential(layers)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eps = epsilon
    return network


def build_adaface_resnet(depths: Sequence[int], dimension: int = EMBEDDING_DIMENSION) -> nn.Module:
    """Return AdaFace's IResNet (Kim et al. 2022), whose first shortcut and last batch norm have no parameters."""
    network = build_iresnet(depths, dimension)
    network.layer1[0].downsample = nn.MaxPool2d(1, 2)
    network.features = nn.BatchNorm1d(dimension, affine=False)
    return network


class PReLU(nn.PReLU):
    """PReLU with a faster gradient for bfloat16 on a CPU, where torch's takes an eighth of a training step."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        use_fast_gradient = feature_maps.is_cpu and feature_maps.requires_grad and feature_maps.dtype == torch.bfloat16
        return (
            _FastPReLU.apply(feature_maps, self.weight.to(feature_maps.dtype))
            if use_fast_gradient
            else super().forward(feature_maps)
        )


class _FastPReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, feature_maps: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(feature_maps, slopes)
        return torch.prelu(feature_maps, slopes)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        feature_maps, slopes = context.saved_tensors
        # A mask in the maps' own type multiplies many times faster than a boolean one.
        positive_gradient = torch.gt(feature_maps, 0, out=torch.empty_like(feature_maps)).mul_(gradient)
        negative_gradient = gradient - positive_gradient
        return positive_gradient.addcmul_(negative_gradient, slopes[:, None, None]), negative_gradient.mul_(
            feature_maps
        ).sum((0, 2, 3))


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.bn2, self.bn3 = (
            nn.BatchNorm2d(in_channels),
            nn.BatchNorm2d(out_channels),
            nn.BatchNorm2d(out_channels),
        )
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, 1, 1, bias=False)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, stride, 1, bias=False)
        self.prelu = PReLU(out_channels)
        shortcut_layers = (
            (nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels))
            if stride > 1
            else ()
        )
        self.downsample = nn.Sequential(*shortcut_layers)

    def forward(self, feature_maps: Tensor) -> Tensor:
        hidden = self.prelu(self.bn2(self.conv1(self.bn1(feature_maps))))
        return self.downsample(feature_maps) + self.bn3(self.conv2(hidden))
