"""Combines weighted rewards into one number for each sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from rlme.core import Group, Problem, Score, UserError
from rlme.scoring.checked import CheckedReward
from rlme.scoring.context import RewardContext, is_on_task

_EPSILON = 1e-4  # TRL's


@dataclass(frozen=True)
class Scored:
    reward: float | None  # the weighted sum; None where a reward failed, or none applied
    parts: Mapping[str, float]
    signal: float | None  # what training compares: the same sum, after any standardising of each reward


class Scorer:
    def __init__(
        self, context: RewardContext, rewards: Sequence[tuple[Any, float]], problems: Sequence[Problem]
    ) -> None:
        self.terms = [(context.reward(reward), weight) for reward, weight in rewards]
        self.context = context
        self.names = unique_names([reward.name for reward, _ in self.terms])
        self.require_labels([(problem.source, problem.answers) for problem in problems])

    def require_labels(self, rows: Sequence[tuple[str, Sequence[str]]]) -> None:
        """Refuse rows, each a place and its answers, that lack what a reward needs."""
        unlabelled = [place for place, answers in rows if not answers]
        for reward, _ in self.terms:
            if reward.labels == "required" and unlabelled:
                raise UserError(
                    f"The reward {reward.name} needs labels, but {unlabelled[0]} has no answer "
                    f"({len(unlabelled)} of {len(rows)} rows have none). Fill in `answer`, name the column with "
                    "--set data.answer_column=NAME, or use a reward that needs none, such as judge."
                )

    @property
    def on_task(self) -> tuple[CheckedReward, float] | None:
        """That reward and its weight, where it is trained on."""
        return next(((reward, weight) for reward, weight in self.terms if is_on_task(reward)), None)

    def describe(self) -> str:
        return " + ".join(("" if weight == 1 else f"{weight:g} x ") + term.describe() for term, weight in self.terms)

    @property
    def has_failed(self) -> bool:
        return any(reward.last_failure for reward, _ in self.terms)

    @property
    def last_failure(self) -> str:
        failures = [f"{reward.name}: {reward.last_failure}" for reward, _ in self.terms if reward.last_failure]
        return failures[0] if failures else "every reward returned None"

    def score(self, groups: Sequence[Group]) -> list[list[Scored]]:
        weights = [weight for _, weight in self.terms]
        raw = [reward.score(groups) for reward, _ in self.terms]
        values = [[[score.value if score else None for score in group] for group in result] for result in raw]
        scaled = [_standardise(result, self.context.config.standardise_rewards) for result in values]
        return [
            [
                Scored(
                    weighted_sum([result[row][column] for result in values], weights),
                    parts_of([result[row][column] for result in raw], self.names),
                    weighted_sum([result[row][column] for result in scaled], weights),
                )
                for column in range(len(group))
            ]
            for row, group in enumerate(groups)
        ]


def weighted_sum(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    """Of one sample's rewards; None where one failed, or none applied."""
    terms = [weight * value for weight, value in zip(weights, values, strict=True) if value is not None]
    return sum(terms) if terms and math.isfinite(sum(terms)) else None


def parts_of(scores: Sequence[Score | None], names: Sequence[str]) -> dict[str, float]:
    """One sample's rewards and their parts, under the names that they are logged by."""
    parts: dict[str, float] = {}
    for name, score in zip(names, scores, strict=True):
        if score and math.isfinite(score.value):
            parts |= {name: score.value} | {f"{name}/{part}": value for part, value in score.parts.items()}
    return parts


def _standardise(groups: list[list[float | None]], over: str) -> list[list[float | None]]:
    """One reward's values, at mean 0 and deviation 1 over each group or over the batch."""
    if over == "none":
        return groups
    if over == "group":
        return [_standardise([group], "batch")[0] for group in groups]
    known = [value for group in groups for value in group if value is not None and math.isfinite(value)]
    mean, spread = fmean(known or [0]), stdev(known) if len(known) > 1 else 0
    return [[None if value is None else (value - mean) / (spread + _EPSILON) for value in group] for group in groups]


def unique_names(names: Sequence[str]) -> list[str]:
    return [
        name + (f"_{names[: index + 1].count(name)}" if name in names[:index] else "")
        for index, name in enumerate(names)
    ]
