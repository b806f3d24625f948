"""Writes the weights of a run: checkpoints, the best and the last."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlme.api.plan import Plan
from rlme.cluster.workers import RemoteLearner
from rlme.runs.checkpoints import list_checkpoints, read_state, save_checkpoint
from rlme.runs.writer import RunWriter, replace_folder


@dataclass(frozen=True)
class RunSaver:
    plan: Plan
    learner: RemoteLearner
    writer: RunWriter

    def restore(self) -> int:
        """Go back to the last checkpoint, if there is one, and return its step."""
        state: dict[str, Any] = {"step": 0, "logs": {}}
        if checkpoints := list_checkpoints(self.writer.path):
            state = read_state(checkpoints[-1])
            self.learner.load_state(str(checkpoints[-1]))
            self.plan.context.restore(state["rewards"])
        self.writer.rewind(state["logs"])
        return state["step"]

    def checkpoint(self, step: int) -> None:
        state = {"step": step, "logs": self.writer.log_sizes(), "rewards": self.plan.context.state()}
        save_checkpoint(self.writer.path, state, self.learner.save_state, self.plan.config.checkpoint.keep)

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
