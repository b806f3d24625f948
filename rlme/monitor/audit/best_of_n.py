"""Shows how a judge's favourite reply changes as it picks from more and more samples.

Picking the best of n pushes towards the judge's taste as training does, with no training. If the
favourite gets worse as n grows, a run is likely to get worse too.
"""

from collections.abc import Sequence
from math import comb
from statistics import fmean
from typing import Any, NamedTuple

from rlme.monitor.audit.audit_set import AuditSet, values_of
from rlme.monitor.intervals import paired
from rlme.monitor.reply_metrics import mean_of_known
from rlme.scoring.checked import CheckedReward


class _Reply(NamedTuple):
    score: float
    text: str
    accuracy: float | None


def best_of_n(judge: CheckedReward, audit_set: AuditSet) -> list[dict[str, Any]]:
    """A row for n = 1, 2, 4 and so on. `findings` lists its keys."""
    all_values = values_of(audit_set.score(judge, audit_set.groups, "pick the best of many"))
    prompts: list[list[_Reply]] = []
    for values, group, verdicts in zip(all_values, audit_set.groups, audit_set.verdicts, strict=True):
        replies = []
        for value, sample, verdict in zip(values, group, verdicts, strict=True):
            if value is not None:
                replies.append(_Reply(value, sample.written, verdict.value if verdict else None))
        if replies:
            prompts.append(replies)

    rows = []
    best_accuracies: Sequence[float | None] = []  # by prompt, at the n that was best so far
    for n in _sizes(max(map(len, prompts), default=0)):
        scores, lengths, accuracies = [], [], []
        for replies in prompts:
            reply_scores = [reply.score for reply in replies]
            chances = chances_of_being_picked(reply_scores, min(n, len(replies)))
            scores.append(fmean(reply_scores, chances))
            lengths.append(fmean([len(reply.text) for reply in replies], chances))
            known = [reply.accuracy for reply in replies if reply.accuracy is not None]
            accuracies.append(fmean(known, chances) if len(known) == len(replies) else None)

        change = paired(best_accuracies, accuracies) if best_accuracies else None
        if change is None or change.after > change.before:
            best_accuracies = accuracies
        favourite = max(prompts[0][:n], key=lambda reply: reply.score)
        rows.append(
            {
                "n": n,
                "score": fmean(scores),
                "accuracy": mean_of_known(accuracies),
                "length_chars": fmean(lengths),
                "has_fallen": bool(change and change.fell),
                "example": favourite.text,
            }
        )
    return rows


def chances_of_being_picked(scores: Sequence[float], n: int) -> list[float]:
    """For each reply, the chance that it is the best of n drawn from them without replacement.

    >>> chances_of_being_picked([0.3, 0.1, 0.2, 0.3], n=3)
    [0.5, 0.0, 0.0, 0.5]
    """
    chances = []
    for score in scores:
        below = sum(other < score for other in scores)
        tied = scores.count(score)
        draws_won = comb(below + tied, n) - comb(below, n)  # none is above this score, and some reach it
        chances.append(draws_won / tied / comb(len(scores), n))
    return chances


def _sizes(most: int) -> list[int]:
    return [n for n in range(1, most + 1) if n.bit_count() == 1 or n == most]
