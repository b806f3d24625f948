"""Makes the paths in settings absolute, so that a saved run means the same from any directory."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlme.config.datasets import split_weight
from rlme.config.tables import Table, lookup, with_value

# Each of these is a path if such a file exists, and otherwise a name on the hub.
_PATH_KEYS = ("model.name", "audit.pairs", "monitor.judge")
_DATA_KEYS = ("data.train", "data.eval")
_REWARDS_WITH_A_MODEL = ("judge", "pairwise", "reward_model", "rubric")
# Each of these may name code, as `file.py:object`.
_CODE_KEYS = ("reward", "monitor.rewards", "eval.measure", "log.to", "rollout.tools", "rollout.env")


def with_absolute_paths(settings: Table) -> Table:
    path_keys = list(_PATH_KEYS)
    code_keys = list(_CODE_KEYS)
    if isinstance(settings.get("rewards"), dict):
        for name in settings["rewards"]:
            code_keys += [f"rewards.{name}.use", f"rewards.{name}.reward"]
            kind = lookup(settings, f"rewards.{name}.use") or name
            if kind in _REWARDS_WITH_A_MODEL:
                path_keys.append(f"rewards.{name}.model")
            if kind == "json_schema" and not isinstance(lookup(settings, f"rewards.{name}.schema"), dict):
                path_keys.append(f"rewards.{name}.schema")

    for key in path_keys:
        settings = _convert_setting(settings, key, _absolute_path)
    for key in _DATA_KEYS:
        if isinstance(weights := lookup(settings, key), dict):  # a table is short for the list
            settings = with_value(settings, key, [f"{source}={weight}" for source, weight in weights.items()])
        settings = _convert_setting(settings, key, _absolute_data_path)
    for key in code_keys:
        settings = _convert_setting(settings, key, _absolute_code_path)
    return settings


def _convert_setting(settings: Table, key: str, convert: Callable[[str], str]) -> Table:
    value = lookup(settings, key)
    return with_value(settings, key, _convert_names(value, convert)) if value else settings


def _convert_names(value: Any, convert: Callable[[str], str]) -> Any:
    """`value` is one name, a list of names, or a table of names and weights."""
    if isinstance(value, str | Path):
        return convert(os.fspath(value))
    if isinstance(value, list):
        return [_convert_names(name, convert) for name in value]
    if isinstance(value, dict):
        return {_convert_names(name, convert): weight for name, weight in value.items()}
    return value  # a mistake, which validation will name


def _absolute_path(name: str) -> str:
    # Path.exists() would raise on a name that is too long for a file.
    is_path = name and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111
    return str(Path(name).expanduser().resolve()) if is_path else name


def _absolute_data_path(entry: str) -> str:
    source, weight = split_weight(entry)
    return _absolute_path(source) + weight


def _absolute_code_path(name: str) -> str:
    stem, separator, object_name = name.rpartition(".py:")
    if not separator:
        return name
    return f"{_absolute_path(f'{stem}.py')}:{object_name}"
