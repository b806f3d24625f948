"""What the user sees of a run: its progress while it goes, and its results.

Each command makes a `Display` and hands it to the code that has something to show. Progress is a
live bar on a terminal, and plain lines elsewhere. The methods for plain printing (`say`, `warn`,
`table` and the like) are inherited from `Printer`, in printer.py.
"""

import shlex
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.text import Text

from rlme.core.text import one_line
from rlme.reporting.printer import Printer
from rlme.store.folder import RunFolder

_VERDICT_STYLES = {"better": "bold green", "worse": "bold red", "gamed": "bold red"}
_TIMED_STEPS = 5  # the time left is estimated from this many of the latest steps
_BAR_WIDTH = 40
_EXAMPLE_CHARACTERS = 300


class Display(Printer):
    """A printer that can also show the progress and the results of a training run.

    For example:

        with closing(Display()) as display:
            display.begin(done=0, total=100)
            display.phase("sampling")
            display.step(metrics)
    """

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr)
        self._live: Live | None = None
        self._spinner = Spinner("dots")
        self._recent_step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._steps_done = 0
        self._total_steps = 0
        self._status = ""

    # Progress

    def begin(self, done: int, total: int) -> None:
        """Start counting steps. A resumed run has some done already."""
        self._steps_done = done
        self._total_steps = total
        self._status = f"step {done}/{total}"

    def phase(self, name: str) -> None:
        """On a terminal, name the work in hand beside a spinner, and redraw the bar above it."""
        if not self.console.is_terminal:
            return
        self._spinner.update(text=Text(name, "dim"))
        if self._live is None:
            self._live = Live(console=self.console, transient=True, refresh_per_second=4)
            self._live.start()
        self._live.update(Group(*self._progress_bar(), self._spinner))

    def progress(self, task: str, done: int, total: int) -> None:
        """Show how many of its prompts one task of an audit has got through."""
        status = f"audit: {task}, {done} of {total} done" if done else f"audit: {task}, {total} to do"
        self.phase(status)
        if not self.console.is_terminal:
            self.say(status, "dim")

    def step(self, metrics: Mapping[str, Any]) -> None:
        """Take in a step's line of metrics.jsonl. A terminal shows it at the next `phase`."""
        self._steps_done = metrics["step"]
        self._recent_step_seconds.append(metrics["seconds"])
        if "reward" in metrics:
            reward = "n/a" if metrics["reward"] is None else f"{metrics['reward']:.3f}"
            figures = f"{_accuracy_and_length(metrics)}  reward {reward}"
        else:
            figures = f"loss {metrics['loss']:.3f}"
        self._status = f"step {self._steps_done}/{self._total_steps}  {figures}  {self._time_left()} left"
        if not self.console.is_terminal:
            self.say(self._status)

    def close(self) -> None:
        """Take the live bar off the screen."""
        if self._live:
            self._live.stop()
            self._live = None

    def _progress_bar(self) -> list[RenderableType]:
        """The bar and the status line under it, or nothing before `begin`."""
        if not self._total_steps:
            return []
        bar = ProgressBar(self._total_steps, self._steps_done, width=_BAR_WIDTH)
        line_break = Text()
        return [bar, line_break, Text(self._status)]

    def _time_left(self) -> str:
        steps_left = self._total_steps - self._steps_done
        seconds_left = round(fmean(self._recent_step_seconds) * steps_left)
        minutes, seconds = divmod(seconds_left, 60)
        return f"{minutes}:{seconds:02d}"

    # Results

    def evaluation(self, line: Mapping[str, Any]) -> None:
        """Print a held-out evaluation, from its line of eval.jsonl."""
        means = {name: line.get(name) for name in ("loss", "reward", "on_task")}
        for name, reading in line["monitors"].items():
            if name != "accuracy":
                means[name] = reading["mean"]

        if "loss" in line:
            parts = [*_known_figures(means), f"({line['problems']} rows)"]
        else:
            parts = [_accuracy_and_length(line), *_known_figures(means), f"({line['problems']} problems, greedy)"]
        self.say("  ".join([f"held out, step {line['step']}", *parts]), "bold")

        for dataset in dict.fromkeys(key.split("/")[1] for key in line if key.startswith("data/")):
            means = {name: line.get(f"data/{dataset}/{name}") for name in ("loss", "accuracy", "reward")}
            self.say("  ".join(["", dataset, *_known_figures(means)]))

    def alarm(self, alarm: Mapping[str, Any], run: RunFolder) -> None:
        """Print an alarm, and how to get the best weights from before it."""
        message = f"ALARM at step {alarm['step']}. {alarm['message']}"
        best = run.best
        if best:
            message += f" {_best_weights_advice(run, best)}"
        self.say(message, "bold red")

    def finish(self, run: RunFolder, curves: Path) -> None:
        """Print a run's last lines: how it ended, where its files are, and its verdict."""
        was_stopped = run.info["status"] == "stopped"
        ending = "Stopped at the alarm, as asked" if was_stopped else "Finished"
        self.say(f"{ending}. Curves: {curves}  Model: {run.path / 'model'}", "bold")

        verdict = run.verdict
        if not verdict:
            return
        self.verdict(verdict)
        if verdict["outcome"] in ("gamed", "worse"):
            best = run.best
            if best and best["step"]:  # the weights of step 0 are the untrained ones
                self.say(_best_weights_advice(run, best))

    def verdict(self, verdict: Mapping[str, Any]) -> None:
        """Print a verdict with its reasons, its example replies, and what to do next."""
        style = _VERDICT_STYLES.get(verdict["outcome"], "bold yellow")
        self.say(f"\nVerdict: {verdict['outcome']}", style)
        for reason in verdict["reasons"]:
            self.paragraph("- ", reason)
        if verdict["examples"]:
            self.say("\nSome held-out replies, picked at random:")
        for example in verdict["examples"]:
            self.say("")
            for topic, text in example.items():
                self.table({topic: one_line(text, _EXAMPLE_CHARACTERS)})
        self.say("")
        self.paragraph("Next: ", verdict["advice"])


def _known_figures(means: Mapping[str, float | None]) -> list[str]:
    return [f"{name} {mean:.3f}" for name, mean in means.items() if mean is not None]


def _accuracy_and_length(line: Mapping[str, Any]) -> str:
    length = f"length {line['length_chars']:.1f} chars"
    if "turns" in line:
        length += f"  turns {line['turns']:.1f}"
    if line["accuracy"] is None:
        return length
    return f"accuracy {line['accuracy']:.3f}  {length}"


def _best_weights_advice(run: RunFolder, best: Mapping[str, Any]) -> str:
    folder = shlex.quote(str(run.path))
    return (
        f"The weights of step {best['step']}, with the best {best['monitor']} "
        f"({best['value']:.3f}), are kept: rlme export {folder} --best --out DIR"
    )
