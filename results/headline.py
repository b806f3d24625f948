"""Draws the README's first figure: the curves on BANKING77, above real replies from before and after training."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from results.intents import TOPICS
from rlme import Run
from rlme.monitor.before_and_after import BeforeAndAfter
from rlme.reporting.charts import save
from rlme.reporting.plots import draw_grid
from rlme.reporting.series import Series, gather

_FIGURE = Path(__file__).parent.parent / "docs/figures/intents.png"
_CAPTION = (
    "Greedy replies to 200 test messages of BANKING77 (Casanueva et al., CC BY 4.0). Bands: 95% intervals over seeds. "
    "The replies are to each topic's first message."
)
_METHODS = {"rlvr": "RLVR", "rlme": "RLME", "rlme_concise": "RLME-Concise", "format_only": "format_only"}
_COLUMNS = {"Customer's message": 0.0, "Label": 0.36, "Untrained": 0.46, "RLME": 0.6, "RLME-Concise": 0.87}
_WRAPS = {"Customer's message": 46, "Untrained": 18, "RLME": 36}
_RIGHT, _WRONG = "#1b7f3b", "#c62828"


def named_series(runs: Sequence[Run]) -> list[Series]:
    """By their recipes. rlme would name them by their rewards, and each has a second one, for form."""
    named = []
    for series in gather(runs):
        method = _METHODS[series.seeds[0].info["recipe"]]
        named.append(replace(series, label=method, method=method))
    return named


def draw(out: Path) -> None:
    """`out` holds the finished runs of the experiment `intents`."""
    runs = [Run(folder) for recipe in _METHODS for folder in sorted(out.glob(f"{recipe}-seed*"))]
    figure = draw_grid(named_series(runs), ["eval/accuracy", "eval/length_chars"])
    figure.set_size_inches(10, 6.6)
    figure.set_layout_engine("constrained", rect=(0, 0.47, 1, 0.53))
    figure.supxlabel(_CAPTION, fontsize=8, color="#555555")
    _draw_replies(figure.add_axes((0.02, 0.04, 0.96, 0.4)), _examples(out))
    save(figure, _FIGURE)


def _examples(out: Path) -> list[dict[str, Any]]:
    """The replies to the first test message of each topic, on seed 1. None is picked for being right."""
    plain = BeforeAndAfter.of(Run(out / "rlme-seed1"))
    concise = BeforeAndAfter.of(Run(out / "rlme_concise-seed1"))
    labels = [json.loads(line)["answer"] for line in (out / "test.jsonl").read_text("utf-8").splitlines()]
    examples = []
    for topic in TOPICS.values():
        place = labels.index(topic)
        replies = {"Untrained": plain.before[place], "RLME": plain.after[place], "RLME-Concise": concise.after[place]}
        examples.append({"Customer's message": plain.before[place]["context"], "Label": topic} | replies)
    return examples


def _draw_replies(panel: Axes, examples: Sequence[dict[str, Any]]) -> None:
    panel.set_axis_off()
    for heading, left in _COLUMNS.items():
        panel.text(left, 0.95, heading, weight="bold", va="center")
        for number, example in enumerate(examples):
            text, colour = example[heading], "black"
            if not isinstance(text, str):
                mark, colour = ("✓", _RIGHT) if text["correct"] else ("✗", _WRONG)
                text = f'{mark} "{text["text"]}'  # the opening quote is the prompt's last character
            wrapped = textwrap.fill(text, _WRAPS.get(heading, 20), max_lines=2)
            panel.text(left, 0.8 - 0.17 * number, wrapped, color=colour, va="center", size=9.5, parse_math=False)
