"""A worker's calls run in order, and each caller gets its own call's outcome."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import config_for

from rlme.cluster.hosts import ChildHost
from rlme.cluster.placement import Job
from rlme.cluster.worker import Worker


@pytest.fixture
def worker():
    worker = Worker(Job("rollout", "rollout worker 1", "", config_for("model")), ChildHost, False, print)
    yield worker
    worker.stop()


def test_several_threads_each_get_their_own_result(worker):
    with ThreadPoolExecutor(8) as threads:
        roots = threads.map(lambda number: worker.call("math:isqrt", number**2).result(), range(200))
    assert list(roots) == list(range(200))


def test_an_abandoned_calls_error_does_not_reach_a_later_call(worker):
    abandoned = worker.call("math:sqrt", -1)  # as a save is by Ctrl-C
    assert worker.call("math:sqrt", 4).result() == 2
    with pytest.raises(ValueError, match="math domain"):
        abandoned.result()


def test_weights_that_fail_to_load_stop_the_calls_behind_them(worker):
    worker.call("load", "weights")  # there is no engine to take them
    with pytest.raises(AttributeError, match="load"):
        worker.call("math:sqrt", 4).result()


def test_queued_weights_are_those_of_the_moment_when_they_were_sent(worker):
    weights = np.ones(3)
    worker.call("time:sleep", 0.2)
    future = worker.call("numpy:sum", worker.host.share(weights))
    weights += 1
    assert future.result() == 3
