"""Runs a user's tools and environments beside the sampling, so that none of them can hang or end the run."""

import asyncio
import ctypes
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

_SECONDS_TO_ANSWER = 0.25


class Overdue(BaseException):
    """A call outlasted its deadline. It is raised inside that call too, where `except Exception` does not catch it."""


class EventLoop:
    """One loop serves all the async code of a run, since a client binds to the loop that it first runs on."""

    def __init__(self) -> None:
        self.was_blocked = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_suspect = False
        self._lock = threading.Lock()

    def begin(self, awaitable: Awaitable[Any]) -> Future[Any]:
        async def wait() -> Any:
            try:
                return await awaitable
            except (SystemExit, KeyboardInterrupt) as error:  # it would end the loop itself
                raise RuntimeError(f"it raised {type(error).__name__}") from None

        return asyncio.run_coroutine_threadsafe(wait(), self._working_loop())

    def cancel(self, task: Future[Any]) -> None:
        task.cancel()
        self._is_suspect = True

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._loop = None

    def _working_loop(self) -> asyncio.AbstractEventLoop:
        """Async code that blocks, as `time.sleep` does, would hold up all later calls. They get a new loop."""
        with self._lock:
            if self._loop and self._is_suspect:
                has_answered = threading.Event()
                self._loop.call_soon_threadsafe(has_answered.set)
                if not has_answered.wait(_SECONDS_TO_ANSWER):
                    self.was_blocked = True
                    self.close()
            self._is_suspect = False
            if not self._loop:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_and_close, args=[self._loop], daemon=True).start()
            return self._loop


def _run_and_close(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


class Call(Future[Any]):
    """A call that has begun. Whoever waits for it calls `abandon` at its `deadline`."""

    def __init__(self, function: Callable[[], Any], timeout: float) -> None:
        super().__init__()
        self.deadline = time.monotonic() + timeout
        self._function = function
        self._stop: Callable[[], Any] = lambda: None

    def run(self, loop: EventLoop) -> None:
        thread = ctypes.c_ulong(threading.get_ident())
        # Python cannot kill a thread. This ends one that computes, and one that waits once it wakes.
        self._stop = lambda: ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Overdue))
        with suppress(InvalidStateError):  # it has been abandoned
            try:
                result = self._function()
                if inspect.isawaitable(result):
                    task = loop.begin(result)
                    self._stop = partial(loop.cancel, task)
                    result = task.result()
            except Exception as error:
                self.set_exception(error)
            except BaseException as error:  # such as of `sys.exit`, which must not end the run
                self.set_exception(RuntimeError(type(error).__name__))
            else:
                self.set_result(result)

    def abandon(self) -> None:
        with suppress(InvalidStateError):  # it has just ended
            self.set_exception(Overdue())
            self._stop()


class EpisodeThread:
    """Runs one episode's calls in order, and on one thread, as a database's connection may need."""

    def __init__(self, loop: EventLoop, timeout: float) -> None:
        self.timeout = timeout
        self.last_call: Call | None = None
        self._loop = loop
        self._calls: queue.SimpleQueue[Call | None] | None = None

    def begin(self, function: Callable[[], Any]) -> Call:
        if self.last_call and (not self.last_call.done() or isinstance(self.last_call.exception(), Overdue)):
            self.last_call.abandon()
            self.end()  # that thread may be stuck for good
        if not self._calls:
            self._calls = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=[self._calls], daemon=True).start()
        self.last_call = Call(function, self.timeout)
        self._calls.put(self.last_call)
        return self.last_call

    def end(self) -> None:
        if self._calls:
            self._calls.put(None)
        self._calls = None

    def _serve(self, calls: "queue.SimpleQueue[Call | None]") -> None:
        with suppress(Overdue):
            while call := calls.get():
                call.run(self._loop)
