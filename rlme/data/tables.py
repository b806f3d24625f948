"""Reads CSV, TSV and xlsx. Every cell stays text, and the header is the row that names the columns we look for."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlme.core import UserError, first_line
from rlme.data.rows import MOST_CHARACTERS, Reading, Row, plain_name, too_large

Cells = tuple[str, list[str]]  # where a row is, and its cells

_HEADER_WITHIN = 50  # rows that are not empty
_NO_DELIMITER = "\x1f"


class _OpenQuote(UserError):
    def __init__(self, place: str) -> None:
        super().__init__(f"{place} has a quote that does not close at its cell's end. Close it, and double any inside.")
        self.place = place


def read_delimited(path: Path, text: str, reading: Reading, delimiters: str = ",;\t|") -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    heads = {delimiter: _head(text, delimiter) for delimiter in delimiters}
    fits = {own: max((_fit(cells, reading) for cells in head), default=(0, 0)) for own, head in heads.items()}
    delimiter = max(fits, key=fits.__getitem__)
    # A spreadsheet of one column leaves its commas unquoted where its own separator is a semicolon.
    if fits[delimiter][1] == 1 and not any(len(cells) > 1 and _fit(cells, reading)[0] for cells in heads[delimiter]):
        delimiter = _NO_DELIMITER
    lines: list[Cells] = []
    try:
        lines.extend(_split(path, text, delimiter, csv.QUOTE_MINIMAL))
    except _OpenQuote as error:
        uses_quotes = '""' in text or any("\n" in cell for _, cells in lines for cell in cells)
        if delimiter not in ("\t", _NO_DELIMITER) or uses_quotes:
            raise
        # Many programs write tabs and quote nothing.
        reading.warn(f"{error.place} has a lone quote, so all the file's quotes are read as text.")
        lines = list(_split(path, text, delimiter, csv.QUOTE_NONE))
    if delimiter == "\t" and (
        merged := [place for place, cells in lines if any("\t" in c and "\n" in c for c in cells)]
    ):
        reading.warn(f"{merged[0]} opens a quoted cell that spans tabs and lines. If those are rows, double its quote.")
    return _rows(lines, reading)


def is_table(text: str, reading: Reading) -> bool:
    """Of a .txt file, which may instead hold a prompt on each line."""
    head = [cells for cells in _head(text, "\t") if any(cells)]
    is_named = any(_fit(cells, reading)[0] and (len(cells) > 1 or cells is head[0]) for cells in head)
    return is_named or (len(head) > 1 and all(sum(map(bool, cells)) > 1 for cells in head))


def read_workbook(path: Path, reading: Reading) -> Iterator[Row]:
    import openpyxl

    try:
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {
                sheet.title: _sheet_cells(path, sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"
            }
    except Exception as error:  # a damaged archive or its XML raises many unrelated types
        raise UserError(f"{path} cannot be read as xlsx ({first_line(error)}). Save it again, or as CSV.") from None
    fits = {
        name: max((_fit(cells, reading)[0] for _, cells in own[:_HEADER_WITHIN]), default=0)
        for name, own in sheets.items()
    }
    best, *others = sorted(sheets, key=lambda name: -fits[name]) or [""]
    if others := [name for name in others if fits[name]]:
        reading.warn(
            f"Of the sheets in {path}, only {best} is read, and not {', '.join(others)}. For another, save it alone."
        )
    return _rows(sheets.get(best, []), reading, is_sheet=True)


def _sheet_cells(path: Path, sheet: Any) -> list[Cells]:
    sheet.reset_dimensions()  # some programs state them wrongly
    rows = ((number, [_shown(cell) for cell in row]) for number, row in enumerate(sheet.iter_rows(), 1))
    return [(f"{path}, sheet {sheet.title}, row {number}", cells) for number, cells in rows if any(cells)]


def _shown(cell: Any) -> str:
    """As near to what was typed as the sheet still knows."""
    value, form = cell.value, cell.number_format or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    if isinstance(value, int | float):
        if form.endswith("%"):
            return f"{100 * value:.14g}%"
        padded = re.fullmatch(r"(0+)(?:\.(0+))?", form)
        if padded and round(value, places := len(padded[2] or "")) == value:
            return f"{value:0{len(form)}.{places}f}"
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    return "" if value is None or cell.data_type == "e" else str(value).replace("_x000D_", "").replace("\r\n", "\n")


def _head(text: str, delimiter: str) -> list[list[str]]:
    """Line by line, so that a stray quote in a title cannot swallow the header."""
    lines = islice(filter(str.strip, io.StringIO(text[:MOST_CHARACTERS])), _HEADER_WITHIN)
    return [
        [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        for line in lines
    ]


def _fit(cells: Sequence[str], reading: Reading) -> tuple[int, int]:
    """How much like a header a row is: by the names that it holds, then by its width."""
    return sum(plain_name(cell[:200]) in reading.names for cell in cells), sum(bool(cell.strip()) for cell in cells)


def _split(path: Path, text: str, delimiter: str, quoting: Any) -> Iterator[Cells]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    while True:
        place = f"{path}, line {reader.line_num + 1}"
        try:
            yield place, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(place) from None
            raise _OpenQuote(place) from None


def _rows(lines: Iterable[Cells], reading: Reading, is_sheet: bool = False) -> Iterator[Row]:
    stripped = ((place, [cell.strip() for cell in cells]) for place, cells in lines)
    filled = (line for line in stripped if any(line[1]))
    if not (head := list(islice(filled, _HEADER_WITHIN))):
        return
    start = _find_header(head, reading)
    header_place, header = head[start]
    names = [name or f"column {number}" for number, name in enumerate(header, 1)]
    if twice := [name for name in names if names.count(name) > 1 and plain_name(name) in reading.names]:
        raise UserError(f"{header_place} has two columns called `{twice[0]}`. Rename or remove one.")
    short = []
    for place, cells in chain(head[start + 1 :], filled):
        if any(cells[len(names) :]) and not is_sheet:  # a sheet may have side notes
            raise UserError(
                f"{place} has {len(cells)} cells, but the header has {len(names)}. Put quotes around a cell that "
                "holds the separator."
            )
        if len(cells) < len(names) and any(plain_name(name) in reading.names for name in names[len(cells) :]):
            short.append(place)
        if cells != header:
            yield place, dict(zip(names, cells + [""] * len(names), strict=False))
    if short and not is_sheet:
        reading.warn(
            f"{short[0]} has fewer cells than the header, so its last columns are empty ({len(short)} rows do)."
        )


def _find_header(head: Sequence[Cells], reading: Reading) -> int:
    """The first of the widest rows that name a question: a title is narrower, and a row of data comes later."""
    widths = [max(index for index, cell in enumerate(cells) if cell) for _, cells in head]
    named = [
        index for index, (_, cells) in enumerate(head) if any(plain_name(c[:200]) in reading.questions for c in cells)
    ]
    start = max(named or range(len(head)), key=widths.__getitem__)
    if start + 1 in named and widths[start + 1] == widths[start]:
        reading.warn(
            f"{head[start][0]} is read as the header, though the next row could be. If it is a title, remove it."
        )
    return start
