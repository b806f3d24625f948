"""What every reader returns, and the limits on it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

from rlme.core import UserError

Row = tuple[str, Mapping[str, Any]]  # where it came from, and its columns

MOST_CHARACTERS = 5_000_000
MOST_LEVELS = 50


@dataclass(frozen=True)
class Reading:
    names: Set[str]  # the columns that are looked for, as `plain_name` spells them; they mark a table's header
    questions: Set[str]  # those of them that can hold the question
    warn: Callable[[str], None]
    split: str = "train"  # of a dataset that has several
    needed: tuple[str, ...] = ("question",)  # the columns that a message tells the user to give


def plain_name(name: Any) -> str:
    return "_".join(str(name).replace("-", " ").replace("\ufeff", "").lower().split())


def numbered(name: str, rows: Iterable[Any]) -> Iterator[Row]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def too_large(place: str) -> UserError:
    return UserError(f"{place} holds over {MOST_CHARACTERS:,} characters, the limit for a row. Shorten or remove it.")


def too_deep(place: str) -> UserError:
    return UserError(f"{place} is nested over {MOST_LEVELS} levels deep, the limit for a row. Flatten or remove it.")


def check_row(place: str, row: Any) -> None:
    if not isinstance(row, Mapping):
        raise UserError(f'{place} is not an object with columns. Write each row like {{"question": "..."}}.')
    size, level = 0, list(row.values())
    for _ in range(MOST_LEVELS):
        inner: list[Any] = []
        for value in level:
            size += len(value) if isinstance(value, str | list | dict) else 0
            if size > MOST_CHARACTERS:
                raise too_large(place)
            if isinstance(value, list | dict):
                inner += value.values() if isinstance(value, dict) else value
        if not (level := inner):
            return
    raise too_deep(place)
