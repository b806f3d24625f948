"""Stands between the run and a reward: hides labels on the way in, and checks scores on the way out."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from rlme.core import Group, Reward, RlmeError, Score, UserError, first_line
from rlme.scoring.functions import Failure


class CheckedReward:
    def __init__(self, name: str, reward: Reward) -> None:
        self.name, self.reward = name, reward
        self.last_failure = ""

    @property
    def labels(self) -> Literal["hidden", "optional", "required"]:
        return self.reward.labels

    def describe(self) -> str:
        details = self.reward.describe()
        return f"{self.name} ({details})" if details else self.name

    def score(self, groups: Sequence[Group]) -> list[list[Score | None]]:
        """A failure comes back as a score of NaN."""
        if self.labels == "hidden":
            groups = [[sample.without_labels() for sample in group] for group in groups]
        try:
            results = self.reward.score(groups)
        except RlmeError:
            raise
        except Exception as error:
            results = [[Failure(reason=first_line(error))] * len(group) for group in groups]
        try:
            return [
                [self._check(result) for result, _ in zip(scores, group, strict=True)]
                for scores, group in zip(results, groups, strict=True)
            ]
        except (TypeError, ValueError):
            raise UserError(
                f"The reward {self.name} must return a list for each group, with a score for each of its samples."
            ) from None

    def _check(self, result: Any) -> Score | None:
        if result is None:
            return None
        score = result if isinstance(result, Score) else Score(result)
        if not hasattr(score.value, "__float__"):
            raise UserError(f"The reward {self.name} returned {score.value!r:.60}. Return a number or an rlme.Score.")
        if not math.isfinite(score.value):
            self.last_failure = score.reason if isinstance(score, Failure) else f"it returned {score.value}"
            return Failure(reason=self.last_failure)
        if odd := [name for name, part in score.parts.items() if not hasattr(part, "__float__")]:
            raise UserError(f"The reward {self.name} returned a part, {odd[0]}, that is not a number. Make it one.")
        parts = {name: float(part) for name, part in score.parts.items() if math.isfinite(part)}
        return replace(score, value=float(score.value), parts=parts)
