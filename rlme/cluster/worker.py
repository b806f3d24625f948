"""One worker, with a deadline on every wait and a replacement when it dies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlme.cluster.hosts import Died, Host, Pending
from rlme.config.schema import ClusterConfig
from rlme.core import RlmeError, Weights
from rlme.core.resources import MEMORY_SETTINGS

_PHASES = {
    "build": "loading its model",
    "generate": "sampling",
    "score": "judging",
    "update": "the update",
    "weights": "the weight sync",
    "load": "the weight sync",
    "save_model": "saving the model",
    "save_state": "saving a checkpoint",
    "load_state": "loading a checkpoint",
}


@dataclass(frozen=True)
class Job:
    """A worker to start."""

    role: str
    worker_class: str
    arguments: tuple[Any, ...]


class WorkerLost(RlmeError):
    pass


class LearnerLost(WorkerLost):
    """Its state went with it, so only a checkpoint can bring it back."""


class Worker:
    def __init__(
        self, name: str, job: Job, make_host: Callable[[], Host], limits: ClusterConfig, warn: Callable[[str], None]
    ) -> None:
        self.name, self.job, self.make_host, self.limits, self.warn = name, job, make_host, limits, warn
        self.weights: Weights | None = None  # what a replacement must serve
        self.seconds = 0.0  # of work in the last call
        self._start()

    def _start(self) -> None:
        self.host = self.make_host()
        self._building = self.host.call("build", self.job.role, self.job.worker_class, *self.job.arguments)

    def wait_until_loaded(self) -> None:
        self.pid = self._wait("build", self._building)

    def replace(self) -> None:
        self.stop()
        self._start()
        self.wait_until_loaded()
        if self.weights:
            self._wait("load", self.host.call("load", self.weights))

    def call(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Begins the call, and returns what waits for it. An engine keeps no state, so its work is simply redone."""
        self.weights = arguments[0] if method == "load" else self.weights
        pending = self.host.call(method, *arguments)

        def wait() -> Any:
            lost = None
            for _ in range(self.limits.restarts + 1):
                try:
                    if lost:
                        self.warn(f"The {self.name} died during {_PHASES[method]}, and is being replaced.")
                        self.replace()
                    return self._wait(method, self.host.call(method, *arguments) if lost else pending)
                except LearnerLost:
                    raise
                except WorkerLost as error:
                    lost = error
            assert lost
            raise lost

        return wait

    def stop(self) -> None:
        self.host.stop()

    def _wait(self, method: str, pending: Pending) -> Any:
        phase = _PHASES.get(method, method)
        try:
            result, self.seconds = pending(self.limits.timeout)
        except TimeoutError:
            raise RlmeError(
                f"The {self.name} did not finish {phase} within {self.limits.timeout:g} seconds. If it is slow and "
                "not stuck, raise cluster.timeout."
            ) from None
        except Died as error:
            raise (LearnerLost if self.job.role == "learner" else WorkerLost)(
                f"The {self.name} died during {phase}. If memory ran out, lower {MEMORY_SETTINGS[self.job.role]}, "
                "or choose a smaller model."
            ) from error
        return result
