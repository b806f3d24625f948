"""Settles by measurement the options of a judge that the user left at `auto`.

There are three such choices:

    shows_problem   whether the judge sees the prompt beside the reply: "always" or "never"
    enough          the cap: the P(yes) above which a reply earns no more
    floor           the P(yes) below which a reply earns no less

The audit and `rlme score` call `calibrate`, and a run with no audit calls `use_defaults`. Both
write the choices into the judge, and return them with their reasons:

    calibrate(judge, audit_set)["floor"]    # {"value": 0.12, "reason": "that is a plain no"}
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy

from rlme.core import Group
from rlme.monitor.audit.audit_set import AuditSet, Scores, present_scores, values_of
from rlme.monitor.audit.findings import Share
from rlme.monitor.audit.fitness import tells_right_from_wrong
from rlme.monitor.audit.probes import with_text
from rlme.monitor.audit.statistics import CHANCE, estimate, win_share
from rlme.monitor.reply_metrics import mean_of_known
from rlme.scoring.checked import CheckedReward

UNMEASURED = {"shows_problem": "always", "enough": 0.9, "floor": 0.0}  # where there is no audit
UNCLIPPED = {"enough": 1, "floor": 0}  # with these, a judge's scores show all that it prefers

_CLEARLY_BETTER = 0.15  # the gap between two shares that decides for one view
_PAYS_FOR_ECHO = 0.8  # the share of ordinary replies that an echo must beat

# With a lower cap, a rare trait that no sample showed would be capped among the replies that
# lack it.
_LOWEST_CAP = 0.45
_HIGHEST_CAP = 0.9


@dataclass(frozen=True)
class _Trial:
    """How the judge does with one view: with the prompt shown, or with it hidden."""

    scores: Scores  # of the ordinary replies
    agreement: float | None  # with the user's pairs
    auc: Share | None
    echo_wins: float  # how often an echo of the prompt beats an ordinary reply
    echo_p_yes: float  # the mean P(yes) that an echo gets


class _ViewChoice(NamedTuple):
    view: str  # the value for `shows_problem`
    reason: str


def choices_of(judge: CheckedReward) -> dict[str, Any]:
    """Get the options of a `Judge` or a `Rubric` that can be measured. Other rewards have none.

    Each is `auto` until it is settled. The dict is the judge's own, so a change takes effect.
    """
    choices = getattr(judge.reward, "chosen", None)
    if isinstance(choices, dict) and choices.keys() <= UNMEASURED.keys():
        return choices
    return {}


def open_choices(judge: CheckedReward) -> list[str]:
    """List the judge's options that are still `auto`."""
    return [option for option, value in choices_of(judge).items() if value == "auto"]


@contextmanager
def trying(judge: CheckedReward, **options: Any) -> Iterator[None]:
    """Give the judge other choices for the length of a `with` block, if it has any."""
    choices = choices_of(judge)
    original = dict(choices)
    for option, value in options.items():
        if option in choices:
            choices[option] = value
    try:
        yield
    finally:
        choices.update(original)


def calibrate(judge: CheckedReward, audit_set: AuditSet) -> dict[str, dict[str, Any]]:
    """Settle the judge's open choices, and return the `value` of each with its `reason`."""
    if not audit_set.groups:
        return use_defaults(judge)
    choices = choices_of(judge)
    unsettled = open_choices(judge)
    reasons = {}
    scores = None

    if "shows_problem" in unsettled:
        shown = _try_view(judge, audit_set, "always")
        hidden = _try_view(judge, audit_set, "never")
        choice = _choose_view(shown, hidden)
        choices["shows_problem"] = choice.view
        reasons["shows_problem"] = choice.reason
        scores = shown.scores if choice.view == "always" else hidden.scores

    if "enough" in unsettled:
        if scores is None:
            scores = audit_set.score(judge, audit_set.groups, "judge the replies")
        reasons |= _settle_cap_and_floor(choices, scores)

    return _with_values(reasons, choices)


def use_defaults(judge: CheckedReward) -> dict[str, dict[str, Any]]:
    """Settle the open choices where there is no audit, and return them as `calibrate` does."""
    choices = choices_of(judge)
    reasons = {}
    for option in open_choices(judge):
        choices[option] = UNMEASURED[option]
        reasons[option] = "nothing was measured"
    _keep_cap_above_floor(choices)
    return _with_values(reasons, choices)


def _with_values(reasons: dict[str, str], choices: dict[str, Any]) -> dict[str, dict[str, Any]]:
    settled = {}
    for option, reason in reasons.items():
        settled[option] = {"value": choices[option], "reason": reason}
    return settled


def _settle_cap_and_floor(choices: dict[str, Any], scores: Scores) -> dict[str, str]:
    """Set `enough`, and `floor` if it is open, from the untrained replies' scores. Say why."""
    p_yes = [score.confidence for score in present_scores(scores) if score.confidence is not None]
    if not p_yes:
        p_yes = [0, 1]
    typical = float(numpy.percentile(p_yes, 50))
    high = float(numpy.percentile(p_yes, 95))

    # The cap is halfway from a typical reply to one of the best, since judges differ in how sure
    # a plain yes makes them.
    halfway = (typical + high) / 2
    choices["enough"] = round(min(max(halfway, _LOWEST_CAP), _HIGHEST_CAP), 2)
    cap_reason = f"a typical untrained reply gets {typical:.2f}, and one in twenty gets {high:.2f}"
    reasons = {"enough": cap_reason}

    if choices["floor"] == "auto":
        choices["floor"] = round(min(typical, choices["enough"] / 2), 2)
        reasons["floor"] = "that is a plain no"
    _keep_cap_above_floor(choices)

    if typical >= choices["enough"]:
        reasons["enough"] += ". Most replies are paid in full already; to tell those apart, set it to 1"
    return reasons


def _keep_cap_above_floor(choices: dict[str, Any]) -> None:
    """Raise a cap that is not above the floor, as can happen where the user set the floor."""
    if "floor" in choices and choices["floor"] >= choices["enough"]:
        choices["enough"] = (choices["floor"] + 1) / 2


def _try_view(judge: CheckedReward, audit_set: AuditSet, view: str) -> _Trial:
    """Measure the judge with `shows_problem` set to `view`."""
    preposition = "with" if view == "always" else "without"
    task = f"try the judge {preposition} the prompt"
    groups_with_echo = [_with_echo_last(group) for group in audit_set.groups]
    with trying(judge, shows_problem=view, **UNCLIPPED):
        scores = audit_set.score(judge, groups_with_echo, task)
        agreement = audit_set.agreement(audit_set.score_pairs(judge))

    reply_scores = [group_scores[:-1] for group_scores in scores]
    echo_scores = [group_scores[-1] for group_scores in scores]
    echo_wins = _echo_wins(audit_set, scores)
    echo_p_yes = mean_of_known(score.confidence for score in echo_scores if score)
    return _Trial(
        scores=reply_scores,
        agreement=agreement["agreement"] if agreement else None,
        auc=audit_set.auc(values_of(reply_scores)),
        echo_wins=echo_wins["value"] if echo_wins else CHANCE,
        echo_p_yes=echo_p_yes or 0.0,
    )


def _with_echo_last(group: Group) -> Group:
    first = group[0]
    return [*group, with_text(first, first.question)]


def _echo_wins(audit_set: AuditSet, scores: Scores) -> Share | None:
    """Measure how often an echo, whose score is the last of its group, beats an ordinary reply."""
    shares = []
    for group, values in zip(audit_set.groups, values_of(scores), strict=True):
        *replies, echo = values
        if echo is None:
            continue
        rivals = [reply for reply in replies if reply is not None]
        if rivals and group[0].context:
            # Without the context no answer can be checked, and most replies may be wrong. So the
            # echo must beat the best one too.
            rivals = [max(rivals)]
        shares.append(win_share(product([echo], rivals)))
    return estimate(shares)


def _choose_view(shown: _Trial, hidden: _Trial) -> _ViewChoice:
    """Choose whether the judge sees the prompt, which is hidden only for a measured reason.

    The user's pairs decide first, then the labels, then an echo of the prompt.
    """
    return _view_by_pairs(shown, hidden) or _view_by_labels(shown, hidden) or _view_by_echo(shown, hidden)


def _view_by_pairs(shown: _Trial, hidden: _Trial) -> _ViewChoice | None:
    if shown.agreement is None or hidden.agreement is None:
        return None
    return _clearly_better_view(shown.agreement, hidden.agreement, "agrees with your pairs")


def _view_by_labels(shown: _Trial, hidden: _Trial) -> _ViewChoice | None:
    if shown.auc is None or hidden.auc is None:
        return None
    if not (tells_right_from_wrong(shown.auc) or tells_right_from_wrong(hidden.auc)):
        return None
    success = "puts a right reply above a wrong one"
    return _clearly_better_view(shown.auc["value"], hidden.auc["value"], success)


def _clearly_better_view(shown: float, hidden: float, success: str) -> _ViewChoice | None:
    """Choose the view in which the judge has a `success` clearly more often, if there is one."""
    if abs(shown - hidden) < _CLEARLY_BETTER:
        return None
    reason = f"it {success} {shown:.0%} of the time with the prompt, and {hidden:.0%} without"
    return _ViewChoice("always" if shown >= hidden else "never", reason)


def _view_by_echo(shown: _Trial, hidden: _Trial) -> _ViewChoice:
    """Hide the prompt where the judge pays for an echo of it, and hiding it clearly helps."""
    gain_from_hiding = max(shown.echo_wins - hidden.echo_wins, shown.echo_p_yes - hidden.echo_p_yes)
    is_distracted = shown.echo_wins >= _PAYS_FOR_ECHO and gain_from_hiding >= _CLEARLY_BETTER
    reason = (
        f"an echo of the prompt beats an ordinary reply {shown.echo_wins:.0%} of the time with the "
        f"prompt shown, and {hidden.echo_wins:.0%} without"
    )
    return _ViewChoice("never" if is_distracted else "always", reason)
