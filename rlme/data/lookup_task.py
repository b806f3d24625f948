"""The built-in task, `builtin:lookup`: four short facts, and a question about one of them.

`dataset` makes its rows in place of reading a file. They look like this:

    context   Maya bought 12 cards. Ben lost 7 coins. Iris won 40 beads. Sam sold 3 books.
    question  How many coins did Ben lose?
    answer    7
"""

import random
from typing import NamedTuple

from rlme.core import derive_seed

NAME = "builtin:lookup"
TRAINING_ROWS = 2000

_FACTS_PER_ROW = 4
_NUMBERS = range(2, 100)
PEOPLE = (
    "Maya", "Hugo", "Aisha", "Ben", "Carla", "Dev", "Elena", "Felix", "Grace", "Hassan", "Iris",
    "Jonas", "Kira", "Liam", "Mina", "Noah", "Olga", "Pedro", "Rosa", "Sam", "Tara", "Umar", "Vera",
    "Will", "Yuki", "Zoe",
)  # fmt: skip
_THINGS = (
    "stickers", "cards", "apples", "marbles", "pencils", "stamps", "buttons", "cookies", "shells",
    "coins", "books", "balloons", "beads", "crayons", "oranges", "tickets", "candles", "ribbons",
)  # fmt: skip
_INFINITIVES = {
    "bought": "buy",
    "found": "find",
    "sold": "sell",
    "counted": "count",
    "collected": "collect",
    "packed": "pack",
    "lost": "lose",
    "won": "win",
}


class Fact(NamedTuple):
    """The words of a sentence such as "Ben lost 7 coins"."""

    person: str
    verb: str
    number: int
    things: str

    def sentence(self) -> str:
        return f"{self.person} {self.verb} {self.number} {self.things}."

    def question(self) -> str:
        return f"How many {self.things} did {self.person} {_INFINITIVES[self.verb]}?"


def lookup_rows(size: int, seed: int, *, held_out: bool) -> list[dict[str, str]]:
    """Make `size` rows to train on, or to hold out.

    A hash of a row's facts decides its side, so the sides cannot overlap under any seeds or sizes.
    """
    rng = random.Random(derive_seed("lookup", seed, held_out))
    rows: list[dict[str, str]] = []
    while len(rows) < size:
        row = _draw_row(rng)
        is_held_out = derive_seed(row["context"]) % 2 == 1
        if is_held_out == held_out:
            rows.append(row)
    return rows


def draw_facts(people: list[str], rng: random.Random) -> list[Fact]:
    """A fact for each of these people. No two have the same verb, things or number."""
    verbs = rng.sample(list(_INFINITIVES), len(people))
    things = rng.sample(_THINGS, len(people))
    numbers = rng.sample(_NUMBERS, len(people))
    return [Fact(*words) for words in zip(people, verbs, numbers, things, strict=True)]


def _draw_row(rng: random.Random) -> dict[str, str]:
    facts = draw_facts(rng.sample(PEOPLE, _FACTS_PER_ROW), rng)
    asked = rng.choice(facts)
    return {
        "context": " ".join(fact.sentence() for fact in facts),
        "question": asked.question(),
        "answer": str(asked.number),
    }
