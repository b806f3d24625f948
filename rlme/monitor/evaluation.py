"""The held-out evaluation during training. It makes the lines of eval.jsonl and eval_rollouts.jsonl."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance
from typing import Any

from rlme.core import UserError
from rlme.monitor.held_out import HeldOutSet, ProblemResult, untrained_samples
from rlme.monitor.reply_metrics import dataset_metrics, mean_of_known, mean_of_parts, reply_fields, reply_metrics
from rlme.monitor.signs import echo
from rlme.monitor.step_alarms import alarm_figures
from rlme.rollout.sampler import Sampler
from rlme.scoring.held_out_reward import HeldOutReward
from rlme.scoring.measures import ACCURACY

Line = dict[str, Any]
Readings = Mapping[str, Sequence[float | None]]  # by monitor, then by problem

_LOGGED_PLACES = 4


@dataclass(frozen=True)
class Evaluator:
    held_out: HeldOutSet
    sampler: Sampler
    trained_reward: HeldOutReward
    warn: Callable[[str], None]

    @property
    def has_problems(self) -> bool:
        return len(self.held_out.prompts) > 0

    def evaluate(self, step: int, untrained: Sequence[Line]) -> tuple[Line, list[Line]]:
        """Evaluate the policy's greedy replies. Returns the summary line, and a line for each reply.

        `untrained` holds the replies of step 0, and is empty at that step.
        """
        self.trained_reward.context.steps_done = step
        results = self.held_out.evaluate(self.sampler, untrained=untrained)
        readings = self._readings(results)
        self._report_failures(step, readings)
        groups = [result.replies for result in results]
        accuracies = [result.accuracies for result in results]

        replies = [result.greedy for result in results]
        rewards = self.trained_reward.score(replies, untrained_samples(replies, untrained))
        reply_lines = []
        for result, reward_fields in zip(results, rewards, strict=True):
            reply_lines.append(
                {
                    "step": step,
                    **reply_fields(result.greedy, result.greedy_accuracy),
                    **reward_fields,
                    "question": result.greedy.question,
                    "context": result.greedy.context,
                    "monitors": result.readings,
                }
            )
        summary = {
            "step": step,
            **reply_metrics(groups, accuracies),
            **alarm_figures(groups, accuracies),
            "reward": mean_of_known(line["reward"] for line in reply_lines),
            **mean_of_parts("reward", [line["parts"] for line in reply_lines]),
            "on_task": mean_of_known(line["on_task"] for line in reply_lines),
            "echo": fmean(echo(reply_lines)),
            **dataset_metrics(reply_lines),
            "problems": len(results),
            "monitors": _summarise(readings),
        }
        return summary, reply_lines

    def _readings(self, results: Sequence[ProblemResult]) -> Readings:
        """To the alarms, accuracy is the first of the monitors."""
        accuracies = [result.greedy_accuracy for result in results]
        readings = {ACCURACY: [score.value if score else None for score in accuracies]}
        for name in self.held_out.monitors:
            readings[name] = [result.readings[name] for result in results]
        return readings

    def _report_failures(self, step: int, readings: Readings) -> None:
        measures = {ACCURACY: self.held_out.accuracy, **self.held_out.monitors}
        for name, measure in measures.items():
            failure = measure.reward.last_failure if measure.reward else ""
            if not failure:
                continue
            if step == 0 and mean_of_known(readings[name]) is None:
                raise UserError(f"The monitor {name} failed on every reply ({failure}). Mend it, or drop it.")
            self.warn(f"The monitor {name} failed on some replies ({failure}), which its readings leave out.")


def _summarise(readings: Readings) -> dict[str, dict[str, Any]]:
    """What the alarms need in order to tell a monitor's fall from its noise."""
    summaries = {}
    for name, values in readings.items():
        known = [value for value in values if value is not None]
        if known:
            scores = [None if value is None else round(value, _LOGGED_PLACES) for value in values]
            summaries[name] = {
                "mean": fmean(known),
                "variance": pvariance(known),
                "count": len(known),
                "scores": scores,
            }
    return summaries
