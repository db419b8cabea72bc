"""Selection of the torch device and of the precision of matrix multiplications for training."""

import torch


def get_training_device() -> torch.device:
    """Return the CUDA device if one is available, and the CPU otherwise."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, else float32. Weights and updates are always float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def create_autocast_context(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Return a context that computes in bfloat16 if `enabled` is true and `device` supports it natively."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and get_matmul_dtype(device) == torch.bfloat16)
