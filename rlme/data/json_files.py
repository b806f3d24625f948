"""Reads JSONL, a JSON list and SQuAD's layout."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlme.core import UserError, first_line
from rlme.data.rows import MOST_CHARACTERS, Reading, Row, numbered, plain_name, too_deep, too_large


class _Written(float):
    """A number that prints as it was written, so that an answer of 1.50 stays 1.50."""

    text: str

    def __str__(self) -> str:
        return self.text


def _written(text: str) -> float:
    number = _Written(text)
    number.text = text
    return number


_DECODER = json.JSONDecoder(parse_float=_written, strict=False)


def is_json_lines(text: str) -> bool:
    opening = re.match(r"\s*(\{[^\n]*\})[ \t]*(?:\n|$)", text[:MOST_CHARACTERS])
    try:
        return bool(opening and _DECODER.decode(opening[1]))
    except (ValueError, RecursionError):
        return False


def read_json(path: Path, text: str, reading: Reading) -> Iterator[Row]:
    text = text.rstrip()
    is_one_document = re.match(r"\s*(?:\[|\{\s*\n|[^\n]*$)", text) or (
        path.suffix == ".json" and not is_json_lines(text)
    )
    if not is_one_document:
        return _lines(path, text)
    document = _parse(path, text, 1) if text else []
    if isinstance(document, dict):
        lists = [
            value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if len(lists) == 1 and "paragraphs" in lists[0][0]:
            document = _squad_rows(path, lists[0])
        elif rows := [own for own in lists if reading.questions & set(map(plain_name, own[0]))]:
            document = rows[0] if len(rows) == 1 else document.get(reading.split, document)
        elif len(lists) == 1 and not reading.questions & set(map(plain_name, document)):
            document = lists[0]
    return numbered(str(path), document if isinstance(document, list) else [document])


def _lines(path: Path, text: str) -> Iterator[Row]:
    # Not splitlines(): it also splits at separators that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > 6 * MOST_CHARACTERS:  # an escape takes six
            raise too_large(f"{path}, line {number}")
        if line := line.strip().removeprefix("\ufeff"):
            yield f"{path}, line {number}", _parse(path, line, number)


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise too_deep(f"{path}, line {line}") from None
    except ValueError as error:
        line, reason = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", "a number is too long")
        raise UserError(
            f"{path}, line {line} is not valid JSON: {reason.removesuffix(' at')}. Mend that line."
        ) from None


def _squad_rows(path: Path, articles: list[Any]) -> list[dict[str, Any]]:
    try:
        return [
            {"title": article.get("title", ""), "context": paragraph["context"], **question}
            for article in articles
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} looks like SQuAD JSON but is incomplete ({first_line(error)}). "
            "Each article needs `paragraphs`, each with `context` and `qas`."
        ) from None
