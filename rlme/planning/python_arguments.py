"""What a caller in Python can pass that settings can only name: functions, objects and rows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlme.config import Flags
from rlme.config.datasets import split_weight
from rlme.core import UserError
from rlme.core.names import BUILTIN, FROM_PYTHON, SETTING_OF_FLAG, unique_names
from rlme.data.dataset import RowsByName
from rlme.data.readers import SUFFIXES, Source
from rlme.scoring import registry

_ROWS = f"{FROM_PYTHON}rows"


@dataclass(frozen=True, kw_only=True)
class PythonObjects:
    """Each takes the place of its setting. The command line passes none."""

    rewards: Sequence[tuple[Any, float]] = ()  # with their weights
    monitors: Sequence[Any] = ()
    data: Source | RowsByName | None = None
    eval_data: Source | RowsByName | None = None
    pairs: Source | None = None
    callbacks: Sequence[Any] = ()
    tools: Sequence[Any] = ()
    env: Any = None


def from_python(
    *,
    recipe: str | Path | None = None,
    setup: str | Path | None = None,
    reward: Any = None,
    monitor: Any = None,
    data: Any = None,
    eval_data: Any = None,
    pairs: Source | None = None,
    callback: Any = None,
    tools: Any = None,
    env: Any = None,
    settings: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> tuple[Flags, PythonObjects]:
    """Divide a public function's arguments into settings and objects. The other `arguments` are named as flags are."""
    for name in ("model", "judge"):
        if hasattr(arguments.get(name), "save_pretrained"):
            raise UserError(
                f"`{name}` takes a name or a folder, since workers load it. Save it with `save_pretrained`."
            )
    weighted_rewards = [] if reward is None else as_weighted_rewards(reward)
    monitors = [] if monitor is None else [monitor_reward for monitor_reward, _ in as_weighted_rewards(monitor)]
    callbacks = callback if isinstance(callback, list) else [callback]
    tool_list = list(tools) if isinstance(tools, list | tuple) else [] if tools is None else [tools]
    if isinstance(env, Mapping):
        raise UserError("`env` takes one class. For several, write one that picks among them by the row, in `reset`.")
    data_setting, data_rows = _as_datasets(data)
    eval_setting, eval_rows = _as_datasets(eval_data)
    pairs_setting, pairs_rows = _as_source(pairs)

    reward_names = names_in_settings([one_reward for one_reward, _ in weighted_rewards])
    values = {
        "reward": {name: weight for name, (_, weight) in zip(reward_names, weighted_rewards, strict=True)} or None,
        "monitor.rewards": names_in_settings(monitors) or None,
        "data.train": data_setting,
        "data.eval": eval_setting,
        "audit.pairs": pairs_setting,
        "rollout.tools": names_in_settings(tool_list) or None,
        "rollout.env": None if env is None else names_in_settings([env])[0],
        **{SETTING_OF_FLAG.get(name, name): value for name, value in arguments.items()},
        **(settings or {}),
    }
    objects = PythonObjects(
        rewards=weighted_rewards,
        monitors=monitors,
        data=data_rows,
        eval_data=eval_rows,
        pairs=pairs_rows,
        callbacks=[] if callback is None else callbacks,
        tools=tool_list,
        env=env,
    )
    return Flags(recipe=recipe, setup=setup, values=values), objects


def weighted_sources(argument: Any) -> list[tuple[Any, float | None]]:
    """Each source with its weight, if one is given. Several come as a list, or as a mapping to their weights."""
    entries = []
    if isinstance(argument, Mapping) and all(isinstance(weight, int | float) for weight in argument.values()):
        entries = list(argument.items())
    elif isinstance(argument, list | tuple) and all(map(_is_source, argument)):
        entries = list(argument)
    return [entry if _is_weighted_pair(entry) else (entry, None) for entry in entries or [argument]]


def _is_source(entry: Any) -> bool:
    """Whether an entry of a list is a whole source. A dict is a row, and a text that names no file is a question."""
    if isinstance(entry, str):
        name, _ = split_weight(entry)
        is_file = os.path.isfile(name) or (" " not in name and name.lower().endswith(SUFFIXES))  # noqa: PTH113
        return is_file or name.startswith(BUILTIN)
    is_table = hasattr(entry, "column_names") or hasattr(entry, "columns")
    is_rows = isinstance(entry, list) and all(isinstance(row, Mapping) for row in entry)
    return isinstance(entry, Path) or is_table or is_rows or _is_weighted_pair(entry)


def _as_datasets(argument: Any) -> tuple[Any, Source | RowsByName | None]:
    """What the settings say of these sources, and the rows among them."""
    entries = weighted_sources(argument)
    if len(entries) == 1:
        return _as_source(entries[0][0])
    settings_and_rows = [_as_source(source) for source, _ in entries]
    row_names = iter(unique_names([_ROWS] * len(entries)))
    names = [str(setting) if rows is None else next(row_names) for setting, rows in settings_and_rows]
    setting = [name if weight is None else f"{name}={weight}" for name, (_, weight) in zip(names, entries, strict=True)]
    rows_by_name = {name: rows for name, (_, rows) in zip(names, settings_and_rows, strict=True) if rows is not None}
    return setting, RowsByName(rows_by_name)


def _as_source(source: Source | None) -> tuple[str | Path | None, Source | None]:
    """A file's name goes into the settings. Only rows themselves are passed as an object."""
    if source is None or isinstance(source, str | Path):
        return source, None
    return _ROWS, source


def as_weighted_rewards(argument: Any) -> list[tuple[Any, float]]:
    """Takes one reward, a `(reward, weight)` pair, a list of either, or a mapping to weights."""
    if isinstance(argument, Mapping):
        entries = list(argument.items())
    elif isinstance(argument, list | tuple) and not _is_weighted_pair(argument):
        entries = list(argument)
    else:
        entries = [argument]
    if not entries:
        raise UserError("A list of rewards is empty. Give at least one reward.")
    return [entry if _is_weighted_pair(entry) else (entry, 1.0) for entry in entries]


def names_in_settings(rewards: Sequence[Any]) -> list[str]:
    """How config.toml names these rewards: `judge` for a name, `python:is_short` for a function."""
    names = [reward if isinstance(reward, str) else FROM_PYTHON + registry.name_of(reward) for reward in rewards]
    return unique_names(names)


def _is_weighted_pair(entry: Any) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], int | float)
