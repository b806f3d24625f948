"""Writes settings.md from the schema."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from rlme.config.schema import setting_fields

HEAD = """# Settings

Set any of these with `--set KEY=VALUE`, or in a recipe or a setup. The `small` setup
[changes some](../recipes/setups/small.toml). `write_settings.py` makes this page from the schema.

| Key | Default | Meaning |
|---|---|---|
"""


def settings_page() -> str:
    rows = []
    for key, field in setting_fields().items():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        rows.append(f"| `{key}` | `{json.dumps(field.default)}` | {field.description}{listed} |\n")
    return HEAD + "".join(rows)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(settings_page(), encoding="utf-8")
