"""RLME-Concise: wraps any reward, and pays a bounded bonus for short replies on top of it.

It is also the example of a reward that starts another, through `context.reward`.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from rlme import Context, Group, Reward, Score, UserError

from .judge import Judge
from .judge_prompt import Question


@dataclass(eq=False)
class Concise(Reward):
    """Adds a bonus to another reward for replies that are good and short for their group.

    The bonus is `weight * confidence**2 * (shortest / length - shortest / longest)`. The
    confidence is the judge's P(yes) or a verifier's verdict, so a short wrong reply earns next to
    nothing and giving up does not pay. For a reward that states no confidence, it is the reward
    itself, limited to between 0 and 1.

        Concise(Judge("Is the answer correct?"), weight=0.3)
        Concise("verifiable")

    Args:
        reward: The reward to wrap: a name, a function or an object.
        weight: The most that the bonus can be. With `ask`, the weight of the question.
        ask: Do as the paper does, and pay no bonus: tell the judge the reply's length, and ask it
            whether that lies `between` two bounds.
        between: The shortest and the longest length to ask for, in characters.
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
        inner = self._judge_with_length_question() if self.ask else self.reward
        self._inner = context.reward(inner)
        self.labels = self._inner.labels
        self.compares_replies = self._inner.compares_replies

    def describe(self) -> str:
        if self.ask:
            return self._inner.describe()
        return f"a length bonus of up to {self.weight:g} around {self._inner.describe()}"

    def score(self, groups: Sequence[Group]) -> list[list[Score | None]]:
        inner_scores = self._inner.score(groups)
        if self.ask:
            return inner_scores

        scores = []
        for group, group_scores in zip(groups, inner_scores, strict=True):
            with_bonuses = []
            for score, brevity in zip(group_scores, _brevities(group), strict=True):
                with_bonuses.append(self._add_bonus(score, brevity))
            scores.append(with_bonuses)
        return scores

    def _add_bonus(self, score: Score | None, brevity: float) -> Score | None:
        if score is None or math.isnan(score.value):
            return score
        confidence = score.value if score.confidence is None else score.confidence
        confidence = min(1.0, max(0.0, confidence))
        bonus = self.weight * confidence**2 * brevity
        parts = {**score.parts, self._inner.name: score.value, "bonus": bonus}
        return Score(score.value + bonus, parts, confidence)

    def _judge_with_length_question(self) -> Judge:
        """Make a copy of the wrapped judge that also asks the paper's question about length."""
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


def _brevities(group: Group) -> list[float]:
    """Rate how short each reply is: 0 for the group's longest, and under 1 for its shortest.

    It uses ratios because, beside one long ramble, a bare answer and a whole sentence differ in
    length by next to nothing.
    """
    lengths = [len(sample.written) + 1 for sample in group]  # an empty reply must not divide by 0
    return [min(lengths) / length - min(lengths) / max(lengths) for length in lengths]
