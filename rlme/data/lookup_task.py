"""The built-in task: four short facts, and a question about one of them."""

import random
from collections.abc import Iterator
from itertools import islice

from rlme.core import derive_seed

NAME = "builtin:lookup"
TRAINING_ROWS = 2000

_PEOPLE = (
    "Maya", "Hugo", "Aisha", "Ben", "Carla", "Dev", "Elena", "Felix", "Grace", "Hassan", "Iris", "Jonas", "Kira",
    "Liam", "Mina", "Noah", "Olga", "Pedro", "Rosa", "Sam", "Tara", "Umar", "Vera", "Will", "Yuki", "Zoe",
)  # fmt: skip
_THINGS = (
    "stickers", "cards", "apples", "marbles", "pencils", "stamps", "buttons", "cookies", "shells",
    "coins", "books", "balloons", "beads", "crayons", "oranges", "tickets", "candles", "ribbons",
)  # fmt: skip
_VERBS = {
    "bought": "buy",
    "found": "find",
    "sold": "sell",
    "counted": "count",
    "collected": "collect",
    "packed": "pack",
    "lost": "lose",
    "won": "win",
}


def lookup_rows(size: int, seed: int, *, held_out: bool) -> list[dict[str, str]]:
    """A hash of a problem's facts decides its side, so the sides cannot overlap under any seeds or sizes."""
    rows = _endless_rows(random.Random(derive_seed("lookup", seed, held_out)))
    return list(islice((row for row in rows if derive_seed(row["context"]) % 2 == held_out), size))


def _endless_rows(rng: random.Random) -> Iterator[dict[str, str]]:
    while True:
        people, verbs, things = rng.sample(_PEOPLE, 4), rng.sample(list(_VERBS), 4), rng.sample(_THINGS, 4)
        facts = list(zip(people, verbs, rng.sample(range(2, 100), 4), things, strict=True))
        person, verb, number, thing = rng.choice(facts)
        yield {
            "context": " ".join("{} {} {} {}.".format(*fact) for fact in facts),
            "question": f"How many {thing} did {person} {_VERBS[verb]}?",
            "answer": str(number),
        }
