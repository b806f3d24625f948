"""Writes a run folder."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from rlme.core import UserError
from rlme.runs.folder import FORMAT_VERSION, Run

LOGS = ("metrics", "eval", "rollouts", "eval_rollouts", "alarms")


def check_new_folder(path: Path) -> None:
    """Refuse, before any work, a folder that holds something or cannot be made."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists and is not an empty folder; rlme overwrites nothing. Choose another --out.")
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot make {path}: {nearest} is not a folder that you can write to. Choose another --out.")


def default_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path("runs", f"{stem}-{number}" if number > 1 else stem) for number in count(1))
    return next(path for path in candidates if not path.exists())


def replace_folder(path: Path, fill: Callable[[Path], None]) -> None:
    """Have `fill` write a folder under another name, so that `path` is never there half written."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        fill(draft)
        shutil.rmtree(path, ignore_errors=True)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class RunWriter:
    def __init__(self, path: Path, config: str, info: Mapping[str, Any]) -> None:
        self.path = path.resolve()
        self.path.mkdir(parents=True, exist_ok=True)
        self.info = {"format_version": FORMAT_VERSION, **info}
        self._replace("config.toml", config)
        self.set_status("running")
        self.run = Run(path)
        for log in LOGS:
            (self.path / f"{log}.jsonl").touch()

    def set_status(self, status: str, **details: Any) -> None:
        self._replace("run.json", json.dumps({**self.info, "status": status, **details}, indent=2) + "\n")

    def append(self, log: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / f"{log}.jsonl").open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(line) + "\n" for line in lines))

    def log_sizes(self) -> dict[str, int]:
        return {log: (self.path / f"{log}.jsonl").stat().st_size for log in LOGS}

    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Drop what was logged after a checkpoint, since those steps run again."""
        for log in LOGS:
            os.truncate(self.path / f"{log}.jsonl", sizes.get(log, 0))

    def _replace(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.partial"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.path / name)
