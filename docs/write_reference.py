"""Writes the manual's reference pages from the code: settings.md, commands.md and api.md. `make docs` runs it."""

import inspect
import json
import textwrap
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import rlme.rewards
import typer

import rlme
from rlme.cli.app import app
from rlme.config.schema import setting_fields

_SETTINGS_HEAD = """# Settings

To change a setting, add `--set KEY=VALUE` to a command, as in `--set rollout.max_tokens=128`. A
[recipe or a setup](training.md) can hold the same keys. These are the defaults, and the `small` setup
[changes some](../recipes/setups/small.toml). Each reward's own options are in [Rewards](rewards.md).
"""
_COMMANDS_HEAD = """# Commands

This page lists every command and flag, as `rlme COMMAND --help` does. `rlme --version` prints the version.
Each command that gives a result is also
[a Python function](python.md).
"""
_API_HEAD = """# Python reference

This page has the signature and the docstring of every name in `rlme` and `rlme.rewards`. [From Python](python.md) shows
them in use.
"""


def settings_page() -> str:
    rows_by_section: dict[str, list[str]] = {}
    for key, field in setting_fields().items():
        section = key.split(".")[0] if "." in key else "general"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        row = f"| `{key}` | `{json.dumps(field.default)}` | {field.description}{listed} |\n"
        rows_by_section.setdefault(section, []).append(row)

    page = _SETTINGS_HEAD
    for section, rows in rows_by_section.items():
        page += f"\n## {section}\n\n| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"
    return page


def commands_page() -> str:
    page = _COMMANDS_HEAD
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        page += f"\n## rlme {name}\n\n{command.help}\n\n| Argument or flag | Takes | Meaning |\n|---|---|---|\n"
        for parameter in command.params:
            page += _parameter_row(parameter)
    return page


def _parameter_row(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"| `{_in_cell(parameter.metavar or parameter.name.upper())}` | | {parameter.help or ''} |\n"
    takes = "" if parameter.is_flag else _in_cell(parameter.metavar or "a number")
    has_default = parameter.default is not None and not parameter.is_flag
    default = f" The default is {parameter.default}." if has_default else ""
    return f"| `{parameter.opts[0]}` | {takes} | {parameter.help or ''}{default} |\n"


def _in_cell(metavar: str) -> str:
    """A bar would end a table's cell."""
    return metavar.replace("|", " or ")


def api_page() -> str:
    page = _API_HEAD
    for module in (rlme, rlme.rewards):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            page += _entry(f"{module.__name__}.{name}", getattr(module, name))
    return page


def _entry(name: str, value: Any) -> str:
    if get_origin(value):
        return f"\n## {name}\n\nThe samples of one prompt, as a sequence of `rlme.Sample`.\n"
    return f"\n## {name}\n\n```text\n{_call(name, value)}{inspect.getdoc(value)}\n```\n"


def _call(name: str, value: Any) -> str:
    """How a function or a dataclass is called, with its defaults and without its types."""
    if not (inspect.isfunction(value) or hasattr(value, "__dataclass_fields__")):
        return ""
    arguments = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.name.startswith("_"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        arguments.append(parameter.name + (default if len(default) < 40 else "=..."))
    return textwrap.fill(f"{name}({', '.join(arguments)})", 100, subsequent_indent="    ") + "\n\n"


PAGES = {"settings.md": settings_page, "commands.md": commands_page, "api.md": api_page}

if __name__ == "__main__":
    for file_name, write in PAGES.items():
        Path(__file__).with_name(file_name).write_text(write(), encoding="utf-8")
