"""Starts a run's workers side by side, and presents each kind as one object."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from rlme.cluster.hosts import ChildHost, Host, LocalHost, RayHost
from rlme.cluster.private_ray import private_ray
from rlme.config import Config
from rlme.core import Completion, Query, Request, Sampling, Trajectory, UserError, Weights
from rlme.engines.choice import ENGINES, gpu_names
from rlme.scoring.context import RewardContext
from rlme.scoring.handles import ModelHandle


class Engines:
    """Several engines with the same weights, as one."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self.hosts = hosts

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return self._fan_out("generate", requests, sampling)

    def score(self, queries: Sequence[Query], adapter: bool = True) -> list[list[float]]:
        return self._fan_out("score", queries, adapter)

    def load(self, weights: Weights) -> None:
        for wait in [host.call("load", weights) for host in self.hosts]:
            wait()

    def _fan_out(self, method: str, items: Sequence[Any], setting: Any) -> list[Any]:
        count = min(len(self.hosts), len(items))
        pending = [self.hosts[index].call(method, items[index::count], setting) for index in range(count)]
        results: list[Any] = [None] * len(items)
        for index, wait in enumerate(pending):
            results[index::count] = wait()
        return results


class RemoteLearner:
    def __init__(self, host: Host) -> None:
        self.host = host

    def update(self, groups: Sequence[Sequence[Trajectory]], step: int) -> dict[str, float]:
        return self.host.call("update", groups, step)()

    def weights(self) -> Weights:
        return self.host.call("weights")()

    def shares_prefixes(self) -> bool:
        return self.host.call("shares_prefixes")()

    def save_model(self, folder: str) -> None:
        self.host.call("save_model", folder)()

    def save_state(self, folder: str) -> None:
        self.host.call("save_state", folder)()

    def load_state(self, folder: str) -> None:
        self.host.call("load_state", folder)()


@dataclass(frozen=True)
class Job:
    """A worker to start."""

    role: str
    worker_class: str
    arguments: tuple[Any, ...]


def _engine_job(role: str, engine: str, config: Config, max_length: int) -> Job:
    return Job(role, ENGINES[engine], (config, max_length) if engine == "vllm" else (config,))


def rollout_jobs(config: Config, max_length: int) -> list[Job]:
    return [_engine_job("rollout", config.rollout.engine, config, max_length)] * config.rollout.workers


def learner_job(config: Config) -> Job:
    return Job("learner", "rlme.learner.learner:Learner", (config,))


def judge_job(config: Config, handle: ModelHandle) -> Job:
    model = config.model.model_copy(update={"name": handle.codec.name, "lora_rank": 0})
    return _engine_job("judge", handle.engine, config.model_copy(update={"model": model}), handle.max_length)


@contextmanager
def serve_models(context: RewardContext) -> Iterator[None]:
    """Load, without Ray, the models that the started rewards asked for."""
    jobs = [judge_job(context.config, handle) for handle in context.handles.values()]
    with ExitStack() as stack:
        hosts = stack.enter_context(start_workers(jobs, use_ray=False)) if jobs else []
        for handle, host in zip(context.handles.values(), hosts, strict=True):
            handle.worker = Engines([host])
        yield


@contextmanager
def start_workers(jobs: Sequence[Job], use_ray: bool) -> Iterator[list[Host]]:
    """A host for each job, with its model loaded."""
    import torch

    # Workers of different roles take turns, so each gets all the cores; those of one role work at once.
    peers = [sum(other.role == job.role == "rollout" for other in jobs) or 1 for job in jobs]
    gpus = len(gpu_names())
    if gpus and max(peers, default=1) > gpus:
        raise UserError(f"rollout.workers is {max(peers)}, but this machine has {gpus} GPUs. Lower --workers.")
    # With a GPU for each they spread out; else they share.
    gpu_share = 1 / -(-len(jobs) // gpus) if gpus and jobs else 0
    with ExitStack() as stack:
        if use_ray:
            stack.enter_context(private_ray())
        hosts: list[Host] = []
        for job, count in zip(jobs, peers, strict=True):
            if use_ray:
                hosts.append(RayHost(job.role, max(1, torch.get_num_threads() // count), int(gpu_share * 100) / 100))
            else:
                hosts.append(ChildHost(job.role) if job.worker_class == ENGINES["vllm"] else LocalHost())
            stack.callback(hosts[-1].stop)
        loading = [host.call("build", job.worker_class, *job.arguments) for host, job in zip(hosts, jobs, strict=True)]
        for wait in loading:
            wait()
        yield hosts
