"""Combines weighted rewards into one number for each sample, and measures accuracy beside it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlme.core import Group, Problem, UserError
from rlme.scoring import registry
from rlme.scoring.context import RewardContext


@dataclass(frozen=True)
class Scored:
    reward: float | None  # None where a reward failed, or none applied
    parts: Mapping[str, float]


class Scorer:
    def __init__(
        self, context: RewardContext, rewards: Sequence[tuple[Any, float]], problems: Sequence[Problem]
    ) -> None:
        self.terms = [(context.reward(reward), weight) for reward, weight in rewards]
        self.context = context
        context.check_all_options()
        self.names = unique_names([reward.name for reward, _ in self.terms])
        unlabelled = [problem for problem in problems if not problem.answers]
        for reward, _ in self.terms:
            if reward.labels == "required" and unlabelled:
                raise UserError(
                    f"The reward {reward.name} needs labels, but {unlabelled[0].source} has no answer "
                    f"({len(unlabelled)} of {len(problems)} rows have none). Fill in `answer`, name the column with "
                    "--set data.answer_column=NAME, or use a reward that needs none, such as judge."
                )

    def describe(self) -> str:
        return " + ".join(("" if weight == 1 else f"{weight:g} x ") + term.describe() for term, weight in self.terms)

    @property
    def last_failure(self) -> str:
        failures = [f"{reward.name}: {reward.last_failure}" for reward, _ in self.terms if reward.last_failure]
        return failures[0] if failures else "every reward returned None"

    def score(self, groups: Sequence[Group]) -> list[list[Scored]]:
        results = [reward.score(groups) for reward, _ in self.terms]
        return [
            [self._combine([result[row][column] for result in results]) for column in range(len(group))]
            for row, group in enumerate(groups)
        ]

    def _combine(self, scores: Sequence[Any]) -> Scored:
        values, parts = [], {}
        for name, (_, weight), score in zip(self.names, self.terms, scores, strict=True):
            if score is not None:
                values.append(weight * score.value)
                if math.isfinite(score.value):
                    parts |= {name: score.value} | {f"{name}/{part}": value for part, value in score.parts.items()}
        return Scored(sum(values) if values and math.isfinite(sum(values)) else None, parts)


class Accuracy:
    """The labels' verdict, for the logs only."""

    def __init__(self, context: RewardContext, problems: Sequence[Problem]) -> None:
        references = [problem.answers[0] for problem in problems if problem.answers]
        name = context.config.eval.measure
        if name == "auto":
            name = "verifiable" if 2 * sum(map(_is_maths, references)) >= len(references) else "exact_match"
        registry.find(name)
        self.measure = context.reward(name) if references else None

    def verdicts(self, groups: Sequence[Group]) -> list[list[float | None]]:
        """None for a sample with no label."""
        labelled = [group for group in groups if group[0].answers]
        results = iter(self.measure.score(labelled) if self.measure and labelled else [])
        return [
            [score.value if score and math.isfinite(score.value) else None for score in next(results)]
            if self.measure and group[0].answers
            else [None] * len(group)
            for group in groups
        ]


def unique_names(names: Sequence[str]) -> list[str]:
    return [
        name + (f"_{names[: index + 1].count(name)}" if name in names[:index] else "")
        for index, name in enumerate(names)
    ]


def _is_maths(reference: str) -> bool:
    words = re.findall(r"(?<![\\\w])[^\W\d]{3,}", reference)
    return bool(re.search(r"[\d\\]", reference)) and len(words) <= 1
