"""Finds LaTeX boxes, with their braces matched."""

import re
from dataclasses import dataclass

BOX = re.compile(r"\\(?:boxed|fbox|framebox(?:\[[^\[\]]{0,20}\]){0,2})(?![a-zA-Z])\s*")


@dataclass(frozen=True)
class Box:
    start: int
    end: int
    content: str | None  # None where the box never closes


def find_boxes(text: str) -> list[Box]:
    boxes, position = [], 0
    while found := BOX.search(text, position):
        if text.startswith("{", found.end()):
            close = _closing_brace(text, found.end())
            position = len(text) if close is None else close + 1
            content = None if close is None else text[found.end() + 1 : close].strip()
            while (
                content and (inner := BOX.match(content)) and _closing_brace(content, inner.end()) == len(content) - 1
            ):
                content = content[inner.end() + 1 : -1].strip()
        else:
            content = re.split(r"[\s$]", text[found.end() : found.end() + 100])[0].rstrip(".,")
            position = found.end() + len(content)
        boxes.append(Box(found.start(), position, content))
    return boxes


def _closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for found in re.compile(r"\\.|[{}]").finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if depth == 0:
            return found.start()
    return None
