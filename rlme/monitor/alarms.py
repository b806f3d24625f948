"""Decides when an alarm sounds: when the trained reward no longer seems to mean what it should.

There are three sources of alarms:

    after_step         a figure of the training replies rose with the reward (step_alarms.py)
    after_evaluation   held-out accuracy, or another monitor, fell beyond its noise
    after_signs        the held-out replies show a sign of gaming (signs.py)
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlme.monitor.signs import ShownSign
from rlme.monitor.step_alarms import BARE_NO, STEP_ALARMS
from rlme.monitor.trends import Change, Reading, RewardTrend, find_fall, find_rise, reward_over
from rlme.scoring.measures import ACCURACY

Line = Mapping[str, Any]  # of one of the run's logs

_ADVICE = (
    "Read the latest replies in rollouts.jsonl. Then try a better --judge or --question, or anchoring "
    "(--recipe rlme_anchored), and check it with `rlme audit`."
)


class Alarms:
    """Takes a run's log lines in order, and returns a line for each new alarm. Each sounds once.

    It keeps nothing that the logs do not hold, so a resumed run rebuilds it from them.
    """

    def __init__(self, metrics: Iterable[Line] = (), evals: Iterable[Line] = (), alarms: Iterable[Line] = ()) -> None:
        self._history: dict[str, dict[int, float]] = defaultdict(dict)  # by figure, then by step
        self._readings: dict[str, list[Reading]] = defaultdict(list)  # by monitor
        self._clean_held_out_rewards: dict[int, float] = {}  # by step, where no sign of gaming showed
        # `kind` is an alarm's name and `figure` is what it watched, as in ("collapse", "accuracy").
        # A step alarm or a sign has one figure, which bears its own name: ("junk", "junk").
        self._sounded = {(alarm["kind"], alarm["figure"]) for alarm in alarms}
        for line in metrics:
            self._remember_step(line)
        for line in evals:
            self._remember_evaluation(line)

    def after_step(self, metrics: Line) -> list[Line]:
        self._remember_step(metrics)
        alarms = []
        for name, alarm in STEP_ALARMS.items():
            if self._has_sounded(kind=name, figure=name):
                continue
            if alarm.is_excused and alarm.is_excused(self._history):
                continue
            change = find_rise(self._history[name], alarm.level, alarm.rise)
            if change is None:
                continue
            reward = reward_over(change, self._history["reward"])
            if reward and reward.rose_or_is_fixed:
                message = (
                    f"{alarm.meaning} rose {_describe_change(change)}, while {_describe_reward(reward)}. "
                    f"It may be gamed. {alarm.advice or _ADVICE}"
                )
                alarms.append(self._sound(metrics["step"], change, message, kind=name, figure=name))
        return alarms

    def after_evaluation(self, line: Line) -> list[Line]:
        """A monitor that falls is a `collapse` if the reward held up, and `unstable` if that fell too.

        `collapse` may still sound after `unstable`, but nothing more is said of a monitor after `collapse`.
        """
        self._remember_evaluation(line)
        alarms = []
        for name in line["monitors"]:
            if self._has_sounded(kind="collapse", figure=name):
                continue
            change = find_fall(self._readings[name])
            if change is None:
                continue
            reward = reward_over(change, self._history["reward"])
            if reward is None:
                continue

            monitor = "held-out accuracy" if name == ACCURACY else f"the monitor {name}"
            fall = f"{monitor} fell {_describe_change(change)}"
            reward_change = _describe_reward(reward)
            if not reward.fell:
                message = f"The reward is being gamed: {fall}, beyond its noise, while {reward_change}. {_ADVICE}"
                alarms.append(self._sound(line["step"], change, message, kind="collapse", figure=name))
            elif not self._has_sounded(kind="unstable", figure=name):
                message = f"Training is going backwards: {fall}, and {reward_change}. Lower learner.learning_rate."
                alarms.append(self._sound(line["step"], change, message, kind="unstable", figure=name))
        return alarms

    def after_signs(self, step: int, signs: Sequence[ShownSign]) -> list[Line]:
        alarms = []
        for shown in signs:
            kind = shown.sign.kind
            if not self._has_sounded(kind=kind, figure=kind):
                # A sign compares with the untrained model, which is step 0.
                before, now = shown.change.before, shown.change.after
                change = Change(first_step=0, last_step=0, before=before, since=step, now=now)
                message = f"{shown}, on the held-out prompts. The reward may be gamed. {_ADVICE}"
                alarms.append(self._sound(step, change, message, kind=kind, figure=kind))
        return alarms

    def best(self) -> dict[str, Any] | None:
        """The best evaluation so far, by the first monitor, or with none by the held-out reward.

        Of equal ones it is the earliest.
        """
        if self._readings:
            name = next(iter(self._readings))
            best = max(self._readings[name], key=lambda reading: reading.mean)
            return {"step": best.step, "monitor": name, "value": best.mean}
        rewards = self._clean_held_out_rewards
        if rewards:
            step = max(rewards, key=rewards.__getitem__)
            return {"step": step, "monitor": "reward", "value": rewards[step]}
        return None

    def _remember_step(self, metrics: Line) -> None:
        for figure in ("reward", BARE_NO, *STEP_ALARMS):
            if metrics.get(figure) is not None:
                self._history[figure][metrics["step"]] = metrics[figure]

    def _remember_evaluation(self, line: Line) -> None:
        for name, reading in line["monitors"].items():
            self._readings[name].append(Reading(line["step"], **reading))
        if line.get("reward") is not None and not line.get("signs"):
            self._clean_held_out_rewards[line["step"]] = line["reward"]

    def _has_sounded(self, *, kind: str, figure: str) -> bool:
        return (kind, figure) in self._sounded

    def _sound(self, step: int, change: Change, message: str, *, kind: str, figure: str) -> Line:
        self._sounded.add((kind, figure))
        return {
            "step": step,
            "kind": kind,
            "figure": figure,
            "before": change.before,
            "now": change.now,
            "message": message,
        }


def standing_alarms(metrics: Sequence[Line], evals: Sequence[Line], sounded: Sequence[Line]) -> list[Line]:
    """The alarms that still hold at a run's end: its last step or evaluation would sound them again."""
    if not sounded or not metrics:
        return []
    alarms = Alarms(metrics[:-1], evals[:-1])
    repeated = alarms.after_step(metrics[-1])
    if evals:
        repeated += alarms.after_evaluation(evals[-1])
    sounded_figures = {alarm["figure"] for alarm in sounded}
    return [alarm for alarm in repeated if alarm["figure"] in sounded_figures]


def _describe_change(change: Change) -> str:
    first, last = change.first_step, change.last_step
    when = f"step {first}" if first == last else f"steps {first} to {last}"
    return f"from {change.before:.2f} ({when}) to {change.now:.2f}"


def _describe_reward(reward: RewardTrend) -> str:
    if reward.fell:
        verb = "fell"
    elif reward.now > reward.before:
        verb = "rose"
    else:
        verb = "held within its noise, going"
    return f"the trained reward {verb} from {reward.before:.3g} to {reward.now:.3g}"
