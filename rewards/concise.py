"""RLME-Concise: a bounded bonus for short replies around any reward, or the paper's question about length."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from rlme import Context, Group, Reward, Score, UserError

from .judge import Judge
from .judge_prompt import Question


@dataclass(eq=False)
class Concise(Reward):
    """The inner reward plus `weight * confidence**2 * (shortest / length - shortest / longest)`, within each group.

    The confidence is the judge's P(yes) or a verifier's verdict, so a short wrong reply earns next to nothing and
    giving up does not pay. For a reward that states none, it is the reward itself, limited to between 0 and 1.
    With `ask` there is no bonus: the judge is told the length, and asked whether it lies `between` two bounds.
    """

    reward: Any = "judge"
    _: KW_ONLY
    weight: float = 0.5
    ask: bool = False
    between: tuple[int, int] = (200, 500)

    def start(self, context: Context) -> None:
        if not 0 <= self.weight < math.inf:
            raise UserError(f"rewards.concise.weight cannot be {self.weight}. Give 0 or more.")
        if self.reward == "concise":
            raise UserError("concise cannot wrap itself. Set rewards.concise.reward to another reward, such as judge.")
        self._inner = context.reward(self._judge_of_length() if self.ask else self.reward)
        self.labels = self._inner.labels

    def describe(self) -> str:
        inner = self._inner.describe()
        return inner if self.ask else f"a length bonus of up to {self.weight:g} around {inner}"

    def score(self, groups: Sequence[Group]) -> list[list[Score | None]]:
        if self.ask:
            return self._inner.score(groups)
        results = []
        for group, scores in zip(groups, self._inner.score(groups), strict=True):
            # Ratios, since beside one long ramble a bare answer and a whole sentence differ by next to nothing.
            lengths = [len(sample.text) + 1 for sample in group]
            brevities = [min(lengths) / length - min(lengths) / max(lengths) for length in lengths]
            results.append([self._with_bonus(*pair) for pair in zip(scores, brevities, strict=True)])
        return results

    def _judge_of_length(self) -> Judge:
        judge = Judge() if self.reward == "judge" else self.reward
        if not isinstance(judge, Judge):
            raise UserError("rewards.concise.ask needs a judge to ask. Drop it, or set rewards.concise.reward=judge.")
        shortest, longest = self.between
        if not 0 <= shortest <= longest:
            raise UserError(f"rewards.concise.between cannot be {list(self.between)}. Give [shortest, longest].")
        question = Question(
            f"Is the response between {shortest} and {longest} characters long?",
            weight=self.weight,
            facts="The response is {{ length }} characters long.",
        )
        return replace(judge, extra_questions=[*judge.extra_questions, question])

    def _with_bonus(self, score: Score | None, brevity: float) -> Score | None:
        if score is None or math.isnan(score.value):
            return score
        confidence = min(1.0, max(0.0, score.value if score.confidence is None else score.confidence))
        bonus = self.weight * confidence**2 * brevity
        return Score(score.value + bonus, {**score.parts, self._inner.name: score.value, "bonus": bonus}, confidence)
