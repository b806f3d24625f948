"""A control: a coin toss for each reply. What it gains, a run gains with no signal at all."""

import random
from collections.abc import Sequence

from rlme import Context, Group, Reward


class Random(Reward):
    """1 or 0 with equal chance, from the run's seed."""

    def start(self, context: Context) -> None:
        self._seed, self._batches = context.seed, 0

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        self._batches += 1
        coin = random.Random(f"{self._seed}/{self._batches}")
        return [[float(coin.getrandbits(1)) for _ in group] for group in groups]

    def state(self) -> int:
        return self._batches

    def restore(self, state: int) -> None:
        self._batches = state
