"""Runs the trained looped models with one loop of their two, which is where credit for every loop should show."""

import json
import shutil
from pathlib import Path

import rlme
from results.kept import keep, kept
from rlme.monitor.intervals import of_values


def keep_figures(out: Path) -> None:
    """`out` holds the finished runs of the experiment `looped`."""
    lines = []
    for folder in sorted(out.glob("*-seed*")):
        run = rlme.Run(folder)
        line = {"recipe": run.info["recipe"], "seed": run.config["seed"]}
        accuracies = {"two": run.evals[-1]["accuracy"], "one": _accuracy_with_one_loop(run, out / "one-loop")}
        lines.append(line | accuracies)
    keep("one_loop", lines)


def _accuracy_with_one_loop(run: rlme.Run, scratch: Path) -> float:
    shutil.rmtree(scratch, ignore_errors=True)
    shutil.copytree(run.path / "model", scratch)
    config = scratch / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"total_ut_steps": 1}))
    [figures] = rlme.evaluate(scratch, setup=run.path / "config.toml", samples=0, show=0, ray=False)
    return float(figures["accuracy"])


def table() -> list[list[str]]:
    lines = kept("one_loop")
    rows = [["Loops at test time", "grpo", "looped_rltt", "Difference, seed by seed"]]
    for loops in ("two", "one"):
        plain = [line[loops] for line in lines if line["recipe"] == "grpo"]
        credited = [line[loops] for line in lines if line["recipe"] == "looped_rltt"]
        differences = [after - before for before, after in zip(plain, credited, strict=True)]
        rows.append([loops.capitalize(), *(of_values(values).text(3) for values in (plain, credited, differences))])
    return rows
