"""Reads rows from a file, a folder, the hub or Python, each with the place that it came from."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlme.core import UserError, first_line
from rlme.core.names import FROM_PYTHON
from rlme.core.text import read_text
from rlme.data.json_files import is_json_lines, read_json
from rlme.data.rows import MOST_LEVELS, Reading, Row, check_row, numbered
from rlme.data.tables import is_table, read_delimited, read_workbook

Source = str | Path | Iterable[Mapping[str, Any]]

_HUB_NAME = re.compile(r"(?P<name>[\w.-]+/[\w.-]+)(?::(?P<config>[\w.-]*)(?::(?P<split>.+))?)?")
_BY_NAME = {
    "gsm8k": "openai/gsm8k:main",
    "math500": "HuggingFaceH4/MATH-500::test",
    "xquad": "google/xquad:xquad.en:validation",
}
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_UNREAD_SUFFIXES = (".xls", ".ods", ".numbers", ".gz", ".zip", ".pkl", ".pickle", ".docx", ".pdf")


def read_rows(source: Source, reading: Reading) -> list[Row]:
    name = str(source) if isinstance(source, str | Path) else "the data"
    rows = list(
        _open(name, reading) if isinstance(source, str | Path) else numbered(name, _from_python(source, reading))
    )
    if not rows:
        columns = " and ".join(f"a `{column}`" for column in reading.needed)
        raise UserError(f"There are no rows in {name}. Give at least one, with {columns}.")
    for place, row in rows:
        check_row(place, row)
    return rows


def _open(source: str, reading: Reading) -> Iterator[Row]:
    path = Path(source).expanduser()
    if source.startswith(FROM_PYTHON):
        raise UserError("This run's rows were given from Python. Pass them to rlme.train again.")
    if os.path.isdir(path):  # noqa: PTH112 - pathlib raises on a name that is too long
        return _read_folder(path, reading)
    if os.path.exists(path):  # noqa: PTH110
        return _read_file(path, reading)
    on_hub = _HUB_NAME.fullmatch(_BY_NAME.get(source.lower().replace("-", ""), source))
    is_file_name = path.suffix.lower() in _SUFFIXES + _UNREAD_SUFFIXES or source.startswith(".")
    if not on_hub or is_file_name:
        raise UserError(f"There is no file {source}. Give a path, or a hub name as OWNER/NAME[:CONFIG[:SPLIT]].")
    return _read_hub(on_hub["name"], on_hub["config"] or None, on_hub["split"] or reading.split)


def _read_folder(path: Path, reading: Reading) -> Iterator[Row]:
    if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        return numbered(str(path), _saved_dataset(path, reading))
    files = [file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES and file.stem.lower() == reading.split]
    if len(files) != 1:
        raise UserError(
            f"{path} is a folder, and not one that `datasets` saved, nor one with a single {reading.split}.jsonl or "
            "the like. Name the file in it."
        )
    return _read_file(files[0], reading)


def _read_file(path: Path, reading: Reading) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in _UNREAD_SUFFIXES:
        raise UserError(f"rlme does not read {suffix} files such as {path}. Save it as one of {', '.join(_SUFFIXES)}.")
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, reading)
    text = read_text(path, reading.warn)
    if suffix in (".jsonl", ".ndjson", ".json") or is_json_lines(text):
        return read_json(path, text, reading)
    if suffix != ".txt":
        return read_delimited(path, text, reading)
    if is_table(text, reading):
        return read_delimited(path, text, reading, "\t")
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return ((f"{path}, line {number}", {"question": line}) for number, line in lines if line)


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            yield from numbered(str(path), (row for batch in file.iter_batches() for row in batch.to_pylist()))
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read as Parquet ({first_line(error)}). Write it again.") from None


def _from_python(rows: Any, reading: Reading) -> Iterable[Any]:
    if hasattr(rows, "iterrows"):  # pandas
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if hasattr(rows, "iter_rows"):  # polars
        return rows.iter_rows(named=True)
    if isinstance(rows, Mapping):
        return _split_of(rows, "the data", reading)
    if not isinstance(rows, Iterable):
        raise UserError(
            f"Data cannot be a {type(rows).__name__}. Give a path, a list of dicts, a DataFrame or a Dataset."
        )
    return ({"question": row} if isinstance(row, str) else _without_numpy(row) for row in rows)


def _without_numpy(cell: Any, levels: int = MOST_LEVELS) -> Any:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if levels and isinstance(cell, list | tuple):
        return [_without_numpy(entry, levels - 1) for entry in cell]
    if levels and isinstance(cell, dict):
        return {key: _without_numpy(value, levels - 1) for key, value in cell.items()}
    return cell


def _split_of(splits: Mapping[str, Any], name: str, reading: Reading) -> Any:
    for split in (reading.split, *(["validation"] if reading.split == "test" else [])):
        if split in splits:
            return splits[split]
    raise UserError(
        f"There is no `{reading.split}` split in {name}, only {', '.join(map(str, splits))}. Give one split."
    )


def _quiet_datasets() -> Any:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    return datasets


def _saved_dataset(path: Path, reading: Reading) -> Any:
    try:
        saved = _quiet_datasets().load_from_disk(str(path))
    except Exception as error:  # as on the hub
        raise UserError(f"{path} cannot be read as a saved dataset ({first_line(error)}). Save it again.") from None
    return (_split_of(saved, str(path), reading) if isinstance(saved, Mapping) else saved).with_format(None)


def _read_hub(name: str, config: str | None, split: str) -> Iterator[Row]:
    try:
        dataset = _quiet_datasets().load_dataset(name, config, split=split)
    except Exception as error:  # the hub client raises many unrelated types
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"{name} is not a file, and loading it from the hub failed ({reason}). "
            "Give a path, or a hub name as OWNER/NAME[:CONFIG[:SPLIT]]."
        ) from None
    return numbered(name, dataset)
