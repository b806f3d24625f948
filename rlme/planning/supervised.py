"""The part of a plan that only `rlme sft` has: its demonstrations, and the settings that follow from them."""

import math
from dataclasses import dataclass

from rlme.config import Config
from rlme.data.demonstrations import Demonstrations
from rlme.data.prompts import Prompts
from rlme.data.rows import Warn

SHOWN_REPLIES = 16  # held-out rows that the model answers, before and after training
_FEWEST_REPLY_TOKENS = 64


@dataclass(frozen=True)
class Supervision:
    training: Demonstrations
    held_out: Demonstrations

    @classmethod
    def of(cls, prompts: Prompts, held_out: Prompts, warn: Warn) -> "Supervision":
        return cls(Demonstrations(prompts, warn), Demonstrations(held_out, warn))

    @property
    def longest(self) -> int:
        return max(self.training.longest, self.held_out.longest)

    @property
    def longest_reply(self) -> int:
        return max(self.training.longest_reply, self.held_out.longest_reply)

    def settings(self, config: Config, epochs: float | None) -> Config:
        """Turn `epochs` into steps. Unless it is set, `rollout.max_tokens` is twice the longest reply."""
        if epochs:
            config = config.changed({"steps": math.ceil(epochs * len(self.training) / config.rollout.prompts)})
        room = self.training.prompts.tokenizer.context_length - max(
            self.training.prompts.longest, self.held_out.prompts.longest
        )
        max_tokens = config.rollout.max_tokens
        if "max_tokens" not in config.rollout.model_fields_set:
            max_tokens = max(_FEWEST_REPLY_TOKENS, 2 * self.longest_reply)
        return config.changed({"rollout.max_tokens": min(room, max_tokens)})

    def sizes(self, config: Config) -> Config:
        """The settings as the estimate of memory is to read them: one reply for each row, and few that are drawn."""
        return config.changed(
            {
                "rollout.samples": 1,
                "rollout.max_tokens": max(config.rollout.max_tokens, self.longest_reply),
                "eval.size": min(config.eval.size, SHOWN_REPLIES),
            }
        )
