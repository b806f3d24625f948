"""DAPO's overlong shaping."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlme import Context, Group, Reward, UserError


@dataclass(eq=False, kw_only=True)
class Overlong(Reward):
    """0 until `buffer` tokens before the cap, then falling linearly to -1. The default buffer is a fifth of the cap."""

    buffer: int | None = None

    def start(self, context: Context) -> None:
        self._cap, self._warn = context.max_tokens, context.warn
        self._buffer = max(1, self._cap // 5) if self.buffer is None else self.buffer
        if not 1 <= self._buffer <= self._cap:
            raise UserError(f"rewards.overlong.buffer cannot be {self.buffer}. Give 1 to {self._cap}, the token cap.")

    def describe(self) -> str:
        return f"0 up to {self._cap - self._buffer} tokens, -1 at {self._cap}"

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        if not any(sample.tokens for group in groups for sample in group):
            self._warn("overlong counts tokens, and these replies have none. Pass the --model that wrote them.")
        return [[self._penalty(len(sample.tokens)) for sample in group] for group in groups]

    def _penalty(self, length: int) -> float:
        return max(-1.0, min(0.0, (self._cap - self._buffer - length) / self._buffer))
