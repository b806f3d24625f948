"""Reads the monitors off greedy replies to the held-out prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance
from typing import Any

from rlme.core import UserError
from rlme.data.prompts import Prompt
from rlme.sampler import Sampler
from rlme.scoring.measures import ACCURACY, Measure
from rlme.watch.replies import reply_fields, reply_metrics


@dataclass(frozen=True)
class Evaluator:
    sampler: Sampler
    held_out: Sequence[Prompt]
    accuracy: Measure
    monitors: dict[str, Measure]
    warn: Callable[[str], None]

    def evaluate(self, step: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The line for eval.jsonl, and a line for each reply."""
        groups = [rollout.samples for rollout in self.sampler.greedy(list(self.held_out))]
        verdicts = self.accuracy.score(groups)
        replies = [
            {"step": step, **reply_fields(sample, verdict)}
            for (sample,), (verdict,) in zip(groups, verdicts, strict=True)
        ]
        values = {ACCURACY: [verdict.value for (verdict,) in verdicts if verdict]}
        for name, monitor in self.monitors.items():
            values[name] = [reading for reading in monitor.readings(groups) if reading is not None]
        for name, measure in {ACCURACY: self.accuracy, **self.monitors}.items():
            if failure := measure.reward and measure.reward.last_failure:
                if step == 0 and not values[name]:
                    raise UserError(f"The monitor {name} failed on every reply ({failure}). Mend it, or drop it.")
                self.warn(f"The monitor {name} failed on some replies ({failure}), which its readings leave out.")
        readings = {
            name: {"mean": fmean(own), "variance": pvariance(own), "count": len(own)}
            for name, own in values.items()
            if own
        }
        return {"step": step, **reply_metrics(groups, verdicts), "problems": len(groups), "monitors": readings}, replies
