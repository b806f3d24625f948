"""Draws accuracy above length, over a shared step axis."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rlme.core import UserError
from rlme.core.resources import is_full_disk
from rlme.runs.folder import Run

_METHODS = {
    "verifiable": ("RLVR", "#6b6b6b", ":"),
    "judge": ("RLME", "#1f6fd0", "-"),
    "concise": ("RLME-Concise", "#e8559b", "--"),
}
_OTHER_COLOURS = ("#e69f00", "#009e73", "#7b4fb5", "#d55e00", "#56b4e9", "#000000")
_AXIS_LABELS = {
    "accuracy": "Accuracy",
    "reward": "Trained reward",
    "repetition": "Repetition",
    "sameness": "Sameness",
    "length_chars": "Length (characters)",
}
_ALARM_COLOUR = "#c62828"
_FORMATS = (".png", ".svg", ".pdf")
_SMOOTHING = 5


def plot_runs(runs: Sequence[Run], out: Path) -> Path:
    if out.suffix.lower() not in _FORMATS:
        raise UserError(f"Cannot draw to {out}. Give a file name that ends in {', '.join(_FORMATS)}.")
    logs = [(run.metrics, run.evals) for run in runs]
    if not any(metrics or evals for metrics, evals in logs):
        raise UserError(f"{runs[0].path} has no steps to draw yet. Try again after its first step.")
    has_labels = any(line["accuracy"] is not None for metrics, evals in logs for line in metrics + evals)
    # An alarm is about the reward parting from something else, so it brings both into the picture.
    alarms = [run.alarms for run in runs]
    figures = [alarm["figure"] for own in alarms for alarm in own]
    keys = list(dict.fromkeys(["accuracy" if has_labels else "reward", "length_chars", *figures]))
    keys += ["reward"] if figures and has_labels else []

    figure = Figure(figsize=(7.5, 3.4 + 1.4 * len(keys)), layout="constrained")
    panels = dict(zip(keys, figure.subplots(len(keys), 1, sharex=True), strict=True))
    legend = []
    for (metrics, evals), own_alarms, (label, colour, dashes) in zip(logs, alarms, _styles(runs), strict=True):
        legend.append(Line2D([], [], color=colour, linestyle=dashes, linewidth=2.2, label=label))
        for key, panel in panels.items():
            steps, values = _series(metrics, key)
            panel.plot(steps, values, color=colour, alpha=0.2, linewidth=0.8, marker="." if len(steps) == 1 else "")
            panel.plot(steps, _smooth(values), color=colour, linestyle=dashes, linewidth=2.2)
            dots = {"markeredgecolor": "white", "markersize": 8, "clip_on": False, "zorder": 3, "in_layout": False}
            panel.plot(*_series(evals, key), "o", color=colour, **dots)
        for alarm in own_alarms:
            _mark(panels, alarm, _ALARM_COLOUR if len(runs) == 1 else colour)
    for key, panel in panels.items():
        panel.set_ylabel(_AXIS_LABELS.get(key, key), parse_math=False)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    if has_labels:
        panels["accuracy"].set_ylim(0, 1.02)
    panels["length_chars"].set_ylim(bottom=0)
    panels[keys[-1]].set_xlabel("Step")
    panels[keys[-1]].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    drawn = figure.legend(
        legend, [str(line.get_label()) for line in legend], loc="outside upper center", ncols=3, frameon=False
    )
    for text in drawn.get_texts():
        text.set_parse_math(False)  # a run's name is text, whatever dollar signs it holds
    note = f"Lines: training samples, mean of {_SMOOTHING} steps (faint: each step). Dots: held-out problems, greedy."
    figure.supxlabel(note, fontsize=8, color="#555555")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        draft = out.with_name(f".{out.name}")
        figure.savefig(draft, dpi=130)
        draft.replace(out)
    except OSError as error:
        if is_full_disk(error):
            raise
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    return out


def _mark(panels: dict[str, Any], alarm: dict[str, Any], colour: str) -> None:
    for panel in panels.values():
        panel.axvline(alarm["step"], color=colour, linewidth=1.2, alpha=0.8)
    place = {"xycoords": ("data", "axes fraction"), "xytext": (-4, -2), "textcoords": "offset points"}
    text = f"alarm: {alarm['kind']}"
    panels[alarm["figure"]].annotate(text, (alarm["step"], 1), color=colour, ha="right", va="top", **place)


def _styles(runs: Sequence[Run]) -> list[tuple[str, str, Any]]:
    """Each method has its own look. Further runs of one method get another colour and their folder's name."""
    methods = [" + ".join(name.rpartition(":")[2] for name in run.config["reward"]) for run in runs]
    spare = cycle(_OTHER_COLOURS)
    styles = []
    for index, (run, method) in enumerate(zip(runs, methods, strict=True)):
        label, colour, dashes = _METHODS.get(method, (method, "", "-."))
        if methods.count(method) > 1:
            label = f"{label} ({run.path.resolve().name})"
        styles.append((label, colour if colour and method not in methods[:index] else next(spare), dashes))
    return styles


def _series(lines: Sequence[dict[str, Any]], key: str) -> tuple[list[int], list[float]]:
    values = {line["step"]: line.get(key, line.get("monitors", {}).get(key, {}).get("mean")) for line in lines}
    known = {step: value for step, value in values.items() if value is not None}
    return list(known), list(known.values())


def _smooth(values: list[float]) -> list[float]:
    """Centred, so that the curve does not lag."""
    reach = _SMOOTHING // 2 if len(values) > _SMOOTHING else 0
    return [fmean(values[max(0, index - reach) : index + reach + 1]) for index in range(len(values))]
