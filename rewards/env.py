"""The reward that an environment gives itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlme import Group, Reward


@dataclass(eq=False)
class Env(Reward):
    """Gives each episode what its environment's `reward` returned, or `get_reward` in a class for TRL."""

    def describe(self) -> str:
        return "the environment's own"

    def score(self, groups: Sequence[Group]) -> list[list[Any]]:
        return [[sample.env_reward for sample in group] for group in groups]
