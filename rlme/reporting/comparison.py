"""Sums up series of runs in a table, and says which of their differences are within the noise.

`rlme compare` prints the table and the findings, and the HTML report shows them:

    comparison = Comparison(gather(runs))
    header, *rows = comparison.table()
    sentences = comparison.findings()
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean, median_high
from typing import Any

from rlme.monitor.intervals import Interval, are_shares, as_json, of_values, wilson
from rlme.reporting.series import HELD_OUT, Logs, Series, all_logs

TARGET = 0.9  # the held-out accuracy that the table counts the steps to, by default

# Goes under the table, to say how to read it.
TABLE_NOTE = (
    "Greedy replies to held-out problems, at the last evaluation; means over seeds. In brackets: "
    "95% intervals, of accuracy over both seeds and problems, and of the rest over seeds."
)


@dataclass(frozen=True)
class Outcome:
    """What one series achieved: a row of the table."""

    label: str
    seeds: Sequence[Logs]
    evaluations: Sequence[dict[str, Any]]  # a line of eval.jsonl for each seed that has one

    @cached_property
    def figures(self) -> dict[str, Interval]:
        """The means over seeds of accuracy, its parts, length and the other monitors."""
        if not self.evaluations:
            return {}
        figures_by_seed = [_compared_figures(evaluation) for evaluation in self.evaluations]
        means = {}
        for key in figures_by_seed[0]:
            values = [figures[key] for figures in figures_by_seed if key in figures]
            means[key] = self._mean_over_seeds(key, values)
        return means

    @property
    def measures_quality(self) -> bool:
        """Whether it has any held-out figure besides length."""
        return bool(self.figures.keys() - {"length_chars"})

    @property
    def seconds(self) -> float | None:
        """How long a seed's steps took in all, on average. None where no seed logged times."""
        totals = []
        for logs in self.seeds:
            step_seconds = logs.curve("seconds")
            if step_seconds:
                totals.append(sum(step_seconds.values()))
        return fmean(totals) if totals else None

    @property
    def alarmed_seed_count(self) -> int:
        return sum(1 for logs in self.seeds if logs.alarms)

    def steps_to(self, target: float) -> list[int | None]:
        """The step at which each seed's held-out accuracy first reached `target`, or None."""
        first_steps = []
        for logs in self.seeds:
            accuracies = logs.curve(f"{HELD_OUT}accuracy")
            steps_on_target = [step for step, accuracy in accuracies.items() if accuracy >= target]
            first_steps.append(min(steps_on_target, default=None))
        return first_steps

    def _mean_over_seeds(self, key: str, values: Sequence[float]) -> Interval:
        if key.startswith("accuracy") and are_shares(values):
            return over_seeds_and_problems(values, _graded_problem_count(self.evaluations[0]))
        if key == "length_chars":
            return of_values(values).at_least(0)
        return of_values(values)


class Comparison:
    """Sets series of runs side by side: as a table, as findings in words, or as JSON."""

    def __init__(self, all_series: Sequence[Series], target: float = TARGET) -> None:
        self.target = target
        self.outcomes = [_final_outcome(series) for series in all_series]
        self._runs = all_logs(all_series)
        self._untrained = _shared_start(self._runs)

    def table(self) -> list[list[str]]:
        """The header, then the rows. A column with nothing in it is left out."""
        outcomes = list(self.outcomes)
        if self._untrained is not None:
            outcomes.insert(0, self._untrained)
        keys = self._figure_keys()
        rows = [self._row(outcome, keys) for outcome in outcomes]

        header = []
        for column in rows[0]:
            if any(row[column] for row in rows):
                header.append(column)
        table = [header]
        for row in rows:
            table.append([row[column] for column in header])
        return table

    def findings(self) -> list[str]:
        """Say how each pair of series differs, and then give any reasons to distrust the table."""
        findings = []
        for first, second in combinations(self.outcomes, 2):
            findings.append(_describe_difference(first, second))
        for outcome in self.outcomes:
            if warning := _audit_warning(outcome):
                findings.append(warning)
        for logs in self._runs:
            if not logs.has_ended:
                findings.append(self._describe_unfinished(logs))
        if not any(outcome.measures_quality for outcome in self.outcomes):
            remedy = "That needs a few labels in --eval-data, or a --monitor."
            findings.append(f"Nothing here measures quality. {remedy}")
        return findings

    def as_json(self) -> dict[str, Any]:
        """The contents of summary.json."""
        recipes = [self._outcome_as_json(outcome) for outcome in self.outcomes]
        return {"target": self.target, "recipes": recipes, "findings": self.findings()}

    def _outcome_as_json(self, outcome: Outcome) -> dict[str, Any]:
        return {
            "label": outcome.label,
            "seeds": [logs.config["seed"] for logs in outcome.seeds],
            **as_json(outcome.figures),
            "steps_to_target": outcome.steps_to(self.target),
            "seconds": outcome.seconds,
            "alarms": outcome.alarmed_seed_count,
        }

    def _figure_keys(self) -> list[str]:
        """The figures that get a column. A part of accuracy that is 0 in every series gets none."""
        keys = set()
        for outcome in self.outcomes:
            for key, figure in outcome.figures.items():
                is_accuracy_part = "accuracy/" in key
                if figure.value or not is_accuracy_part:
                    keys.add(key)
        return sorted(keys)

    def _row(self, outcome: Outcome, keys: Sequence[str]) -> dict[str, str]:
        """The outcome's cells, by their columns' headings."""
        steps = sorted({evaluation["step"] for evaluation in outcome.evaluations})
        row = {
            "Recipe": outcome.label,
            "Seeds": str(len(outcome.seeds)) if outcome.seeds else "",
            "Step": ", ".join(str(step) for step in steps),
        }
        for key in keys:
            heading = _figure_name(key).capitalize()
            figure = outcome.figures.get(key)
            row[heading] = "" if figure is None else figure.text(_decimal_places(key))
        row[f"Steps to {self.target:g}"] = _steps_to_target_cell(outcome, self.target)
        row["Minutes"] = "" if outcome.seconds is None else f"{outcome.seconds / 60:.1f}"
        row["Alarms"] = _alarms_cell(outcome)
        return row

    def _describe_unfinished(self, logs: Logs) -> str:
        is_counted = any(logs in outcome.seeds for outcome in self.outcomes)
        fate = "counts as of its last evaluation" if is_counted else "is left out of the table"
        return f"{logs.run.path} is {logs.info.get('status')}, and {fate}."


# Outcomes and their figures


def over_seeds_and_problems(shares: Sequence[float], problems: int) -> Interval:
    """The seeds' mean accuracy, with an interval for the noise of both the seeds and the problems.

    Every seed meets the same problems, so more seeds do not lessen the problems' noise. The two
    add as squares.
    """
    over_problems = wilson(fmean(shares), problems)
    mean = over_problems.value
    seed_margin = of_values(shares).high - mean if len(shares) > 1 else 0
    margin_below = math.hypot(mean - over_problems.low, seed_margin)
    margin_above = math.hypot(over_problems.high - mean, seed_margin)
    return Interval(mean, max(0.0, mean - margin_below), min(1.0, mean + margin_above))


def _final_outcome(series: Series) -> Outcome:
    """Sum up a series by its seeds' last evaluations. Unfinished seeds count only if all are."""
    ended_seeds = [logs for logs in series.seeds if logs.has_ended]
    seeds = ended_seeds or series.seeds
    last_evaluations = [logs.evals[-1] for logs in seeds if logs.evals]
    return Outcome(series.label, seeds, last_evaluations)


def _shared_start(runs: Sequence[Logs]) -> Outcome | None:
    """The row for the untrained model, if every run's first evaluation gave the same figures."""
    starts = [Outcome("Untrained", seeds=(), evaluations=logs.evals[:1]) for logs in runs]
    for start in starts:
        if not start.figures or start.figures != starts[0].figures:
            return None
    return starts[0] if starts else None


def _compared_figures(evaluation: Mapping[str, Any]) -> dict[str, float]:
    """Pick accuracy, its parts, length and the other monitors out of a line of eval.jsonl."""
    figures = {}
    for key, value in evaluation.items():
        is_of_dataset = key.startswith("data/") and key.endswith(("/accuracy", "/loss"))
        is_compared = key.startswith(("accuracy", "length_chars")) or key == "loss" or is_of_dataset
        if is_compared and value is not None:
            figures[key] = value
    for name, reading in evaluation.get("monitors", {}).items():
        if name != "accuracy" and reading["mean"] is not None:
            figures[f"monitor/{name}"] = reading["mean"]
    return figures


def _graded_problem_count(evaluation: Mapping[str, Any]) -> int:
    reading = evaluation.get("monitors", {}).get("accuracy")
    return reading["count"] if reading else evaluation["problems"]


# Cells of the table


def _steps_to_target_cell(outcome: Outcome, target: float) -> str:
    """The median over seeds, in which a seed that never got there counts as the slowest."""
    if "accuracy" not in outcome.figures or not outcome.seeds:
        return ""
    steps = outcome.steps_to(target)
    median = median_high(math.inf if step is None else step for step in steps)
    cell = "never" if median == math.inf else str(median)

    arrivals = len(steps) - steps.count(None)
    if 0 < arrivals < len(steps):
        cell += f" ({arrivals} of {len(steps)} seeds got there)"
    return cell


def _alarms_cell(outcome: Outcome) -> str:
    if not outcome.seeds:
        return ""
    if outcome.alarmed_seed_count:
        return f"in {outcome.alarmed_seed_count} of {len(outcome.seeds)}"
    return "none" if outcome.measures_quality else "none, with no labels or second reward to go by"


def _figure_name(key: str) -> str:
    if key == "length_chars":
        return "characters"
    return key.removeprefix("accuracy/").removeprefix("data/").replace("/", " ")


def _decimal_places(key: str) -> int:
    return 1 if key == "length_chars" else 3


# Findings


def _describe_difference(first: Outcome, second: Outcome) -> str:
    """Say how the second series differs from the first, in accuracy and in length."""
    opening = f"{second.label} against {first.label}:"
    gaps = []
    for key in ("accuracy", "length_chars"):
        if key in first.figures and key in second.figures:
            gaps.append(_describe_gap(key, first, second))
    if not gaps:
        return f"{opening} there are no held-out figures to compare."

    description = f"{opening} {'; '.join(gaps)}."
    first_data = first.seeds[0].info.get("data_fingerprint")
    second_data = second.seeds[0].info.get("data_fingerprint")
    if first_data != second_data:
        description += " Their data differ."
    return description


def _describe_gap(key: str, first: Outcome, second: Outcome) -> str:
    """Give the gap in one figure, as in "accuracy +0.100 (0.020 to 0.180), beyond the noise"."""
    gap = second.figures[key].minus(first.figures[key])
    interval_holds_zero = gap.is_known and gap.low <= 0 <= gap.high
    if gap.value == 0 or interval_holds_zero:
        verdict = "within the noise"
    elif min(len(first.seeds), len(second.seeds)) == 1:
        verdict = "which one seed cannot tell from noise"
    else:
        verdict = "beyond the noise"
    sign = "+" if gap.value > 0 else ""
    return f"{_figure_name(key)} {sign}{gap.text(_decimal_places(key))}, {verdict}"


def _audit_warning(outcome: Outcome) -> str | None:
    """Repeat the worst that any seed's quick audit held against its judge, if anything."""
    audits = [logs.info["audit"] for logs in outcome.seeds if logs.info.get("audit")]
    judge = f"the judge of {outcome.label}"
    for audit in audits:
        if audit["fit"] is False:
            return f"The quick audit found {judge} not fit to train on."
    for audit in audits:
        for findings in audit["judges"]:
            if findings.get("doubt"):
                return f"The quick audit left {judge} in doubt. Run `rlme audit` on it."
    return None
