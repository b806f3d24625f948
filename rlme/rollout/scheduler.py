"""Keeps many conversations going at once, so that one waits for its tool while the engine writes for the others."""

import math
import threading
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, wait
from itertools import count
from typing import Any

from rlme.core import Engine, Sampling, Turn
from rlme.rollout.conversation import Waiting
from rlme.rollout.user_code import Call

# The engine pauses a moment for a call that has just begun. Where all calls are quick, its batches then do
# not depend on timing, and a run repeats to the last bit. Where they are not, it soon stops pausing.
_LONGEST_PAUSE = 0.2  # seconds
_ALL_PAUSES = 1.0
_BETWEEN_LOOKS = 0.05  # at the calls, while the engine decodes

_numbers = count()  # so that an engine never takes a new episode for an old one


class Scheduler:
    """Runs the generators of conversation.py to their ends, on one engine. With none, they may only make calls."""

    def __init__(
        self, engine: Engine | None = None, sampling: Sampling | None = None, stop: threading.Event | None = None
    ) -> None:
        self._engine = engine
        self._sampling = sampling
        self._stop = stop or threading.Event()
        self._live: dict[int, Waiting[None]] = {}
        self._turns: dict[int, Turn] = {}  # what the live ones wait for
        self._calls: dict[int, Call] = {}
        self._pause_left = _ALL_PAUSES

    def run(self, generators: Iterable[Waiting[None]]) -> None:
        for generator in generators:
            number = next(_numbers)
            self._live[number] = generator
            self._resume(number, None)

        given: set[int] = set()  # the turns that the engine has. A new engine, after a death, has none
        while self._live and not self._stop.is_set():
            if self._turns:
                given = self._decode(given)
            else:
                wait(self._calls.values(), _BETWEEN_LOOKS, FIRST_COMPLETED)
                self._pause_for(set(self._calls))
            self._collect_calls()
        if self._engine and self._sampling:
            self._engine.advance({}, (), self._sampling, 0)  # it can forget them all

    def _decode(self, given: set[int]) -> set[int]:
        assert self._engine and self._sampling
        new_turns = {number: turn for number, turn in sorted(self._turns.items()) if number not in given}
        seconds = _BETWEEN_LOOKS if self._calls else math.inf
        progress = self._engine.advance(new_turns, list(self._live), self._sampling, seconds)
        for number, completion in sorted(progress.finished.items()):
            del self._turns[number]
            self._resume(number, completion)
        self._pause_for(set(progress.finished))
        return set(progress.unfinished)

    def _pause_for(self, numbers: set[int]) -> None:
        """Wait a moment, until these conversations are through with their calls."""
        end = time.monotonic() + min(_LONGEST_PAUSE, self._pause_left)
        while (calls := [self._calls[number] for number in numbers & self._calls.keys()]) and time.monotonic() < end:
            start = time.monotonic()
            wait(calls, end - start)
            self._pause_left -= time.monotonic() - start
            self._collect_calls()

    def _collect_calls(self) -> None:
        for number, call in sorted(self._calls.items()):
            if time.monotonic() > call.deadline:
                call.abandon()
            if call.done():
                del self._calls[number]
                self._resume(number, call)

    def _resume(self, number: int, outcome: Any) -> None:
        if self._stop.is_set():  # another thread is closing the environments
            return
        try:
            awaited = self._live[number].send(outcome)
        except StopIteration:
            del self._live[number]
            return
        if isinstance(awaited, Turn):
            self._turns[number] = awaited
        else:
            self._calls[number] = awaited
