"""The contract between a run and an environment. Users meet it as `rlme.Environment`."""

from collections.abc import Mapping
from typing import Any

from rlme.core.rewards import LabelAccess


class Environment:
    """The other side of a conversation. Each episode gets an instance of its own, and any method may be async.

        class GuessTheNumber(rlme.Environment):
            def reset(self, row):
                self.secret = random.Random(self.seed).randint(1, 9)
                self.is_found = False
                return "Guess my number, from 1 to 9."

            def step(self, reply):
                self.is_found = rlme.final_answer(reply) == str(self.secret)
                return None if self.is_found else "No. Guess again."

            def reward(self):
                return float(self.is_found)

    `reward` is optional. It is called once the episode has ended, and is the reward named `env`.
    """

    labels: LabelAccess = "hidden"
    """With `hidden`, the row arrives without the columns that give the answer away."""

    seed: int = 0
    """It is set before `reset`, and is the same for all the episodes of a group."""

    def reset(self, row: Mapping[str, Any]) -> Any:
        """Begin an episode. Return the user's first turn, or None to keep the row's own prompt."""
        return None

    def step(self, reply: str) -> Any:
        """Take a reply that calls no tool. Return the user's next turn, or None to end the episode."""
        return None

    def close(self) -> Any:
        """Release what the episode took. It is called however the episode ends."""
