"""Chooses the device that a worker's model lives on, and the precision that it computes in."""

from typing import Any

import torch
from torch import Tensor

from rlme.config.schema import Config, ModelConfig
from rlme.models.architectures import FIRST_WITH_BFLOAT16, automatic_dtype, load_model_config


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


def compute_dtype(config: ModelConfig) -> torch.dtype:
    """The precision to compute in. A plan writes its choice into the settings; `rlme score` leaves `auto`."""
    name: str = config.dtype
    if name == "auto":
        on_gpu = torch.cuda.is_available()
        has_bfloat16 = on_gpu and torch.cuda.get_device_capability() >= FIRST_WITH_BFLOAT16
        name = automatic_dtype(load_model_config(config.name, config.trust_remote_code), on_gpu, has_bfloat16)
    return getattr(torch, name)


def is_float32_on_cpu(config: Config) -> bool:
    return device_for(config).type == "cpu" and compute_dtype(config.model) == torch.float32


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy numbers to the device. Unlike `torch.tensor`, this does not wait for a GPU to finish its work."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


def release_memory(device: torch.device) -> None:
    """Give the memory that torch holds in reserve back to a GPU, which another worker may share."""
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        backend.synchronize()
        backend.empty_cache()
