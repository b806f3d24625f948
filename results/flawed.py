"""Trains on two judges that are flawed on purpose, each until an alarm sounds."""

import shutil
from pathlib import Path
from statistics import fmean

from results.commands import train_once
from results.kept import ROOT, keep, kept
from rlme import Run

_RECIPES = ("misread_question", "weak_judge")  # in examples/
_SMOOTHING_STEPS = 3


def train(recipe: str, out: Path) -> Run:
    return train_once(out / recipe, "--recipe", ROOT / f"examples/{recipe}.toml", "--stop-on-alarm")


def keep_figures(out: Path) -> None:
    lines = []
    for recipe in _RECIPES:
        run = train(recipe, out)
        shutil.copy(run.path / "curves.png", ROOT / f"docs/figures/{recipe}.png")
        rewards = [line["reward"] for line in run.metrics]
        reward = [fmean(rewards[:_SMOOTHING_STEPS]), fmean(rewards[-_SMOOTHING_STEPS:])]
        lines.append({"recipe": recipe, "reward": reward, "alarm": run.alarms[0]})
    keep("flawed", lines)


def table() -> list[list[str]]:
    rows = [["Recipe", "Reward", "What got worse", "Alarm"]]
    for line in kept("flawed"):
        alarm = line["alarm"]
        reward = "{:.2f} to {:.2f}".format(*line["reward"])
        harm = f"{alarm['figure'].capitalize()}, from {alarm['before']:.2f} to {alarm['now']:.2f}"
        rows.append([f"`{line['recipe']}`", reward, harm, f"`{alarm['kind']}` at step {alarm['step']}"])
    return rows
