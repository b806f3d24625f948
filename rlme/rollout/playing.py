"""Plays a batch of conversations: starts their environments, shares them among the engines, and closes them all."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy

from rlme.cluster.engine_pool import EnginePool
from rlme.cluster.worker import WorkerFuture, wait_together
from rlme.core import Engine, Episode, Sampling
from rlme.rollout.conversation import Conversation, Waiting
from rlme.rollout.scheduler import Scheduler
from rlme.rollout.world import World

_SECONDS_TO_FINISH_A_CALL = 1  # after an interrupt, before its environment is closed all the same
_SECONDS_TO_RESET = 1  # a slower one joins the others later

MakeConversations = Callable[[], list[Conversation]]


def play(make: MakeConversations, world: World, engine: Engine, sampling: Sampling, max_length: int) -> list[Episode]:
    def play_and_close(conversation: Conversation) -> Waiting[None]:
        yield from conversation.play(max_length)
        yield from conversation.close()

    with (
        started(make, world) as conversations,
        engine.apart() if isinstance(engine, EnginePool) else nullcontext([engine]) as engines,
    ):
        stop = threading.Event()
        futures = []
        for index, one_engine in enumerate(engines):
            share = [conversation for conversation in conversations if conversation.group % len(engines) == index]
            scheduler = Scheduler(one_engine, sampling, stop)
            futures.append(WorkerFuture(partial(scheduler.run, map(play_and_close, share))))
        try:
            wait_together(futures)
        finally:
            stop.set()
    if world.loop.was_blocked:
        world.warn("An async tool blocked all the others. Use `await` in it, or make it a plain `def`.", topic="loop")
    return [conversation.episode for conversation in conversations]


@contextmanager
def started(make: MakeConversations, world: World) -> Iterator[list[Conversation]]:
    """Conversations whose environments are being reset. All are closed when the block ends, however it does.

    They are reset side by side, unless they draw from the global random numbers, as those for TRL often
    do. Those can be seeded for only one at a time.
    """
    if not world.draws_global_random:
        with _closing(make()) as conversations:
            state_before = _global_random_state()
            for conversation in conversations:
                conversation.begin_reset()
            wait([one.reset_call for one in conversations if one.reset_call], _SECONDS_TO_RESET)
            world.draws_global_random = _global_random_state() != state_before
            if not world.draws_global_random:
                yield conversations
                return

    with _closing(make()) as conversations, _global_random_restored():
        for conversation in conversations:
            random.seed(conversation.start_seed)
            numpy.random.seed(conversation.start_seed)
            conversation.begin_reset()
            Scheduler().run([conversation.finish_reset()])
        yield conversations


@contextmanager
def tried(make: Callable[[], Conversation], world: World) -> Iterator[Conversation]:
    """One conversation whose environment has been reset, however long that took."""
    state_before = _global_random_state()
    with started(lambda: [make()], world) as (conversation,):
        Scheduler().run([conversation.finish_reset()])
        world.draws_global_random |= _global_random_state() != state_before
        yield conversation


@contextmanager
def _closing(conversations: list[Conversation]) -> Iterator[list[Conversation]]:
    try:
        yield conversations
    finally:
        calls = [conversation.thread.last_call for conversation in conversations]
        wait([call for call in calls if call], _SECONDS_TO_FINISH_A_CALL)
        Scheduler().run(conversation.close() for conversation in conversations)


def _global_random_state() -> Sequence[Any]:
    return [random.getstate(), *(numpy.asarray(part).tobytes() for part in numpy.random.get_state())]


@contextmanager
def _global_random_restored() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
