"""The figure and the table of the runs on BANKING77. Both show each seed apart."""

import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from results.intents import TOPICS
from results.kept import ROOT
from rlme import Run
from rlme.monitor.before_and_after import BeforeAndAfter
from rlme.reporting.charts import add_caption, save

_FIGURE = ROOT / "docs/figures/intents.png"
_CAPTION = (
    "BANKING77 (Casanueva et al., CC BY 4.0). Lines: accuracy during training, for each seed, as a mean of 5 steps.\n"
    "Dots: accuracy on 200 test messages. Below: the first seed's replies to the first message of each topic.\n"
    "On that seed RLME-Concise did not learn to stop. ↵ is a line break."
)
_METHODS = {"format_only": "format_only", "rlvr": "RLVR", "rlme": "RLME", "rlme_concise": "RLME-Concise"}
_COLOURS = {"format_only": "#e69f00", "rlvr": "#6b6b6b", "rlme": "#1f6fd0", "rlme_concise": "#e8559b"}
_COLUMN_LEFTS = {"Customer's message": 0.0, "Label": 0.31, "Untrained": 0.4, "RLME": 0.6, "RLME-Concise": 0.8}
_SMOOTHING_STEPS = 5
_RIGHT, _WRONG = "#1b7f3b", "#c62828"


def table(runs: Sequence[Run]) -> list[list[str]]:
    untrained = runs[0].evals[0]
    rows = [
        ["Recipe", "Accuracy of each seed", "Mean", "Characters of each seed"],
        ["Untrained", "", f"{untrained['accuracy']:.3f}", f"{untrained['length_chars']:.0f}"],
    ]
    for recipe, method in _METHODS.items():
        last = [run.evals[-1] for run in runs if run.info["recipe"] == recipe]
        accuracies = ", ".join(f"{line['accuracy']:.3f}" for line in last)
        lengths = ", ".join(f"{line['length_chars']:.0f}" for line in last)
        rows.append([method, accuracies, f"{fmean(line['accuracy'] for line in last):.3f}", lengths])
    return rows


def draw(out: Path) -> None:
    """`out` holds the finished runs of the experiment `intents`."""
    figure = Figure(figsize=(10, 5.8), layout="constrained")
    panels = figure.subplot_mosaic([list(_METHODS), ["replies"] * len(_METHODS)], height_ratios=(1, 1.1))
    for recipe in _METHODS:
        _draw_seeds(panels[recipe], recipe, [Run(folder) for folder in sorted(out.glob(f"{recipe}-seed*"))])
    panels["format_only"].set_ylabel("Accuracy")
    _draw_replies(panels["replies"], _examples(out))
    add_caption(figure, _CAPTION)
    save(figure, _FIGURE)


def _draw_seeds(panel: Axes, recipe: str, runs: Sequence[Run]) -> None:
    for run in runs:
        sampled = [line["accuracy"] for line in run.metrics]
        steps = range(_SMOOTHING_STEPS, len(sampled) + 1)
        means = [fmean(sampled[step - _SMOOTHING_STEPS : step]) for step in steps]
        panel.plot(steps, means, color=_COLOURS[recipe], alpha=0.6, linewidth=1)
        for line in run.evals:
            panel.plot(line["step"], line["accuracy"], color=_COLOURS[recipe], marker="o")
    panel.set(title=_METHODS[recipe], xlabel="Step", ylim=(0, 1))
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


def _examples(out: Path) -> list[dict[str, Any]]:
    """None is picked for being right."""
    plain = BeforeAndAfter.of(Run(min(out.glob("rlme-seed*"))))
    concise = BeforeAndAfter.of(Run(min(out.glob("rlme_concise-seed*"))))
    labels = [json.loads(line)["answer"] for line in (out / "test.jsonl").read_text("utf-8").splitlines()]
    examples = []
    for topic in TOPICS.values():
        place = labels.index(topic)
        replies = {"Untrained": plain.before[place], "RLME": plain.after[place], "RLME-Concise": concise.after[place]}
        examples.append({"Customer's message": plain.before[place]["context"], "Label": topic} | replies)
    return examples


def _draw_replies(panel: Axes, examples: Sequence[dict[str, Any]]) -> None:
    panel.set_axis_off()
    for heading, left in _COLUMN_LEFTS.items():
        panel.text(left, 0.92, heading, weight="bold", va="center")
        for number, example in enumerate(examples):
            text, colour = example[heading], "black"
            if not isinstance(text, str):
                mark, colour = ("✓", _RIGHT) if text["correct"] else ("✗", _WRONG)
                text = f'{mark} "{text["text"]}'  # the opening quote is the prompt's last character
                text = text.replace("\n", "↵")
            shown = textwrap.fill(text, 42 if heading == "Customer's message" else 26, max_lines=2, placeholder=" …")
            panel.text(left, 0.76 - 0.16 * number, shown, color=colour, va="center", size=9, parse_math=False)
