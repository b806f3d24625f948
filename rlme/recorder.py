"""All that happens around a step: logs, held-out evaluation, health checks, curves and checkpoints."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rlme.config import Config
from rlme.core import Sample
from rlme.data.prompts import Prompt
from rlme.health import Health
from rlme.runs.display import Display
from rlme.runs.writer import RunWriter
from rlme.sampler import Rollout, Sampler
from rlme.scoring.scorer import Accuracy, Scored

_SECONDS_BETWEEN_PLOTS = 30


@dataclass
class Recorder:
    config: Config
    writer: RunWriter
    display: Display
    health: Health
    sampler: Sampler
    accuracy: Accuracy
    held_out: Sequence[Prompt]
    save_checkpoint: Callable[[int], None]
    _phases: dict[str, float] = field(default_factory=dict)
    _step_began: float = 0.0
    _last_plot: float = 0.0

    def begin(self, done: int) -> None:
        self.display.begin(done, self.config.steps)
        self._step_began = time.monotonic()
        if done == 0:
            self._evaluate(0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.display.phase(name)
        began = time.monotonic()
        yield
        self._phases[f"seconds/{name}"] = time.monotonic() - began

    def record(
        self,
        step: int,
        rollouts: Sequence[Rollout],
        scores: Sequence[Sequence[Scored]],
        advantages: Sequence[Sequence[float]],
        learner_metrics: Mapping[str, float],
    ) -> None:
        groups = [rollout.samples for rollout in rollouts]
        verdicts = self.accuracy.verdicts(groups)
        lines = [
            _rollout_line(step, number, *entry)
            for number, columns in enumerate(zip(groups, scores, advantages, verdicts, strict=True))
            for entry in zip(*columns, strict=True)
        ]
        self.writer.append("rollouts", lines)
        metrics = {
            "step": step,
            "reward": _mean(line["reward"] for line in lines),
            **_reply_metrics(groups, verdicts),
            **learner_metrics,
            # The drawn tokens' mean surprise: an unbiased estimate that needs no further pass over the vocabulary.
            "entropy": -fmean(p for rollout in rollouts for drawn in rollout.completions for p in drawn.logprobs),
            "flat_share": fmean(not any(group) for group in advantages),
            "failed_share": fmean(line["reward"] is None for line in lines),
        }
        for part in dict.fromkeys(part for line in lines for part in line["parts"]):
            metrics[f"reward/{part}"] = _mean(line["parts"].get(part) for line in lines)
        now = time.monotonic()
        metrics |= {"seconds": now - self._step_began, **self._phases}
        self._step_began = now
        self.writer.append("metrics", [metrics])
        self.display.step(metrics)
        self.health.check(metrics)

        if self._is_due(step, self.config.eval.every):
            self._evaluate(step)
        if self._is_due(step, self.config.checkpoint.every):
            self.save_checkpoint(step)
        if time.monotonic() - self._last_plot > _SECONDS_BETWEEN_PLOTS:
            self.writer.run.plot()
            self._last_plot = time.monotonic()

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.config.steps or (every > 0 and step % every == 0)

    def _evaluate(self, step: int) -> None:
        if not self.held_out:
            return
        self.display.phase("evaluate")
        began = time.monotonic()
        groups = [rollout.samples for rollout in self.sampler.greedy(self.held_out)]
        verdicts = self.accuracy.verdicts(groups)
        line = {"step": step, **_reply_metrics(groups, verdicts), "problems": len(groups)}
        replies = [
            {"step": step, **_reply_fields(sample), "correct": verdict}
            for (sample,), (verdict,) in zip(groups, verdicts, strict=True)
        ]
        self.writer.append("eval_rollouts", replies)
        self.writer.append("eval", [line])
        self.display.evaluation(line)
        self._step_began += time.monotonic() - began


def _reply_fields(sample: Sample) -> dict[str, Any]:
    finish = "length" if sample.truncated else "stop"
    return {"prompt": sample.prompt, "text": sample.text, "extracted": sample.extracted, "finish_reason": finish}


def _rollout_line(
    step: int, group: int, sample: Sample, score: Scored, advantage: float, verdict: float | None
) -> dict[str, Any]:
    scored = {"reward": score.reward, "parts": score.parts, "advantage": advantage, "correct": verdict}
    return {"step": step, "group": group, **_reply_fields(sample), **scored}


def _reply_metrics(groups: Sequence[Sequence[Sample]], verdicts: Sequence[Sequence[float | None]]) -> dict[str, Any]:
    samples = [sample for group in groups for sample in group]
    return {
        "accuracy": _mean(verdict for group in verdicts for verdict in group),
        "length_chars": fmean(len(sample.text) for sample in samples),
        "length_tokens": fmean(len(sample.tokens) for sample in samples),
        "truncated_share": fmean(sample.truncated for sample in samples),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
