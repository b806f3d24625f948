"""Reads a rubric's criteria, as lines of text, as tables, or as a dataset's cell holds them.

Does the response apologize?
[next_step, 2] Tells the customer what to do next.
[must] Is the response in English?
{"text": "Blames the customer.", "weight": -1}
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlme import UserError

_BULLET = re.compile(r"(?:[-*•–]\s+|\d+[.)]\s+)?(?:\[[ xX]?\]\s*)?")
_TAGS = re.compile(r"\[([^\[\]]*)\]\s*")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+")
_JSON_START = re.compile(r'\[\s*["{\]]|\{\s*"')
_PYTHON_START = re.compile(r"\[\s*\{?'")
# A table's keys. The other names are those of HealthBench's rubrics and of Rubrics as Rewards.
_KEYS = {
    "text": "text", "criterion": "text", "description": "text", "question": "text",
    "weight": "weight", "points": "weight",
    "name": "name", "title": "name",
    "must": "must", "pitfall": "pitfall", "tags": "",
}  # fmt: skip


@dataclass(frozen=True)
class Criterion:
    """One thing that a reply is checked for."""

    text: str  # a yes/no question, or a statement about the reply
    weight: float = 1.0  # below 0 for a pitfall
    name: str = ""  # that it is logged under
    must: bool = False  # failing it caps the score; a pitfall is failed by falling into it

    @property
    def question(self) -> str:
        if self.text.endswith(("?", "？", "؟")):
            return self.text
        return f'Is this true of the response? "{self.text}"'


def read_criteria(value: Any, source: str) -> list[Criterion]:
    """Read any of the forms above, or a list of them. `source` says where it is from, in an error."""
    if value is None or value != value:  # an empty cell may be NaN
        return []
    if isinstance(value, Mapping):
        return [_from_table(value, source)]
    if isinstance(value, list | tuple):
        return [criterion for entry in value for criterion in read_criteria(entry, source)]
    if not isinstance(value, str):
        raise UserError(f"{source} has {value!r:.60} for a criterion. Give each in words.")

    text = value.strip()
    if _JSON_START.match(text) or _PYTHON_START.match(text):
        try:
            return read_criteria(json.loads(text), source)
        except (ValueError, RecursionError):
            raise UserError(f"{source} has a list of criteria that is not JSON. Mend it, or give one a line.") from None
    lines = [line.strip() for line in text.splitlines()]
    return [_from_line(line, source) for line in lines if any(map(str.isalnum, line)) and not line.startswith("#")]


def _from_line(line: str, source: str) -> Criterion:
    """A line may open with tags in square brackets: a name, a weight, `must` or `pitfall`."""
    line = _BULLET.sub("", line, count=1)
    table: dict[str, Any] = {}
    while tags := _TAGS.match(line):
        line = line[tags.end() :]
        for tag in filter(None, map(str.strip, tags[1].split(","))):
            if tag.lower() in ("must", "pitfall"):
                table[tag.lower()] = True
                continue
            key, value = ("weight", float(tag)) if _NUMBER.fullmatch(tag) else ("name", tag)
            if key in table or "=" in tag:
                raise UserError(
                    f'{source} has the tag "{tag}" before "{line}". The brackets take one name, one '
                    "weight, must and pitfall, as in [polite, 2, must]."
                )
            table[key] = value
    return _from_table(table | {"text": line}, source)


def _from_table(table: Mapping[str, Any], source: str) -> Criterion:
    fields = {}
    for key, value in table.items():
        if key not in _KEYS:
            raise UserError(
                f"{source} has a criterion with `{key}`. Its keys are text, weight, name, must and pitfall."
            )
        if value is not None:
            fields[_KEYS[key]] = value

    text = fields.get("text")
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"{source} has a criterion with no text. Say in words what a reply should do.")
    weight = fields.get("weight", 1.0)
    is_number = isinstance(weight, int | float) and not isinstance(weight, bool)
    if not is_number or not 0 < abs(weight) < math.inf:
        raise UserError(f'{source} gives "{text}" the weight {weight!r}. Give a number other than 0, without quotes.')
    if not all(isinstance(fields.get(key, False), bool) for key in ("must", "pitfall")):
        raise UserError(f'{source} has a must or a pitfall for "{text}" that is not true or false. Make it one.')

    return Criterion(
        text=text.strip(),
        weight=-abs(weight) if fields.get("pitfall") else weight,
        name=str(fields.get("name", "")).strip(),
        must=fields.get("must", False),
    )
