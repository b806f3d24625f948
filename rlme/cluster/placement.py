"""Decides which worker goes on which GPU or machine. It starts nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlme.config import Config
from rlme.core import UserError
from rlme.engines.choice import ENGINES


@dataclass(frozen=True)
class Machine:
    name: str
    cores: int
    gpus: int
    node: str = ""  # Ray's id, in a cluster that was joined


@dataclass(frozen=True)
class Job:
    """A worker to start. Its class is built from `config` and `arguments`."""

    role: str
    name: str
    worker_class: str
    config: Config
    arguments: tuple[Any, ...] = ()
    is_coupled: bool = False  # it holds state or links that only a restart of the learners brings back


@dataclass
class Device:
    """A machine's cores, or the `gpus` that one engine is split over, or one GPU."""

    name: str
    gpus: int
    cores: int
    node: str = ""
    jobs: list[Job] = field(default_factory=list)

    @property
    def is_learners_card(self) -> bool:
        """The engines on it sleep during the update."""
        return bool(self.gpus) and any(job.role == "learner" for job in self.jobs)

    def threads(self, job: Job) -> int:
        """Workers of different roles take turns, so they share the cores, unless sampling overlaps the update."""
        at_once = {"rollout", "learner"} if job.config.rollout.overlap and job.role != "judge" else {job.role}
        return max(1, self.cores // sum(other.role in at_once for other in self.jobs))


@dataclass(frozen=True)
class Placement:
    devices: Sequence[Device]
    transfer: str = ""  # vLLM's back end for whole models; with none, weights go through Ray's object store

    @property
    def jobs(self) -> list[Job]:
        jobs = [job for device in self.devices for job in device.jobs]
        return sorted(jobs, key=lambda job: (job.role, len(job.name), job.name))


@dataclass(frozen=True)
class Judge:
    """A model that a reward reads, on a worker of its own."""

    model: str
    engine: str
    max_length: int


def place(
    config: Config, machines: Sequence[Machine], gpus: int, max_length: int, judges: Sequence[Judge], learn: bool = True
) -> Placement:
    """On GPUs, each learner and engine has its own if there are enough; else engines share the learners' cards."""
    learners, engines = config.learner.workers if learn else 0, config.rollout.workers
    width = config.rollout.tensor_parallel
    shares = 0 < gpus < learners + engines * width
    sends_whole = bool(gpus and learn and config.rollout.engine == "vllm" and not config.model.lora_rank)
    if gpus:
        _check_fit(config, machines, gpus, learners, shares, sends_whole)
    transfer = ("ipc" if shares else "nccl") if sends_whole else ""

    if gpus:
        widths = [1] * gpus if shares else [1] * learners + [width] * engines
        widths += [1] * min(len(judges), gpus - sum(widths))
        cores = sum(own.cores for own in machines if own.gpus) // max(gpus, sum(own.gpus for own in machines))
        devices = [Device(_gpu_name(sum(widths[:n]), own), own, cores * own) for n, own in enumerate(widths)]
    else:
        devices = [Device(own.name, 0, own.cores, own.node) for own in machines]

    for rank in range(learners):
        name = "learner" if learners == 1 else f"learner {rank + 1}"
        job = Job("learner", name, "rlme.learner.learner:Learner", config, (rank,), is_coupled=True)
        devices[rank % len(devices)].jobs.append(job)
    for number in range(engines):
        # CUDA IPC reaches only an engine that is on a learner's card.
        device = devices[(number if transfer == "ipc" else learners + number) % len(devices)]
        device.jobs.append(_engine_job("rollout", number + 1, config, max_length, device.is_learners_card, transfer))
    for number, judge in enumerate(judges, 1):
        device = min(devices, key=lambda own: (own.gpus > 1, own.is_learners_card, len(own.jobs)))
        if device.gpus > 1:
            raise UserError(f"The judge {judge.model} needs a GPU of its own here. Add one, or lower --workers.")
        device.jobs.append(_judge_job(config, number, judge, device.is_learners_card))
    return Placement([_with_memory_shares(device) for device in devices if device.jobs], transfer)


def place_judges(config: Config, judges: Sequence[Judge]) -> Placement:
    """With no policy beside them, on this machine."""
    jobs = [_judge_job(config, number, judge, sleeps=False) for number, judge in enumerate(judges, 1)]
    return Placement([_with_memory_shares(Device("this machine", 0, 1, jobs=jobs))])


def _judge_job(config: Config, number: int, judge: Judge, sleeps: bool) -> Job:
    own = config.changed(
        {"model.name": judge.model, "model.lora_rank": 0, "rollout.engine": judge.engine, "rollout.tensor_parallel": 1}
    )
    return _engine_job("judge", number, own, judge.max_length, sleeps)


def _engine_job(role: str, number: int, config: Config, max_length: int, sleeps: bool, transfer: str = "") -> Job:
    arguments = (max_length, sleeps, transfer) if config.rollout.engine == "vllm" else ()
    return Job(role, f"{role} worker {number}", ENGINES[config.rollout.engine], config, arguments, bool(transfer))


def _with_memory_shares(device: Device) -> Device:
    engines = [job for job in device.jobs if job.role != "learner"]
    for job in engines:
        rollout, each = job.config.rollout, (0.3 if device.is_learners_card else 0.85) / len(engines)
        share = round(each, 3) if rollout.gpu_memory == "auto" else rollout.gpu_memory
        if device.gpus and share * sum(own.config.rollout.engine == "vllm" for own in engines) > 1:
            raise UserError(f"{len(engines)} engines share {device.name}. Lower rollout.gpu_memory, or set it to auto.")
        config = job.config.changed({"rollout.gpu_memory": share})
        device.jobs[device.jobs.index(job)] = replace(job, config=config)
    return device


def _check_fit(
    config: Config, machines: Sequence[Machine], gpus: int, learners: int, shares: bool, sends_whole: bool
) -> None:
    engines, width = config.rollout.workers, config.rollout.tensor_parallel
    if shares:
        obstacles = {
            "no GPU takes two learners or two engines": max(learners, engines) > gpus,
            "an engine with rollout.tensor_parallel cannot share its GPUs": width > 1,
            "with rollout.overlap an engine cannot share a learner's GPU": config.rollout.overlap,
            "an engine on a shared GPU needs an unsharded learner there": sends_whole
            and (engines > learners or (config.learner.shard and learners > 1)),
        }
        if found := [obstacle for obstacle, applies in obstacles.items() if applies]:
            advice = (
                "Lower them, or add GPUs (in a dry run, by cluster.gpus)." if config.cluster.ray else "Drop --no-ray."
            )
            raise UserError(
                f"--learners {learners} and --workers {engines} need {learners + engines * width} GPUs, but there "
                f"{'is 1' if gpus == 1 else f'are {gpus}'} to use, and {found[0]}. {advice}"
            )
    if width > 1 and sum(own.gpus // width for own in machines) < engines:
        raise UserError(
            f"Each engine needs {width} GPUs on one machine, and there is no room for {engines} such. "
            "Lower rollout.tensor_parallel or --workers."
        )


def _gpu_name(first: int, count: int) -> str:
    return f"GPU {first}" if count == 1 else f"GPUs {first} to {first + count - 1}"
