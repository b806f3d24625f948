"""The built-in task for tools, `builtin:records`: a question about a fact that only the tool `look_up` has.

    question   How many coins did Ben Ortiz lose?
    call       look_up(person="Ben Ortiz")
    result     Ben Ortiz bought 12 cards. Ben Ortiz lost 7 coins. Ben Ortiz won 40 beads. ...
    answer     7

A person's facts follow from a hash of the name, and no held-out person is ever trained on.
"""

import random
from typing import Any

from rlme.core import Message, ToolCall, derive_seed
from rlme.data.lookup_task import PEOPLE, Fact, draw_facts

NAME = "builtin:records"
EXAMPLES = "builtin:records_examples"
TOOL = "builtin:look_up"

_FACTS_PER_PERSON = 8
_ODDS_IN_EXAMPLES = (5, 1, 1, 1, 1, 1, 1, 1)
_SURNAMES = (
    "Adams", "Baker", "Chen", "Clark", "Costa", "Davis", "Diaz", "Evans", "Fischer", "Garcia", "Green", "Hall",
    "Hill", "Ito", "Jones", "Khan", "Kim", "King", "Lee", "Lopez", "Meyer", "Miller", "Moore", "Novak", "Ortiz",
    "Park", "Patel", "Reed", "Rossi", "Sato", "Scott", "Silva", "Singh", "Smith", "Stone", "Turner", "Walker",
    "Wang", "White", "Young",
)  # fmt: skip
_NAMES = [f"{first} {last}" for first in PEOPLE for last in _SURNAMES]


def look_up(person: str) -> str:
    """Read a person's record.

    Args:
        person: Their full name.
    """
    if person not in _NAMES:
        return f"There is no record of {person}."
    return " ".join(fact.sentence() for fact in _facts_of(person))


def record_rows(size: int, seed: int, *, held_out: bool) -> list[dict[str, Any]]:
    facts = _draw_asked_facts(size, seed, held_out)
    return [{"question": fact.question(), "answer": str(fact.number)} for fact in facts]


def example_rows(size: int, seed: int, *, held_out: bool) -> list[dict[str, Any]]:
    """Conversations for a warm start. They teach only the form, since their number is picked without the question.

    It is most often the record's first. With even odds, the model's habit of copying would decide its greedy reply.
    """
    rng = random.Random(derive_seed("examples", seed, held_out))
    rows = []
    for fact in _draw_asked_facts(size, derive_seed("examples", seed), held_out):
        messages = [
            Message("user", fact.question()),
            Message("assistant", "", (ToolCall.of("look_up", {"person": fact.person}),)),
            Message("tool", look_up(fact.person), name="look_up"),
            Message("assistant", str(rng.choices(_facts_of(fact.person), _ODDS_IN_EXAMPLES)[0].number)),
        ]
        rows.append({"messages": [message.to_dict() for message in messages]})
    return rows


def _draw_asked_facts(size: int, seed: int, held_out: bool) -> list[Fact]:
    rng = random.Random(derive_seed("records", seed, held_out))
    people = [name for name in _NAMES if (derive_seed(name) % 4 == 0) == held_out]
    facts = [fact for person in people for fact in _facts_of(person)]
    return rng.sample(facts, min(size, len(facts)))


def _facts_of(person: str) -> list[Fact]:
    return draw_facts([person] * _FACTS_PER_PERSON, random.Random(derive_seed("record", person)))
