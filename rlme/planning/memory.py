"""For a dry run: the placement in words, with each device's memory estimated from the models' configs."""

import math
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from rlme.cluster.placement import Device, Job
from rlme.config import Config
from rlme.models.architectures import architecture_of, load_model_config
from rlme.models.devices import compute_dtype
from rlme.models.head import CHUNK_LOGITS
from rlme.models.loading import empty_model, linear_layers
from rlme.planning.plan import Plan

# All sizes are in bytes.
_GB = 1e9
_FLOAT32 = 4
_PROCESS = 0.6 * _GB  # Python and torch, or a CUDA context
_TRANSFERS = {
    "": "through Ray's object store",
    "ipc": "by vLLM's weight transfer, through CUDA IPC",
    "nccl": "by vLLM's weight transfer, over NCCL",
}


@dataclass(frozen=True)
class Memory:
    """What one worker holds."""

    resting: float  # while others work
    working: float


@dataclass(frozen=True, kw_only=True)
class _ModelSize:
    """The dimensions that memory depends on. They are counts of numbers, but for `bytes_per_number`."""

    weights: int
    head_weights: int
    layers: int
    hidden_size: int
    linear_widths: int  # inputs plus outputs, summed over the linear layers but the head
    passes: int  # of a token through the layers
    bytes_per_number: int
    text_config: Any


def describe_placement(plan: Plan) -> str:
    lines = ["Placement, and an estimate of the peak memory:"]
    lines += [_describe_device(plan, device) for device in plan.placement.devices]
    if plan.config.cluster.ray:
        lines.append(f"Weights reach the engines {_TRANSFERS[plan.placement.transfer]}.")
    if any(device.is_learner_gpu and len(device.jobs) > 1 for device in plan.placement.devices):
        lines.append("Engines on a learner's GPU sleep during the update.")
    return "\n".join(lines)


def estimate_memory(job: Job, device: Device, prompt_tokens: int) -> Memory:
    size = _model_size(job.config)
    if job.role == "learner":
        return _learner_memory(job.config, size, prompt_tokens)
    return _engine_memory(job, device, size, prompt_tokens)


def _describe_device(plan: Plan, device: Device) -> str:
    """Its workers take turns, so its peak is that of the update or that of sampling, whichever is higher."""
    capacity = _capacity(plan, device)
    during_update = during_sampling = 0.0
    notes = []
    for job in device.jobs:
        memory = estimate_memory(job, device, plan.prompts.longest)
        note = f"{job.name} {memory.working / _GB:.1f}"
        if job.role == "learner":
            during_update += memory.working
            # Only on a GPU does a learner give back what it worked with.
            during_sampling += memory.resting if device.gpus else memory.working
        else:
            reserved = 0.0
            share = job.config.rollout.gpu_memory
            if device.gpus and job.config.rollout.engine == "vllm" and share != "auto":
                reserved = share * capacity
                note += f" within {share:.0%} of the card"
                if 0 < reserved < memory.working:
                    note += ", which is TOO LITTLE"
            during_update += memory.resting
            during_sampling += max(reserved, memory.working)
        notes.append(note)

    peak = max(during_update, during_sampling)
    text = f"  {device.name}: {peak / _GB:.1f} GB"
    if device.gpus > 1:
        text += " each"
    if capacity:
        text += f" of its {capacity / _GB:.0f} GB"
        if peak > capacity:
            text += ", which is TOO MUCH"
    return f"{text} ({'; '.join(notes)})"


def _capacity(plan: Plan, device: Device) -> float:
    """The device's memory, or 0 if it cannot be seen from here."""
    if plan.hardware.is_cluster or plan.hardware.shortage:
        return 0
    return torch.cuda.get_device_properties(0).total_memory if device.gpus else psutil.virtual_memory().total


def _model_size(config: Config) -> _ModelSize:
    trust_remote_code = config.model.trust_remote_code
    model_config = load_model_config(config.model.name, trust_remote_code)
    model = empty_model(model_config, trust_remote_code)
    head = model.get_output_embeddings()
    text_config = model_config.get_text_config()
    return _ModelSize(
        weights=sum(parameter.numel() for parameter in model.parameters()),
        head_weights=head.weight.numel(),
        layers=text_config.num_hidden_layers,
        hidden_size=text_config.hidden_size,
        linear_widths=sum(sum(layer.weight.shape) for layer in linear_layers(model).values() if layer is not head),
        passes=architecture_of(model_config).passes(model_config),
        bytes_per_number=compute_dtype(config.model).itemsize,
        text_config=text_config,
    )


def _engine_memory(job: Job, device: Device, size: _ModelSize, prompt_tokens: int) -> Memory:
    rollout = job.config.rollout
    is_vllm = rollout.engine == "vllm"
    cached_tokens = 0  # a judge generates nothing
    if job.role == "rollout":
        prompts = math.ceil(rollout.prompts / rollout.workers)
        cached_tokens = prompts * (prompt_tokens + rollout.samples * rollout.max_tokens)
        if not is_vllm:
            cached_tokens = min(cached_tokens, job.config.batch_tokens)

    attention_heads = size.text_config.num_attention_heads
    kv_heads = getattr(size.text_config, "num_key_value_heads", None) or attention_heads
    head_dim = getattr(size.text_config, "head_dim", None) or size.hidden_size // attention_heads
    kv_cache = 2 * size.passes * size.layers * kv_heads * head_dim * cached_tokens

    working = size.bytes_per_number * (size.weights + kv_cache) / max(1, device.gpus)
    resting = 0 if is_vllm else size.bytes_per_number * size.weights  # vLLM sleeps
    return Memory(resting=_PROCESS + resting, working=_PROCESS + working)


def _learner_memory(config: Config, size: _ModelSize, prompt_tokens: int) -> Memory:
    learner = config.learner
    rank = config.model.lora_rank
    shards = learner.workers if learner.shard else 1
    if rank:
        trained_weights = rank * size.linear_widths
        frozen = size.bytes_per_number * size.weights
    else:
        trained_weights = size.weights
        frozen = _FLOAT32 * size.weights if learner.kl else 0  # the KL term's reference model
    weights_and_moments = 3 * _FLOAT32 * trained_weights
    resting = _PROCESS + (frozen + weights_and_moments) / shards

    gradients = _FLOAT32 * trained_weights / shards
    # Autocast makes a 16-bit copy of each float32 weight, and keeps it for the backward pass.
    rounded_copies = 0.0
    if size.bytes_per_number < _FLOAT32 and not rank:
        rounded_copies = size.bytes_per_number * size.weights / (size.layers if learner.recompute else 1)
    # FSDP2 holds the head and one layer whole, with their gradients.
    gathered = 2 * _FLOAT32 * (size.head_weights + size.weights / size.layers) if shards > 1 else 0

    # A layer keeps about as many numbers for a token as its matrix products read and write.
    kept_per_token: float = size.bytes_per_number * size.linear_widths
    if learner.recompute:  # one layer's, and the input of every layer
        kept_per_token = kept_per_token / size.layers + _FLOAT32 * size.hidden_size * size.layers
    tokens = max(config.micro_batch_tokens, prompt_tokens + config.rollout.max_tokens)
    activations = size.passes * kept_per_token * tokens + 3 * _FLOAT32 * CHUNK_LOGITS
    return Memory(resting=resting, working=resting + gradients + rounded_copies + gathered + activations)
