"""A run's checkpoints on disk. Each is written whole or not at all, and older ones go only afterwards.

checkpoints/step-000010/state.json            a `RunState`
checkpoints/step-000010/learner.safetensors   the weights and the optimiser's state
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlme.core import UserError, first_line
from rlme.store.files import remove_folder, replace_folder

LEARNER_FILE = "learner.safetensors"


@dataclass(frozen=True, kw_only=True)
class RunState:
    """All that a resume needs beside the learner's tensors. The field names are state.json's keys."""

    step: int  # the last one that was done
    logs: dict[str, int]  # each log's size in bytes
    rewards: list[Any]  # each reward's state
    stopping: bool  # an alarm has asked the run to stop
    ahead: list[Any] = field(default_factory=list)  # the groups of the coming steps that were prefetched


def save_checkpoint(run: Path, state: RunState, save_learner: Callable[[str], None], keep: int) -> None:
    """Write a checkpoint, and then remove all but the newest `keep`."""

    def write(folder: Path) -> None:
        save_learner(str(folder))
        (folder / "state.json").write_text(json.dumps(vars(state)), encoding="utf-8")

    path = run / "checkpoints" / f"step-{state.step:06d}"
    if not path.exists():
        replace_folder(path, write)
    for old_checkpoint in list_checkpoints(run)[:-keep]:
        remove_folder(old_checkpoint)


def read_state(checkpoint: Path) -> RunState:
    try:
        state = json.loads((checkpoint / "state.json").read_text("utf-8"))
        return RunState(
            step=state["step"],
            logs=state["logs"],
            rewards=state["rewards"],
            stopping=state["stopping"],
            ahead=state.get("ahead", []),
        )
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise damaged_checkpoint(checkpoint, error) from None


def list_checkpoints(run: Path) -> list[Path]:
    """Their folders, oldest first."""
    return [path for _, path in _steps_and_paths(run)]


def last_saved_step(run: Path) -> int:
    return max((step for step, _ in _steps_and_paths(run)), default=0)


def damaged_checkpoint(checkpoint: str | Path, error: Exception) -> UserError:
    return UserError(f"{checkpoint} is damaged ({first_line(error)}). Remove it, to go on from the checkpoint before.")


def _steps_and_paths(run: Path) -> list[tuple[int, Path]]:
    checkpoints = []
    for path in (run / "checkpoints").glob("step-*"):
        step = path.name.removeprefix("step-")
        if step.isdecimal():
            checkpoints.append((int(step), path))
    return sorted(checkpoints)
