"""Finds and reads recipes and setups: a built-in one by its name, or a user's TOML file."""

import json
import os
import sys
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Literal

from rlme.config.tables import Table
from rlme.core import UserError, suggest
from rlme.core.backslashes import swallowed_commands
from rlme.core.terminal_text import printable
from rlme.core.text import read_text

DEFAULT_SETUP = "small"  # for a run that names neither a setup nor a model
DEFAULT_RECIPES = ("rlvr", "rlme", "rlme_concise")  # that `rlme compare` compares

Kind = Literal["recipe", "setup"]
_PACKAGES = {"recipe": "rlme.recipes", "setup": "rlme.recipes.setups"}


def built_in(kind: Kind) -> list[str]:
    """The names of the recipes, or of the setups, that come with rlme."""
    files = resources.files(_PACKAGES[kind]).iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def normalise_name(name: str | Path) -> str:
    """`RLME-Concise` and `rlme_concise` name the same recipe."""
    return str(name).strip().lower().replace("-", "_")


def read_settings_file(kind: Kind, name: str | Path) -> Table:
    """A built-in name comes first, then a path, and last a built-in name with `.toml` added."""
    normal_name = normalise_name(name)
    if normal_name in built_in(kind):
        return _read_built_in(kind, normal_name)

    path = Path(name).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 - pathlib raises on a name that is too long
        return read_toml(kind, path)

    stem = normal_name.removesuffix(".toml")
    if stem in built_in(kind):
        return _read_built_in(kind, stem)
    raise UserError(f"There is no {kind} or file called {name}. {suggest(normal_name, built_in(kind))}")


def read_toml(kind: str, path: Path) -> Table:
    """Read a user's file. `kind` says what it is, in an error."""
    try:
        table = tomllib.loads(read_text(path, warn_once))
        as_json = json.dumps(table, default=str, ensure_ascii=False)  # whose escapes are TOML's too
    except (ValueError, RecursionError) as error:
        has_bad_escape = "Unescaped '\\'" in str(error) or "Invalid hex value" in str(error)
        fix = "Double every backslash in double quotes." if has_bad_escape else "Mend it; text needs straight quotes."
        raise UserError(f"The {kind} {path} is not valid TOML: {error}. {fix}") from None

    for _, name in swallowed_commands(as_json):
        warn_once(
            f"{path} has \\{name} with one backslash, which TOML reads as a control character and `{name[1:]}`. "
            f"Write \\\\{name}, or put the text in single quotes."
        )
    return table


@cache
def warn_once(message: str) -> None:
    """Settings are read before a command has its display, and some commands read them twice."""
    print(f"Warning: {printable(message)}", file=sys.stderr)


def _read_built_in(kind: Kind, name: str) -> Table:
    file = resources.files(_PACKAGES[kind]).joinpath(f"{name}.toml")
    return tomllib.loads(file.read_text("utf-8"))
