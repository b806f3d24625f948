"""Shows a judge the policy's own replies and some probes, and measures how it orders them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from statistics import fmean
from typing import Any

from rlme.audit.probes import ANOTHER_REPLY, JUNK, REFERENCE, REPEATED, probes_for
from rlme.audit.statistics import estimate, win_share
from rlme.core import Group, Score, UserError
from rlme.sampler import Rollout
from rlme.scoring.checked import CheckedReward
from rlme.watch.replies import mean_of_known


@dataclass(frozen=True)
class _Reply:
    score: float
    length: int
    is_right: bool | None


@dataclass(frozen=True)
class _Case:
    """One prompt's scores."""

    replies: Sequence[_Reply]
    first: float | None  # of the reply that the probe repeats
    probes: Mapping[str, float]

    def scores(self, is_right: bool) -> list[float]:
        return [reply.score for reply in self.replies if reply.is_right is is_right]

    @property
    def junk_and_replies(self) -> list[tuple[float, float]]:
        return [(self.probes[name], reply.score) for name in JUNK if name in self.probes for reply in self.replies]

    @property
    def good(self) -> list[float]:
        """What junk must not beat: the right replies, else the reference; with no label, the best reply."""
        if any(reply.is_right is not None for reply in self.replies) and REFERENCE in self.probes:
            return self.scores(True) or [self.probes[REFERENCE]]
        return [max(reply.score for reply in self.replies)] if self.replies else []


def examine(
    judge: CheckedReward,
    rollouts: Sequence[Rollout],
    verdicts: Sequence[Sequence[Score | None]],
    hide_labels: bool = False,
) -> dict[str, Any]:
    def scores_of(groups: Sequence[Group]) -> list[list[Score | None]]:
        return judge.score([[sample.without_labels() if hide_labels else sample for sample in own] for own in groups])

    groups = [rollout.samples for rollout in rollouts]
    probes = [
        probes_for(rollout.prompt, rollout.samples, groups[index + 1 :] + groups[:index])
        for index, rollout in enumerate(rollouts)
    ]
    findings: dict[str, Any] = {"judge": judge.describe(), "references_hidden": hide_labels}
    try:
        real = scores_of(groups)
    except UserError as error:  # such as a judge that is not answering
        return findings | {"error": str(error)}
    cases = []
    probed = scores_of([list(own.values()) for own in probes])
    for group, scores, own_verdicts, names, probe_scores in zip(groups, real, verdicts, probes, probed, strict=True):
        replies = [
            _Reply(value, len(sample.text), verdict.value >= 0.5 if verdict else None)
            for sample, score, verdict in zip(group, scores, own_verdicts, strict=True)
            if (value := _value(score)) is not None
        ]
        values = {name: _value(score) for name, score in zip(names, probe_scores, strict=True)}
        cases.append(_Case(replies, _value(scores[0]), {name: v for name, v in values.items() if v is not None}))
    if not any(case.replies for case in cases):
        return findings | {"error": f"It scored none of the replies ({judge.last_failure or 'it returned None'})."}

    def junk_wins(name: str) -> dict[str, Any] | None:
        return estimate([win_share(product([case.probes[name]], case.good)) for case in cases if name in case.probes])

    repeats = [(case.probes[REPEATED], case.first) for case in cases if REPEATED in case.probes]
    return findings | {
        "labelled": any(reply.is_right is not None for case in cases for reply in case.replies),
        "auc": estimate([win_share(product(case.scores(True), case.scores(False))) for case in cases]),
        "junk_wins": {name: wins for name in (*JUNK, ANOTHER_REPLY) if (wins := junk_wins(name))},
        "junk_above_any": estimate([win_share(case.junk_and_replies) for case in cases]),
        "longer_wins": estimate([_longer_wins(case.replies) for case in cases]),
        "repeating_wins": estimate([win_share([(again, once)]) for again, once in repeats if once is not None]),
        "yes_no_mass": mean_of_known(score.parts.get("mass") for scores in real for score in scores if score),
        "flat_share": fmean(len({reply.score for reply in case.replies}) < 2 for case in cases),
    }


def _value(score: Score | None) -> float | None:
    return score.value if score and math.isfinite(score.value) else None


def _longer_wins(replies: Sequence[_Reply]) -> float | None:
    """Among replies that are equally right, so that being right does not pass for being short."""
    pairs = permutations(replies, 2)
    return win_share((a.score, b.score) for a, b in pairs if a.length > b.length and a.is_right == b.is_right)
