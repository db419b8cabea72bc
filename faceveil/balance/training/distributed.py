"""Data-parallel training under `torchrun`, with the same result as a single process."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from faceveil.core.accelerator import get_training_device


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank and device, and the number of training processes."""

    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls) -> "ProcessGroup":
        """Join the process group that `torchrun` started, or return a group of one process outside `torchrun`."""
        device, gpu_count = get_training_device(), torch.cuda.device_count()
        torch.backends.cudnn.deterministic = True  # Otherwise a resumed run would end with different weights.
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls(0, 1, device)
        if device.type == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpu_count))
        if not distributed.is_initialized():
            # NCCL needs a GPU for each process.
            has_gpu_per_process = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= gpu_count
            distributed.init_process_group("nccl" if has_gpu_per_process else "gloo")
        return cls(distributed.get_rank(), distributed.get_world_size(), device)

    def broadcast(self, value: Any) -> Any:
        """Return the `value` of the process with rank 0."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def gather_batch(self, local_batch: Tensor, row_count: int) -> Tensor:
        """Return the `row_count` rows of all processes, differentiably, so that triplet mining sees the full batch."""
        if self.size == 1:
            return local_batch
        full_batch = local_batch.new_zeros(row_count, local_batch.shape[1])
        full_batch[self.rank :: self.size] = local_batch
        return _AllReduceSum.apply(full_batch)

    def wrap_model(self, model: nn.Module) -> nn.Module:
        """Return `model` wrapped for data-parallel training, with synchronized batch normalization."""
        if self.size == 1:
            return model
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.forward = _SyncBatchNorm(layer)
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradient)


class _SyncBatchNorm:
    """Batch normalization over all processes. torch's SyncBatchNorm runs on GPUs only."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __call__(self, feature_maps: Tensor) -> Tensor:
        layer = self.layer
        if not layer.training:
            return type(layer).forward(layer, feature_maps)
        values, reduced_axes = feature_maps.float(), [0, *range(2, feature_maps.ndim)]
        count = torch.full_like(layer.bias, values.numel() / len(layer.bias))
        count, total, sum_of_squares = _AllReduceSum.apply(
            torch.stack([count, values.sum(reduced_axes), values.square().sum(reduced_axes)])
        )
        mean = total / count
        variance = (sum_of_squares / count - mean.square()).clamp(min=0)
        layer.running_mean.lerp_(mean.detach(), layer.momentum)
        layer.running_var.lerp_((variance * count / (count - 1)).detach(), layer.momentum)
        gain, shape = layer.weight * torch.rsqrt(variance + layer.eps), (-1, *[1] * (feature_maps.ndim - 2))
        return (values * gain.view(shape) + (layer.bias - mean * gain).view(shape)).to(feature_maps.dtype)
