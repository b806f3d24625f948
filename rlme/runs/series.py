"""Gathers runs that differ only in their seed, and reads figures out of their logs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlme.runs.folder import Run

HELD_OUT = "eval/"  # before the key of a figure from eval.jsonl
_METHODS = {"verifiable": "RLVR", "judge": "RLME", "concise": "RLME-Concise"}
_PLAIN_RECIPES = (None, "rlvr", "rlme", "rlme_concise")  # their reward says it all
_PLACEMENT = ("cluster", "checkpoint", "log")


def figures_of(log: str, line: Mapping[str, Any]) -> dict[str, float]:
    """The numbers in a line of metrics.jsonl or eval.jsonl, by key."""
    means = {name: reading["mean"] for name, reading in line.get("monitors", {}).items()}
    return {
        HELD_OUT * (log == "eval") + key: value
        for key, value in (means | dict(line)).items()
        if key != "step" and isinstance(value, int | float) and math.isfinite(value)
    }


class Logs:
    """One run's, read once."""

    def __init__(self, run: Run) -> None:
        self.run, self.config, self.info, self.alarms = run, run.config, run.info, run.alarms
        self.curves: dict[str, dict[int, float]] = {}
        for log, lines in (("metrics", run.metrics), ("eval", run.evals)):
            for line in lines:
                for key, value in figures_of(log, line).items():
                    self.curves.setdefault(key, {})[line["step"]] = value

    def curve(self, key: str) -> dict[int, float]:
        return self.curves.get(key, {})


@dataclass(frozen=True)
class Series:
    label: str
    method: str
    seeds: list[Logs]


def gather(runs: Sequence[Run]) -> list[Series]:
    """Series of one method are told apart by their folders' names."""
    found: list[Series] = []
    for logs in map(Logs, runs):
        if series := next((own for own in found if _is_another_seed(logs, own)), None):
            series.seeds.append(logs)
        else:
            found.append(Series(_method(logs), _method(logs), [logs]))
    methods = [series.method for series in found]
    return [
        replace(series, label=f"{series.method} ({_folder_name(series)})")
        if methods.count(series.method) > 1
        else series
        for series in found
    ]


def _is_another_seed(logs: Logs, series: Series) -> bool:
    def work(own: Logs) -> tuple[Any, ...]:
        settings = {key: value for key, value in own.config.items() if key not in ("seed", *_PLACEMENT)}
        return _method(own), settings, own.info.get("python_options"), own.info.get("data_fingerprint")

    is_new = all(logs.config["seed"] != other.config["seed"] for other in series.seeds)
    return is_new and work(logs) == work(series.seeds[0])


def _method(logs: Logs) -> str:
    rewards = " + ".join(name.rpartition(":")[2] for name in logs.config["reward"])
    recipe = logs.info.get("recipe")
    return _METHODS.get(rewards, rewards) if recipe in _PLAIN_RECIPES else str(recipe)


def _folder_name(series: Series) -> str:
    name = series.seeds[0].run.path.resolve().name
    return re.sub(r"-seed-?\d+$", "", name) if len(series.seeds) > 1 else name
