"""Chooses the replies that a report holds, so that a long run's page stays small.

page.py puts the result of `choose_samples` into the page as JSON, where browser.js reads it. The
reader picks among five views. Each is a list of entries, and an entry is a prompt with its replies:

    best, worst    the training replies with the highest and the lowest rewards
    disputed       the training replies on which the reward and the label disagree most
    steps          whole groups of training replies, from all over the run
    held_out       replies to held-out problems, from all over the run
"""

import heapq
import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from rlme.core import derive_seed
from rlme.monitor.episode_metrics import shown_text
from rlme.scoring.measures import RIGHT_FROM
from rlme.store.folder import RunFolder

Line = Mapping[str, Any]  # one reply: a line of rollouts.jsonl or eval_rollouts.jsonl
Group = Sequence[Line]  # the replies to one prompt at one step
Entry = dict[str, Any]  # a group as the page holds it

_LIST_LENGTH = 100  # of the best, of the worst, and of the disputed replies
_HELD_OUT_SHARE = 0.2  # of the budget
_LONGEST_TEXT = 6000  # in characters
_SMALLEST_CUT = 100  # a text that is only this much too long is kept whole
_YES_FROM = 0.5  # from this P(yes) up, the judge is said to answer yes
_REPLY_FIELDS = ("reward", "advantage", "correct", "extracted", "finish_reason", "parts")


def choose_samples(run: RunFolder, budget: int) -> dict[str, Any]:
    """Choose a run's replies for each view, and count those that each view was chosen from.

    The best, the worst and the disputed are drawn from every reply. The two views by step hold
    whole groups, in about `budget` bytes between them.
    """
    lines = run.rollouts
    held_out_lines = run.eval_rollouts
    groups = _split_into_groups(lines)
    held_out_groups = [[line] for line in held_out_lines]

    # Both lists start with the latest replies, so that those win ties.
    scored = [line for line in reversed(lines) if line["reward"] is not None]
    disputes = []
    for group in reversed(groups):
        disputes.extend(_disputes_in(group))

    best = heapq.nlargest(_LIST_LENGTH, scored, key=lambda line: line["reward"])
    worst = heapq.nsmallest(_LIST_LENGTH, scored, key=lambda line: line["reward"])
    largest_disputes = heapq.nlargest(_LIST_LENGTH, disputes, key=lambda dispute: dispute.size)
    return {
        "views": {
            "best": [_entry([line]) for line in best],
            "worst": [_entry([line]) for line in worst],
            "disputed": [_entry([dispute.line]) for dispute in largest_disputes],
            "steps": _entries_within(groups, budget * (1 - _HELD_OUT_SHARE)),
            "held_out": _entries_within(held_out_groups, budget * _HELD_OUT_SHARE),
        },
        "totals": {
            "steps": len(lines),
            "held_out": len(held_out_lines),
            "best": len(scored),
            "worst": len(scored),
            "disputed": len(disputes),
        },
        "has_labels": any(line["correct"] is not None for line in lines),
    }


def _split_into_groups(lines: Sequence[Line]) -> list[Group]:
    def group_key(line: Line) -> tuple[Any, ...]:
        return line["step"], line.get("group"), line["prompt"]

    groups: list[Group] = []
    for _, group in groupby(lines, key=group_key):
        groups.append(list(group))
    return groups


# Where the reward and the label disagree


class _Dispute(NamedTuple):
    """A reply on which the reward and the label disagree, and by how much."""

    line: Line
    size: float


def _disputes_in(group: Group) -> list[_Dispute]:
    """Find the replies whose reward disagrees with their label.

    A judge disagrees where its P(yes) is on the other side of a half from the label. A reward with
    no P(yes) disagrees where it puts a wrong reply above a right one of the same group.
    """
    labelled = [line for line in group if _has_label_and_reward(line)]
    right_rewards = [line["reward"] for line in labelled if _is_right(line)]
    disputes = []
    for line in labelled:
        p_yes = _p_yes(line)
        if p_yes is not None:
            says_yes = p_yes >= _YES_FROM
            if says_yes != _is_right(line):
                disputes.append(_Dispute(line, size=abs(p_yes - line["correct"])))
        elif right_rewards and not _is_right(line):
            lead_over_right = line["reward"] - min(right_rewards)
            if lead_over_right > 0:
                disputes.append(_Dispute(line, size=lead_over_right))
    return disputes


def _has_label_and_reward(line: Line) -> bool:
    return line["correct"] is not None and line["reward"] is not None


def _is_right(line: Line) -> bool:
    return line["correct"] >= RIGHT_FROM


def _p_yes(line: Line) -> float | None:
    """The P(yes) of the first judge among the parts of the reply's reward, if there is one."""
    for name, value in line["parts"].items():
        if name.endswith("/p_yes"):
            return value
    return None


# Fitting groups into a budget


class _Position(NamedTuple):
    """Where a group comes in a log. Positions sort in the log's order."""

    step_index: int
    group_index: int  # among that step's groups


def _entries_within(groups: Sequence[Group], budget: float) -> list[Entry]:
    """Keep groups from all over the run until `budget` bytes are spent, in the log's order."""
    groups_by_step = _split_by_step(groups)
    kept = {}
    for position in _positions_by_priority(groups_by_step):
        entry = _entry(groups_by_step[position.step_index][position.group_index])
        kept[position] = entry
        budget -= len(json.dumps(entry))
        if budget < 0:
            break
    return [kept[position] for position in sorted(kept)]


def _split_by_step(groups: Sequence[Group]) -> list[list[Group]]:
    groups_by_step = []
    for _, step_groups in groupby(groups, key=lambda group: group[0]["step"]):
        groups_by_step.append(list(step_groups))
    return groups_by_step


def _positions_by_priority(groups_by_step: Sequence[Sequence[Group]]) -> list[_Position]:
    """List every step's first group, then every step's second, and so on.

    In each such round the first and last steps lead, and the others follow in a fixed shuffled
    order. So a round that is cut short is still spread over the whole run.
    """
    end_steps = (0, len(groups_by_step) - 1)

    def priority(position: _Position) -> tuple[int, bool, int]:
        is_middle_step = position.step_index not in end_steps
        shuffled_rank = derive_seed(position.step_index)
        return position.group_index, is_middle_step, shuffled_rank

    positions = []
    for step_index, step_groups in enumerate(groups_by_step):
        for group_index in range(len(step_groups)):
            positions.append(_Position(step_index, group_index))
    return sorted(positions, key=priority)


# A group as the page holds it


def _entry(group: Group) -> Entry:
    return {
        "step": group[0]["step"],
        "prompt": _clipped(group[0]["prompt"]),
        "replies": [_reply(line) for line in group],
    }


def _reply(line: Line) -> dict[str, Any]:
    reply = {"text": _clipped(shown_text(line))}
    for field in _REPLY_FIELDS:
        reply[field] = _rounded(line.get(field))
    return reply


def _rounded(value: Any) -> Any:
    """Round a float, or the floats in a dict, to four significant digits."""
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    if isinstance(value, float):
        return float(f"{value:.4g}")
    return value


def _clipped(text: str) -> str:
    """Cut the middle out of a very long text, and say how much is missing."""
    excess = len(text) - _LONGEST_TEXT
    if excess <= _SMALLEST_CUT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[{excess:,} characters are left out of this report]\n{text[-half:]}"
