"""Starts the learner's process early, so that its imports run beside the driver's own.

Importing torch and transformers is most of a small run's start, and the driver and the learner must
each do it. No model loads here: the plan may yet refuse the run.

    with head_start(config) as host:
        ...  # plan the run
        with start_workers(placement, warn, on_ray=True, spare_host=host) as workers:
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from rlme.cluster.hosts import Host
from rlme.cluster.private_ray import private_ray
from rlme.cluster.startup import ray_host
from rlme.config import Config


@contextmanager
def head_start(config: Config) -> Iterator[Host | None]:
    """Yield a host on a private Ray that is importing the learner, or None where that would save no time."""
    if not config.cluster.ray or "transformers" in sys.modules:
        yield None
        return
    with private_ray():
        host = ray_host(dict, threads=1, on_cluster=False)  # the plan has yet to count the cores
        host.call(f"{__name__}:import_learner")
        yield host


def import_learner() -> None:
    """Import all that a learner needs. It runs on the host."""
    with slow_imports():
        import_module("rlme.learner.learner")
        gc.freeze()  # they all last as long as the process


@contextmanager
def slow_imports() -> Iterator[None]:
    """Pause the garbage collector, which would search the new modules' objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
