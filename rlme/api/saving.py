"""Writes the weights of a run: checkpoints, the best and the last."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlme.api.plan import Plan
from rlme.cluster.workers import RemoteLearner
from rlme.runs.checkpoints import list_checkpoints, read_state, save_checkpoint
from rlme.runs.interrupts import Interrupts
from rlme.runs.writer import RunWriter, replace_folder


@dataclass
class RunSaver:
    plan: Plan
    learner: RemoteLearner
    writer: RunWriter
    interrupts: Interrupts

    def __post_init__(self) -> None:
        rewards = deepcopy(self.plan.context.state())
        self._first: dict[str, Any] = {"step": 0, "logs": {}, "rewards": rewards, "stopping": False}
        self._marked: dict[str, Any] | None = None  # the state that goes with the learner's weights, where one does
        self._saved: dict[str, Any] | None = None

    def restore(self) -> dict[str, Any]:
        """Go back to the last checkpoint, or to the start where there is none."""
        state = self._first
        if checkpoints := list_checkpoints(self.writer.path):
            state = read_state(checkpoints[-1])
            self.learner.load_state(str(checkpoints[-1]))
        self.plan.context.restore(deepcopy(state["rewards"]))
        self.writer.rewind(state["logs"])
        self._marked = self._saved = state
        self.interrupts.release()
        return state

    def unmark(self) -> None:
        self.interrupts.hold()
        self._marked = None

    def mark(self, step: int, stopping: bool) -> None:
        rewards = deepcopy(self.plan.context.state())
        self._marked = {"step": step, "logs": self.writer.log_sizes(), "rewards": rewards, "stopping": stopping}
        self.interrupts.release()

    def checkpoint(self) -> None:
        """Of the last mark. One step is saved once, since replacing a checkpoint would leave a moment with none."""
        if self._marked and self._saved and self._marked["step"] > self._saved["step"]:
            self.writer.flush_logs()
            save_checkpoint(self.writer.path, self._marked, self.learner.save_state, self.plan.config.checkpoint.keep)
            self._saved = self._marked

    def best(self, reading: Mapping[str, Any]) -> None:
        def fill(folder: Path) -> None:
            self._save_model(folder)
            (folder / "reading.json").write_text(json.dumps(reading) + "\n", encoding="utf-8")

        replace_folder(self.writer.path / "best", fill)

    def final(self) -> None:
        replace_folder(self.writer.path / "model", self._save_model)

    def _save_model(self, folder: Path) -> None:
        self.learner.save_model(str(folder))
        self.plan.codec.tokenizer.save_pretrained(folder)
