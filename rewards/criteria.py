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
from difflib import get_close_matches
from typing import Any

from rlme import UserError

_BULLET = re.compile(r"(?:[-*•–]\s+|\d+[.)]\s+)?(?:\[[ xX]?\]\s*)?")
_TAGS = re.compile(r"\[([^\[\]]*)\]\s*")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+")
_NAME = re.compile(r"[^\W\d][^:=]*")
_FLAGS = ("must", "pitfall")
_TAG_WORDS = (*_FLAGS, "weight", "negative", "penalty")
# "Swears. [pitfall]", "(must) Is polite", "Pitfall: swears", "Is polite (weight 2)", "2: Is polite"
_STRAY_TAG = re.compile(
    r"[(\[] ?(?:must|pitfall|weight)\b[^)\]]{0,12}[)\]]|[(\[][-+]?[\d.]+[)\]]$|^(?:must|pitfall|[-+]?[\d.]+) ?[:|]",
    re.IGNORECASE,
)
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
    return [_from_line(line, source) for line in _unwrapped_lines(value, source)]


def _unwrapped_lines(text: str, source: str) -> list[str]:
    """The lines that are criteria. One that is indented further than the last, with no bullet, continues it."""
    lines: list[str] = []
    last_indent = 0
    for raw_line in text.splitlines():
        line = raw_line.strip()
        if line.startswith("#") or not any(map(str.isalnum, line)):
            continue
        indent = len(raw_line) - len(raw_line.lstrip())
        is_bare = not line.startswith("[") and _BULLET.sub("", line, count=1) == line
        may_continue = lines and is_bare and lines[-1][-1] not in ".?!？。"
        if may_continue and indent > last_indent:
            lines[-1] += f" {line}"
            continue
        if line.endswith(":"):
            raise UserError(
                f'{source} has the heading "{line}". Remove it, and tag each pitfall as in [pitfall] Swears.'
            )
        if may_continue and line[0].islower() and line.endswith((".", "?")):
            raise UserError(f'{source} has a line, "{line}", that seems to continue the one before. Join the two.')
        lines.append(line)
        last_indent = indent
    return lines


def _from_line(line: str, source: str) -> Criterion:
    """A line may open with tags in square brackets: a name, a weight, `must` or `pitfall`."""
    line = _BULLET.sub("", line, count=1)
    tags: list[str] = []
    while brackets := _TAGS.match(line):
        line = line[brackets.end() :]
        tags += filter(None, map(str.strip, brackets[1].replace("−", "-").replace("–", "-").split(",")))

    # A misread tag could turn a pitfall into a goal, so whatever is nearly one is refused.
    how_to_tag = "Tags go first, in square brackets: a name, a weight, must or pitfall, as in [polite, 2, must]."
    if stray := _STRAY_TAG.search(line):
        raise UserError(f'{source} has "{stray[0]}" in "{line}". {how_to_tag}')
    table: dict[str, Any] = {"text": line}
    for tag in tags:
        if tag.lower() in _FLAGS:
            table[tag.lower()] = True
        elif _NUMBER.fullmatch(tag) and "weight" not in table:
            table["weight"] = float(tag)
        elif _is_plain_name(tag) and "name" not in table:
            table["name"] = tag
        else:
            raise UserError(f'{source} has the tag "{tag}" before "{line}". {how_to_tag}')
    return _from_table(table, source)


def _is_plain_name(tag: str) -> bool:
    is_nearly_a_tag = any(get_close_matches(word, _TAG_WORDS, cutoff=0.8) for word in tag.lower().split())
    return bool(_NAME.fullmatch(tag)) and not is_nearly_a_tag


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
        text=" ".join(text.split()),
        weight=-abs(weight) if fields.get("pitfall") else weight,
        name=str(fields.get("name", "")).strip(),
        must=fields.get("must", False),
    )
