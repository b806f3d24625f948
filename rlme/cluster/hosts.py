"""Three places for a worker to live, behind one way to call it."""

import multiprocessing
import os
import pkgutil
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from rlme.core import RlmeError

Pending = Callable[[], Any]  # waits for a call's result


class Host(Protocol):
    def call(self, method: str, *arguments: Any) -> Pending:
        """Begin a call on the worker. The first is `build`, with the worker's class and its arguments."""

    def stop(self) -> None: ...


class _Holder:
    """The worker's side. Its class arrives as a name, so that nothing heavy is imported before `settle_in`."""

    worker: Any = None

    def settle_in(self, home: str, threads: int) -> None:
        # Ray's processes start in a private home; the model cache and the hub token are in the real one.
        os.environ |= {"HOME": home, "OMP_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "false"}

    def run(self, method: str, *arguments: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            if method != "build":
                return getattr(self.worker, method)(*arguments)
            self.worker = pkgutil.resolve_name(arguments[0])(*arguments[1:])
            return None


def _died(role: str, method: str) -> RlmeError:
    return RlmeError(
        f"The {role} worker died during `{method}`. If memory ran out, lower learner.micro_batch_tokens or "
        "rollout.batch_tokens, or choose a smaller model."
    )


class LocalHost:
    """In this process."""

    def __init__(self) -> None:
        self.holder = _Holder()

    def call(self, method: str, *arguments: Any) -> Pending:
        result = self.holder.run(method, *arguments)
        return lambda: result

    def stop(self) -> None:
        self.holder.worker = None


class RayHost:
    def __init__(self, role: str, threads: int, gpus: float) -> None:
        import ray

        self.role = role
        self.actor = ray.remote(_Holder).options(num_cpus=0, num_gpus=gpus).remote()
        self.actor.settle_in.remote(str(Path.home()), threads)

    def call(self, method: str, *arguments: Any) -> Pending:
        import ray
        from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

        reference = self.actor.run.remote(method, *arguments)

        def wait() -> Any:
            try:
                return ray.get(reference)
            except RayTaskError as error:
                if isinstance(error.cause, RlmeError):
                    raise error.cause from None
                raise
            except (RayActorError, OutOfMemoryError) as error:
                raise _died(self.role, method) from error

        return wait

    def stop(self) -> None:
        import ray

        ray.kill(self.actor)


class ChildHost:
    """In a child process, with no Ray: for vLLM, which cannot share a process with the learner."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, method: str, *arguments: Any) -> Pending:
        future = self.pool.submit(_run_in_child, method, *arguments)

        def wait() -> Any:
            try:
                return future.result()
            except BrokenProcessPool as error:
                raise _died(self.role, method) from error

        return wait

    def stop(self) -> None:
        self.pool.shutdown(cancel_futures=True)


@cache
def _child_holder() -> _Holder:
    for stream in (1, 2):  # errors come back as exceptions; the rest is library noise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    return _Holder()


def _run_in_child(method: str, *arguments: Any) -> Any:
    return _child_holder().run(method, *arguments)
