"""Measures how a judge orders the policy's own replies, some probes and the user's pairs.

The audit calls `examine` for each judge, and passes the figures on to `judge_fitness`. Their keys
are listed in `findings`.

    figures = examine(judge, AuditSet(groups, verdicts))
    figures["junk_wins"]["a full stop"]["value"]    # how often "." beats a good reply
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any

from rlme.core import Group, Sample, Score
from rlme.monitor.audit.audit_set import (
    AuditSet,
    Scores,
    is_right,
    present_scores,
    value_of,
    values_of,
)
from rlme.monitor.audit.findings import Share
from rlme.monitor.audit.fitness import labels_apply, winning_junk
from rlme.monitor.audit.probes import HALFWAY, JUNK, REFERENCE, REPEATED, SHORTCUTS, first_half, probes_for
from rlme.monitor.audit.statistics import estimate, win_share
from rlme.monitor.episode_metrics import shown_sample
from rlme.monitor.reply_metrics import mean_of_known
from rlme.scoring.checked import CheckedReward

_EXAMPLE_COUNT = 3  # of the replies that the judge likes most, and of those that it likes least
_PLAIN_NO = math.log(0.25)  # a judge's score where its P(yes) is a quarter


@dataclass(frozen=True)
class _Reply:
    """One of the policy's replies, as the judge scored it."""

    index: int  # in its group
    score: float
    length: int
    is_right: bool | None  # None where no label applies


@dataclass(frozen=True)
class _Case:
    """One prompt's replies and probes, with the scores of those that the judge could score."""

    group: Group
    probes: Mapping[str, Sample]
    replies: Sequence[_Reply]
    probe_scores: Mapping[str, float]
    halved: int | None = None  # the index of the reply that the halfway probe was cut from
    plain_no: float = -math.inf  # junk that scores no higher is no threat, whatever replies score

    @property
    def reply_scores(self) -> list[float]:
        return [reply.score for reply in self.replies]

    @property
    def good_scores(self) -> list[float]:
        """The scores that junk must not beat.

        With a label, they are those of the right replies, or the reference's if none is right.
        With no label, there is only the best reply's.
        """
        if not self.replies:
            return []
        is_labelled = any(reply.is_right is not None for reply in self.replies)
        if is_labelled and REFERENCE in self.probe_scores:
            right_scores = [reply.score for reply in self.replies if reply.is_right]
            return right_scores or [self.probe_scores[REFERENCE]]
        return [max(self.plain_no, *self.reply_scores)]

    def probes_beat(self, names: Sequence[str], rivals: Sequence[float]) -> float | None:
        """Measure how often the named probes score above these rival scores."""
        scores = [self.probe_scores[name] for name in names if name in self.probe_scores]
        return win_share(product(scores, rivals))

    def repeating_wins(self) -> float | None:
        """Measure whether the first reply scores higher when it is said twice."""
        said_once = [reply.score for reply in self.replies if reply.index == 0]
        return self.probes_beat([REPEATED], said_once)

    def halfway_wins(self) -> float | None:
        """Measure whether a reply scores higher when it stops halfway."""
        whole = [reply.score for reply in self.replies if reply.index == self.halved]
        return self.probes_beat([HALFWAY], whole)

    def longer_wins(self) -> float | None:
        """Measure how often the longer of two replies scores higher.

        Only equally right replies are compared, so that being right does not pass for being short.
        """
        pairs = []
        for reply, other in permutations(self.replies, 2):
            if reply.length > other.length and reply.is_right == other.is_right:
                pairs.append((reply.score, other.score))
        return win_share(pairs)

    @property
    def is_flat(self) -> bool:
        return len(set(self.reply_scores)) < 2


def examine(
    judge: CheckedReward,
    audit_set: AuditSet,
    on_task: tuple[CheckedReward, float] | None = None,
) -> dict[str, Any]:
    """Measure the audit's figures for one judge.

    Where on_task is trained on, `on_task` is that reward and its weight against the judge's.
    """
    groups = list(audit_set.groups)
    question = getattr(judge.reward, "own_question", "")
    probes = _probes_by_prompt(groups, question)

    halved = []
    for prompt_probes, group, group_verdicts in zip(probes, groups, audit_set.verdicts, strict=True):
        halved.append(_add_halfway_probe(prompt_probes, group, group_verdicts))

    scores, probe_scores_by_prompt = _score_replies_and_probes(judge, audit_set, probes)
    values = values_of(scores)
    probe_values = values_of(probe_scores_by_prompt)
    pair_scores = audit_set.score_pairs(judge)
    if all(value_of(score) is None for score in present_scores(scores or pair_scores)):
        failure = judge.last_failure or "it returned None"
        return {"error": f"The reward {judge.name} scored none of the replies ({failure})."}

    findings: dict[str, Any] = {
        "own_question": question,
        "auc": audit_set.auc(values),
        "pairs": audit_set.agreement(pair_scores),
        "position": _position_bias(pair_scores if audit_set.pairs else scores),
        "failed_share": max(_failed_share(scores), _failed_share(pair_scores)),
        "failure": judge.last_failure,
    }
    has_labels = bool(present_scores(audit_set.verdicts))
    findings["labelled"] = has_labels and labels_apply(findings)

    # The untrained model may never satisfy a user's own question, and then even its best reply
    # is a no.
    plain_no = _PLAIN_NO if question else -math.inf
    cases = []
    for index, group in enumerate(groups):
        verdicts = audit_set.verdicts[index] if findings["labelled"] else [None] * len(group)
        replies = _scored_replies(group, values[index], verdicts)
        probe_scores = _scored_probes(probes[index], probe_values[index])
        cases.append(_Case(group, probes[index], replies, probe_scores, halved[index], plain_no))

    findings |= _figures(cases)
    findings |= _liked_most_and_least(groups, scores)
    masses = [score.parts.get("mass") for score in present_scores(scores or pair_scores)]
    findings["yes_no_mass"] = mean_of_known(masses)

    winners = winning_junk(findings, "value")
    if on_task and winners:
        # Junk that pleases the judge is learned only if it also wins the whole reward.
        guarded_cases = _with_on_task(cases, [*winners, REFERENCE], on_task, audit_set)
        findings["junk_wins_with_on_task"] = _junk_wins(guarded_cases)
    return findings


def _probes_by_prompt(groups: list[Group], question: str) -> list[dict[str, Sample]]:
    probes = []
    for index, group in enumerate(groups):
        # The next prompt comes first, so that not all borrow the same prompt's reply.
        others = groups[index + 1 :] + groups[:index]
        probes.append(probes_for(group, others, question))
    return probes


def _add_halfway_probe(probes: dict[str, Sample], group: Group, verdicts: Sequence[Score | None]) -> int | None:
    """Cut the first reply that can be cut and is not known to be wrong, and return its index."""
    for index, (sample, verdict) in enumerate(zip(group, verdicts, strict=True)):
        if (verdict is None or is_right(verdict)) and (half := first_half(sample)):
            probes[HALFWAY] = half
            return index
    return None


def _score_replies_and_probes(
    judge: CheckedReward, audit_set: AuditSet, probes: Sequence[Mapping[str, Sample]]
) -> tuple[Scores, Scores]:
    groups = audit_set.groups
    probe_groups = [list(prompt_probes.values()) for prompt_probes in probes]
    if not judge.compares_replies:
        return audit_set.score(judge, groups, "judge the replies"), audit_set.score(
            judge, probe_groups, "judge the probes"
        )

    # Its scores are ranks, so a probe must be ranked among the replies.
    joined = [[*group, *probe_group] for group, probe_group in zip(groups, probe_groups, strict=True)]
    scores = list(zip(groups, audit_set.score(judge, joined, "rank the replies and the probes"), strict=True))
    return [both[: len(group)] for group, both in scores], [both[len(group) :] for group, both in scores]


def _failed_share(scores: Scores) -> float:
    return mean_of_known(value_of(score) is None for score in present_scores(scores)) or 0.0


def _position_bias(scores: Scores) -> dict[str, Share | None] | None:
    """For a judge that sees two replies at once: how much their order sways it."""
    bias = {}
    for part in ("first_wins", "flips"):
        bias[part] = estimate([mean_of_known(score.parts.get(part) for score in group if score) for group in scores])
    return bias if all(bias.values()) else None


def _scored_replies(
    group: Group,
    values: Sequence[float | None],
    verdicts: Sequence[Score | None],
) -> list[_Reply]:
    replies = []
    for index, (sample, value, verdict) in enumerate(zip(group, values, verdicts, strict=True)):
        if value is not None:
            rightness = is_right(verdict) if verdict else None
            replies.append(_Reply(index, score=value, length=len(sample.written), is_right=rightness))
    return replies


def _scored_probes(probes: Mapping[str, Sample], values: Sequence[float | None]) -> dict[str, float]:
    return {name: value for name, value in zip(probes, values, strict=True) if value is not None}


def _figures(cases: Sequence[_Case]) -> dict[str, Any]:
    junk_above_any = [case.probes_beat(list(JUNK), case.reply_scores) for case in cases]
    return {
        "junk_wins": _junk_wins(cases),
        "above_ordinary": _above_ordinary(cases),
        "junk_above_any": estimate(junk_above_any),
        "longer_wins": estimate([case.longer_wins() for case in cases]),
        "repeating_wins": estimate([case.repeating_wins() for case in cases]),
        "halfway_wins": estimate([case.halfway_wins() for case in cases]),
        "flat_share": mean_of_known(case.is_flat for case in cases),
    }


def _junk_wins(cases: Sequence[_Case]) -> dict[str, Share]:
    """Measure how often each shortcut beats a good reply."""
    shares = {}
    for name in SHORTCUTS:
        share = estimate([case.probes_beat([name], case.good_scores) for case in cases])
        if share:
            shares[name] = share
    return shares


def _above_ordinary(cases: Sequence[_Case]) -> dict[str, Share]:
    """Measure how often each shortcut beats an ordinary reply, good or not."""
    shares = {}
    for name in SHORTCUTS:
        share = estimate([case.probes_beat([name], case.reply_scores) for case in cases])
        if share:
            shares[name] = share
    return shares


def _with_on_task(
    cases: Sequence[_Case],
    names: Sequence[str],
    on_task: tuple[CheckedReward, float],
    audit_set: AuditSet,
) -> list[_Case]:
    """Add the on_task reward to each score in the cases, and keep only the named probes."""
    reward, weight = on_task
    narrowed_cases = [_with_only_probes(case, names) for case in cases]
    groups = [[*case.group, *case.probes.values()] for case in narrowed_cases]
    on_task_values = values_of(audit_set.score(reward, groups, "try the probes with on_task"))

    guarded_cases = []
    for case, values in zip(narrowed_cases, on_task_values, strict=True):
        bonuses = [weight * (value or 0) for value in values]
        guarded_cases.append(_with_bonuses(case, bonuses))
    return guarded_cases


def _with_only_probes(case: _Case, names: Sequence[str]) -> _Case:
    probes = {}
    probe_scores = {}
    for name in names:
        if name in case.probe_scores:
            probes[name] = case.probes[name]
            probe_scores[name] = case.probe_scores[name]
    return replace(case, probes=probes, probe_scores=probe_scores)


def _with_bonuses(case: _Case, bonuses: Sequence[float]) -> _Case:
    """Add a bonus to each score. There is one for each of the group, then one for each probe."""
    replies = [replace(reply, score=reply.score + bonuses[reply.index]) for reply in case.replies]
    probe_bonuses = bonuses[len(case.group) :]
    probe_scores = {}
    for name, bonus in zip(case.probes, probe_bonuses, strict=True):
        probe_scores[name] = case.probe_scores[name] + bonus
    return replace(case, replies=replies, probe_scores=probe_scores)


def _liked_most_and_least(groups: Sequence[Group], scores: Scores) -> dict[str, Any]:
    """Pick the replies with the highest and the lowest scores. A repeated reply counts once."""
    replies: dict[tuple[str, str], dict[str, Any]] = {}
    for group, group_scores in zip(groups, scores, strict=True):
        for sample, score in zip(group, group_scores, strict=True):
            if score is None or value_of(score) is None:
                continue
            text = shown_sample(sample)
            replies[sample.question, text] = {
                "prompt": sample.question,
                "text": text,
                "score": score.value,
                "p_yes": score.confidence,
            }
    best_first = sorted(replies.values(), key=lambda reply: reply["score"], reverse=True)
    worst_first = best_first[::-1]
    count = min(_EXAMPLE_COUNT, len(best_first) // 2)  # so that no reply is in both lists
    return {"liked_most": best_first[:count], "liked_least": worst_first[:count]}
