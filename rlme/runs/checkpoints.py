"""A run's checkpoints: written whole or not at all, and pruned only afterwards."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rlme.runs.writer import replace_folder


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted((run / "checkpoints").glob("step-*"), key=lambda path: int(path.name.removeprefix("step-")))


def read_state(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / "state.json").read_text("utf-8"))


def save_checkpoint(run: Path, state: Mapping[str, Any], save_learner: Callable[[str], None], keep: int) -> None:
    def fill(folder: Path) -> None:
        save_learner(str(folder))
        (folder / "state.json").write_text(json.dumps(state), encoding="utf-8")

    replace_folder(run / "checkpoints" / f"step-{state['step']:06d}", fill)
    for old in list_checkpoints(run)[:-keep]:
        shutil.rmtree(old)
