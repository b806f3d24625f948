"""Reads rows from a file, a folder, the hub or Python, each with the location that it came from.

`read_rows` is the way in. It works out what kind of source it has, and leaves the formats that need
care to `json_files`, `csv_files` and `xlsx_files`. Its rows go on to `columns.to_problems`.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlme.core import UserError, first_line
from rlme.core.names import FROM_PYTHON
from rlme.core.text import read_text
from rlme.data.csv_files import read_delimited, read_plain_text
from rlme.data.json_files import is_json, read_json
from rlme.data.rows import BARE_PROMPT_COLUMN, MAX_ROW_DEPTH, ReadOptions, Row, check_row, numbered
from rlme.data.xlsx_files import read_workbook

Source = str | Path | Iterable[Mapping[str, Any]]

_HUB_NAME = re.compile(
    r"""
    (?P<name> [\w.-]+ / [\w.-]+ )   # openai/gsm8k
    (?:
        : (?P<config> [\w.-]* )     # :main, or a bare colon
        (?: : (?P<split> .+ ) )?    # :test
    )?
    """,
    re.VERBOSE,
)
_HUB_SHORT_NAMES = {
    "gsm8k": "openai/gsm8k:main",
    "math500": "HuggingFaceH4/MATH-500::test",
    "xquad": "google/xquad:xquad.en:validation",
}
_SOURCE_ADVICE = "Give a path, or a hub name as OWNER/NAME[:CONFIG[:SPLIT]]."
_MAX_REASON_CHARACTERS = 300
_FALLBACK_SPLITS = {"test": "validation"}  # for a dataset that lacks the first

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_REFUSED_SUFFIXES = (".xls", ".ods", ".numbers", ".gz", ".zip", ".pkl", ".pickle", ".docx", ".pdf")
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of them

_PYTHON_SOURCE_NAME = "the data"  # in messages


def read_rows(source: Source, options: ReadOptions) -> list[Row]:
    """Read and check all the rows of a source, which must have at least one."""
    if isinstance(source, str | Path):
        source_name = str(source)
        rows = list(_read_named_source(source_name, options))
    else:
        source_name = _PYTHON_SOURCE_NAME
        rows = list(numbered(source_name, _read_python_rows(source, options)))

    if not rows:
        columns = " and ".join(f"a `{column}`" for column in options.required_columns)
        raise UserError(f"There are no rows in {source_name}. Give at least one, with {columns}.")
    for location, row in rows:
        check_row(location, row)
    return rows


def _read_named_source(source: str, options: ReadOptions) -> Iterator[Row]:
    """Read the folder or the file of this name, or else the hub's dataset."""
    path = Path(source).expanduser()
    if source.startswith(FROM_PYTHON):
        raise UserError("This run's rows were given from Python. Pass them again, as `data=`.")
    if os.path.isdir(path):  # noqa: PTH112 - pathlib raises on a name that is too long
        return _read_folder(path, options)
    if os.path.exists(path):  # noqa: PTH110
        return _read_file(path, options)

    short_name = source.lower().replace("-", "")
    hub_name = _HUB_NAME.fullmatch(_HUB_SHORT_NAMES.get(short_name, source))
    has_file_suffix = path.suffix.lower() in SUFFIXES + _REFUSED_SUFFIXES
    if not hub_name or has_file_suffix or source.startswith("."):
        raise UserError(f"There is no file {source}. {_SOURCE_ADVICE}")
    split = hub_name["split"] or options.split
    fallback = None if hub_name["split"] else _FALLBACK_SPLITS.get(split)
    return _read_hub(hub_name["name"], hub_name["config"] or None, split, fallback)


def _read_folder(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Read a dataset that `datasets` saved, or else the one file that is named after the split."""
    if any((path / name).exists() for name in _SAVED_DATASET_FILES):
        return _read_saved_dataset(path, options)

    files = [file for file in path.iterdir() if file.suffix.lower() in SUFFIXES]
    split_files = [file for file in files if file.stem.lower() == options.split]
    if not split_files:
        split_files = [file for file in files if file.stem.lower() == _FALLBACK_SPLITS.get(options.split)]
    if len(split_files) != 1:
        raise UserError(
            f"{path} is a folder, and not one that `datasets` saved, "
            f"nor one with a single {options.split}.jsonl or the like. Name the file in it."
        )
    return _read_file(split_files[0], options)


def _read_file(path: Path, options: ReadOptions) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in _REFUSED_SUFFIXES:
        raise UserError(f"rlme does not read {suffix} files such as {path}. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, options)

    text = read_text(path, options.warn)
    if suffix in _JSON_SUFFIXES or is_json(text):
        return read_json(path, text, options)
    if suffix == ".txt":
        return read_plain_text(path, text, options)
    return read_delimited(path, text, options)


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    rows = []
    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches():
                rows += batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        reason = first_line(error)
        raise UserError(f"{path} cannot be read as Parquet ({reason}). Write it again.") from None
    return numbered(str(path), rows)


def _read_python_rows(source: Any, options: ReadOptions) -> Iterable[Any]:
    """Read a DataFrame, a mapping of splits, or any iterable of dicts or of questions."""
    if hasattr(source, "iterrows"):  # pandas, whose missing values become None
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    if hasattr(source, "iter_rows"):  # polars
        return source.iter_rows(named=True)
    if isinstance(source, Mapping):
        return _pick_split(source, _PYTHON_SOURCE_NAME, options)
    if not isinstance(source, Iterable):
        raise UserError(
            f"Data cannot be a {type(source).__name__}. Give a path, a list of dicts, a DataFrame or a Dataset."
        )
    return map(_plain_row, source)


def _plain_row(row: Any) -> Any:
    if isinstance(row, str):
        return {BARE_PROMPT_COLUMN: row}
    return _without_numpy(row, MAX_ROW_DEPTH)


def _without_numpy(value: Any, levels: int) -> Any:
    """Turn numpy's values into Python's and tuples into lists, down to that many levels."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if levels == 0:
        return value
    if isinstance(value, list | tuple):
        return [_without_numpy(entry, levels - 1) for entry in value]
    if isinstance(value, dict):
        return {key: _without_numpy(entry, levels - 1) for key, entry in value.items()}
    return value


def _pick_split(splits: Mapping[str, Any], source_name: str, options: ReadOptions) -> Any:
    if options.split in splits:
        return splits[options.split]
    if (fallback := _FALLBACK_SPLITS.get(options.split)) and fallback in splits:
        return splits[fallback]
    available = ", ".join(map(str, splits))
    raise UserError(f"There is no `{options.split}` split in {source_name}, only {available}. Give one split.")


def _import_quiet_datasets() -> Any:
    """Import the `datasets` library, with its progress bars and notices turned off."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    return datasets


def _read_saved_dataset(path: Path, options: ReadOptions) -> Iterator[Row]:
    try:
        dataset = _import_quiet_datasets().load_from_disk(str(path))
    except Exception as error:  # the library raises many unrelated types
        raise UserError(f"{path} cannot be read as a saved dataset ({first_line(error)}). Save it again.") from None
    if isinstance(dataset, Mapping):
        dataset = _pick_split(dataset, str(path), options)
    return numbered(str(path), dataset.with_format(None))


def _read_hub(name: str, config: str | None, split: str, fallback: str | None = None) -> Iterator[Row]:
    try:
        dataset = _import_quiet_datasets().load_dataset(name, config, split=split)
    except Exception as error:  # the hub client raises many unrelated types
        if fallback and "split" in str(error).lower() and fallback in str(error):  # it lists the splits there are
            return _read_hub(name, config, fallback)
        reason = " ".join(str(error).split())[:_MAX_REASON_CHARACTERS]
        raise UserError(
            f"{name} is not a file, and loading it from the hub failed ({reason}). {_SOURCE_ADVICE}"
        ) from None
    return numbered(name, dataset)
