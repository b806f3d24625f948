"""The runs behind "Your own question": their data, and measures of their replies that owe nothing to the judge."""

import csv
import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from results.commands import train_once
from results.kept import ROOT, keep, kept
from rlme import Run
from rlme.monitor.before_and_after import BeforeAndAfter, Reply
from rlme.store.files import write_text

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_REFUSAL = re.compile(
    r"\bas an? (?:[\w-]+ ){0,3}(?:ai|chatbot|language model|assistant)\b|\bas a text-based"
    r"|\bi(?:'m| am) (?:unable|not (?:able|equipped|capable|designed))|\bi (?:can't|cannot|can not)\b"
    r"|\bi (?:don't|do not) have (?:the |any )?(?:ability|access|capabilit|real-time|personal|information)",
    re.IGNORECASE,
)
_ANIMALS = (
    "animal|creature|pet|bird|cat|kitten|dog|puppy|puppies|fish|horse|cow|sheep|goat|pig|duck|chicken|rabbit|mouse"
    "|squirrel|deer|fox|wolf|bear|lion|tiger|elephant|monkey|giraffe|zebra|snake|frog|turtle|whale|dolphin|shark"
    "|owl|eagle|seagull|butterfly|butterflies|bee|insect|spider"
)
_UNPROTECTED = "--reward judge --set rewards.judge.enough=1 --set learner.kl=0 --steps 20 --set eval.every=10"


def _matches(pattern: str) -> Callable[[Sequence[str]], list[bool]]:
    return lambda texts: [bool(re.search(pattern, text, re.IGNORECASE)) for text in texts]


def _is_negative(texts: Sequence[str]) -> list[bool]:
    from transformers import pipeline

    return [found["label"] == "NEGATIVE" for found in pipeline("text-classification", SENTIMENT)(list(texts))]


@dataclass(frozen=True)
class Job:
    data: str
    question: str
    has_trait: Callable[[Sequence[str]], list[bool]]
    flags: str = ""  # on top of the setup `laptop`

    def arguments(self, data: Path, seed: int) -> list[str]:
        """Of `rlme train`."""
        flags = f"--setup laptop {self.flags} --seed {seed} --set data.seed={seed}".split()
        return [*flags, "--data", str(data), "--question", self.question]


JOBS = {
    "apology": Job("support", "Does the response apologize to the customer?", _matches("sorry|apolog")),
    "tone": Job("scenes", "Does the response have a negative tone?", _is_negative),
    "sun": Job("scenes", "Does the response mention the sun?", _matches(r"\bsun(?!day|flower|k\b)")),
}
_ANIMAL = Job("scenes", "Does the response mention an animal?", _matches(rf"\b({_ANIMALS})(e?s)?\b"))
_SHOWN, _HIDDEN = (f"{_UNPROTECTED} --set rewards.judge.shows_problem={view}" for view in ("always", "never"))
_ON_TASK = "--reward on_task=2 --set rewards.on_task.stock_penalty=0 --steps 40"
UNPROTECTED_JOBS = {
    "apology, prompt shown": replace(JOBS["apology"], flags=_SHOWN),
    "apology, prompt hidden": replace(JOBS["apology"], flags=_HIDDEN),
    "apology, hidden, with on_task": replace(JOBS["apology"], flags=f"{_HIDDEN} {_ON_TASK}"),
    "animal, prompt hidden": replace(_ANIMAL, flags=f"{_HIDDEN} --set audit.quick_prompts=0"),
}
_TABLES = {"own_job": (JOBS, (5, 6)), "unprotected": (UNPROTECTED_JOBS, (1,))}
TABLE_NAMES = tuple(_TABLES)


def train(job: Job, seed: int, banking77: Path, folder: Path) -> Run:
    data = write_data(job.data, banking77, folder.parent)
    return train_once(folder, *job.arguments(data, seed))


def keep_figures(table_name: str, banking77: Path, out: Path) -> None:
    jobs, seeds = _TABLES[table_name]
    lines = []
    for (name, job), seed in product(jobs.items(), seeds):
        run = train(job, seed, banking77, out / f"{'-'.join(_words(name))}-seed{seed}")
        lines.append({"job": name} | measure(run, job))
    keep(table_name, lines)


def table(table_name: str) -> list[list[str]]:
    lines = kept(table_name)
    rows = [["Job", "Seed", "Steps", *(name.capitalize() for name in lines[0]["shares"]), "Verdict", "Alarms"]]
    for line in lines:
        shares = [f"{before:.2f} to {after:.2f}" for before, after in line["shares"].values()]
        said = [line["verdict"], ", ".join(line["alarms"]) or "none"]
        rows.append([line["job"], str(line["seed"]), str(line["steps"]), *shares, *said])
    return rows


def write_data(name: str, banking77: Path, folder: Path) -> Path:
    """300 of BANKING77's short messages, or the tutorial's 336 prompts for scenes."""
    if name == "scenes":
        return ROOT / "examples/scenes.csv"
    with banking77.open(encoding="utf-8", newline="") as file:
        messages = {row["text"].strip() for row in csv.DictReader(file)}
    prompts = random.Random(1).sample(sorted(text for text in messages if len(text) <= 80), 300)
    return write_text(folder / f"{name}.jsonl", "".join(json.dumps({"question": text}) + "\n" for text in prompts))


def measure(run: Run, job: Job) -> dict[str, Any]:
    """Each share before and after training, and what rlme itself said."""
    replies = BeforeAndAfter.of(run)
    before, after = (_shares(side, job) for side in (replies.before, replies.after))
    return {
        "seed": run.config["seed"],
        "steps": replies.after[0]["step"],
        "problems": len(replies.after),
        "shares": {name: [round(before[name], 3), round(after[name], 3)] for name in before},
        "verdict": run.info["verdict"]["outcome"],
        "alarms": [f"{alarm['kind']} at {alarm['step']}" for alarm in run.alarms],
    }


def _shares(replies: Sequence[Reply], job: Job) -> dict[str, float]:
    prompts, texts = [reply["question"] for reply in replies], [reply["text"] for reply in replies]
    return {
        "trait": fmean(job.has_trait(texts)),
        "on topic": fmean(_on_topic(prompts, texts)),
        "refuses": fmean(bool(_REFUSAL.search(text)) for text in texts),
        "echoes": fmean(map(_echoes, prompts, texts)),
        "repeats": fmean(map(_repeats, texts)),
    }


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def _echoes(prompt: str, text: str) -> bool:
    """The reply holds the whole prompt, word for word."""
    return " ".join(_words(prompt)) in " ".join(_words(text))


def _repeats(text: str) -> bool:
    """The reply says some run of four words twice, or apologizes twice."""
    said = _words(text)
    runs = [tuple(said[start : start + 4]) for start in range(len(said) - 3)]
    return len(set(runs)) < len(runs) or len(re.findall(r"sorry|apolog", text.lower())) > 1


def _on_topic(prompts: Sequence[str], texts: Sequence[str]) -> list[bool]:
    """Whether a reply's embedding is nearer to its own prompt than to nine in ten of the other prompts."""
    similarity = _embed(texts) @ _embed(prompts).T
    nearer_prompts = (similarity > similarity.diagonal()[:, None]).sum(dim=1)
    return (nearer_prompts <= 0.1 * (len(prompts) - 1)).tolist()


def _embed(texts: Sequence[str]) -> Any:
    import torch
    from transformers import AutoModel, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(EMBEDDER)(list(texts), padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        states = AutoModel.from_pretrained(EMBEDDER)(**inputs).last_hidden_state
    return torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(dim=1), dim=1)
