"""For a dry run: the placement in words, with each device's estimated memory and the sizes chosen for it."""

import psutil

from rlme.cluster.placement import Device, Job
from rlme.planning.memory import GB, estimate_memory
from rlme.planning.plan import Plan
from rlme.planning.sizing import peaks

_TRANSFERS = {
    "": "through Ray's object store",
    "ipc": "by vLLM's weight transfer, through CUDA IPC",
    "nccl": "by vLLM's weight transfer, over NCCL",
}


def describe_placement(plan: Plan) -> str:
    lines = ["Placement, and an estimate of the peak memory:"]
    for device in plan.placement.devices:
        lines += _describe_device(plan, device)
    if plan.config.cluster.ray:
        lines.append(f"Weights reach the engines {_TRANSFERS[plan.placement.transfer]}.")
    if any(device.is_learner_gpu and len(device.jobs) > 1 for device in plan.placement.devices):
        lines.append("Engines on a learner's GPU sleep during the update.")
    return "\n".join(lines)


def _describe_device(plan: Plan, device: Device) -> list[str]:
    prompt_tokens = max(plan.prompts.longest, plan.held_out.longest)
    memories = {job.name: estimate_memory(job, device, prompt_tokens) for job in device.jobs}
    peak = peaks(device, lambda job: memories[job.name]).highest

    heading = f"  {device.name}: {peak / GB:.1f} GB"
    if device.gpus > 1:
        heading += " each"
    if capacity := _capacity(plan, device):
        heading += f" of its {capacity / GB:.0f} GB"
        if peak > capacity:
            heading += ", which is TOO MUCH"

    lines = [heading]
    for job in device.jobs:
        facts = [f"{memories[job.name].working / GB:.1f} GB", *_sizes(job, device)]
        lines.append(f"    {job.name}: {', '.join(facts)}")
    return lines


def _sizes(job: Job, device: Device) -> list[str]:
    """The settings that this job's memory depends on most, with `auto` worked out."""
    config = job.config
    if job.role == "learner":
        return [f"learner.micro_batch_tokens={config.micro_batch_tokens}"]
    if job.is_vllm and device.gpus:
        rollout = config.rollout
        return [f"rollout.gpu_memory={rollout.gpu_memory}", f"rollout.max_sequences={rollout.max_sequences}"]
    if job.role == "rollout" and not job.is_vllm:
        return [f"rollout.batch_tokens={config.batch_tokens}"]
    return []


def _capacity(plan: Plan, device: Device) -> float:
    """The device's memory, or 0 if it cannot be seen from here."""
    if device.gpus or plan.hardware.is_cluster:
        return device.memory
    return psutil.virtual_memory().total
