"""Combines a run's rewards into one number for each sample: their weighted sum."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean, stdev
from typing import Any, NamedTuple

from rlme.core import EpisodeScore, Group, Problem, Score, UserError
from rlme.core.names import unique_names
from rlme.scoring.checked import CheckedReward
from rlme.scoring.context import RewardContext

_EPSILON = 1e-4  # as in TRL

Values = list[list[float | None]]  # one reward's, by group and then by sample


class Term(NamedTuple):
    """One term of the weighted sum."""

    reward: CheckedReward
    weight: float


class WeightedRewards:
    """The rewards that a run trains on. Making this starts them."""

    def __init__(
        self, context: RewardContext, rewards: Sequence[tuple[Any, float]], problems: Sequence[Problem]
    ) -> None:
        """Each of `rewards` is a name, a function or a `Reward`, with its weight."""
        self.context = context
        self.terms = [Term(context.reward(reward), weight) for reward, weight in rewards]
        self.weights = [term.weight for term in self.terms]
        self.names = unique_names(term.reward.name for term in self.terms)
        for reward, _ in self.terms:
            rows = [(problem.source, problem.answers) for problem in problems if reward.applies_to(problem.dataset)]
            _require_labels(reward, rows)
        for dataset in dict.fromkeys(problem.dataset for problem in problems):
            goals = [reward for reward, _ in self.terms if not reward.is_on_task]
            if goals and not any(reward.applies_to(dataset) for reward in goals):
                raise UserError(
                    f"No reward applies to the dataset {dataset}. Add it to a reward's only_on, or drop it."
                )

    def score(self, groups: Sequence[Group], scale_of: Sequence[EpisodeScore] = ()) -> list[list[EpisodeScore]]:
        """Run every reward on all the groups, and add up what each sample earned.

        To standardise over a batch that these groups only join, pass that batch's scores as `scale_of`.
        """
        # Each of these three is indexed by reward, then by group, then by sample.
        scores = [term.reward.score(groups) for term in self.terms]
        values = [_values_of(reward_scores) for reward_scores in scores]
        scope = self.context.config.standardise_rewards
        standardised = []
        for name, reward_values in zip(self.names, values, strict=True):
            batch_values = [score.parts.get(name) for score in scale_of]
            standardised.append(_standardise(reward_values, scope, batch_values))

        combined: list[list[EpisodeScore]] = []
        for group_index, group in enumerate(groups):
            combined.append([])
            for sample_index in range(len(group)):
                at = (group_index, sample_index)
                score = EpisodeScore(
                    reward=weighted_sum(_of_each_reward(values, *at), self.weights),
                    training_reward=weighted_sum(_of_each_reward(standardised, *at), self.weights),
                    parts=named_parts(_of_each_reward(scores, *at), self.names),
                )
                combined[group_index].append(score)
        return combined

    def require_labels(self, rows: Sequence[tuple[str, Sequence[str]]]) -> None:
        """Refuse rows with no answer if a reward needs one. A row here is its source and its answers."""
        for reward, _ in self.terms:
            _require_labels(reward, rows)

    def describe(self) -> str:
        descriptions = []
        for reward, weight in self.terms:
            factor = "" if weight == 1 else f"{weight:g} x "
            descriptions.append(factor + reward.describe())
        return " + ".join(descriptions)

    @property
    def on_task(self) -> Term | None:
        """The reward `on_task` with its weight, if it is trained on."""
        for term in self.terms:
            if term.reward.is_on_task:
                return term
        return None

    @property
    def has_failed(self) -> bool:
        return any(term.reward.last_failure for term in self.terms)

    @property
    def last_failure(self) -> str:
        """Why some samples got no reward, for a message."""
        for reward, _ in self.terms:
            if reward.last_failure:
                return f"{reward.name}: {reward.last_failure}"
        return "every reward returned None"


def _require_labels(reward: CheckedReward, rows: Sequence[tuple[str, Sequence[str]]]) -> None:
    unlabelled = [source for source, answers in rows if not answers]
    if reward.labels == "required" and unlabelled:
        raise UserError(
            f"The reward {reward.name} needs labels, but {unlabelled[0]} has no answer "
            f"({len(unlabelled)} of {len(rows)} rows have none). Fill in `answer`, name the column "
            "with --set data.answer_column=NAME, or use a reward that needs none, such as judge. In a mix, "
            f"rewards.{reward.name}.only_on names the datasets that it is for."
        )


def weighted_sum(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    """One sample's total. It is None if a reward failed (NaN), or if no reward applied (all None)."""
    terms = [weight * value for weight, value in zip(weights, values, strict=True) if value is not None]
    total = sum(terms)
    return total if terms and math.isfinite(total) else None


def named_parts(scores: Sequence[Score | None], names: Sequence[str]) -> dict[str, float]:
    """One sample's scores and their parts, under the names in the logs: `judge`, `judge/p_yes`."""
    parts = {}
    for name, score in zip(names, scores, strict=True):
        if score is None or not math.isfinite(score.value):
            continue
        parts[name] = score.value
        for part, value in score.parts.items():
            parts[f"{name}/{part}"] = value
    return parts


def _of_each_reward(by_reward: Sequence[Sequence[Sequence[Any]]], group_index: int, sample_index: int) -> list[Any]:
    return [by_group[group_index][sample_index] for by_group in by_reward]


def _values_of(scores: Sequence[Sequence[Score | None]]) -> Values:
    values = []
    for group in scores:
        values.append([score.value if score else None for score in group])
    return values


def _standardise(values: Values, scope: str, batch_values: Sequence[float | None]) -> Values:
    """Bring one reward's values to mean 0 and deviation 1, within each group or over the batch."""
    if scope == "none":
        return values
    if scope == "batch":
        mean, deviation = _mean_and_deviation(batch_values)
        if not deviation:  # there is no earlier batch, or this reward did not vary in it
            mean, deviation = _mean_and_deviation(chain(batch_values, *values))
        return [_rescale(group, mean, deviation) for group in values]
    return [_rescale(group, *_mean_and_deviation(group)) for group in values]


def _mean_and_deviation(values: Iterable[float | None]) -> tuple[float, float]:
    known = [value for value in values if value is not None and math.isfinite(value)]
    mean = fmean(known) if known else 0.0
    deviation = stdev(known) if len(known) > 1 else 0.0
    return mean, deviation


def _rescale(values: Sequence[float | None], mean: float, deviation: float) -> list[float | None]:
    return [None if value is None else (value - mean) / (deviation + _EPSILON) for value in values]
