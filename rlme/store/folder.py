"""Reads a run folder. writer.py writes one."""

import json
import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlme.core import UserError, first_line

FORMAT_VERSION = 1
START = "start"  # the folder with the model that a run began with, if that came from a run or an adapter
# What readers look up in config.toml without a default. Every run writes them.
_ALWAYS_IN_CONFIG = {"steps": int, "seed": int, "reward": dict, "model": dict, "data": dict, "eval": dict}


class RunFolder:
    """A run folder, finished or not. Each property reads its file anew."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / "run.json").is_file():
            raise UserError(
                f"{path} is not a run folder: it has no run.json. Give the folder that `rlme train` "
                "made; a run that ended before it made one must start anew."
            )
        version = self.info.get("format_version")
        if version != FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, and this rlme reads format {FORMAT_VERSION}. Upgrade rlme.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def info(self) -> dict[str, Any]:
        """The contents of run.json: the status, the audit, the verdict, the versions and so on."""
        return self._read_document("run.json", json.loads)

    @property
    def config(self) -> dict[str, Any]:
        """The settings in config.toml."""
        name = "config.toml"
        draft_name = ".config.toml.partial"
        if not (self.path / name).exists() and (self.path / draft_name).exists():
            name = draft_name  # the run died between writing run.json and renaming its settings
        settings = self._read_document(name, tomllib.loads)
        for key, kind in _ALWAYS_IN_CONFIG.items():
            if not isinstance(settings.get(key), kind):
                raise UserError(f"{self.path / name} is damaged (it lacks `{key}`). Restore it from a copy.")
        return settings

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A line for each training step."""
        return self._read_log("metrics")

    @property
    def evals(self) -> list[dict[str, Any]]:
        """A line for each held-out evaluation."""
        return self._read_log("eval")

    @property
    def rollouts(self) -> list[dict[str, Any]]:
        """A line for each training episode."""
        return self._read_log("rollouts")

    @property
    def eval_rollouts(self) -> list[dict[str, Any]]:
        """A line for each held-out reply."""
        return self._read_log("eval_rollouts")

    @property
    def alarms(self) -> list[dict[str, Any]]:
        """A line for each alarm that sounded."""
        return self._read_log("alarms")

    @property
    def reviews(self) -> list[dict[str, Any]]:
        """A line for each answer that a person gave in `rlme review`."""
        return self._read_log("review")

    @property
    def best(self) -> dict[str, Any] | None:
        """The step, the monitor and the value of the reading whose weights are in best/."""
        if not (self.path / "best").is_dir():
            return None
        return self._read_document("best/reading.json", json.loads)

    @property
    def verdict(self) -> dict[str, Any] | None:
        """Its `outcome`, `reasons`, `advice` and `examples`; None until the run ends."""
        return self.info.get("verdict")

    def _read_document(self, name: str, parse: Callable[[str], Any]) -> dict[str, Any]:
        path = self.path / name
        try:
            return dict(parse(path.read_text("utf-8-sig")))
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Restore it from a copy.") from None

    def _read_log(self, name: str) -> list[dict[str, Any]]:
        path = self.path / f"{name}.jsonl"
        if not path.exists():
            return []
        *whole_lines, _still_being_written = path.read_bytes().split(b"\n")
        lines = []
        for number, line in enumerate(whole_lines, 1):
            try:
                lines.append(json.loads(line))
            except ValueError:
                raise UserError(f"{path}, line {number} is damaged. Restore the file, or remove that line.") from None
        return lines


def has_ended(info: Mapping[str, Any]) -> bool:
    """Whether the run with this run.json reached its last step, or stopped at an alarm."""
    return info.get("status") in ("finished", "stopped")


def run_folders(path: str | Path) -> list[Path]:
    """The runs inside a folder of runs, such as `rlme compare` makes. Any other path gives none."""
    folder = Path(path).expanduser()
    if not os.path.isdir(folder):  # noqa: PTH112 - pathlib raises on a name that is too long
        return []
    if (folder / "run.json").exists():
        return []
    return sorted(info.parent for info in folder.glob("*/run.json"))


def open_runs(folders: Sequence[Path]) -> list[RunFolder]:
    """Open each run, and each run inside any folder of runs."""
    runs: list[RunFolder] = []
    for folder in folders:
        runs += map(RunFolder, run_folders(folder) or [folder])
    return runs


def output_path(folders: Sequence[Path], out: Path | None, default_name: str) -> Path:
    """Where a picture or a report of these goes: to `out`, else into a lone folder, else right here."""
    if out:
        return out.expanduser()
    parent = folders[0] if len(folders) == 1 else Path()
    return (parent / default_name).expanduser()
