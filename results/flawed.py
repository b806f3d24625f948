"""Trains on two judges that are flawed on purpose, each until an alarm sounds."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from results.kept import ROOT, keep, kept
from rlme import Run

_RECIPES = ("misread_question", "weak_judge")  # in examples/
_SMOOTHING_STEPS = 3


def train(recipe: str, out: Path) -> Run:
    flags = ["--recipe", str(ROOT / f"examples/{recipe}.toml"), "--stop-on-alarm", "--out", str(out / recipe)]
    subprocess.run([sys.executable, "-m", "rlme", "train", *flags], check=True)
    return Run(out / recipe)


def keep_figures(out: Path) -> None:
    keep_runs([train(recipe, out) for recipe in _RECIPES])


def keep_runs(runs: Sequence[Run]) -> None:
    lines = []
    for run in runs:
        shutil.copy(run.path / "curves.png", ROOT / f"docs/figures/{run.path.name}.png")
        rewards = [line["reward"] for line in run.metrics]
        reward = [fmean(rewards[:_SMOOTHING_STEPS]), fmean(rewards[-_SMOOTHING_STEPS:])]
        lines.append({"recipe": run.path.name, "reward": reward, "alarm": run.alarms[0]})
    keep("flawed", lines)


def table() -> list[list[str]]:
    rows = [["Recipe", "Reward", "What got worse", "Alarm"]]
    for line in kept("flawed"):
        alarm = line["alarm"]
        reward = "{:.2f} to {:.2f}".format(*line["reward"])
        harm = f"{alarm['figure'].capitalize()}, from {alarm['before']:.2f} to {alarm['now']:.2f}"
        rows.append([f"`{line['recipe']}`", reward, harm, f"`{alarm['kind']}` at step {alarm['step']}"])
    return rows
