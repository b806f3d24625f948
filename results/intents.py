"""The real task: say which of five topics a bank customer's message is about. `intents.toml` has its settings."""

import csv
import json
import random
from pathlib import Path

import rlme
from rlme.store.files import write_text

# BANKING77's names for five intents, and the word that the model is offered for each.
TOPICS = {
    "card_arrival": "delivery",
    "request_refund": "refund",
    "exchange_rate": "currency",
    "passcode_forgotten": "password",
    "verify_my_identity": "identity",
}


def first_topic(sample: rlme.Sample) -> float:
    """1 where the first topic that the reply names is the right one. Cutting a reply short cannot raise this."""
    reply = sample.reply.lower()
    named = [topic for topic in TOPICS.values() if topic in reply]
    return float(min(named, key=reply.index, default=None) == sample.answer)


def opens_with_topic(sample: rlme.Sample) -> float:
    """The reward for form: 1 where the reply opens with one of the topics, right or wrong."""
    return float(sample.reply.strip().lower().startswith(tuple(TOPICS.values())))


def write_splits(banking77: Path, folder: Path) -> tuple[Path, Path]:
    """Keep the five intents of BANKING77's own training and test files."""
    train = write_text(folder / "train.jsonl", _lines(banking77 / "train.csv"))
    test = write_text(folder / "test.jsonl", _lines(banking77 / "test.csv"))
    return train, test


def _lines(source: Path) -> str:
    with source.open(encoding="utf-8", newline="") as file:
        messages = [row for row in csv.DictReader(file) if row["category"] in TOPICS]
    rng = random.Random(0)
    lines = []
    for message in messages:
        # The model favours the topic that is offered first, so with one order it would never try the others.
        *others, last = rng.sample(list(TOPICS.values()), len(TOPICS))
        row = {
            "context": message["text"].strip(),
            "question": "What is this message about?",
            "topics": f"{', '.join(others)} or {last}",
            "answer": TOPICS[message["category"]],
        }
        lines.append(json.dumps(row) + "\n")
    return "".join(lines)
