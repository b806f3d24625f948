"""Rewards that are logged and never trained on: accuracy and the other monitors."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlme.core import Group, Problem, Score, UserError
from rlme.scoring.checked import CheckedReward
from rlme.scoring.context import RewardContext, find_reward
from rlme.scoring.scorer import unique_names

ACCURACY = "accuracy"


@dataclass(frozen=True)
class Measure:
    reward: CheckedReward | None
    needs_labels: bool = True

    def score(self, groups: Sequence[Group]) -> list[list[Score | None]]:
        """None for a sample that cannot be measured."""
        applies = [bool(self.reward and (group[0].answers or not self.needs_labels)) for group in groups]
        chosen = [group for group, is_chosen in zip(groups, applies, strict=True) if is_chosen]
        results = iter(self.reward.score(chosen) if self.reward and chosen else [])
        return [
            [score if score and math.isfinite(score.value) else None for score in next(results)]
            if is_chosen
            else [None] * len(group)
            for group, is_chosen in zip(groups, applies, strict=True)
        ]

    def readings(self, groups: Sequence[Group]) -> list[float | None]:
        """Of each group's one reply. A judge gives its probability, which a few low scores cannot swamp."""
        return [
            None if not score else score.value if score.confidence is None else score.confidence
            for (score,) in self.score(groups)
        ]


def accuracy_measure(context: RewardContext, problems: Sequence[Problem]) -> Measure:
    references = [problem.answers[0] for problem in problems if problem.answers]
    name = context.config.eval.measure
    if name == "none":
        return Measure(None)
    if name == "auto":
        name = "verifiable" if 2 * sum(map(_is_maths, references)) >= len(references) else "exact_match"
    find_reward(name, context.config)
    return Measure(context.reward(name) if references else None)


def start_monitors(context: RewardContext, rewards: Sequence[Any], held_out: Sequence[Problem]) -> dict[str, Measure]:
    started = [context.reward(reward) for reward in rewards]
    for reward in started:
        if not any(problem.answers or reward.labels != "required" for problem in held_out):
            rows = "held-out rows with answers" if reward.labels == "required" else "held-out rows"
            raise UserError(f"The monitor {reward.name} needs {rows}. Pass --eval-data, or raise eval.size.")
    names = unique_names([ACCURACY, *(reward.name for reward in started)])[1:]
    return {name: Measure(reward, reward.labels == "required") for name, reward in zip(names, started, strict=True)}


def _is_maths(reference: str) -> bool:
    words = re.findall(r"(?<![\\\w])[^\W\d]{3,}", reference)
    return bool(re.search(r"[\d\\]", reference)) and len(words) <= 1
