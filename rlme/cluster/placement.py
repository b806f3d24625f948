"""Decides which worker goes on which GPU or machine.

It starts nothing, so a dry run can show its result. `hardware` finds the machines beforehand. Afterwards,
planning/sizing.py divides each card's memory, and `startup` starts the workers. With one GPU, for example:

    placement = place_workers(config, [Machine("here", cores=16, gpus=1)], 1, max_length=512, judges=[])
    [job.name for job in placement.devices[0].jobs]  # ["learner", "rollout worker 1"]
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlme.config import Config
from rlme.core import UserError
from rlme.engines.choice import ENGINES

_LEARNER_CLASS = "rlme.learner.learner:Learner"


@dataclass(frozen=True)
class Card:
    """What a GPU can hold and do."""

    memory: int  # in bytes: all of it, whatever is in use
    capability: tuple[int, int]  # CUDA's compute capability


@dataclass(frozen=True)
class Machine:
    """A computer that a run may use: this one, or a node of a cluster."""

    name: str
    cores: int
    gpus: int
    node: str = ""  # Ray's id, in a cluster that was joined
    cards: tuple[Card, ...] = ()  # empty where its GPUs cannot be seen


@dataclass(frozen=True)
class JudgeModel:
    """A model that a reward reads, which gets a worker of its own."""

    model: str
    engine: str
    max_length: int
    is_policy: bool = False  # the untrained policy, which with LoRA its own engine could serve


@dataclass(frozen=True)
class Job:
    """A worker to start. It is built as `worker_class(config, *arguments)`."""

    role: str  # "learner", "rollout" or "judge"
    name: str
    worker_class: str  # as `module:Class`
    config: Config
    arguments: tuple[Any, ...] = ()
    # It holds state or links that only a restart of all the learners brings back.
    restarts_with_learners: bool = False
    is_guest: bool = False  # it lives in the learner's process

    @property
    def is_vllm(self) -> bool:
        return self.worker_class == ENGINES["vllm"]


@dataclass
class Device:
    """What some jobs share: a machine's cores, one GPU, or the GPUs of one split engine."""

    name: str
    gpus: int
    cores: int
    node: str = ""
    jobs: list[Job] = field(default_factory=list)
    memory: int = 0  # of each of its GPUs, in bytes; 0 where there is no card to measure

    @property
    def is_learner_gpu(self) -> bool:
        """Whether this is a GPU with a learner on it. Its engines sleep during the update."""
        return self.gpus > 0 and any(job.role == "learner" for job in self.jobs)

    def threads(self, job: Job) -> int:
        """Divide the cores among the workers that run at the same time as this job's.

        Workers of different roles take turns, so each role gets all the cores, unless sampling
        overlaps the update.
        """
        overlaps = job.config.rollout.overlap > 0 and job.role != "judge"
        concurrent_roles = {"rollout", "learner"} if overlaps else {job.role}
        concurrent_jobs = [other for other in self.jobs if other.role in concurrent_roles]
        return max(1, self.cores // len(concurrent_jobs))


@dataclass(frozen=True)
class Placement:
    """The devices that a run uses, each with its jobs."""

    devices: Sequence[Device]
    # vLLM's back end for sending whole models: "ipc" or "nccl". With none, the weights go through
    # Ray's object store.
    transfer: str = ""

    @property
    def jobs(self) -> list[Job]:
        """All the jobs, by role and then by number."""
        jobs = []
        for device in self.devices:
            jobs += device.jobs
        # Shorter names come first, so that "learner 2" is before "learner 10".
        return sorted(jobs, key=lambda job: (job.role, len(job.name), job.name))


def place_workers(
    config: Config,
    machines: Sequence[Machine],
    gpus: int,
    max_length: int,
    judges: Sequence[JudgeModel],
    learn: bool = True,
) -> Placement:
    """Put the learners, the engines and the judges on devices, or say why they do not fit.

    On GPUs, each learner and engine has its own if there are enough. Otherwise the engines share
    the learners' GPUs. With no GPUs, the workers are dealt out over the machines.
    """
    learners = config.learner.workers if learn else 0
    if gpus:
        shares_gpus = gpus < _gpus_needed(config, learners)
        transfer = _choose_transfer(config, learn, shares_gpus)
        if shares_gpus:
            _check_gpus_can_be_shared(config, gpus, learners, transfer)
        _check_engines_fit_on_machines(config, machines)
        widths = _device_widths(config, gpus, learners, len(judges), shares_gpus)
        devices = _gpu_devices(widths, machines, gpus)
    else:
        transfer = ""
        devices = [Device(machine.name, 0, machine.cores, machine.node) for machine in machines]

    _add_learners(devices, config, learners, max_length)
    _add_engines(devices, config, learners, max_length, transfer)
    _add_judges(devices, config, judges)
    used_devices = [device for device in devices if device.jobs]
    for device in used_devices:
        _check_shares_of_memory(device)
        _mark_guests(device, config)
    return Placement(used_devices, transfer)


def place_judges(config: Config, machine: Machine, judges: Sequence[JudgeModel]) -> Placement:
    """Put judges on one machine, and on its first GPU if it has one, for a command that loads no policy."""
    if machine.gpus:
        (device,) = _gpu_devices([1], [machine], 1)
    else:
        device = Device(machine.name, 0, machine.cores)
    for number, judge in enumerate(judges, 1):
        device.jobs.append(_judge_job(config, number, judge, sleeps=False))
    _check_shares_of_memory(device)
    return Placement([device])


def _gpus_needed(config: Config, learners: int) -> int:
    """Count the GPUs that it takes for no learner or engine to share one."""
    return learners + config.rollout.workers * config.rollout.tensor_parallel


def _choose_transfer(config: Config, learn: bool, shares_gpus: bool) -> str:
    """Choose how weights go from GPU to GPU. Only a whole model that vLLM serves goes that way."""
    if not learn or config.rollout.engine != "vllm" or config.model.lora_rank:
        return ""
    return "ipc" if shares_gpus else "nccl"


def _check_gpus_can_be_shared(config: Config, gpus: int, learners: int, transfer: str) -> None:
    obstacle = _obstacle_to_sharing(config, gpus, learners, transfer)
    if not obstacle:
        return
    advice = "Lower them, or add GPUs (in a dry run, by cluster.gpus)."
    if not config.cluster.ray:
        advice = "Drop --no-ray."
    available = "is 1" if gpus == 1 else f"are {gpus}"
    raise UserError(
        f"--learners {learners} and --workers {config.rollout.workers} need "
        f"{_gpus_needed(config, learners)} GPUs, but there {available} to use, and {obstacle}. "
        f"{advice}"
    )


def _obstacle_to_sharing(config: Config, gpus: int, learners: int, transfer: str) -> str:
    """Say why the engines cannot share the learners' GPUs, or return "" where they can."""
    engines = config.rollout.workers
    if max(learners, engines) > gpus:
        return "no GPU takes two learners or two engines"
    if config.rollout.tensor_parallel > 1:
        return "an engine with rollout.tensor_parallel cannot share its GPUs"
    if config.rollout.overlap:
        return "with rollout.overlap an engine cannot share a learner's GPU"
    is_sharded = config.learner.shard and learners > 1
    if transfer and (engines > learners or is_sharded):
        return "an engine on a shared GPU needs an unsharded learner there"
    return ""


def _check_engines_fit_on_machines(config: Config, machines: Sequence[Machine]) -> None:
    """Refuse engines that would have to be split over machines."""
    engines = config.rollout.workers
    gpus_per_engine = config.rollout.tensor_parallel
    room = sum(machine.gpus // gpus_per_engine for machine in machines)
    if gpus_per_engine > 1 and room < engines:
        raise UserError(
            f"Each engine needs {gpus_per_engine} GPUs on one machine, and there is no room for "
            f"{engines} such. Lower rollout.tensor_parallel or --workers."
        )


def _device_widths(config: Config, gpus: int, learners: int, judges: int, shares_gpus: bool) -> list[int]:
    """List how many GPUs each device has: the learners', then the engines', then the judges'."""
    if shares_gpus:
        return [1] * gpus
    learner_widths = [1] * learners
    engine_widths = [config.rollout.tensor_parallel] * config.rollout.workers
    spare_gpus = gpus - _gpus_needed(config, learners)
    judge_widths = [1] * min(judges, spare_gpus)
    return learner_widths + engine_widths + judge_widths


def _gpu_devices(widths: Sequence[int], machines: Sequence[Machine], gpus: int) -> list[Device]:
    """Make a device of each width. Every GPU comes with an equal share of the cores."""
    total_cores = sum(machine.cores for machine in machines if machine.gpus)
    total_gpus = sum(machine.gpus for machine in machines)
    cores_per_gpu = total_cores // max(gpus, total_gpus)
    # Ray chooses which card a worker gets, so every worker must fit on the smallest.
    memory = min((card.memory for machine in machines for card in machine.cards), default=0)
    devices = []
    first_gpu = 0
    for width in widths:
        last_gpu = first_gpu + width - 1
        name = f"GPU {first_gpu}" if width == 1 else f"GPUs {first_gpu} to {last_gpu}"
        devices.append(Device(name, gpus=width, cores=cores_per_gpu * width, memory=memory))
        first_gpu += width
    return devices


def _add_learners(devices: Sequence[Device], config: Config, learners: int, max_length: int) -> None:
    for rank in range(learners):
        name = "learner" if learners == 1 else f"learner {rank + 1}"
        job = Job("learner", name, _LEARNER_CLASS, config, (rank, max_length), restarts_with_learners=True)
        devices[rank % len(devices)].jobs.append(job)


def _add_engines(devices: Sequence[Device], config: Config, learners: int, max_length: int, transfer: str) -> None:
    # Engines begin after the learners, unless they use CUDA IPC, which reaches only an engine that
    # is on a learner's GPU.
    first_device = 0 if transfer == "ipc" else learners
    for index in range(config.rollout.workers):
        device = devices[(first_device + index) % len(devices)]
        sleeps = device.is_learner_gpu
        device.jobs.append(_engine_job("rollout", index + 1, config, max_length, sleeps, transfer))


def _add_judges(devices: Sequence[Device], config: Config, judges: Sequence[JudgeModel]) -> None:
    for number, judge in enumerate(judges, 1):
        device = min(devices, key=_crowding)
        if device.gpus > 1:
            raise UserError(f"The judge {judge.model} needs a GPU of its own here. Add one, or lower --workers.")
        device.jobs.append(_judge_job(config, number, judge, sleeps=device.is_learner_gpu))


def _mark_guests(device: Device, config: Config) -> None:
    """Move into the learner's process the engines that only ever take turns with it on a machine's cores.

    They then need no Python of their own, and under LoRA the policy's engine needs no base weights.
    """
    roles = [job.role for job in device.jobs]
    if device.gpus or "learner" not in roles or config.learner.workers > 1 or config.rollout.overlap:
        return
    for index, job in enumerate(device.jobs):
        takes_turns = job.role == "judge" or (job.role == "rollout" and roles.count("rollout") == 1)
        if takes_turns and not job.is_vllm:  # vLLM takes over its process's threads and seeds
            device.jobs[index] = replace(job, is_guest=True, restarts_with_learners=True)


def _crowding(device: Device) -> tuple[bool, bool, int]:
    """Rank a device for a judge, which avoids a split engine, then a learner, then other jobs."""
    return device.gpus > 1, device.is_learner_gpu, len(device.jobs)


def _judge_job(config: Config, number: int, judge: JudgeModel, sleeps: bool) -> Job:
    judge_config = config.changed(
        {
            "model.name": judge.model,
            "model.lora_rank": 0,
            "model.quantize": config.model.quantize if judge.is_policy else "none",
            "rollout.engine": judge.engine,
            "rollout.tensor_parallel": 1,
        }
    )
    return _engine_job("judge", number, judge_config, judge.max_length, sleeps)


def _engine_job(role: str, number: int, config: Config, max_length: int, sleeps: bool, transfer: str = "") -> Job:
    engine = config.rollout.engine
    arguments: tuple[Any, ...] = ()
    if engine == "vllm":
        arguments = (max_length, sleeps, transfer)
    elif role == "rollout":  # it must agree with the learner, and a judge need not
        arguments = (max_length,)
    return Job(
        role=role,
        name=f"{role} worker {number}",
        worker_class=ENGINES[engine],
        config=config,
        arguments=arguments,
        restarts_with_learners=bool(transfer),
    )


def _check_shares_of_memory(device: Device) -> None:
    """Refuse a user's `rollout.gpu_memory` where the engines on one card would take more than all of it."""
    engines = [job for job in device.jobs if job.is_vllm]
    shares = [job.config.rollout.gpu_memory for job in engines]
    if device.gpus and sum(share for share in shares if share != "auto") > 1:
        raise UserError(f"{len(engines)} engines share {device.name}. Lower rollout.gpu_memory, or set it to auto.")
