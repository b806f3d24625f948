"""Starts the workers of a placement, and loads their models side by side."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rlme.cluster.hosts import ChildHost, GuestHost, Host, LocalHost, RayHost
from rlme.cluster.placement import Job, Placement
from rlme.cluster.private_ray import private_ray
from rlme.cluster.reserving import reserve
from rlme.cluster.worker import Worker
from rlme.engines.choice import ENGINES


@contextmanager
def start_workers(
    placement: Placement,
    warn: Callable[[str], None],
    *,
    on_ray: bool,
    on_cluster: bool = False,
    spare_host: Host | None = None,
) -> Iterator[list[Worker]]:
    """Yields a loaded worker for each of `placement.jobs`, and stops them all afterwards.

    A `spare_host`, from head_start.py, goes to the first worker.
    """
    if spare_host and placement.devices[0].gpus:  # Ray gives an actor its GPU as it starts
        spare_host.stop()
        spare_host = None

    with ExitStack() as stack:
        if on_ray:
            stack.enter_context(private_ray())
            actor_options = stack.enter_context(reserve(placement.devices))

        workers: dict[str, Worker] = {}
        for device_index, device in enumerate(placement.devices):
            for job in device.jobs:
                # A function and not a host, since a worker that dies gets a new one.
                make_host: Callable[[], Host]
                if job.is_guest:
                    make_host = partial(_guest_host, workers["learner"], job.name)
                elif on_ray:
                    options = partial(actor_options, device_index)
                    make_host = partial(ray_host, options, device.threads(job), on_cluster)
                else:
                    make_host = ChildHost if job.worker_class == ENGINES["vllm"] else LocalHost
                if spare_host:
                    spare_host.call("torch:set_num_threads", device.threads(job))
                workers[job.name] = Worker(job, make_host, on_cluster, warn, spare_host)
                spare_host = None
                stack.callback(workers[job.name].stop)

        for jobs in _loading_rounds(placement):
            pending_loads = [workers[job.name].begin_loading() for job in jobs]
            for load in pending_loads:
                load.result()
        yield [workers[job.name] for job in placement.jobs]


def _loading_rounds(placement: Placement) -> list[list[Job]]:
    """Jobs that may load at once. Those on one GPU take turns: vLLM sizes its cache by what is free."""
    if not placement.devices[0].gpus:
        return [sorted(placement.jobs, key=lambda job: job.is_guest)]  # a guest loads after its learner
    rounds = []
    for one_from_each_device in zip_longest(*(device.jobs for device in placement.devices)):
        rounds.append([job for job in one_from_each_device if job])
    return rounds


def _guest_host(learner: Worker, name: str) -> Host:
    return GuestHost(learner.host, name)


def ray_host(actor_options: Callable[[], dict[str, Any]], threads: int, on_cluster: bool) -> Host:
    environment = {"OMP_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "false"}
    if not on_cluster:
        # A private Ray starts in a private home. The model cache and the hub token are in the real one.
        environment["HOME"] = str(Path.home())
    return RayHost(actor_options(), environment)
