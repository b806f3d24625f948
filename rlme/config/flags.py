"""What a user asked for, on the command line or from Python: the top layer of the settings."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlme.config.files import built_in, normalise_name
from rlme.config.schema import setting_fields
from rlme.config.tables import Table, table_of
from rlme.core import UserError

_PYTHON_BOOLEANS = {"True": True, "False": False}


@dataclass(frozen=True, kw_only=True)
class Flags:
    """A command's arguments, before `resolve` turns them into a `Config`."""

    recipe: str | Path | None = None
    setup: str | Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict)  # by dotted key; None is "not given"
    assignments: Sequence[str] = ()  # each `--set section.key=value`, as typed
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the command's own, beneath all layers
    is_shared: bool = False  # by several recipes, of which some may have no use for a flag

    @property
    def recipe_name(self) -> str | None:
        """What to call the recipe in a folder's name and in plots."""
        if not self.recipe:
            return None
        path = Path(self.recipe)
        is_a_runs_config = path.name == "config.toml"
        name = path.absolute().parent.name if is_a_runs_config else path.stem
        normal_name = normalise_name(name)
        return normal_name if normal_name in built_in("recipe") else name

    def to_table(self) -> Table:
        """The values that were given, with the `--set` assignments on top."""
        given = [(key, value) for key, value in self.values.items() if value is not None]
        assigned = [_parse_assignment(assignment) for assignment in self.assignments]
        return table_of(given + assigned)


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals_sign, text = assignment.partition("=")
    key = key.strip()
    if not equals_sign or not key:
        raise UserError(f"--set takes section.key=value, such as rollout.samples=8, but got {assignment!r}.")
    if not key.startswith(("reward", "judging.headers.")):  # a reward's or a header's name may really hold a hyphen
        key = key.replace("-", "_")
    return key, _parse_value(key, text)


def _parse_value(key: str, text: str) -> Any:
    """The text is read as a TOML value where it is one, and otherwise stays text."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # The schema turns "True" into a boolean, but a reward's option may have no declared type.
        return _PYTHON_BOOLEANS.get(text, text) if key.startswith(("rewards.", "judging.body.")) else text

    setting = setting_fields().get(key)
    is_text_setting = setting is not None and setting.annotation is str
    if is_text_setting and not isinstance(value, str):
        return text  # such as prompt.opening=1.50
    return value
