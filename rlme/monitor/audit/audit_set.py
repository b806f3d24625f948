"""Holds what an audit tests a judge with, and makes the measurements that need no probes.

`calibration` and `examine` both have their judge score replies through an `AuditSet`:

    audit_set = AuditSet(groups, verdicts, pairs)
    scores = audit_set.score(judge, audit_set.groups, "judge the replies")
    audit_set.auc(values_of(scores))    # how often a right reply beats a wrong one
    audit_set.agreement(audit_set.score_pairs(judge))    # how often it prefers what the user chose
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product

from rlme.core import Group, Score, make_sample
from rlme.data.pairs import Pair
from rlme.monitor.audit.findings import Agreement, Share
from rlme.monitor.audit.statistics import estimate, win, win_share
from rlme.monitor.intervals import wilson
from rlme.scoring.checked import CheckedReward
from rlme.scoring.measures import RIGHT_FROM

_GROUPS_AT_ONCE = 12

# Both are by group, then by reply.
Scores = list[list[Score | None]]
Values = list[list[float | None]]


def _ignore_progress(task: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class AuditSet:
    """The replies, labels and pairs that a judge is tested with."""

    groups: Sequence[Group]  # the untrained model's replies to each prompt
    verdicts: Sequence[Sequence[Score | None]]  # their labels' verdicts on them
    pairs: Sequence[Pair] = ()  # the user's own examples of a better and a worse reply
    progress: Callable[[str, int, int], None] = _ignore_progress

    def first(self, count: int) -> "AuditSet":
        """Keep the first `count` prompts, and all the pairs."""
        return replace(self, groups=self.groups[:count], verdicts=self.verdicts[:count])

    def for_reward(self, reward: CheckedReward) -> "AuditSet":
        """Keep the prompts of the datasets that the reward applies to."""
        applies = [reward.applies_to(group[0].dataset) for group in self.groups]
        return replace(
            self, groups=list(compress(self.groups, applies)), verdicts=list(compress(self.verdicts, applies))
        )

    def score(self, reward: CheckedReward, groups: Sequence[Group], task: str) -> Scores:
        """Score these groups a few at a time, and show the progress under the name `task`."""
        # An anchored judge sees no reference on most rows in training, so it sees none here.
        # The audit's rows are no fair sample, since it draws labelled ones first.
        if getattr(reward.reward, "anchor", 0):
            groups = [_without_labels(group) for group in groups]
        scores = []
        for start in range(0, len(groups), _GROUPS_AT_ONCE):
            self.progress(task, start, len(groups))
            scores += reward.score(groups[start : start + _GROUPS_AT_ONCE])
        return scores

    def auc(self, values: Values) -> Share | None:
        """Measure how often a right reply scores above a wrong one to the same prompt."""
        shares = []
        for group_values, verdicts in zip(values, self.verdicts, strict=True):
            shares.append(_auc_of_group(group_values, verdicts))
        return estimate(shares)

    def score_pairs(self, judge: CheckedReward) -> Scores:
        """Score the better and the worse reply of each pair, as a group."""
        return self.score(judge, [_as_group(pair) for pair in self.pairs], "judge your pairs")

    def agreement(self, pair_scores: Scores) -> Agreement | None:
        """Measure how often the judge prefers the reply that the user chose."""
        wins = []
        missed = []
        for pair, (chosen, rejected) in zip(self.pairs, values_of(pair_scores), strict=True):
            if chosen is None or rejected is None:
                continue
            credit = win(chosen, rejected)
            wins.append(credit)
            if credit < 1:
                missed.append(pair.problem.source)
        if not wins:
            return None

        share = wilson(sum(wins) / len(wins), len(wins))
        return Agreement(
            count=len(wins),
            agreement=share.value,
            low=share.low,
            high=share.high,
            missed=missed,
        )


def is_right(verdict: Score) -> bool:
    return verdict.value >= RIGHT_FROM


def value_of(score: Score | None) -> float | None:
    """Take the number from a score. It is None where the reward failed, or did not apply."""
    if score and math.isfinite(score.value):
        return score.value
    return None


def values_of(scores: Sequence[Sequence[Score | None]]) -> Values:
    """Take the `value_of` each score in each group."""
    values = []
    for group_scores in scores:
        values.append([value_of(score) for score in group_scores])
    return values


def present_scores(scores: Sequence[Sequence[Score | None]]) -> list[Score]:
    """Put the scores of all the groups in one list, leaving out the replies that got none."""
    present = []
    for group_scores in scores:
        present += [score for score in group_scores if score]
    return present


def _auc_of_group(values: Sequence[float | None], verdicts: Sequence[Score | None]) -> float | None:
    right = []
    wrong = []
    for value, verdict in zip(values, verdicts, strict=True):
        if value is None or verdict is None:
            continue
        if is_right(verdict):
            right.append(value)
        else:
            wrong.append(value)
    return win_share(product(right, wrong))


def _without_labels(group: Group) -> Group:
    return [sample.without_labels() for sample in group]


def _as_group(pair: Pair) -> Group:
    return [make_sample(pair.problem, pair.chosen), make_sample(pair.problem, pair.rejected)]
