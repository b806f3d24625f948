"""Sums up series of runs in a table, and says which of their differences are within the noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, median_high
from typing import Any

from rlme.intervals import Interval, of_values, wilson
from rlme.runs.series import HELD_OUT, Logs, Series

TARGET = 0.9
METHOD = (
    "Greedy replies to held-out problems, at the last evaluation; means over seeds. In brackets: 95% intervals, of "
    "accuracy over both seeds and problems, and of length over seeds."
)


@dataclass(frozen=True)
class Outcome:
    label: str
    seeds: int
    figures: dict[str, Interval]  # held out: accuracy, its parts, and length
    steps_to_target: tuple[int | None, ...] = ()  # for each seed
    seconds: float | None = None
    alarms: int = 0  # the seeds that raised one
    task: Any = None  # outcomes with another are of other problems


class Comparison:
    def __init__(self, series: Sequence[Series], target: float = TARGET) -> None:
        self.target, self.outcomes = target, [_outcome(own, target) for own in series]
        self._runs = [logs for own in series for logs in own.seeds]
        starts = [_held_out([logs], last=False) for logs in self._runs]
        is_one_start = starts[0] and all(start == starts[0] for start in starts)
        self.untrained = Outcome("Untrained", 0, starts[0]) if is_one_start else None

    def table(self) -> list[list[str]]:
        """The header, then the rows. A column with nothing in it is left out."""
        rows = [self._row(outcome) for outcome in filter(None, [self.untrained, *self.outcomes])]
        columns = [column for column in rows[0] if any(row[column] for row in rows)]
        return [columns, *([row[column] for column in columns] for row in rows)]

    def findings(self) -> list[str]:
        unfinished = [logs for logs in self._runs if logs.info.get("status") != "finished"]
        return [
            *(" ".join(_differences(*pair)) for pair in combinations(self.outcomes, 2)),
            *(f"{logs.run.path} is {logs.info.get('status')}, and counts as far as it got." for logs in unfinished),
        ]

    def as_json(self) -> dict[str, Any]:
        def plain(outcome: Outcome) -> dict[str, Any]:
            intervals = {key: [own.low, own.high] for key, own in outcome.figures.items() if own.is_known}
            facts = {key: value for key, value in vars(outcome).items() if key not in ("figures", "task")}
            return facts | {key: own.value for key, own in outcome.figures.items()} | {"intervals": intervals}

        return {"target": self.target, "recipes": list(map(plain, self.outcomes)), "findings": self.findings()}

    def _row(self, outcome: Outcome) -> dict[str, str]:
        row = {"Recipe": outcome.label, "Seeds": str(outcome.seeds or "")}
        keys = {key for own in self.outcomes for key, figure in own.figures.items() if figure.value or "/" not in key}
        for key in sorted(keys):
            row[_name(key).capitalize()] = outcome.figures[key].text(_places(key)) if key in outcome.figures else ""
        return row | {
            f"Steps to {self.target:g}": _steps(outcome.steps_to_target) if "accuracy" in outcome.figures else "",
            "Minutes": "" if outcome.seconds is None else f"{outcome.seconds / 60:.1f}",
            "Alarms": f"in {outcome.alarms} of {outcome.seeds}" if outcome.alarms else "none" * bool(outcome.seeds),
        }


def _outcome(series: Series, target: float) -> Outcome:
    seeds = series.seeds
    curves = [logs.curve(f"{HELD_OUT}accuracy") for logs in seeds]
    reached = tuple(min((step for step, value in own.items() if value >= target), default=None) for own in curves)
    times = [sum(logs.curve("seconds").values()) for logs in seeds if logs.curve("seconds")]
    alarms, task = sum(bool(logs.alarms) for logs in seeds), seeds[0].info.get("data_fingerprint")
    return Outcome(series.label, len(seeds), _held_out(seeds), reached, fmean(times) if times else None, alarms, task)


def _held_out(seeds: Sequence[Logs], last: bool = True) -> dict[str, Interval]:
    lines = [evals[-1 if last else 0] for logs in seeds if (evals := logs.run.evals)]
    keys = [key for key in (lines[0] if lines else ()) if key.startswith("accuracy") or key == "length_chars"]
    figures = {}
    for key in keys:
        if values := [line[key] for line in lines if line.get(key) is not None]:
            is_share = key != "length_chars" and 0 <= min(values) <= max(values) <= 1
            count = lines[0]["monitors"]["accuracy"]["count"] if is_share else 0
            figures[key] = over_seeds_and_problems(values, count) if is_share else of_values(values)
    return figures


def over_seeds_and_problems(shares: Sequence[float], problems: int) -> Interval:
    """Every seed meets the same problems, so more seeds do not lessen the problems' noise. The two add as squares."""
    value, low, high = wilson(fmean(shares), problems)
    seeds = of_values(shares).high - value if len(shares) > 1 else 0
    return Interval(
        value, max(0.0, value - math.hypot(value - low, seeds)), min(1.0, value + math.hypot(high - value, seeds))
    )


def _differences(first: Outcome, second: Outcome) -> Iterator[str]:
    yield f"{second.label} against {first.label}:"
    keys = [key for key in ("accuracy", "length_chars") if key in first.figures and key in second.figures]
    if not keys:
        yield "there are no held-out figures to compare."
        return
    verdicts = []
    for key in keys:
        gap = second.figures[key].minus(first.figures[key])
        if gap.is_known and gap.low <= 0 <= gap.high:
            verdict = "within the noise"
        elif min(first.seeds, second.seeds) == 1:
            verdict = "which one seed cannot tell from noise"
        else:
            verdict = "beyond the noise"
        verdicts.append(f"{_name(key)} {'+' * (gap.value > 0)}{gap.text(_places(key))}, {verdict}")
    yield f"{'; '.join(verdicts)}."
    if first.task != second.task:
        yield "Their data differ."


def _steps(reached: Sequence[int | None]) -> str:
    """The median, in which a seed that never got there counts as the slowest."""
    if not reached:
        return ""
    middle, arrived = (
        median_high(math.inf if step is None else step for step in reached),
        sum(s is not None for s in reached),
    )
    share = f" ({arrived} of {len(reached)} seeds got there)" if 0 < arrived < len(reached) else ""
    return ("never" if middle == math.inf else str(middle)) + share


def _name(key: str) -> str:
    return "characters" if key == "length_chars" else key.removeprefix("accuracy/")


def _places(key: str) -> int:
    return 1 if key == "length_chars" else 3
