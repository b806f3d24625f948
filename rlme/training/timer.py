"""Times the phases of each step, for the `seconds` keys of metrics.jsonl."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from rlme.cluster.learner_pool import LearnerPool


class StepTimer:
    """A step's overhead is its time less its useful work. It is what Ray, weight sync and logging cost."""

    def __init__(self, learners: LearnerPool) -> None:
        self._learners = learners
        self._engines = learners.engines
        self.start_step()

    def start_step(self) -> None:
        self._step_start = time.monotonic()
        self._work_seconds = 0.0
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str, on_workers: bool) -> Iterator[None]:
        """In a phase `on_workers`, only the time inside the workers is work. In any other, all of it is."""
        start = time.monotonic()
        engines_before = self._engines.seconds
        learners_before = self._learners.seconds
        yield
        elapsed = time.monotonic() - start
        in_engines = self._engines.seconds - engines_before
        in_learners = self._learners.seconds - learners_before

        self._seconds[name] = elapsed
        self._seconds["engines"] += in_engines
        self._seconds["learners"] += in_learners
        # A step that was drawn ahead took its engines longer than the driver waited for it.
        self._work_seconds += min(elapsed, in_engines + in_learners) if on_workers else elapsed

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time in here, such as an evaluation's, belongs to no step."""
        start = time.monotonic()
        yield
        self._step_start += time.monotonic() - start

    def end_step(self) -> dict[str, float]:
        """Return the step's times, and start timing the next."""
        total = time.monotonic() - self._step_start
        metrics = {"seconds": total, "seconds/overhead": total - self._work_seconds}
        for name, seconds in self._seconds.items():
            metrics[f"seconds/{name}"] = seconds
        self.start_step()
        return metrics
