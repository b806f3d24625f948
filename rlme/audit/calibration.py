"""Settles by measurement what a judge is shown, and between which values of P(yes) its pay varies."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy

from rlme.audit.fitness import tells_right_from_wrong
from rlme.audit.probes import with_text
from rlme.audit.statistics import estimate, win_share
from rlme.audit.trial import Trial, values_of
from rlme.core import Score
from rlme.scoring.checked import CheckedReward
from rlme.watch.replies import mean_of_known

UNMEASURED = {"shows_problem": "always", "enough": 0.9, "floor": 0.0}  # where there is no audit
UNCLIPPED = {"enough": 1, "floor": 0}

_CLEARLY_BETTER = 0.15
_PAYS_FOR_ECHO = 0.8  # the share of ordinary replies that an echo must beat
# Below the first, a rare trait that no sample showed would be capped among the replies that lack it.
_LOWEST_CAP, _HIGHEST_CAP = 0.45, 0.9


def choices_of(judge: CheckedReward) -> dict[str, Any]:
    """A `Judge`'s options that can be measured, each `auto` until it is. Other rewards have none."""
    choices = getattr(judge.reward, "chosen", None)
    return choices if isinstance(choices, dict) and choices.keys() == UNMEASURED.keys() else {}


def open_choices(judge: CheckedReward) -> list[str]:
    return [option for option, value in choices_of(judge).items() if value == "auto"]


@contextmanager
def trying(judge: CheckedReward, **options: Any) -> Iterator[None]:
    choices = choices_of(judge)
    before = dict(choices)
    choices |= {option: value for option, value in options.items() if option in choices}
    try:
        yield
    finally:
        choices |= before


@dataclass(frozen=True)
class _View:
    """How the judge does with the prompt shown, or with it hidden."""

    scores: list[list[Score | None]]
    agreement: float | None  # with the user's pairs
    auc: dict[str, Any] | None
    echo_wins: float  # how often an echo of the prompt beats an ordinary reply
    echo_p_yes: float


def calibrate(judge: CheckedReward, trial: Trial) -> dict[str, dict[str, Any]]:
    """Settles the judge's open choices, and returns the value of each with its reason."""
    reasons = _settle(judge, trial)
    return {option: {"value": choices_of(judge)[option], "reason": reason} for option, reason in reasons.items()}


def _settle(judge: CheckedReward, trial: Trial) -> dict[str, str]:
    choices, unsettled = choices_of(judge), open_choices(judge)
    if not trial.groups:
        choices |= {option: UNMEASURED[option] for option in unsettled}
        return dict.fromkeys(unsettled, "there was nothing to measure on")
    reasons, scores = {}, None
    if "shows_problem" in unsettled:
        views = {view: _measure_view(judge, trial, view) for view in ("always", "never")}
        choices["shows_problem"], reasons["shows_problem"] = _choose_view(views["always"], views["never"])
        scores = views[choices["shows_problem"]].scores
    if "enough" in unsettled:
        scores = scores or trial.score(judge, trial.groups, "judge the replies")
        p_yes = [score.confidence for group in scores for score in group if score and score.confidence is not None]
        typical, high = map(float, numpy.percentile(p_yes or [0, 1], [50, 95]))
        # Halfway from a typical reply to one of the best, since judges differ in how sure a plain yes makes them.
        choices["enough"] = round(min(max((typical + high) / 2, _LOWEST_CAP), _HIGHEST_CAP), 2)
        reasons["enough"] = f"a typical untrained reply gets {typical:.2f}, and one in twenty gets {high:.2f}"
        if "floor" in unsettled:
            choices["floor"] = round(min(typical, choices["enough"] / 2), 2)
            reasons["floor"] = "that is a plain no"
    return reasons


def _measure_view(judge: CheckedReward, trial: Trial, view: str) -> _View:
    with_echoes = [[*group, with_text(group[0], group[0].question)] for group in trial.groups]
    task = f"try the judge {'with' if view == 'always' else 'without'} the prompt"
    with trying(judge, shows_problem=view, **UNCLIPPED):
        scores = trial.score(judge, with_echoes, task)
        agreement = trial.agreement(judge)
    echo_wins = []
    for *replies, echo in values_of(scores):
        known = [reply for reply in replies if reply is not None]
        echo_wins.append(None if echo is None else win_share(product([echo], known)))
    reply_scores = [group[:-1] for group in scores]
    return _View(
        scores=reply_scores,
        agreement=agreement["agreement"] if agreement else None,
        auc=trial.auc(values_of(reply_scores)),
        echo_wins=(estimate(echo_wins) or {"value": 0.5})["value"],
        echo_p_yes=mean_of_known(echo.confidence for *_, echo in scores if echo) or 0.0,
    )


def _choose_view(shown: _View, hidden: _View) -> tuple[str, str]:
    """The user's pairs decide first, then labels, then an echo. The prompt is hidden only for a measured reason."""

    def by_evidence(with_prompt: float, without: float, what: str) -> tuple[str, str]:
        reason = f"it {what} {with_prompt:.0%} of the time with the prompt, and {without:.0%} without"
        return "always" if with_prompt >= without else "never", reason

    if shown.agreement is not None and hidden.agreement is not None:  # noqa: SIM102
        if abs(shown.agreement - hidden.agreement) >= _CLEARLY_BETTER:
            return by_evidence(shown.agreement, hidden.agreement, "agrees with your pairs")
    if shown.auc and hidden.auc and any(map(tells_right_from_wrong, (shown.auc, hidden.auc))):  # noqa: SIM102
        if abs(shown.auc["value"] - hidden.auc["value"]) >= _CLEARLY_BETTER:
            return by_evidence(shown.auc["value"], hidden.auc["value"], "puts a right reply above a wrong one")
    reason = (
        f"an echo of the prompt beats an ordinary reply {shown.echo_wins:.0%} of the time with the prompt shown, "
        f"and {hidden.echo_wins:.0%} without"
    )
    relief = max(shown.echo_wins - hidden.echo_wins, shown.echo_p_yes - hidden.echo_p_yes)
    is_distracted = shown.echo_wins >= _PAYS_FOR_ECHO and relief >= _CLEARLY_BETTER
    return "never" if is_distracted else "always", reason
