"""Stands between the run and one reward: hides labels on the way in, and checks scores on the way out."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

from rlme.core import BaseReward, Context, Group, RlmeError, Sample, Score, UserError, first_line
from rlme.core.names import ON_TASK
from rlme.core.rewards import LabelAccess
from rlme.scoring import registry
from rlme.scoring.calling import USER_ERRORS, Caller
from rlme.scoring.functions import Failure

_LARGEST_VALUE = 1e30  # float32, in which training computes, ends at about 3e38

Scores = list[list[Score | None]]  # by group, then by sample


class CheckedReward:
    """A started reward, as the rest of rlme uses it."""

    def __init__(self, name: str, reward: BaseReward, timeout: float, only_on: Sequence[str] = ()) -> None:
        self.name = name
        self.only_on = only_on  # the names of the datasets that it applies to; with none, it applies to all
        self.reward = reward
        # rlme's own rewards wait only for models and functions, which have their own deadlines.
        is_users_class = not type(reward).__module__.startswith("rlme.")
        self._caller = Caller(name, timeout if is_users_class else math.inf)
        self.last_failure = ""  # why it last failed on a sample, if it ever has
        # The same reward, started for another purpose: in RLVR the verifier is both the trained
        # reward and the measure of accuracy. What one has just scored, the other need not score again.
        self.twin: CheckedReward | None = None
        self._last_groups: Sequence[Group] = []
        self._last_scores: Scores = []

    @property
    def labels(self) -> LabelAccess:
        return self.reward.labels

    @property
    def compares_replies(self) -> bool:
        return self.reward.compares_replies

    @property
    def panel_judge(self) -> Any:
        """The reward itself if it is a `PanelJudge` (rewards/panel.py), which rlme may not import. Otherwise None."""
        is_one = all(hasattr(self.reward, name) for name in ("judge_options", "panel", "queries", "variants"))
        return self.reward if is_one else None

    @property
    def is_on_task(self) -> bool:
        return registry.name_of(self.reward) == ON_TASK

    def applies_to(self, dataset: str) -> bool:
        """Rows that are not from a mix have no dataset's name, and every reward applies to them."""
        return not (self.only_on and dataset) or dataset in self.only_on

    def start(self, context: Context) -> None:
        self._call_hook(self.reward.start, context)

    def close(self) -> None:
        with closing(self._caller):
            self._call_hook(self.reward.close)

    def _call_hook(self, hook: Callable[..., Any], *arguments: Any) -> None:
        try:
            self._caller.call(hook, *arguments)
        except SystemExit:
            raise UserError(f"The reward {self.name} called sys.exit in `{hook.__name__}`. Remove that call.") from None

    def describe(self) -> str:
        details = self.reward.describe()
        description = f"{self.name} ({details})" if details else self.name
        return f"{description} on {' and '.join(self.only_on)}" if self.only_on else description

    def score(self, groups: Sequence[Group]) -> Scores:
        """A score for each sample. Where the reward failed, that is a `Failure`, whose value is NaN."""
        if all(map(self._is_scored, chain.from_iterable(groups))):
            return self._score(groups)
        scored_groups = list(filter(None, (list(filter(self._is_scored, group)) for group in groups)))
        scores = chain.from_iterable(self._score(scored_groups) if scored_groups else [])
        return [[next(scores) if self._is_scored(one) else self._unscored(one) for one in group] for group in groups]

    def _is_scored(self, sample: Sample) -> bool:
        return self.applies_to(sample.dataset) and not _crash_in(sample)

    def _unscored(self, sample: Sample) -> Score | None:
        return Failure(reason=crash) if (crash := _crash_in(sample)) else None

    def _score(self, groups: Sequence[Group]) -> Scores:
        if self.twin and _are_same_samples(groups, self.twin._last_groups):
            return self._check_all(self.twin._last_scores, groups)
        scores = self._check_all(self._call_reward(groups), groups)
        self._last_groups = groups
        self._last_scores = [list(group) for group in scores]  # a reward that wraps this one may change its own
        return scores

    def _call_reward(self, groups: Sequence[Group]) -> Any:
        if self.labels == "hidden":
            groups = [_without_labels(group) for group in groups]
        try:
            return self._caller.call(self.reward.score, groups)
        except RlmeError:
            raise
        except USER_ERRORS as error:  # a bug in a reward costs these samples, and not at once the run
            failure = Failure(reason=first_line(error))
            return [[failure] * len(group) for group in groups]

    def _check_all(self, results: Any, groups: Sequence[Group]) -> Scores:
        scores = []
        try:
            # The strict zips raise if the results have another shape than the groups.
            for group_results, group in zip(results, groups, strict=True):
                scores.append([self._check(result) for result, _ in zip(group_results, group, strict=True)])
        except (TypeError, ValueError):
            raise UserError(
                f"The reward {self.name} must return a list for each group, with a score for each of its samples."
            ) from None
        return scores

    def _check(self, result: Any) -> Score | None:
        """Turn whatever the reward returned for one sample into a `Score` of plain floats."""
        if result is None:
            return None
        score = result if isinstance(result, Score) else Score(result)
        value = _as_float(score.value)
        if value is None:
            raise UserError(f"The reward {self.name} returned {score.value!r:.60}. Return a number or an rlme.Score.")
        if not abs(value) <= _LARGEST_VALUE:  # true of NaN too
            self.last_failure = score.reason or _why_unusable(value)
            return Failure(reason=self.last_failure)

        parts = {}
        for name, part in score.parts.items():
            part_value = _as_float(part)
            if part_value is None:
                raise UserError(f"The reward {self.name} returned a part, {name}, that is not a number. Make it one.")
            if abs(part_value) <= _LARGEST_VALUE:
                parts[name] = part_value

        confidence = _as_float(score.confidence)
        if score.confidence is not None and (confidence is None or abs(confidence) > _LARGEST_VALUE):
            raise UserError(f"The reward {self.name} returned a confidence that is no number from 0 to 1. Make it one.")
        return replace(score, value=value, parts=parts, confidence=confidence)


def _as_float(value: Any) -> float | None:
    """None for what is no single number. numpy's and torch's scalars are numbers, and "1" is not."""
    if not hasattr(value, "__float__"):
        return None
    try:
        return float(value)
    except OverflowError:
        return sys.float_info.max
    except (RuntimeError, TypeError, ValueError):  # such as an array
        return None


def _why_unusable(value: float) -> str:
    if math.isfinite(value):
        return f"it returned a number beyond {_LARGEST_VALUE:g}, which is too large to train on"
    return f"it returned {value}"


def _crash_in(sample: Sample) -> str:
    return sample._interaction.failure if sample._interaction else ""


def _without_labels(group: Group) -> Group:
    return [sample.without_labels() for sample in group]


def _are_same_samples(first: Sequence[Group], second: Sequence[Group]) -> bool:
    """Whether both hold the very same objects, grouped alike."""
    if list(map(len, first)) != list(map(len, second)):
        return False
    return all(one is other for one, other in zip(chain(*first), chain(*second), strict=True))
