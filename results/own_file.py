"""The small task again, from a file such as a user would bring: other words, and no answers to train on."""

import json
import random
from pathlib import Path

from results.commands import train_once
from results.kept import keep, kept
from rlme import Run
from rlme.store.files import write_text

_PEOPLE = "Amara Bjorn Chen Dmitri Esme Farid Gwen Hiro Imani Joao Keiko Lars Marta Nikhil Oona Priya Ravi".split()  # noqa: SIM905
_THINGS = "lemons bolts postcards mugs tulips kites spoons notebooks socks bricks peaches magnets jars".split()  # noqa: SIM905
_VERBS = ["paint", "order", "wash", "borrow", "pick", "deliver", "stack", "clean"]
_RECIPES = ("rlme", "rlme_concise")


def _problem(rng: random.Random, with_answer: bool) -> str:
    """One line of the file: four facts, and a question about one of them."""
    columns = [rng.sample(choices, 4) for choices in (_PEOPLE, _VERBS, range(2, 100), _THINGS)]
    facts = list(zip(*columns, strict=True))
    person, verb, number, thing = rng.choice(facts)
    row = {
        "context": " ".join("{} {}ed {} {}.".format(*fact) for fact in facts),
        "question": f"How many {thing} did {person} {verb}?",
    }
    if with_answer:
        row["answer"] = str(number)
    return json.dumps(row) + "\n"


def train(out: Path) -> dict[str, Run]:
    rng = random.Random(0)
    data = write_text(out / "own.jsonl", "".join(_problem(rng, with_answer=False) for _ in range(600)))
    held_out = write_text(out / "test.jsonl", "".join(_problem(rng, with_answer=True) for _ in range(200)))
    flags = ("--data", str(data), "--eval-data", str(held_out), "--set", "eval.every=0")
    return {recipe: train_once(out / recipe, "--recipe", recipe, *flags) for recipe in _RECIPES}


def keep_figures(out: Path) -> None:
    runs = train(out)
    evals = {"Untrained": runs["rlme"].evals[0]} | {f"`{recipe}`": run.evals[-1] for recipe, run in runs.items()}
    figures = ("step", "accuracy", "length_chars")
    keep("own_file", [{"recipe": name} | {key: line[key] for key in figures} for name, line in evals.items()])


def table() -> list[list[str]]:
    rows = [["Recipe", "Step", "Accuracy", "Characters"]]
    for line in kept("own_file"):
        rows.append([line["recipe"], str(line["step"]), f"{line['accuracy']:.3f}", f"{line['length_chars']:.1f}"])
    return rows
