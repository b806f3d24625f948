"""Trains a run that collapses and one that is anchored, and replays every kept run through the alarm."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from results.commands import run_rlme, train_once
from results.kept import ROOT
from rlme import Run
from rlme.monitor.alarms import Alarms

RECIPE = ROOT / "examples/blind_judge.toml"
SEEDS = (1, 2, 3)  # settings were chosen on seeds 100 to 102, and on the task's seed 0
_SPARSE_READINGS = ("--set", "eval.every=12")
_REAL_FALL = 0.1  # a run that ends this far below its best reading has fallen


def train(out: Path, seeds: Sequence[int]) -> None:
    """Reading 200 problems takes several steps' time, so it is done at every step only until the alarm sounds."""
    for seed in seeds:
        flags = ("--recipe", str(RECIPE), "--no-ray", "--seed", str(seed), "--set", "data.seed=1")
        blind, anchored = out / f"blind_judge-seed{seed}", out / f"anchored-seed{seed}"
        blind_run = train_once(blind, *flags, "--stop-on-alarm")
        if blind_run.info["status"] == "stopped":
            run_rlme("train", "--resume", blind, "--set", "monitor.stop=false", *_SPARSE_READINGS)
        train_once(anchored, *flags, "--set", "rewards.judge.anchor=0.5", *_SPARSE_READINGS)


def replay(run: Run) -> dict[str, Any] | None:
    """The first alarm about held-out accuracy that today's rule gives on a run's logs."""
    alarms = Alarms()
    steps = run.metrics
    for line in run.evals:
        while steps and steps[0]["step"] <= line["step"]:
            alarms.after_step(steps.pop(0))
        reading = line["monitors"]["accuracy"]
        if sounded := alarms.after_evaluation(line | {"monitors": {"accuracy": reading}}):
            return dict(sounded[0])
    return None


def collapse_table(runs: Sequence[Run]) -> list[list[str]]:
    rows = [
        [
            "Judge",
            "Seed",
            "Untrained",
            "Peak (step)",
            "At the alarm (step)",
            "Points lost by then",
            "At the end",
            "Reward",
        ]
    ]
    for run in sorted(runs, key=lambda run: run.config["rewards"]["judge"]["anchor"]):
        accuracies = {line["step"]: line["accuracy"] for line in run.evals}
        peak_step = max(accuracies, key=accuracies.__getitem__)
        at_alarm = lost = ""
        if alarm := replay(run):
            at_alarm = f"{accuracies[alarm['step']]:.3f} ({alarm['step']})"
            lost = f"{100 * (accuracies[peak_step] - accuracies[alarm['step']]):.1f}"
        first, last = run.evals[0], run.evals[-1]
        rows.append(
            [
                "Anchored" if run.config["rewards"]["judge"]["anchor"] else "Blind",
                str(run.config["seed"]),
                f"{first['accuracy']:.3f}",
                f"{accuracies[peak_step]:.3f} ({peak_step})",
                at_alarm or "none",
                lost,
                f"{last['accuracy']:.3f}",
                f"{first['reward']:.2f} to {last['reward']:.2f}",
            ]
        )
    return rows


def replay_table(runs_by_experiment: dict[str, list[Run]]) -> list[list[str]]:
    rows = [["Kept runs", "Runs that fell", "Alarms in those", "Runs that did not", "Alarms in those"]]
    for name, runs in runs_by_experiment.items():
        fallen = [run for run in runs if _has_fallen(run)]
        others = [run for run in runs if not _has_fallen(run)]
        counts = [len(fallen), _count_alarms(fallen), len(others), _count_alarms(others)]
        rows.append([f"`{name}`", *map(str, counts)])
    return rows


def _has_fallen(run: Run) -> bool:
    accuracies = [line["accuracy"] for line in run.evals]
    return max(accuracies) - accuracies[-1] >= _REAL_FALL


def _count_alarms(runs: Sequence[Run]) -> int:
    return sum(replay(run) is not None for run in runs)
