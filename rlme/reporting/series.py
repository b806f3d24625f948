"""Reads figures out of runs' logs, and gathers runs that differ only in their seed into a series.

The plots, the comparison table and the HTML report all start from `gather`:

    for series in gather([Run("runs/rlme-seed0"), Run("runs/rlme-seed1")]):
        print(series.label, len(series.seeds))  # RLME 2
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rlme.config import general_config
from rlme.config.changes import essential
from rlme.core import UserError
from rlme.core.names import ON_TASK, short_name
from rlme.store.folder import RunFolder, has_ended

HELD_OUT = "eval/"  # goes before the key of a figure from eval.jsonl

_METHOD_BY_REWARD = {"": "SFT", "verifiable": "RLVR", "judge": "RLME", "concise": "RLME-Concise"}
_PLAIN_RECIPES = (None, "rlvr", "rlme", "rlme_concise")  # their reward alone names the method
_SEED_SUFFIX = re.compile(r"-seed-?\d+$")  # as `rlme compare` ends its folders' names
_MOST_PATH_PARTS = 3  # in a short name

Curve = dict[int, float]  # a figure's value at each step


def figures_of(log: str, line: Mapping[str, Any]) -> dict[str, float]:
    """Pick out the finite numbers in a line of the log "metrics" or "eval", by key.

    For example, `figures_of("eval", {"step": 4, "accuracy": 0.5})` is `{"eval/accuracy": 0.5}`.
    """
    values = {}
    for name, reading in line.get("monitors", {}).items():
        values[name] = reading["mean"]
    values.update(line)

    prefix = HELD_OUT if log == "eval" else ""
    figures = {}
    for key, value in values.items():
        if key != "step" and isinstance(value, int | float) and math.isfinite(value):
            figures[prefix + key] = value
    return figures


class Logs:
    """One run's settings and logs, read once. (`RunFolder` reads a file anew each time it is asked.)"""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.config = run.config
        self.info = run.info
        self.alarms = run.alarms
        self.evals = run.evals
        self.curves: dict[str, Curve] = {}
        self._add_to_curves("metrics", run.metrics)
        self._add_to_curves("eval", self.evals)

    @property
    def has_ended(self) -> bool:
        return has_ended(self.info)

    @property
    def steps(self) -> int:
        """How many steps have been logged. Every step logs its replies' length or, in `rlme sft`, its loss."""
        return len(self.curve("length_chars") or self.curve("loss"))

    def curve(self, key: str) -> Curve:
        """The figure's value at each step. It is empty if the run never logged that figure."""
        return self.curves.get(key, {})

    def _add_to_curves(self, log: str, lines: Sequence[Mapping[str, Any]]) -> None:
        for line in lines:
            for key, value in figures_of(log, line).items():
                curve = self.curves.setdefault(key, {})
                curve[line["step"]] = value


@dataclass(frozen=True)
class Series:
    """Runs that differ only in their seed: one line in a plot, and one row in a table."""

    label: str  # the method, with a folder's name where several series share that method
    method: str
    seeds: list[Logs]


def gather(runs: Sequence[RunFolder]) -> list[Series]:
    """Group runs into series, in the order in which each series first appears."""
    all_series: list[Series] = []
    for run in runs:
        logs = Logs(run)
        for series in all_series:
            if _is_another_seed(logs, series):
                series.seeds.append(logs)
                break
        else:
            method = _method_name(logs)
            all_series.append(Series(label=method, method=method, seeds=[logs]))
    return [replace(series, label=_label(series, all_series)) for series in all_series]


def all_logs(all_series: Sequence[Series]) -> list[Logs]:
    """The logs of every seed of every series, as one list."""
    logs = []
    for series in all_series:
        logs.extend(series.seeds)
    return logs


def logged_keys(all_series: Sequence[Series]) -> list[str]:
    """The key of every figure that any of the runs logged, in the order of first appearance."""
    keys: list[str] = []
    for logs in all_logs(all_series):
        keys.extend(logs.curves)
    return list(dict.fromkeys(keys))


def short_names(paths: Sequence[str]) -> list[str]:
    """Shorten paths to the fewest last parts that tell them apart.

    For example, "runs/old/rlme" and "runs/new/rlme" become "old/rlme" and "new/rlme".
    """
    for part_count in range(1, _MOST_PATH_PARTS + 1):
        names = [_last_parts(path, part_count) for path in paths]
        if len(set(names)) == len(set(paths)):
            return names
    return list(paths)


def _last_parts(path: str, count: int) -> str:
    parts = Path(path).parts
    return str(Path(*parts[-count:]))


class _Experiment(NamedTuple):
    """All that two runs must have in common to count as seeds of one series."""

    method: str
    settings: dict[str, Any]
    python_options: Any
    data_fingerprint: str | None


def _experiment_of(logs: Logs) -> _Experiment:
    saved = logs.config
    with suppress(UserError):  # fill in the settings that are newer than the run
        saved = general_config(saved).model_dump()
    settings = essential(saved) | {"seed": None, "prompt.date": None}
    # Each seed's audit measures these options for itself, so their values may differ.
    for choice in logs.info.get("choices", []):
        for option in choice["options"]:
            settings[f"rewards.{choice['name']}.{option}"] = "auto"
    return _Experiment(
        method=_method_name(logs),
        settings=settings,
        python_options=logs.info.get("python_options"),
        data_fingerprint=logs.info.get("data_fingerprint"),
    )


def _is_another_seed(logs: Logs, series: Series) -> bool:
    for member in series.seeds:
        if member.config["seed"] == logs.config["seed"]:
            return False
    return _experiment_of(logs) == _experiment_of(series.seeds[0])


def _method_name(logs: Logs) -> str:
    """Name a run's method by its recipe or, where the recipe is a plain one, by its rewards."""
    recipe = logs.info.get("recipe")
    if recipe not in _PLAIN_RECIPES:
        return str(recipe)
    reward_names = [short_name(reward) for reward in logs.config["reward"]]
    main_names = [name for name in reward_names if name != ON_TASK]
    rewards = " + ".join(main_names or reward_names)
    return _METHOD_BY_REWARD.get(rewards, rewards)


def _label(series: Series, all_series: Sequence[Series]) -> str:
    """Label a series by its method. Series of one method are told apart by their folders' names."""
    namesakes = [other for other in all_series if other.method == series.method]
    if len(namesakes) == 1:
        return series.method

    folders = [str(namesake.seeds[0].run.path.resolve()) for namesake in namesakes]
    without_seeds = [_SEED_SUFFIX.sub("", folder) for folder in folders]
    are_still_distinct = len(set(without_seeds)) == len(folders)
    names = short_names(without_seeds if are_still_distinct else folders)
    return f"{series.method} ({names[namesakes.index(series)]})"
