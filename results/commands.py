"""Runs rlme as a user would, in a process of its own, so that one run's memory is free before the next."""

import subprocess
import sys
from pathlib import Path

from rlme import Run


def run_rlme(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "rlme", *arguments], check=True)


def train_once(folder: Path, *flags: str | Path) -> Run:
    """A run that was cut short is resumed, and one that has ended is not trained again."""
    if not (folder / "run.json").exists():
        run_rlme("train", *flags, "--out", folder)
    elif Run(folder).info["status"] not in ("finished", "stopped"):
        run_rlme("train", *flags, "--resume", folder)
    return Run(folder)
