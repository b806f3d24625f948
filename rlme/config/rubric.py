"""What follows in the settings from `--rubric FILE`.

The file's contents take the place of its name, so that a run's config.toml holds its own rubric.
The reward `rubric` reads the criteria from there.
"""

import json
import os
from pathlib import Path
from typing import Any

from rlme.config.files import read_toml, warn_once
from rlme.config.schema import Config
from rlme.config.tables import Table, lookup, with_value
from rlme.core import UserError
from rlme.core.names import short_name
from rlme.core.text import read_text

RUBRIC = "rubric"
CRITERIA = "rewards.rubric.criteria"
_LIST_NAMES = {"criteria", "criterion", "rubric", "rubrics"}
_NO_NAMES = {"title", "name", "description", "text", "weight", "must", "musts", "pitfall", "pitfalls"}


def with_rubrics_read(settings: Table) -> Table:
    sections = settings.get("rewards")
    for name in sections if isinstance(sections, dict) else ():
        is_rubric = (lookup(settings, f"rewards.{name}.use") or name) == RUBRIC
        criteria = lookup(settings, f"rewards.{name}.criteria")
        if is_rubric and criteria is not None:
            settings = with_value(settings, f"rewards.{name}.criteria", read_rubric(criteria))
    return settings


def read_rubric(criteria: Any) -> Any:
    """A file's criteria as a list of texts or tables. Anything but a file's name comes back as it is."""
    if not isinstance(criteria, str | Path):
        return criteria
    path = Path(criteria).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113 - pathlib raises on a name that is too long
        raise UserError(f"There is no rubric file {criteria}. Give a text file with one criterion a line, or TOML.")

    suffix = path.suffix.lower()
    if suffix == ".toml":
        entries = _entries_of(read_toml(RUBRIC, path), path)
    elif suffix == ".json":
        entries = _entries_of(_read_json(path), path)
    elif suffix in (".csv", ".tsv", ".xlsx", ".yaml", ".yml"):
        raise UserError(f"A rubric cannot be a {suffix} file. Save it as text with one criterion a line, or as TOML.")
    else:
        lines = [line.rstrip() for line in read_text(path, warn_once).splitlines()]
        lines = [line for line in lines if line and not line.lstrip().startswith("#")]
        entries = ["\n".join(lines)] if lines else []
        if "[[criteria]]" in lines or any(line.replace(" ", "").startswith(("text=", "weight=")) for line in lines):
            raise UserError(f"The rubric {path} looks like TOML. End its name in .toml.")
    if not entries:
        raise UserError(f"The rubric {path} has no criteria. Write one on each line.")
    return entries


def rubric_for_judge(config: Config, keeps_judge: bool) -> Table:
    """A layer that trains on the rubric in place of the judge, or with `keeps_judge` beside it."""
    if RUBRIC in config.reward or RUBRIC in config.monitor.rewards:
        return {}
    if keeps_judge:
        return {"reward": config.reward | {RUBRIC: 1.0}}
    if "concise" in config.reward and config.rewards.get("concise", {}).get("reward", "judge") == "judge":
        return {"rewards": {"concise": {"reward": RUBRIC}}}
    return {
        "reward": {RUBRIC if short_name(name) == "judge" else name: weight for name, weight in config.reward.items()}
    }


def _entries_of(contents: Any, path: Path) -> list[Any]:
    """A file lists its criteria, as `[[criteria]]` does, or gives each under its name."""
    if not isinstance(contents, dict):
        return contents if isinstance(contents, list) else [contents]
    entries = []
    for name, value in contents.items():
        if name in _LIST_NAMES:
            entries += _entries_of(value, path)
        elif isinstance(value, list) or name.lower() in _NO_NAMES or contents.keys() & _LIST_NAMES:
            raise UserError(
                f"The rubric {path} has `{name}`, which is no criterion. List them all under `criteria`, "
                "each with its `text` and any of weight, name, must and pitfall."
            )
        else:
            entries.append({"name": name} | (value if isinstance(value, dict) else {"text": value}))
    return entries


def _read_json(path: Path) -> Any:
    def without_nulls(table: Table) -> Table:  # which config.toml could not hold
        return {key: value for key, value in table.items() if value is not None}

    try:
        return json.loads(read_text(path, warn_once), object_hook=without_nulls)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The rubric {path} is not valid JSON: {error}. Mend it.") from None
