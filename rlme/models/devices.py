"""Chooses the device that a worker's model lives on, and the precision that it computes in."""

from typing import Any

import torch
from torch import Tensor

from rlme.config.schema import Config, ModelConfig

_FIRST_WITH_BFLOAT16 = (8, 0)  # CUDA's compute capability: Ampere. Older cards only emulate it, slowly


def best_device(allow_mps: bool = True) -> torch.device:
    """An NVIDIA GPU, or else Apple's, or else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    if allow_mps and torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


def device_for(config: Config) -> torch.device:
    """The device of a run's workers. Several learners cannot exchange gradients on Apple's GPU."""
    return best_device(allow_mps=config.cluster.mps and config.learner.workers == 1)


def automatic_dtype() -> str:
    """What `model.dtype=auto` means on this machine."""
    if not torch.cuda.is_available():
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability() >= _FIRST_WITH_BFLOAT16 else "float16"


def compute_dtype(config: ModelConfig) -> torch.dtype:
    return getattr(torch, automatic_dtype() if config.dtype == "auto" else config.dtype)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy numbers to the device. Unlike `torch.tensor`, this does not wait for a GPU to finish its work."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


def release_memory(device: torch.device) -> None:
    """Give the memory that torch holds in reserve back to a GPU, which another worker may share."""
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        backend.synchronize()
        backend.empty_cache()
