"""Draws logged figures over a shared step axis: by default, accuracy above length.

These are the curves of `rlme plot`, `rlme compare`, the HTML report and a run's curves.png. Each
logged figure has a panel, and each series of runs has a line in every panel:

    plot_runs([Run("runs/a"), Run("runs/b")], Path("entropy.png"), keys=["entropy"])
"""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rlme.core import UserError, suggest
from rlme.monitor.intervals import are_shares, of_values
from rlme.monitor.step_alarms import STEP_ALARMS
from rlme.reporting.charts import COLOURS, add_caption, add_legend, check_picture, save
from rlme.reporting.series import HELD_OUT, Curve, Logs, Series, all_logs, gather, logged_keys
from rlme.store.folder import RunFolder

SMOOTHING = 5  # the steps that a training curve is averaged over, by default


class _Look(NamedTuple):
    """How one series is drawn."""

    colour: str
    dashes: str

    @property
    def line_style(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": self.dashes, "linewidth": 2.2}


_PAPER_LOOKS = {
    "RLVR": _Look("#6b6b6b", ":"),
    "RLME": _Look("#1f6fd0", "-"),
    "RLME-Concise": _Look("#e8559b", "--"),
}
_OTHER_METHODS_DASHES = "-."
_ALARM_COLOUR = "#c62828"
_HELD_OUT_DOTS: dict[str, Any] = {
    "marker": "o",
    "markeredgecolor": "white",
    "markersize": 8,
    "clip_on": False,
    "zorder": 3,
    "in_layout": False,
}
_AXIS_LABELS = {
    "accuracy": "Accuracy",
    "eval/accuracy": "Held-out accuracy",
    "reward": "Trained reward",
    "loss": "Loss",
    **{name: name.replace("_", " ").capitalize() for name in STEP_ALARMS},
    "on_task": "On task",
    "echo": "Echoes",
    "length_chars": "Length (characters)",
    "eval/length_chars": "Held-out length (characters)",
}
# The P(yes) of a rubric's criterion, or of a judge's question that has a name.
_CRITERION = re.compile(r"reward/[^/]+/p_yes/(?!judge\d+/question\d+$)(?P<name>.+)")
_OF_DATASET = re.compile(r"data/(?P<name>[^/]+)/(?P<figure>\w+)")
_MOST_CRITERIA = 8  # or datasets, that are drawn unasked
_LABEL_CHARACTERS = 16  # in a line of a criterion's label
_FIGURE_WIDTH = 7.5  # in inches, like every size of a figure here
_MOST_GRID_COLUMNS = 3
_ALARM_LABEL_GAP = 3  # in points, above the panel
_ALARM_LABEL_HEIGHT = 12  # in points


def plot_runs(runs: Sequence[RunFolder], out: Path, keys: Sequence[str] = (), smoothing: int = SMOOTHING) -> Path:
    """Draw the runs' curves to the picture file `out`, and return its path."""
    check_picture(out)
    figure = draw_curves(gather(runs), keys, smoothing)
    return save(figure, out)


def draw_curves(all_series: Sequence[Series], keys: Sequence[str] = (), smoothing: int = SMOOTHING) -> Figure:
    """Draw a wide panel for each key, one above another. With no keys, draw the usual ones."""
    keys = _choose_keys(all_series, keys)
    height = 3.4 + 1.4 * len(keys)
    return _draw(all_series, keys, smoothing, columns=1, size=(_FIGURE_WIDTH, height))


def draw_grid(all_series: Sequence[Series], keys: Sequence[str]) -> Figure:
    """Draw a small panel for each key, several to a row."""
    columns = min(_MOST_GRID_COLUMNS, len(keys))
    rows = math.ceil(len(keys) / columns)
    width = max(_FIGURE_WIDTH, 3.7 * columns)
    height = 1 + 2.3 * rows
    return _draw(all_series, keys, SMOOTHING, columns, size=(width, height))


def smooth(curve: Curve, window: int) -> Curve:
    """Take a moving average over `window` steps. It is centred, so that the curve does not lag."""
    values = list(curve.values())
    steps_before = (window - 1) // 2
    steps_after = window // 2
    smoothed = {}
    for index, step in enumerate(curve):
        start = max(0, index - steps_before)
        end = index + steps_after + 1
        smoothed[step] = fmean(values[start:end])
    return smoothed


# Which figures to draw


def _choose_keys(all_series: Sequence[Series], asked_keys: Sequence[str]) -> list[str]:
    """Check the keys that were asked for, or choose the usual ones if there are none."""
    logged = logged_keys(all_series)
    if not logged:
        folder = all_series[0].seeds[0].run.path
        raise UserError(f"{folder} has no steps to draw yet. Try again after its first step.")

    # The panel for "accuracy" also shows "eval/accuracy", so either makes that key known.
    known_keys = set(logged)
    for key in logged:
        known_keys.add(key.removeprefix(HELD_OUT))
    for key in asked_keys:
        if key not in known_keys:
            raise UserError(f"No run here has a figure under {key}. {suggest(key, known_keys)}")

    keys = asked_keys or _usual_keys(all_series, has_accuracy="accuracy" in known_keys)
    return [key for key in dict.fromkeys(keys) if key in known_keys]


def _usual_keys(all_series: Sequence[Series], has_accuracy: bool) -> list[str]:
    alarmed_keys = []
    for logs in all_logs(all_series):
        for alarm in logs.alarms:
            alarmed_keys.append(_key_of(alarm))

    logged = logged_keys(all_series)
    keys = ["accuracy" if has_accuracy else "reward", "length_chars"]
    if any(not logs.config["reward"] for logs in all_logs(all_series)):  # a run of `rlme sft`
        keys.insert(0, "loss")
    figure_by_dataset = {}
    for figure in ("reward", "accuracy", "loss"):  # a later one is preferred
        for key in logged:
            if (match := _OF_DATASET.fullmatch(key.removeprefix(HELD_OUT))) and match["figure"] == figure:
                figure_by_dataset[match["name"]] = match[0]
    keys += list(figure_by_dataset.values())[:_MOST_CRITERIA]
    criteria = [key for key in logged if _CRITERION.fullmatch(key)]
    keys += criteria[:_MOST_CRITERIA]
    if alarmed_keys:
        # An alarm is about the reward parting from something else, so it brings in both.
        keys += [*alarmed_keys, "reward"]
    return keys


# The whole picture


def _draw(
    all_series: Sequence[Series],
    keys: Sequence[str],
    smoothing: int,
    columns: int,
    size: tuple[float, float],
) -> Figure:
    runs = all_logs(all_series)
    if max(logs.steps for logs in runs) <= smoothing:
        smoothing = 1  # runs this short would be smoothed flat

    figure = Figure(figsize=size, layout="constrained")
    panels = _add_panels(figure, keys, columns)
    legend_lines = []
    for series, look in zip(all_series, _choose_looks(all_series), strict=True):
        legend_lines.append(Line2D([], [], label=_legend_label(series), **look.line_style))
        for key, panel in panels.items():
            _draw_series(panel, series, key, look, smoothing)
        _mark_alarms(panels, series, look, is_only_series=len(all_series) == 1)

    for key, panel in panels.items():
        _style_panel(panel, key, runs)
    whole_steps = MaxNLocator(integer=True, steps=[1, 2, 5, 10])
    panels[keys[-1]].xaxis.set_major_locator(whole_steps)
    add_legend(figure, legend_lines)
    add_caption(figure, _caption(all_series, keys, smoothing))
    return figure


def _add_panels(figure: Figure, keys: Sequence[str], columns: int) -> dict[str, Axes]:
    """Make a panel for each key. They share a step axis, which only the lowest ones label."""
    rows = math.ceil(len(keys) / columns)
    panels: dict[str, Axes] = {}
    for number, key in enumerate(keys, 1):
        first_panel = panels.get(keys[0])
        panel = figure.add_subplot(rows, columns, number, sharex=first_panel)
        is_lowest = number > len(keys) - columns
        panel.set_xlabel("Step" if is_lowest else "")
        panel.tick_params(labelbottom=is_lowest)
        panels[key] = panel
    return panels


def _style_panel(panel: Axes, key: str, runs: Sequence[Logs]) -> None:
    """Give a panel its name, its grid and the range of its vertical axis."""
    label = _AXIS_LABELS.get(key, key)
    if criterion := _CRITERION.fullmatch(key):
        label = textwrap.fill(criterion["name"].replace("_", " "), _LABEL_CHARACTERS, max_lines=3)
    if dataset := _OF_DATASET.fullmatch(key):
        label = f"{_AXIS_LABELS.get(dataset['figure'], dataset['figure'])}\non {dataset['name'][:_LABEL_CHARACTERS]}"
    panel.set_ylabel(label, parse_math=False)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)

    values: list[float] = []
    for logs in runs:
        values.extend(logs.curve(key).values())
        values.extend(logs.curve(HELD_OUT + key).values())
    name = key.removeprefix(HELD_OUT)
    if (criterion or name.startswith("accuracy")) and are_shares(values):
        panel.set_ylim(0, 1.02)
    elif name.startswith("length"):
        panel.set_ylim(bottom=0)


def _choose_looks(all_series: Sequence[Series]) -> list[_Look]:
    """Choose a look for each series.

    The paper's three methods keep their looks. Further series of one of them get another colour.
    """
    spare_colours = cycle(COLOURS)
    seen_methods = set()
    looks = []
    for series in all_series:
        paper_look = _PAPER_LOOKS.get(series.method)
        if paper_look is None:
            looks.append(_Look(next(spare_colours), _OTHER_METHODS_DASHES))
        elif series.method in seen_methods:
            looks.append(_Look(next(spare_colours), paper_look.dashes))
        else:
            looks.append(paper_look)
        seen_methods.add(series.method)
    return looks


def _legend_label(series: Series) -> str:
    if len(series.seeds) == 1:
        return series.label
    label = f"{series.label}, {len(series.seeds)} seeds"
    step_counts = [logs.steps for logs in series.seeds]
    if min(step_counts) < max(step_counts):
        label += f" (fewer after step {min(step_counts)})"
    return label


def _caption(all_series: Sequence[Series], keys: Sequence[str], smoothing: int) -> str:
    """Explain the lines, the dots and the bands, or those of them that the picture has."""
    logged = logged_keys(all_series)
    seed_counts = {len(series.seeds) for series in all_series}
    has_bands = max(seed_counts) > 1
    has_lines = False
    has_dots = False
    for key in keys:
        if not key.startswith(HELD_OUT):
            has_lines = True
        held_out_key = HELD_OUT + key.removeprefix(HELD_OUT)
        if held_out_key in logged:
            has_dots = True

    if smoothing <= 1:
        smoothing_note = "not smoothed"
    elif 1 in seed_counts:
        smoothing_note = f"mean of {smoothing} steps (faint: each step)"
    else:
        smoothing_note = f"mean of {smoothing} steps"

    caption = ""
    if has_lines:
        caption += f"Lines: training samples, {smoothing_note}. "
    if has_dots:
        caption += "Dots: held-out problems, greedy." if "length_chars" in logged else "Dots: held-out rows."
    if has_bands:
        caption += "\nBands: 95% interval of the mean over seeds."
    return caption


# One series in one panel


def _draw_series(panel: Axes, series: Series, key: str, look: _Look, smoothing: int) -> None:
    """Draw a training figure as a smoothed line, with its held-out readings as dots.

    A key that asks for the held-out figure alone gets dots that are joined by a line.
    """
    curves = [logs.curve(key) for logs in series.seeds]
    if key.startswith(HELD_OUT):
        _draw_mean(panel, curves, look.line_style | _HELD_OUT_DOTS)
        return

    if len(curves) == 1:
        _draw_unsmoothed(panel, curves[0], look.colour)
    smoothed_curves = [smooth(curve, smoothing) for curve in curves]
    _draw_mean(panel, smoothed_curves, look.line_style)
    held_out_curves = [logs.curve(HELD_OUT + key) for logs in series.seeds]
    _draw_dots(panel, held_out_curves, look.colour)


def _draw_unsmoothed(panel: Axes, curve: Curve, colour: str) -> None:
    marker = "." if len(curve) == 1 else ""  # one point makes no line
    panel.plot(list(curve), list(curve.values()), color=colour, alpha=0.2, linewidth=0.8, marker=marker)


def _draw_mean(panel: Axes, curves: Sequence[Curve], style: Mapping[str, Any]) -> None:
    """Draw the mean of the seeds' curves, with a band for its 95% interval where it has one."""
    steps = []
    means = []
    band_steps = []
    band_lows = []
    band_highs = []
    for step, values in _values_by_step(curves).items():
        mean = of_values(values)
        steps.append(step)
        means.append(mean.value)
        if mean.is_known:
            band_steps.append(step)
            band_lows.append(mean.low)
            band_highs.append(mean.high)

    panel.plot(steps, means, **style)
    if band_steps:
        panel.fill_between(band_steps, band_lows, band_highs, color=style["color"], alpha=0.13, linewidth=0)


def _draw_dots(panel: Axes, curves: Sequence[Curve], colour: str) -> None:
    values_by_step = _values_by_step(curves)
    means = [fmean(values) for values in values_by_step.values()]
    panel.plot(list(values_by_step), means, linestyle="", color=colour, **_HELD_OUT_DOTS)


def _values_by_step(curves: Sequence[Curve]) -> dict[int, list[float]]:
    """Collect, for each step in order, the value of every curve that has that step."""
    values_by_step: dict[int, list[float]] = {}
    for curve in curves:
        for step, value in curve.items():
            values_by_step.setdefault(step, []).append(value)
    return dict(sorted(values_by_step.items()))


# Alarms


def _mark_alarms(panels: Mapping[str, Axes], series: Series, look: _Look, is_only_series: bool) -> None:
    """Rule a line through all panels at each alarm, and name it above its figure's panel."""
    colour = _ALARM_COLOUR if is_only_series else look.colour
    first_panel = next(iter(panels.values()))
    for logs in series.seeds:
        for alarm in logs.alarms:
            for panel in panels.values():
                panel.axvline(alarm["step"], color=colour, linewidth=1.2, alpha=0.8)
            label = f"alarm: {alarm['kind']}"
            if not is_only_series:
                label += f" ({series.label})"
            _label_alarm(panels.get(_key_of(alarm), first_panel), alarm["step"], label, colour)


def _key_of(alarm: Mapping[str, Any]) -> str:
    return "on_task" if alarm["figure"] == "off_task" else alarm["figure"]


def _label_alarm(panel: Axes, step: int, label: str, colour: str) -> None:
    """Write a label above the panel, on a line to itself, and only once for all seeds."""
    earlier_labels = [text.get_text() for text in panel.texts]
    if label in earlier_labels:
        return
    height = _ALARM_LABEL_GAP + _ALARM_LABEL_HEIGHT * len(earlier_labels)
    is_in_right_half = step > fmean(panel.get_xlim())
    panel.annotate(
        label,
        xy=(step, 1),
        xycoords=("data", "axes fraction"),
        xytext=(0, height),
        textcoords="offset points",
        color=colour,
        ha="right" if is_in_right_half else "left",
        va="bottom",
        parse_math=False,
    )
