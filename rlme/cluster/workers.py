"""Starts a run's workers side by side, and presents each kind as one object."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from rlme.cluster.hosts import ChildHost, Host, LocalHost, RayHost
from rlme.cluster.private_ray import private_ray
from rlme.cluster.worker import Job, Worker
from rlme.config import Config
from rlme.config.schema import ClusterConfig
from rlme.core import Completion, Query, Request, Sampling, Trajectory, UserError, Weights
from rlme.engines.choice import ENGINES, gpu_names
from rlme.scoring.context import RewardContext
from rlme.scoring.handles import ModelHandle


class Engines:
    """Several engines with the same weights, as one."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self.sampling_seconds = 0.0  # inside the workers, at the last call

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        completions = self._fan_out("generate", requests, sampling)
        self.sampling_seconds = max((worker.seconds for worker in self.workers[: len(requests)]), default=0)
        return completions

    def score(self, queries: Sequence[Query], adapter: bool = True) -> list[list[float]]:
        return self._fan_out("score", queries, adapter)

    def load(self, weights: Weights) -> None:
        for wait in [worker.call("load", weights) for worker in self.workers]:
            wait()

    def _fan_out(self, method: str, items: Sequence[Any], setting: Any) -> list[Any]:
        count = min(len(self.workers), len(items))
        pending = [self.workers[index].call(method, items[index::count], setting) for index in range(count)]
        results: list[Any] = [None] * len(items)
        for index, wait in enumerate(pending):
            results[index::count] = wait()
        return results


class RemoteLearner:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.update_seconds = 0.0  # inside the worker, at the last call

    def update(self, groups: Sequence[Sequence[Trajectory]], step: int) -> dict[str, float]:
        metrics = self.worker.call("update", groups, step)()
        self.update_seconds = self.worker.seconds
        return metrics

    def weights(self) -> Weights:
        return self.worker.call("weights")()

    def shares_prefixes(self) -> bool:
        return self.worker.call("shares_prefixes")()

    def save_model(self, folder: str) -> None:
        self.worker.call("save_model", folder)()

    def save_state(self, folder: str) -> None:
        self.worker.call("save_state", folder)()

    def load_state(self, folder: str) -> None:
        self.worker.call("load_state", folder)()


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
        local = context.config.cluster.model_copy(update={"ray": False})
        workers = stack.enter_context(start_workers(jobs, local, context.warn)) if jobs else []
        for handle, worker in zip(context.handles.values(), workers, strict=True):
            handle.worker = Engines([worker])
        yield


@contextmanager
def start_workers(jobs: Sequence[Job], cluster: ClusterConfig, warn: Callable[[str], None]) -> Iterator[list[Worker]]:
    """A worker for each job, with its model loaded."""
    import torch

    gpus = len(gpu_names()) if cluster.gpus == "auto" else cluster.gpus
    samplers = sum(job.role == "rollout" for job in jobs)
    if gpus and samplers > gpus:
        raise UserError(f"rollout.workers is {samplers}, but there are {gpus} GPUs to use. Lower --workers.")
    # With a GPU for each they spread out; else they share.
    gpu_share = int(100 / -(-len(jobs) // gpus)) / 100 if gpus and jobs else 0
    with ExitStack() as stack:
        if cluster.ray:
            stack.enter_context(private_ray())
        workers = []
        for index, job in enumerate(jobs):
            make_host: Callable[[], Host] = ChildHost if job.worker_class == ENGINES["vllm"] else LocalHost
            if cluster.ray:
                # Workers of different roles take turns, so each gets all the cores; rollout workers work at once.
                threads = max(1, torch.get_num_threads() // (samplers if job.role == "rollout" else 1))
                make_host = partial(RayHost, threads, gpu_share)
            number = sum(other.role == job.role for other in jobs[: index + 1])
            name = "learner" if job.role == "learner" else f"{job.role} worker {number}"
            workers.append(Worker(name, job, make_host, cluster, warn))
            stack.callback(workers[-1].stop)
        for worker in workers:
            worker.wait_until_loaded()
        yield workers
