"""Plain printing: messages, warnings and a few layouts of text.

`Printer` knows nothing of runs. Commands use it through its subclass `Display`, in terminal.py,
which adds the progress and results of a run.
"""

import os
import sys
import textwrap
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from rlme.core.terminal_text import printable

_LABEL_WIDTH = 9
_GRID_GAP = "   "
_NARROWEST_COLUMN = 20
_COLUMN_MARGINS = 3  # "| " before a column, and a space after it


class Printer:
    """Prints text as it is given, with no markup. Only prose on a terminal is wrapped, so a log keeps whole lines.

    For example:

        printer = Printer()
        printer.table({"model": "Qwen/Qwen3-0.6B", "data": "rows.jsonl"})
        printer.warn("No rows are held out.")
    """

    def __init__(self, *, stderr: bool = False) -> None:
        self.console = _PipeSafeConsole(
            stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False
        )
        self.warnings: list[str] = []

    def say(self, message: str, style: str = "") -> None:
        self.console.print(printable(message), style=style)

    def paragraph(self, lead: str, text: str, style: str = "") -> None:
        """Print prose after a lead such as a label. On a terminal it wraps between words, clear of the lead."""
        if not self.console.is_terminal:
            self.say(lead + text, style)
            return
        width = max(_NARROWEST_COLUMN, self.console.width - len(lead))
        lines = []
        for line in printable(text).split("\n"):
            lines += textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False) or [""]
        self.say(lead + ("\n" + " " * len(lead)).join(lines), style)

    def warn(self, message: str) -> None:
        """Print a warning once, however often it is raised, and keep it in `warnings`."""
        if message not in self.warnings:
            self.warnings.append(message)
            self.paragraph("Warning: ", message, "yellow")

    def table(self, rows: Mapping[str, str]) -> None:
        """Print a line for each topic: its name, then its text."""
        for topic, text in rows.items():
            self.paragraph(topic.ljust(_LABEL_WIDTH), text)

    def block(self, label: str, text: str) -> None:
        """Print anyone's text in full, beside a label.

        The text is indented, so that none of its lines can pass for one of ours.
        """
        first_line, *later_lines = text.strip().splitlines() or ["(empty)"]
        lines = [_labelled(label, first_line)]
        for line in later_lines:
            lines.append(_labelled("", line))
        self.say("\n".join(lines))

    def grid(self, rows: Sequence[Sequence[str]]) -> None:
        """Print a header and its rows in columns. They never wrap, so that they can be pasted."""
        widths = _column_widths(rows)
        for row in rows:
            cells = [set_cell_size(cell, width) for cell, width in zip(row, widths, strict=True)]
            is_header = row is rows[0]
            self.say(_GRID_GAP.join(cells).rstrip(), "bold" if is_header else "")

    def columns(self, columns: Sequence[Sequence[str]]) -> None:
        """Print columns of paragraphs side by side, each wrapped to an equal share of the width."""
        width = max(_NARROWEST_COLUMN, self.console.width // len(columns) - _COLUMN_MARGINS)
        for paragraphs in _transposed(columns):
            wrapped_paragraphs = [textwrap.wrap(paragraph, width) for paragraph in paragraphs]
            for cells in zip_longest(*wrapped_paragraphs, fillvalue=""):
                self.say(_side_by_side(cells, width))


class _PipeSafeConsole(Console):
    """A console that carries on when the program that reads its output has gone."""

    def on_broken_pipe(self) -> None:
        # Ctrl-C also ends a `| tee`, and the run must still live to save.
        null_device = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_device, self.file.fileno())
        self.file = sys.stderr


def _labelled(label: str, text: str) -> str:
    return f"{label:<{_LABEL_WIDTH}}{text}"


def _transposed(cells: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Turn rows into columns, or columns into rows."""
    return list(zip(*cells, strict=True))


def _column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    widths = []
    for column in _transposed(rows):
        widths.append(max(cell_len(cell) for cell in column))
    return widths


def _side_by_side(cells: Sequence[str], width: int) -> str:
    line = ""
    for cell in cells:
        padding = " " * (width - cell_len(cell))
        line += f"| {cell}{padding} "
    return line.rstrip()
