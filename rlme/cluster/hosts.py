"""The places where a worker can live: this process, a Ray actor, a child process, or the learner's.

`startup` chooses a host for each worker, and `Worker` calls them all in the same way:

    future = host.call("generate", requests, sampling)
    groups = future.result(timeout=60).value
"""

import gc
import multiprocessing
import os
import pickle
import pkgutil
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import psutil

from rlme.cluster import heap
from rlme.core import RlmeError
from rlme.core.shortages import explain_shortages

_STDIN = 0
_CHILD_PROGRAM = "import sys; from rlme.cluster.hosts import serve_driver; serve_driver(int(sys.argv[1]))"


class ProcessDied(Exception):
    """The worker's process is gone."""


class TimedResult(NamedTuple):
    """What a call returned, and how long it took inside the worker."""

    value: Any
    seconds: float


class HostFuture(Protocol):
    """A call that a host has begun."""

    def result(self, timeout: float) -> TimedResult:
        """Wait up to `timeout` seconds for the call. Raises `ProcessDied` or `TimeoutError`."""


class Host(Protocol):
    """A process that holds a learner or an engine, and runs the calls that are sent to it."""

    def call(self, method: str, *arguments: Any) -> HostFuture:
        """Begin a call of a worker's method, or of a function that is named as `module:function`.

        The first call is `call("build", role, worker_class, *arguments)`, which makes the worker.
        """

    def share(self, value: Any) -> Any:
        """Return what to pass in place of a large value that goes to several hosts."""
        return value

    def stop(self) -> None: ...


class _Holder:
    """Holds the learner or engine inside its host's process, and runs each call on it.

    The worker's class arrives as a name, so that nothing heavy is imported before
    `set_environment` has run.
    """

    def __init__(self, learner: Any = None) -> None:
        self.worker: Any = None
        self.role = "driver"
        self.learner = learner  # in whose process a guest lives
        self.guests: dict[str, _Holder] = {}

    def set_environment(self, environment: dict[str, str]) -> None:
        """Prepare a process that exists only for this worker."""
        os.environ |= environment
        heap.keep_freed_memory()
        # Left alone, gloo and NCCL may pick a network that the other nodes are not on.
        for interface, entries in psutil.net_if_addrs().items():
            addresses = [entry.address for entry in entries]
            if node_address() in addresses:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    def run(self, method: str, *arguments: Any) -> TimedResult:
        if method == "guest":
            name, *call = arguments
            assert self.worker, "the learner must be built before its guests"
            return self.guests.setdefault(name, _Holder(self.worker)).run(*call)

        start_time = time.monotonic()
        if method == "build":
            self.role = arguments[0]
        with warnings.catch_warnings(action="ignore"), explain_shortages(self.role):
            if method == "build":
                value = self._build(*arguments[1:])
            elif ":" in method:
                value = pkgutil.resolve_name(method)(*arguments)
            elif method == "load" and self.learner:
                value = self.worker.load(self.learner.weights())
            else:
                value = getattr(self.worker, method)(*arguments)
        return TimedResult(value, time.monotonic() - start_time)

    def _build(self, worker_class: str, *arguments: Any) -> int:
        """Make the worker, and return the id of its process."""
        heap.keep_few_kernels()
        if self.learner and self.role == "rollout":
            arguments = (*arguments, self.learner.lend_base_model())
        self.worker = pkgutil.resolve_name(worker_class)(*arguments)
        heap.return_freed_memory()  # loading frees about a copy of the model
        return os.getpid()


class LocalHost(Host):
    """Holds a worker in this process, where nothing can be timed out or replaced."""

    def __init__(self) -> None:
        self.holder = _Holder()

    def call(self, method: str, *arguments: Any) -> HostFuture:
        return _FinishedFuture(self.holder.run(method, *arguments))

    def stop(self) -> None:
        self.holder = _Holder()
        # Another run may follow in this process, and need the GPU's memory.
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


@dataclass(frozen=True)
class _FinishedFuture:
    timed_result: TimedResult

    def result(self, timeout: float) -> TimedResult:
        return self.timed_result


class RayHost(Host):
    """Holds a worker in a Ray actor, which is made with `options` and given `environment`."""

    def __init__(self, options: dict[str, Any], environment: dict[str, str]) -> None:
        import ray

        self.actor = ray.remote(_Holder).options(num_cpus=0, **options).remote()
        self.actor.set_environment.remote(environment)

    def call(self, method: str, *arguments: Any) -> HostFuture:
        return _RayFuture(self.actor.run.remote(method, *arguments))

    def share(self, value: Any) -> Any:
        import ray

        return ray.put(value)

    def stop(self) -> None:
        import ray

        ray.kill(self.actor)


@dataclass(frozen=True)
class _RayFuture:
    object_ref: Any

    def result(self, timeout: float) -> TimedResult:
        import ray
        from ray.exceptions import GetTimeoutError, RayError, RayTaskError

        try:
            return ray.get(self.object_ref, timeout=timeout)
        except RayTaskError as error:  # the worker's code raised it
            if isinstance(error.cause, RlmeError):
                raise error.cause from None
            raise
        except GetTimeoutError:
            raise TimeoutError from None
        except RayError as error:
            raise ProcessDied from error


@dataclass(frozen=True)
class GuestHost(Host):
    """Holds an engine in the learner's process, which it takes turns in, and ends with."""

    learner_host: Host
    name: str

    def call(self, method: str, *arguments: Any) -> HostFuture:
        return self.learner_host.call("guest", self.name, method, *arguments)

    def stop(self) -> None:
        """The learner's host stops the process."""


class ChildHost(Host):
    """Holds a worker in a child process, with no Ray.

    It is for vLLM, which cannot share a process with the learner. The child is a new program, since
    one that `multiprocessing` spawns would run the user's script again.
    """

    def __init__(self) -> None:
        self.connection, child_end = multiprocessing.Pipe()
        with child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_PROGRAM, str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.PIPE,  # never written to: its end tells the child that the driver is gone
                # Errors come back as exceptions; the rest of the output is library noise.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the driver's to handle
            )
        self.caller = ThreadPoolExecutor(1)  # makes the calls in order, while the driver goes on
        self.last_call: Future[TimedResult] | None = None

    def call(self, method: str, *arguments: Any) -> HostFuture:
        self.last_call = self.caller.submit(self._ask_child, method, *arguments)
        return self.last_call

    def share(self, value: Any) -> Any:
        """A call is sent only when its turn comes, and by then the learner may have changed its weights in place."""
        return deepcopy(value)

    def stop(self) -> None:
        is_busy = self.last_call is not None and not self.last_call.done()
        if is_busy:
            self.process.kill()
        self.caller.shutdown(cancel_futures=True)
        self.connection.close()  # on which an idle child cleans up and ends
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()

    def _ask_child(self, *call: Any) -> TimedResult:
        try:
            self.connection.send(call)
            answer = self.connection.recv()
        except (EOFError, OSError) as error:
            raise ProcessDied from error
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve_driver(file_descriptor: int) -> None:
    """The program of a `ChildHost`'s child: answer each call, until the driver closes the connection."""
    threading.Thread(target=_exit_with_the_driver, daemon=True).start()
    os.set_inheritable(file_descriptor, False)  # or a process that the worker starts would hide its death
    connection = Connection(file_descriptor)
    holder = _Holder()
    while True:
        try:
            call = connection.recv()
        except EOFError:
            return
        try:
            connection.send(holder.run(*call))
        except Exception as error:
            connection.send(_portable(error))


def _portable(error: Exception) -> Exception:
    """Return the error in a form that survives pickling, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(str(error))
    if not isinstance(error, RlmeError):
        error.add_note(f"In the worker's process:\n{trace}")
    return error


def _exit_with_the_driver() -> None:
    os.read(_STDIN, 1)
    os._exit(1)


def node_address() -> str:
    """Return the address at which the other workers reach this machine. It runs on a worker."""
    import ray

    return ray.util.get_node_ip_address()


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as listener:
        return listener.getsockname()[1]
