"""Finds a reward's own column in a row, however the file spells its name."""

from collections.abc import Mapping, Sequence
from typing import Any


def cell_under(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The cell under the first of these names that has one, or None. "Entry Point" is `entry_point`."""
    columns = {_plain(column): column for column in row}
    for name in map(_plain, names):
        cell = row[columns[name]] if name in columns else None
        if cell not in (None, []) and str(cell).strip():
            return cell
    return None


def _plain(name: Any) -> str:
    return "_".join(str(name).replace("-", " ").lower().split())
