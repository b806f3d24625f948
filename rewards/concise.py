"""RLME-Concise: a bounded bonus for short replies, around any reward."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from rlme import Context, Group, Reward, Score, UserError


@dataclass(eq=False)
class Concise(Reward):
    """The inner reward plus `weight * confidence * (1 - length / the group's longest)`.

    The confidence is the judge's P(yes) or a verifier's verdict, so a short wrong reply earns next to nothing and
    giving up does not pay. For a reward that states none, it is the reward itself, limited to between 0 and 1.
    """

    reward: Any = "judge"
    _: KW_ONLY
    weight: float = 0.5

    def start(self, context: Context) -> None:
        if not 0 <= self.weight < math.inf:
            raise UserError(f"rewards.concise.weight cannot be {self.weight}. Give 0 or more.")
        if self.reward == "concise":
            raise UserError("concise cannot wrap itself. Set rewards.concise.reward to another reward, such as judge.")
        self._inner = context.reward(self.reward)
        self.labels = self._inner.labels

    def describe(self) -> str:
        return f"a length bonus of up to {self.weight:g} around {self._inner.describe()}"

    def score(self, groups: Sequence[Group]) -> list[list[Score | None]]:
        results = []
        for group, scores in zip(groups, self._inner.score(groups), strict=True):
            longest = max(1, *(len(sample.text) for sample in group))
            pairs = zip(group, scores, strict=True)
            results.append([self._with_bonus(score, 1 - len(sample.text) / longest) for sample, score in pairs])
        return results

    def _with_bonus(self, score: Score | None, brevity: float) -> Score | None:
        if score is None or math.isnan(score.value):
            return score
        confidence = min(1.0, max(0.0, score.value if score.confidence is None else score.confidence))
        bonus = self.weight * confidence * brevity
        return Score(score.value + bonus, {**score.parts, self._inner.name: score.value, "bonus": bonus}, confidence)
