"""Chooses the device that a worker's model lives on, and the precision that it computes in."""

import torch

from rlme.config.schema import ModelConfig

_FIRST_WITH_BFLOAT16 = (8, 0)  # CUDA's compute capability: Ampere. Older cards only emulate it, slowly


def best_device() -> torch.device:
    """An NVIDIA GPU, or else Apple's, or else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


def automatic_dtype() -> str:
    """What `model.dtype=auto` means on this machine."""
    if not torch.cuda.is_available():
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability() >= _FIRST_WITH_BFLOAT16 else "float16"


def compute_dtype(config: ModelConfig) -> torch.dtype:
    return getattr(torch, automatic_dtype() if config.dtype == "auto" else config.dtype)


def release_memory(device: torch.device) -> None:
    """Give the memory that torch holds in reserve back to a GPU, which another worker may share."""
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        backend.synchronize()
        backend.empty_cache()
