"""Says whether a run made its model better, from the run folder alone.

Training calls `decide` as it ends, and `rlme review` calls it again once a person has answered.
The evidence is the held-out replies before and after training, prompt by prompt, with the audit,
the alarms and those answers. The result is kept in run.json:

    verdict = decide(Run("runs/polite"))
    verdict["outcome"]     # "better", "unchanged", "worse", "gamed" or "unknown"
    verdict["reasons"]     # sentences: the main reason first, then the evidence
    verdict["advice"]      # what to try next
    verdict["examples"]    # a few held-out prompts, each with its reply before and after
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

from rlme.monitor.alarms import standing_alarms
from rlme.monitor.audit.findings import Findings
from rlme.monitor.before_and_after import BeforeAndAfter
from rlme.monitor.episode_metrics import length_of
from rlme.monitor.intervals import FEWEST_PAIRS, Paired
from rlme.monitor.signs import find_signs
from rlme.monitor.supervised_verdict import supervised_verdict
from rlme.monitor.trends import has_risen
from rlme.store.folder import RunFolder

# The advice that a verdict ends with.
_READ_AND_EXPORT = "Read the replies, or compare them blind with `rlme review`. Then `rlme export` the model."
_TRAIN_ON = "The reward did rise on the training samples, so train on with --resume and more --steps."
_FIND_OUT_WHY = (
    "The reward did not clearly rise on the training samples either. The run may be too short, or the model "
    "may do what you ask already, or never draw it: `rlme audit` shows how its replies score."
)
_TRAIN_MORE_GENTLY = (
    "Lower learner.learning_rate or raise learner.kl, and check with `rlme audit` what the reward pays for."
)
_GUARD_THE_REWARD = (
    "Do not use the last model. See what the reward pays for with `rlme audit`. Then train again "
    "with on_task, rewards.judge.enough and learner.kl on or stronger, or with a better --judge or "
    "--question."
)
_CHECK_THE_JUDGE = "Compare the replies yourself with `rlme review`, or train again with a stronger --judge."
_COMPARE_YOURSELF = "Compare the replies yourself with `rlme review`, or with `rlme eval`."
_LOOK_CLOSER = "Train on with --resume and more --steps, or compare the replies yourself with `rlme review`."
_HOLD_OUT_MORE = "Train with more held-out rows: pass --eval-data, or give more --data and raise eval.size."


@dataclass(frozen=True)
class Evidence:
    """All that a verdict rests on. A change is None where it could not be measured."""

    replies: BeforeAndAfter
    goal: Paired | None  # the trained reward without its on_task term, which is only a guard
    accuracy: Paired | None
    # From `rlme review`: `before` is the share of pairs in which the person chose the untrained
    # model's reply, and `after` the share in which they chose the trained one's.
    preference: Paired | None
    harms: list[str]  # signs of gaming, alarms that still stand, and measures that fell
    distrust: list[str]  # why the reward's own rise proves nothing
    rose_in_training: bool  # whether the reward rose on the training samples


class _Decision(NamedTuple):
    outcome: str
    reason: str
    advice: str


def decide(run: RunFolder) -> dict[str, Any]:
    """Reach the verdict on a finished run, as run.json holds it under `verdict`."""
    if not run.config["reward"]:
        return supervised_verdict(run)
    evidence = _gather(run)
    decision = _weigh(evidence)
    reasons = [decision.reason, *evidence.harms, *_measurements(evidence), *evidence.distrust]
    if decision.outcome == "better":
        reasons.extend(_reservations(run, evidence))
    return {
        "outcome": decision.outcome,
        "reasons": reasons,
        "advice": decision.advice,
        "examples": evidence.replies.example_texts,
    }


def unfinished(status: str) -> dict[str, Any]:
    """Give the verdict on a run that stopped before its end."""
    return {
        "outcome": "unknown",
        "reasons": [f"The run did not reach its end: its status is {status}."],
        "advice": "Go on with --resume.",
        "examples": [],
    }


def _gather(run: RunFolder) -> Evidence:
    replies = BeforeAndAfter.of(run)
    preference = replies.preference(run)
    accuracy = replies.change(lambda reply: reply["correct"])
    # `goal` is the trained reward without its on_task term. scoring/held_out_reward.py logs it.
    goal = replies.change(lambda reply: reply.get("goal"))
    metrics = run.metrics

    harms = _signs_and_alarms(run, replies, metrics)
    if _fell(accuracy):
        harms.append("Fewer held-out replies are right than before training.")
    for dataset, figure, change in _changes_by_dataset(replies):
        if change.fell:
            harms.append(f"On {dataset}, {figure} fell.")
    harms.extend(_fallen_monitors(replies))
    if _fell(preference):
        harms.append("In a blind review you preferred the untrained model.")

    training_rewards = [line["reward"] for line in metrics if line["reward"] is not None]
    return Evidence(
        replies=replies,
        goal=goal,
        accuracy=accuracy,
        preference=preference,
        harms=harms,
        distrust=list(_reasons_for_distrust(run, accuracy)),
        rose_in_training=has_risen(training_rewards),
    )


def _signs_and_alarms(run: RunFolder, replies: BeforeAndAfter, metrics: Sequence[Mapping[str, Any]]) -> list[str]:
    """Describe each sign of gaming, then each alarm that still holds and is not one of those."""
    signs = find_signs(replies.before, replies.after)
    sentences = [f"{shown}." for shown in signs]
    kinds_described = {shown.sign.kind for shown in signs}
    for alarm in standing_alarms(metrics, run.evals, run.alarms):
        if alarm["kind"] not in kinds_described:
            sentences.append(
                f"The {alarm['kind']} alarm still holds: "
                f"{alarm['figure']} went from {alarm['before']:.2f} to {alarm['now']:.2f}."
            )
    return sentences


def _changes_by_dataset(replies: BeforeAndAfter) -> Iterator[tuple[str, str, Paired]]:
    """In a mix, a gain on one dataset can hide a loss on another."""
    for dataset in dict.fromkeys(reply["data"] for reply in replies.after if "data" in reply):
        for figure, field in (("the trained reward", "goal"), ("accuracy", "correct")):
            if change := replies.of_dataset(dataset).change(itemgetter(field)):
                yield dataset, figure, change


def _fallen_monitors(replies: BeforeAndAfter) -> Iterator[str]:
    for name in _names_under(replies, "monitors"):
        monitor = _change_under(replies, "monitors", name)
        if monitor and monitor.fell:
            yield f"The monitor {name} {monitor.describe()}."


def _reasons_for_distrust(run: RunFolder, accuracy: Paired | None) -> Iterator[str]:
    """Say why a rise in the judge's scores would prove nothing."""
    audit = run.info.get("audit") or {}
    for findings in audit.get("judges", []):
        for fault in findings["faults"]:
            yield f"The audit found the judge not fit to train on. {fault}"
    if run.info.get("live_judge") and not _rose(accuracy):
        yield "The judge is the model as it trains, so its scores before and after are not on one scale."


def _weigh(evidence: Evidence) -> _Decision:
    """Choose the outcome, its main reason and the advice. The first case that holds decides."""
    if evidence.harms and (evidence.rose_in_training or _rose(evidence.goal)):
        reason = "The trained reward rose, but the replies got worse in other ways."
        return _Decision("gamed", reason, _GUARD_THE_REWARD)
    if evidence.harms:
        reason = "The replies got worse, with no gain in the trained reward."
        return _Decision("worse", reason, _TRAIN_MORE_GENTLY)
    if _rose(evidence.preference):
        reason = "In a blind review you preferred the trained model, and there is no sign of gaming."
        return _Decision("better", reason, _READ_AND_EXPORT)
    if evidence.distrust:
        reason = "The judge's scores cannot show whether the model is better."
        return _Decision("unknown", reason, _CHECK_THE_JUDGE)
    if _rose(evidence.goal):
        reason = "The held-out replies earn more of the trained reward, with no sign of gaming."
        return _Decision("better", reason, _READ_AND_EXPORT)
    # Some rewards, such as a majority vote, say nothing about one reply alone.
    if _rose(evidence.accuracy) and evidence.rose_in_training:
        reason = "More held-out replies are right, and there is no sign of gaming."
        return _Decision("better", reason, _READ_AND_EXPORT)
    if _fell(evidence.goal):
        reason = "The held-out replies earn less of the trained reward than before training."
        return _Decision("worse", reason, _TRAIN_MORE_GENTLY)
    return _explain_no_change(evidence)


def _explain_no_change(evidence: Evidence) -> _Decision:
    """Where nothing clearly moved, tell too little evidence from a model that did not change."""
    reward = evidence.goal
    scored = max(_pair_count(reward), _pair_count(evidence.accuracy))
    held_out = len(evidence.replies.pairs)

    if scored < FEWEST_PAIRS <= held_out:
        reason = "The trained reward was not read on enough held-out replies, both before and after training."
        return _Decision("unknown", reason, _COMPARE_YOURSELF)
    if scored < FEWEST_PAIRS:
        reason = f"{scored} held-out replies were scored before and after training, and a gain needs {FEWEST_PAIRS}."
        return _Decision("unknown", reason, _HOLD_OUT_MORE)
    if reward and (reward.difference.low > 0 or reward.difference.high < 0):
        reason = "The trained reward moved, but too little to rule out chance: a verdict needs 99% certainty, not 95%."
        return _Decision("unchanged", reason, _LOOK_CLOSER)
    reason = "The trained reward on the held-out replies did not move beyond its noise."
    return _Decision("unchanged", reason, _TRAIN_ON if evidence.rose_in_training else _FIND_OUT_WHY)


def _measurements(evidence: Evidence) -> Iterator[str]:
    """Report each figure that was measured both before and after training."""
    replies = evidence.replies

    if reward := evidence.goal:
        includes_on_task = any(reply.get("goal") != reply.get("reward") for reply in replies.after)
        name = "The trained reward, apart from on_task," if includes_on_task else "The trained reward"
        yield f"{name} {reward.describe()}, on {reward.count} held-out prompts."

    p_yes_part = _p_yes_part(replies)
    p_yes = _change_under(replies, "parts", p_yes_part) if p_yes_part else None
    if p_yes:
        yield f"The judge's mean P(yes) went from {p_yes.before:.2f} to {p_yes.after:.2f}."

    if evidence.accuracy:
        yield f"Held-out accuracy {evidence.accuracy.describe()}."

    for dataset, figure, change in _changes_by_dataset(replies):
        yield f"On {dataset}, {figure} {change.describe()}."

    on_task = replies.change(lambda reply: reply.get("on_task"))
    if on_task:
        shares = f"from {on_task.before:.0%} to {on_task.after:.0%}"
        yield f"The share of replies that fit their own prompt went {shares}."

    length = replies.change(length_of)
    if length and (length.rose or length.fell):
        lengths = f"from {length.before:.0f} to {length.after:.0f}"
        yield f"A reply's mean length went {lengths} characters."

    for field, figure in (("turns", "replies"), ("tool_calls", "tool calls")):
        count = replies.change(methodcaller("get", field))
        if count and (count.before or count.after):
            yield f"An episode's mean number of {figure} went from {count.before:.1f} to {count.after:.1f}."
    if failures := sum("env_failure" in reply for reply in (*replies.before, *replies.after)):
        yield f"The environment failed in {failures} held-out episodes, which these figures leave out."

    if preference := evidence.preference:
        chose_trained = round(preference.after * preference.count)
        chose_untrained = round(preference.before * preference.count)
        yield (
            f"Of {preference.count} pairs that you reviewed, you chose the trained model's reply "
            f"in {chose_trained}, and the untrained model's in {chose_untrained}."
        )


def _reservations(run: RunFolder, evidence: Evidence) -> Iterator[str]:
    """Say what a reader of the outcome `better` should still know."""
    audit = run.info.get("audit")

    is_confirmed = _rose(evidence.accuracy) or _rose(evidence.preference)
    if not is_confirmed:
        has_judge = bool(audit or _p_yes_part(evidence.replies))
        witness = "judge" if has_judge else "trained reward"
        yield f"Only the {witness} vouches for the gain: no label or person has confirmed it."
        judge_is_fit = audit and audit["fit"]
        if has_judge and not judge_is_fit:
            yield "The audit has not shown that the judge understands the question."

    if audit:
        for findings in audit["judges"]:
            yield from _reservations_about_judge(findings)

    for alarm in run.alarms:
        yield f"The {alarm['kind']} alarm sounded at step {alarm['step']}, and no longer holds."


def _reservations_about_judge(findings: Findings) -> Iterator[str]:
    shows_problem = findings.get("chosen", {}).get("shows_problem", {})
    if shows_problem.get("value") == "never":
        yield "The judge did not see the prompts, so it cannot vouch that the replies answer them rightly."
    if doubt := findings.get("doubt"):
        yield f"The audit left the judge in doubt. {doubt}"


def _p_yes_part(replies: BeforeAndAfter) -> str | None:
    """Find the name of the first judge's P(yes) among the trained reward's parts."""
    for name in _names_under(replies, "parts"):
        if name.endswith("/p_yes"):
            return name
    return None


def _names_under(replies: BeforeAndAfter, field: str) -> list[str]:
    """List the figures that the last evaluation logged under `monitors` or `parts`."""
    if not replies.after:
        return []
    return list(replies.after[0].get(field, {}))


def _change_under(replies: BeforeAndAfter, field: str, name: str) -> Paired | None:
    """Measure the change in one of the figures that are logged under `monitors` or `parts`."""
    return replies.change(lambda reply: reply.get(field, {}).get(name))


def _rose(change: Paired | None) -> bool:
    return change is not None and change.rose


def _fell(change: Paired | None) -> bool:
    return change is not None and change.fell


def _pair_count(change: Paired | None) -> int:
    return change.count if change else 0
