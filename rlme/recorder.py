"""All that happens around a step: logs, held-out evaluation, health checks, alarms, curves and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, Protocol

from rlme.config import Config
from rlme.runs.display import Display
from rlme.runs.writer import RunWriter
from rlme.sampler import Rollout
from rlme.scoring.scorer import Scored
from rlme.watch.alarms import Alarms
from rlme.watch.evaluation import Evaluator
from rlme.watch.health import Health
from rlme.watch.replies import mean_of_known, reply_fields, reply_metrics

_SECONDS_BETWEEN_PLOTS = 60


class Saver(Protocol):
    def unmark(self) -> None:
        """The weights are about to move, so nothing can be saved until the next mark."""

    def mark(self, step: int, stopping: bool) -> None:
        """The logs, the rewards' state and the weights agree here."""

    def checkpoint(self) -> None: ...

    def best(self, reading: Mapping[str, Any]) -> None: ...


class Recorder:
    def __init__(
        self,
        config: Config,
        writer: RunWriter,
        display: Display,
        health: Health,
        evaluator: Evaluator,
        saver: Saver,
        model_seconds: Callable[[], float],
    ) -> None:
        """`model_seconds` tells how long the workers themselves took to sample and to update."""
        self.model_seconds = model_seconds
        self.config, self.writer, self.display = config, writer, display
        self.health, self.evaluator, self.saver = health, evaluator, saver
        self.alarms = Alarms(writer.run.metrics, writer.run.evals, writer.run.alarms)
        self.should_stop = False
        self._phases: dict[str, float] = {}
        self._step_began = self._last_plot = time.monotonic()

    def begin(self, done: int) -> None:
        self.display.begin(done, self.config.steps)
        self._step_began = time.monotonic()
        # A run that was stopped during an evaluation owes it.
        is_owed = done not in [line["step"] for line in self.writer.run.evals]
        if is_owed and (done == 0 or self._is_due(done, self.config.eval.every)):
            self._evaluate(done)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.display.phase(name)
        if name == "update":
            self.saver.unmark()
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
        verdicts = self.evaluator.accuracy.score(groups)
        lines: list[dict[str, Any]] = [
            {"step": step, "group": number, **reply_fields(sample, verdict)}
            | {"reward": score.reward, "parts": score.parts, "advantage": advantage}
            for number, columns in enumerate(zip(groups, scores, advantages, verdicts, strict=True))
            for sample, score, advantage, verdict in zip(*columns, strict=True)
        ]
        self.writer.append("rollouts", lines)
        metrics = {
            "step": step,
            "reward": mean_of_known(line["reward"] for line in lines),
            **reply_metrics(groups, verdicts),
            **learner_metrics,
            # The drawn tokens' mean surprise: an unbiased estimate that needs no further pass over the vocabulary.
            "entropy": -fmean(p for rollout in rollouts for drawn in rollout.completions for p in drawn.logprobs),
            "flat_share": fmean(not any(group) for group in advantages),
            "failed_share": fmean(line["reward"] is None for line in lines),
        }
        for part in dict.fromkeys(part for line in lines for part in line["parts"]):
            metrics[f"reward/{part}"] = mean_of_known(line["parts"].get(part) for line in lines)
        now = time.monotonic()
        metrics |= {"seconds": now - self._step_began, **self._phases}
        metrics["seconds/overhead"] = metrics["seconds"] - self._phases["seconds/score"] - self.model_seconds()
        self._step_began = now
        self.writer.append("metrics", [metrics])
        self.display.step(metrics)
        self.health.check(metrics)
        self._sound(self.alarms.after_step(metrics))
        self.saver.mark(step, self.should_stop)

        if self._is_due(step, self.config.eval.every):
            self._evaluate(step)
        if self._is_due(step, self.config.checkpoint.every):
            self.saver.checkpoint()
        if time.monotonic() - self._last_plot > _SECONDS_BETWEEN_PLOTS:
            self.writer.run.plot()
            self._last_plot = time.monotonic()

    def _is_due(self, step: int, every: int) -> bool:
        return self.should_stop or step == self.config.steps or (every > 0 and step % every == 0)

    def _evaluate(self, step: int) -> None:
        if not self.evaluator.held_out:
            return
        self.display.phase("evaluate")
        began = time.monotonic()
        line, replies = self.evaluator.evaluate(step)
        self.writer.append("eval_rollouts", replies)
        self.writer.append("eval", [line])
        self.display.evaluation(line)
        self._sound(self.alarms.after_evaluation(line))
        if self.config.monitor.keep_best and (best := self.alarms.best()) and best["step"] == step:
            self.saver.best(best)
        self.saver.mark(step, self.should_stop)
        self._step_began += time.monotonic() - began

    def _sound(self, alarms: Sequence[Mapping[str, Any]]) -> None:
        for alarm in alarms:
            self.writer.append("alarms", [alarm])
            self.display.alarm(alarm, self.writer.run)
            self.should_stop, self._last_plot = self.config.monitor.stop, -math.inf
