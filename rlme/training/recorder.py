"""All that happens around a step: logs, health checks, alarms, evaluation, checkpoints and curves."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rlme.algorithms.batch import Batch
from rlme.config import Config
from rlme.monitor.alarms import Alarms
from rlme.monitor.evaluation import Evaluator
from rlme.monitor.health import Health
from rlme.monitor.signs import find_signs
from rlme.reporting.terminal import Display
from rlme.run import Run
from rlme.scoring.ledger import Ledger
from rlme.store.writer import RunWriter
from rlme.training.checkpointer import Checkpointer
from rlme.training.step_logs import rollout_lines, step_metrics
from rlme.training.timer import StepTimer

_SECONDS_BETWEEN_PLOTS = 60


class Curves:
    """Redraws a run's curves.png now and then."""

    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self.last_drawn = time.monotonic()

    def redraw_if_due(self) -> None:
        if time.monotonic() - self.last_drawn > _SECONDS_BETWEEN_PLOTS:
            Run(self._run_folder).plot()
            self.last_drawn = time.monotonic()


class Recorder:
    def __init__(
        self,
        *,
        config: Config,
        writer: RunWriter,
        display: Display,
        timer: StepTimer,
        health: Health,
        evaluator: Evaluator,
        checkpointer: Checkpointer,
        ledger: Ledger,
    ) -> None:
        self.should_stop = False  # set by an alarm, if `monitor.stop` is on
        self._config = config
        self._writer = writer
        self._display = display
        self._timer = timer
        self._health = health
        self._evaluator = evaluator
        self._checkpointer = checkpointer
        self._ledger = ledger
        self._curves = Curves(writer.path)

        # A resumed run takes these up from its logs.
        run = writer.run
        evals = run.evals
        self._alarms = Alarms(run.metrics, evals, run.alarms)
        self._evaluated_steps = {line["step"] for line in evals}
        self._untrained_replies = [reply for reply in run.eval_rollouts if reply["step"] == 0]

    def begin(self, steps_done: int) -> None:
        """Evaluate the untrained model, or make up an evaluation that an interrupt cut short."""
        self._display.begin(steps_done, self._config.steps)
        self._timer.start_step()
        is_due = steps_done == 0 or self._is_due(steps_done, self._config.eval.every)
        if is_due and steps_done not in self._evaluated_steps:
            self._evaluate(steps_done)

    def phase(self, name: str, *, on_workers: bool = False) -> AbstractContextManager[None]:
        """Show and time one phase of a step. With `on_workers`, time spent in the driver is overhead."""
        self._display.phase(name)
        return self._timer.phase(name, on_workers)

    def hold_interrupts(self) -> None:
        """The weights are about to move, so Ctrl-C must wait until `record` has logged this step."""
        self._checkpointer.before_update()

    def record(self, batch: Batch) -> None:
        """Log a finished step, look for trouble in it, and do whatever is due after it."""
        self._writer.append("rollouts", rollout_lines(batch))
        for log, lines in batch.logs.items():
            self._writer.append(log, lines)
        metrics = step_metrics(batch) | self._timer.end_step()
        metrics |= {f"endpoints/{name}": total for name, total in self._ledger.totals.items()}
        self._writer.append("metrics", [metrics])
        self._display.step(metrics)

        self._health.check(metrics)
        self._sound(self._alarms.after_step(metrics))
        self._checkpointer.take_snapshot(batch.step, self.should_stop)

        if self._is_due(batch.step, self._config.eval.every):
            self._evaluate(batch.step)
        if self._is_due(batch.step, self._config.checkpoint.every):
            self._checkpointer.save_checkpoint()
        self._curves.redraw_if_due()

    def _is_due(self, step: int, every: int) -> bool:
        is_last_step = self.should_stop or step == self._config.steps
        return is_last_step or (every > 0 and step % every == 0)

    def _evaluate(self, step: int) -> None:
        if not self._evaluator.has_problems:
            return
        self._display.phase("evaluate")
        with self._timer.paused():
            summary, replies = self._evaluator.evaluate(step, self._untrained_replies)
            if step == 0:
                self._untrained_replies = replies
            is_comparable = len(self._untrained_replies) == len(replies)
            signs = find_signs(self._untrained_replies, replies) if is_comparable else []
            summary["signs"] = [shown.sign.kind for shown in signs]

            self._writer.append("eval_rollouts", replies)
            self._writer.append("eval", [summary])
            self._display.evaluation(summary)
            self._sound(self._alarms.after_evaluation(summary))
            self._sound(self._alarms.after_signs(step, signs))

            best = self._alarms.best()
            if self._config.monitor.keep_best and best and best["step"] == step:
                self._checkpointer.save_best_model(best)
            self._checkpointer.take_snapshot(step, self.should_stop)  # the logs have grown

    def _sound(self, alarms: Sequence[Mapping[str, Any]]) -> None:
        for alarm in alarms:
            self._writer.append("alarms", [alarm])
            self._display.alarm(alarm, self._writer.run)
            self.should_stop = self._config.monitor.stop
            self._curves.last_drawn = -math.inf  # so that the curves show it at once
