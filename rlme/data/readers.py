"""Reads rows from a file, the hub or Python, each with the place that it came from."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlme.core import UserError, first_line

Row = tuple[str, Mapping[str, Any]]
Source = str | Path | Iterable[Mapping[str, Any]]

_HUB_NAME = re.compile(r"(?P<name>[\w.-]+/[\w.-]+)(?::(?P<config>[\w.-]*)(?::(?P<split>.+))?)?")
_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx"}


def read_rows(source: Source, *, hub_split: str = "train") -> list[Row]:
    name = str(source) if isinstance(source, str | Path) else "the data"
    rows = list(_open(str(source), hub_split) if isinstance(source, str | Path) else _numbered(name, source))
    if not rows:
        raise UserError(f"There are no rows in {name}. Give at least one, with a `question`.")
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise UserError(f'{place} is not an object with columns. Write each row like {{"question": "..."}}.')
    return rows


def _open(source: str, hub_split: str) -> Iterator[Row]:
    path = Path(source).expanduser()
    if path.is_file():
        return _read_file(path)
    if path.is_dir():
        raise UserError(f"{source} is a folder. Name the JSONL or JSON file in it.")
    on_hub = _HUB_NAME.fullmatch(source)
    if not on_hub or path.suffix.lower() in _DATA_SUFFIXES or source.startswith("."):
        raise UserError(f"There is no file {source}. Give a path, or a hub name as OWNER/NAME[:CONFIG[:SPLIT]].")
    return _read_hub(on_hub["name"], on_hub["config"] or None, on_hub["split"] or hub_split)


def _numbered(name: str, rows: Iterable[Any]) -> Iterator[Row]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _read_file(path: Path) -> Iterator[Row]:
    if path.suffix.lower() in _DATA_SUFFIXES - {".jsonl", ".ndjson", ".json", ".txt"}:
        raise UserError(f"{path} is not JSONL or JSON, the formats that rlme reads. Save it as JSONL.")
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Save it as UTF-8 text.") from None
    try:
        document = _parse_json(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith(("[", "{\n", "{\r")):
            raise UserError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}. Mend that line.") from None
        return _json_lines(path, text)
    if isinstance(document, dict) and isinstance(document.get("data"), list):
        document = _squad_rows(path, document["data"]) if '"paragraphs"' in text else document["data"]
    return _numbered(str(path), document if isinstance(document, list) else [document])


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise json.JSONDecodeError("nested too deeply", text, 0) from None


def _json_lines(path: Path, text: str) -> Iterator[Row]:
    # Not splitlines(): it also splits at separators that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                yield place, _parse_json(line)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{place} is not valid JSON: {error.msg}. Write one JSON object on each line."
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


def _read_hub(name: str, config: str | None, split: str) -> Iterator[Row]:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    try:
        dataset = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the hub client raises many unrelated types
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"{name} is not a file, and loading it from the hub failed ({reason}). "
            "Give a path, or a hub name as OWNER/NAME[:CONFIG[:SPLIT]]."
        ) from None
    return _numbered(name, dataset)
