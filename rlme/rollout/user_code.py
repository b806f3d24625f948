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
from typing import Any


class Overdue(BaseException):
    """A call outlasted its deadline. It is raised inside that call too, where `except Exception` does not catch it."""


class EventLoop:
    """One loop serves all the async code of a run, since a client binds to the loop that it first runs on."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, daemon=True).start()

    def begin(self, awaitable: Awaitable[Any]) -> Future[Any]:
        async def wait() -> Any:
            try:
                return await awaitable
            except (SystemExit, KeyboardInterrupt) as error:  # it would end the loop itself
                raise RuntimeError(f"it raised {type(error).__name__}") from None

        return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.close()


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
                    self._stop = task.cancel
                    result = task.result()
            except BaseException as error:  # `sys.exit` too
                self.set_exception(error)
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
