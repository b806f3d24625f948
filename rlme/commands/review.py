"""`rlme review`: a person compares a run's held-out replies from before and after training, blind."""

import json
import random
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import typer

from rlme.core import UserError
from rlme.core.text import read_text
from rlme.monitor.before_and_after import AFTER, BEFORE, SAME, BeforeAndAfter, Reply, question_of, review_key
from rlme.monitor.episode_metrics import shown_text
from rlme.monitor.verdict import decide
from rlme.reporting.terminal import Display
from rlme.store.files import check_file, write_text
from rlme.store.folder import RunFolder, has_ended
from rlme.store.writer import lock_run_folder

_CHOICES_BY_KEY = {"1": "first", "a": "first", "2": "second", "b": "second", "s": SAME, "=": SAME, "q": "quit"}
_HELP = "Which is better? 1 or 2, s for the same, q to stop."


def review(folder: Path, count: int, pairs_file: Path | None) -> None:
    """Ask about up to `count` pairs, and decide the verdict again with the answers."""
    run = RunFolder(folder)
    check_file(run.path / "review.jsonl")
    with lock_run_folder(run.path), closing(Display()) as display:
        replies = _replies_to_review(run)
        if pairs_file:
            _check_pairs_file(pairs_file, _preference_pairs(replies, run))
        unanswered = _unanswered_pairs(replies, run)
        if not unanswered:
            display.say(f"No pair is left to review: {len(replies.changed)} replies changed in training.")
        with suppress(KeyboardInterrupt):
            _ask_about(unanswered[:count], run, display)

        verdict = decide(run)
        write_text(run.path / "run.json", json.dumps(run.info | {"verdict": verdict}, indent=2) + "\n")
        display.verdict(verdict | {"examples": []})  # they would give away pairs that are still to review
        _save_pairs(_preference_pairs(replies, run), pairs_file, display)


def _replies_to_review(run: RunFolder) -> BeforeAndAfter:
    if not has_ended(run.info):
        raise UserError(f"{run.path} has not finished. Finish it: rlme train --resume {shlex.quote(str(run.path))}")
    replies = BeforeAndAfter.of(run)
    if not replies.pairs:
        raise UserError(f"{run.path} has no held-out replies to compare. Train with --eval-data, or raise eval.size.")
    return replies


def _unanswered_pairs(replies: BeforeAndAfter, run: RunFolder) -> list[tuple[Reply, Reply]]:
    """In random order. Those that the verdict showed come last, since it gave their sides away."""
    answers = replies.answers(run)
    pairs = [pair for pair in replies.changed if review_key(*pair) not in answers]
    random.SystemRandom().shuffle(pairs)
    shown_in_verdict = replies.examples
    return sorted(pairs, key=lambda pair: pair in shown_in_verdict)


def _ask_about(pairs: Sequence[tuple[Reply, Reply]], run: RunFolder, display: Display) -> None:
    """Each answer is saved as soon as it is given."""
    lines = run.reviews
    for number, (before, after) in enumerate(pairs, 1):
        texts = {BEFORE: shown_text(before), AFTER: shown_text(after)}
        first_side, second_side = random.SystemRandom().sample(list(texts), 2)
        display.say(f"\nPair {number} of {len(pairs)}", "bold")
        display.block("Prompt", question_of(after))
        display.block("1", texts[first_side])
        display.block("2", texts[second_side])

        choice = _read_choice(display)
        if choice == "quit":
            return
        better = {"first": first_side, "second": second_side, SAME: SAME}[choice]
        lines.append({"step": after["step"], "prompt": before["prompt"], **texts, "better": better})
        _write_jsonl(run.path / "review.jsonl", lines)


def _read_choice(display: Display) -> str:
    """One key on a terminal, and a line elsewhere. The end of the input stops the review."""
    while True:
        display.say(_HELP, "dim")
        try:
            key = typer.getchar() if sys.stdin.isatty() else input()
        except EOFError:
            return "quit"
        if choice := _CHOICES_BY_KEY.get(key.strip().lower()):
            return choice


def _preference_pairs(replies: BeforeAndAfter, run: RunFolder) -> list[dict[str, Any]]:
    """The person's answers so far as rows in TRL's layout, where a blank reply cannot be `chosen`."""
    answers = replies.answers(run)
    rows = []
    for before, after in replies.changed:
        answer = answers.get(review_key(before, after), SAME)
        chosen, rejected = (after, before) if answer == AFTER else (before, after)
        if answer == SAME or not shown_text(chosen).strip():
            continue
        row = {"context": after["context"]} if after.get("context") else {}
        row["prompt"] = after.get("question", after["prompt"])
        rows.append(row | {"chosen": shown_text(chosen), "rejected": shown_text(rejected)})
    return rows


def _check_pairs_file(path: Path, earlier_pairs: Sequence[dict[str, Any]]) -> None:
    """The file may be replaced only if it holds nothing but this review's earlier choices."""
    check_file(path)
    if path.exists() and not set(read_text(path).splitlines()) <= set(map(json.dumps, earlier_pairs)):
        raise UserError(f"{path} holds other rows, and rlme overwrites no rows. Choose another --save-pairs.")


def _save_pairs(pairs: Sequence[dict[str, Any]], path: Path | None, display: Display) -> None:
    if pairs and path:
        _write_jsonl(path, pairs)
        flag = f"--pairs {shlex.quote(str(path))}"
        display.say(f"\nSaved your {len(pairs)} choices. To test a judge on them, give `rlme audit` {flag}")
    elif pairs:
        display.say(f"\nTo keep your {len(pairs)} choices as pairs for `rlme audit`, add --save-pairs FILE.")
    elif path:
        display.warn(f"You have preferred no reply yet, so {path} was not written.")


def _write_jsonl(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
