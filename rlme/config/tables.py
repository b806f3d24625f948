"""Settings before they are validated: nested dicts, as TOML gives them, addressed by dotted keys."""

import os
from collections.abc import Iterable
from typing import Any

Table = dict[str, Any]


def lookup(table: Any, dotted_key: str) -> Any:
    """The value under a key such as `rollout.samples`, or None."""
    for name in dotted_key.split("."):
        if not isinstance(table, dict):
            return None
        table = table.get(name)
    return table


def with_value(table: Table, dotted_key: str, value: Any) -> Table:
    """A copy of the table in which this key has this value."""
    for name in reversed(dotted_key.split(".")):
        value = {name: value}
    return merge(table, value)


def table_of(values: Iterable[tuple[str, Any]]) -> Table:
    """The table that holds these dotted keys and values. Of two equal keys, the later wins."""
    table: Table = {}
    for dotted_key, value in values:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        table = with_value(table, dotted_key, value)
    return table


def merge(lower: Table, upper: Table, path: tuple[str, ...] = ()) -> Table:
    """Lay `upper` over `lower`. Sections merge key by key, and any other value replaces the old one."""
    merged = dict(lower)
    for key, value in upper.items():
        are_both_tables = isinstance(value, dict) and isinstance(lower.get(key), dict)
        if are_both_tables and _is_section((*path, key)):
            value = merge(lower[key], value, (*path, key))
        merged[key] = value
    return merged


def _is_section(path: tuple[str, ...]) -> bool:
    """`[rollout]` and `[rewards.judge]` are sections. A table of weights, such as `reward`, is a value."""
    if len(path) == 1:
        return path != ("reward",)
    return len(path) == 2 and (path[0] == "rewards" or path in (("judging", "body"), ("judging", "headers")))
