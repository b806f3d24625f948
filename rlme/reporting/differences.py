"""For `rlme eval`: sets a model against the baseline, problem by problem, and shows their replies."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rlme.core.text import one_line
from rlme.monitor.episode_metrics import shown_sample
from rlme.monitor.eval_metrics import problem_figures
from rlme.monitor.held_out import ProblemResult
from rlme.monitor.intervals import Paired, paired
from rlme.reporting.terminal import Display

_COMPARED_PREFIXES = ("accuracy", "avg@", "monitor/", "length_chars")


@dataclass(frozen=True, kw_only=True)
class Difference:
    """How one model differs from the baseline on the same problems of one dataset."""

    model: str
    baseline: str
    dataset: str
    results: Sequence[ProblemResult]
    baseline_results: Sequence[ProblemResult]
    incomparable_monitors: Collection[str]  # they measure one thing here and another for the baseline

    def changes(self) -> dict[str, Paired]:
        """The paired change in each figure that both models have."""
        before = [problem_figures(result) for result in self.baseline_results]
        after = [problem_figures(result) for result in self.results]
        names: dict[str, None] = {}  # a set that keeps its order
        for figures in after:
            names |= dict.fromkeys(figures)

        changes = {}
        for name in names:
            if not name.startswith(_COMPARED_PREFIXES) or name.removeprefix("monitor/") in self.incomparable_monitors:
                continue
            change = paired([figures.get(name) for figures in before], [figures.get(name) for figures in after])
            if change:
                changes[name] = change
        return changes

    def as_json(self) -> dict[str, Any]:
        figures = {}
        for name, change in self.changes().items():
            difference = change.difference
            figures[name] = {
                "value": difference.value,
                "interval": [difference.low, difference.high] if difference.is_known else None,
                "beyond_noise": change.rose or change.fell,
            }
        return {"baseline": self.baseline, "difference": figures}

    def show(self, display: Display, examples: int) -> None:
        """Print the table of changes, and both models' replies to `examples` random problems."""
        display.say(f"\nPaired difference on {self.dataset}: {self.model} minus {self.baseline}", "bold")
        rows = [_table_row(name, change) for name, change in self.changes().items()]
        display.grid([["Figure", "Difference", ""], *rows])
        display.say("Beyond the noise is a stricter test than the 95% interval: chance passes it once in 100.", "dim")
        for name in self.incomparable_monitors:
            display.warn(f"{self.model} and {self.baseline} have different settings for {name}, so it is not compared.")

        pairs = list(zip(self.baseline_results, self.results, strict=True))
        for baseline_result, result in random.Random(0).sample(pairs, min(examples, len(pairs))):
            display.say(f"\n{one_line(result.greedy.question, 300)}", "bold")
            display.columns([_reply_column(self.baseline, baseline_result), _reply_column(self.model, result)])


def _table_row(name: str, change: Paired) -> list[str]:
    is_length = name == "length_chars"
    sign = "+" if change.difference.value > 0 else ""
    return [
        "characters" if is_length else name,
        sign + change.difference.text(1 if is_length else 3),
        "beyond the noise" if change.rose or change.fell else "within the noise",
    ]


def _reply_column(model: str, result: ProblemResult) -> list[str]:
    accuracy = result.greedy_accuracy
    scores = {"accuracy": accuracy.value if accuracy else None, **result.readings}
    score_line = "  ".join(f"{name} {score:.2f}" for name, score in scores.items() if score is not None)
    return [model, one_line(shown_sample(result.greedy), 600), score_line]
