"""Saves a run's weights (checkpoints, the best and the last), and restores a checkpoint.

A checkpoint is sound only if the weights, the logs and the rewards' state are all of one step. So
whenever they agree, the logs' sizes and the rewards' state are noted in a snapshot. A checkpoint is
that snapshot with the weights. During an update there is no snapshot, and Ctrl-C is made to wait.
"""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlme.cluster.learner_pool import LearnerPool
from rlme.planning.plan import Plan
from rlme.rollout.steps import TrainingRollouts
from rlme.store.checkpoints import RunState, list_checkpoints, read_state, save_checkpoint
from rlme.store.files import replace_folder
from rlme.store.writer import RunWriter
from rlme.training.interrupts import Interrupts


class Checkpointer:
    def __init__(
        self, plan: Plan, learners: LearnerPool, rollouts: TrainingRollouts, writer: RunWriter, interrupts: Interrupts
    ) -> None:
        self._plan = plan
        self._learners = learners
        self._rollouts = rollouts
        self._writer = writer
        self._interrupts = interrupts
        self._initial_state = replace(self._current_state(step=0, stopping=False), logs={})
        self._snapshot: RunState | None = None
        self._drawn_ahead = rollouts.snapshot()  # the snapshot's last part, which is waited for only to be saved
        self._saved_step = 0

    def restore(self) -> RunState:
        """Go back to the last checkpoint, or to the start if there is none."""
        state = self._initial_state
        if checkpoints := list_checkpoints(self._writer.path):
            state = read_state(checkpoints[-1])
            self._learners.load_state(str(checkpoints[-1]))
        self._plan.rewards.context.restore(deepcopy(state.rewards))
        self._rollouts.restore(state.ahead)
        self._writer.rewind(state)
        self._snapshot = state
        self._drawn_ahead = self._rollouts.snapshot()
        self._saved_step = state.step
        self._interrupts.release()
        return state

    def before_update(self) -> None:
        """The weights are about to move away from the snapshot."""
        self._interrupts.hold()
        self.discard_snapshot()

    def take_snapshot(self, step: int, stopping: bool) -> None:
        """Call this when everything is of `step`. An interrupt that was waiting is raised here."""
        self._snapshot = self._current_state(step, stopping)
        self._drawn_ahead = self._rollouts.snapshot()
        self._interrupts.release()

    def discard_snapshot(self) -> None:
        self._snapshot = None

    @property
    def has_unsaved_step(self) -> bool:
        return self._snapshot is not None and self._snapshot.step > self._saved_step

    def save_checkpoint(self) -> None:
        """Save the snapshot, if there is one. No step is saved twice: replacing it would risk having none."""
        if self._snapshot is None or not self.has_unsaved_step:
            return
        self._writer.flush_logs()
        keep = self._plan.config.checkpoint.keep
        state = replace(self._snapshot, ahead=self._drawn_ahead())
        save_checkpoint(self._writer.path, state, self._learners.save_state, keep)
        self._saved_step = self._snapshot.step
        self._writer.update_info(checkpoint_step=self._saved_step)  # so that a resume can tell if it is deleted

    def save_best_model(self, reading: Mapping[str, Any]) -> None:
        def write(folder: Path) -> None:
            self._write_model(folder)
            (folder / "reading.json").write_text(json.dumps(reading) + "\n", encoding="utf-8")

        replace_folder(self._writer.path / "best", write)

    def save_final_model(self) -> None:
        replace_folder(self._writer.path / "model", self._write_model)

    def _write_model(self, folder: Path) -> None:
        self._learners.save_model(str(folder))
        self._plan.tokenizer.save(folder)

    def _current_state(self, step: int, stopping: bool) -> RunState:
        return RunState(
            step=step,
            logs=self._writer.log_sizes(),
            rewards=deepcopy(self._plan.rewards.context.state()),
            stopping=stopping,
        )
