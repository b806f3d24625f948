"""The driver's handle on one model, with a deadline on every wait and a replacement when it dies.

`startup` makes a `Worker` for each job of a placement, and the two pools call them. A call returns
a future at once, so that several workers can be busy at one time:

    futures = [worker.call("load", weights) for worker in workers]
    for future in futures:
        future.result()

A worker runs its calls in the order in which they began. So an engine can be given several steps to
sample, with new weights between them, and each step is drawn by the weights that came before it.
"""

import concurrent.futures
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlme.cluster import files
from rlme.cluster.hosts import Host, HostFuture, ProcessDied, TimedResult
from rlme.cluster.placement import Job
from rlme.core import RlmeError
from rlme.core.shortages import MEMORY_SETTINGS

# What an error message calls the work of each method.
_PHASES = {
    "build": "loading its model",
    "open_rendezvous": "meeting the other learners",
    "join": "meeting the other learners",
    "generate": "sampling",
    "advance": "sampling",
    "score": "judging",
    "classify": "judging",
    "sleep": "making room for the learner",
    "update": "the update",
    "summed_losses": "the held-out loss",
    "open_transfer": "the weight sync",
    "weights": "the weight sync",
    "broadcast_weights": "the weight sync",
    "load": "the weight sync",
    "save_model": "saving the model",
    "save_state": "saving a checkpoint",
    "load_state": "loading a checkpoint",
}
_SECONDS_TO_LEARN_OF_A_DEATH = 60  # Ray takes about half of that to give a silent node up


class WorkerLost(RlmeError):
    """A worker died during a call. `event` says which and when, without the advice."""

    def __init__(self, event: str, advice: str = "") -> None:
        super().__init__(f"{event}. {advice}")
        self.event = event


class LearnerLost(WorkerLost):
    """A worker died with a learner's state, or a link to it. Only a checkpoint brings that back."""


class WorkerStuck(RlmeError):
    """A call outlasted its deadline."""


class WorkerFuture:
    """A call that a worker has begun."""

    def __init__(self, wait: Callable[[], Any]) -> None:
        self._wait = wait

    def result(self) -> Any:
        """Wait for the call to end, and return what it returned or raise what it raised."""
        return self._wait()


@dataclass
class _Call:
    """All that it takes to begin a call again on a new host, and in the end how it went."""

    method: str
    arguments: Sequence[Any]
    future: HostFuture
    outcome: TimedResult | Exception | None = None


@dataclass
class _Queue:
    """The calls whose outcome is not yet known, the oldest first. A user's reward may call from several threads."""

    calls: deque[_Call] = field(default_factory=deque)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Worker:
    """Calls the methods of one learner or engine, on whichever host it lives.

    A worker that `is_remote` may be on another machine, and so may not see the driver's files.

    Example:
        worker.begin_loading().result()
        future = worker.call("generate", requests, sampling)
        groups = future.result()
    """

    def __init__(
        self,
        job: Job,
        make_host: Callable[[], Host],
        is_remote: bool,
        warn: Callable[[str], None],
        first_host: Host | None = None,
    ) -> None:
        self.job = job
        self.name = job.name
        self.make_host = make_host
        self.warn = warn
        self.limits = job.config.cluster
        self.seconds = 0.0  # that the last call took inside the worker
        self._file_runner: files.Runner = self.run if is_remote else files.run_here
        self._queue = _Queue()
        self._loaded_weights: Any = None  # what a replacement must serve before it redoes the queue
        self.host = first_host or make_host()

    def begin_loading(self) -> WorkerFuture:
        """Begin to load the model. A local model's folder is copied over first, if need be."""
        job = self.job
        config = job.config
        model_copy = ExitStack()
        if Path(config.model.name).is_absolute():
            folder = model_copy.enter_context(self.readable_folder(config.model.name))
            config = config.changed({"model.name": folder})
        future = self.host.call("build", job.role, job.worker_class, config, *job.arguments)

        def finish_loading() -> None:
            with model_copy:  # the copy is removed once the model has loaded
                self.pid = self._wait("build", future).value

        return WorkerFuture(finish_loading)

    def call(self, method: str, *arguments: Any) -> WorkerFuture:
        """Begin a call of one of the learner's or the engine's methods."""
        queue = self._queue  # a restart makes a new one, out of reach of whoever still waits here
        with queue.lock:
            call = _Call(method, arguments, self.host.call(method, *arguments))
            queue.calls.append(call)

        def wait() -> Any:
            with queue.lock:
                while call.outcome is None:
                    self._finish_oldest(queue.calls)
            if isinstance(call.outcome, Exception):
                raise call.outcome
            self.seconds = call.outcome.seconds
            return call.outcome.value

        return WorkerFuture(wait)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a module's function on the worker's machine, and return its result."""
        future = self.host.call(f"{function.__module__}:{function.__name__}", *arguments)
        return self._wait("a request", future).value

    def readable_folder(self, folder: str) -> AbstractContextManager[str]:
        """Give a path at which the worker can read one of the driver's folders."""
        return files.readable_by(self._file_runner, folder)

    def writable_folder(self, folder: str) -> AbstractContextManager[str]:
        """Give a path at which the worker can write what should end up in the driver's folder."""
        return files.writable_by(self._file_runner, folder)

    def restart(self) -> None:
        """Move to a new host, which has no model until `begin_loading`."""
        self.stop()
        self.host = self.make_host()
        self._queue = _Queue()

    def stop(self) -> None:
        self.host.stop()

    def _finish_oldest(self, calls: deque[_Call]) -> None:
        """Wait for the oldest call. After Ctrl-C it is still there to be waited for.

        Its error is for whoever waits for that call, unless it spoils the later ones too.
        """
        call = calls[0]
        if call.outcome is None:
            try:
                call.outcome = self._wait_or_redo(call)
            except Exception as error:
                call.outcome = error
        if call.method == "load" and not isinstance(call.outcome, Exception):
            self._loaded_weights = call.arguments[0]
        calls.popleft()

        spoils_later_calls = call.method == "load" or isinstance(call.outcome, WorkerLost | WorkerStuck)
        if isinstance(call.outcome, Exception) and spoils_later_calls:
            raise call.outcome

    def _wait_or_redo(self, call: _Call) -> TimedResult:
        """An engine keeps no state but its weights, so if it dies a new one redoes the work."""
        replacements = 0
        while True:
            try:
                if replacements > 0:
                    self._replace()
                return self._wait(call.method, call.future)
            except LearnerLost:
                raise
            except WorkerLost as error:
                if replacements >= self.limits.restarts:
                    raise
                self.warn(f"{error.event}, and is being replaced.")
                replacements += 1

    def _replace(self) -> None:
        """Start a new engine with the lost one's weights, and give it the calls that were not finished."""
        self.stop()
        self.host = self.make_host()
        self.begin_loading().result()
        if self._loaded_weights is not None:
            self._wait("load", self.host.call("load", self._loaded_weights))
        for call in self._queue.calls:
            call.future = self.host.call(call.method, *call.arguments)

    def _wait(self, method: str, future: HostFuture) -> TimedResult:
        """Wait until the deadline. An error names this worker and what it was doing."""
        phase = _PHASES.get(method, method)
        try:
            return future.result(self.limits.timeout)
        except TimeoutError:
            raise WorkerStuck(
                f"The {self.name} did not finish {phase} within {self.limits.timeout:g} seconds. "
                "If it is slow and not stuck, raise cluster.timeout."
            ) from None
        except ProcessDied as error:
            error_type = LearnerLost if self.job.restarts_with_learners else WorkerLost
            memory_settings = MEMORY_SETTINGS[self.job.role]
            raise error_type(
                f"The {self.name} died during {phase}",
                f"If memory ran out, lower {memory_settings}, or choose a smaller model.",
            ) from error


def wait_in_turn(futures: Sequence[WorkerFuture]) -> None:
    """Wait for calls that do not depend on each other."""
    for future in futures:
        future.result()


def wait_together(futures: Sequence[WorkerFuture]) -> list[Any]:
    """Wait for calls that also wait for each other, as in an all-reduce, and return their results.

    Where one fails, the rest hang or fail for that reason alone. So all are watched at once, each
    by a thread, and the error that is raised is the one that names the cause.
    """
    if len(futures) == 1:
        return [futures[0].result()]

    threads = concurrent.futures.ThreadPoolExecutor(len(futures))
    calls = [threads.submit(future.result) for future in futures]
    threads.shutdown(wait=False)  # a thread that is left waiting ends when its worker is stopped
    done, _ = concurrent.futures.wait(calls, return_when=concurrent.futures.FIRST_EXCEPTION)
    failed = [call for call in done if call.exception()]
    if not failed:
        return [call.result() for call in calls]

    # An RlmeError, such as a worker's death, may arrive after the errors that it causes in others.
    with suppress(TimeoutError):
        for call in concurrent.futures.as_completed(calls, _SECONDS_TO_LEARN_OF_A_DEATH):
            error = call.exception()
            if isinstance(error, RlmeError):
                raise error
    return failed[0].result()  # raises that call's error
