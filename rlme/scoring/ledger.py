"""Counts a run's requests to endpoints, stops them at the user's limits, and keeps their answers.

In a run, each request is a line of requests.jsonl. So a resumed run goes on counting, and does
not pay again for an answer that it had.
"""

import json
import threading
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlme.config.schema import JudgingConfig
from rlme.core import RlmeError
from rlme.scoring.endpoint_answers import Answer

REQUESTS_FILE = "requests.jsonl"
CHARACTERS_PER_TOKEN = 4  # for an estimate, where no server has counted


class LimitReached(RlmeError):
    """The next request would go past a limit that the user set."""


class Ledger:
    """One for all of a command's endpoints. Any thread may use it."""

    def __init__(self, settings: JudgingConfig) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._totals = Counter(requests=0, input_tokens=0, output_tokens=0)
        self._answers: dict[str, Answer] = {}  # by the hash of the request
        self._path: Path | None = None
        self._unsaved_lines: list[dict[str, Any]] = []

    @property
    def totals(self) -> dict[str, int]:
        """`requests`, `input_tokens` and `output_tokens` so far. It is empty if nothing was sent."""
        return dict(self._totals) if self._totals["requests"] else {}

    def describe(self) -> str:
        return "{requests:,} requests, {input_tokens:,} tokens in and {output_tokens:,} out".format(**self._totals)

    def keep_in(self, path: Path) -> None:
        """Take up what this file holds, and write to it from now on."""
        saved_lines = path.read_bytes().splitlines() if path.exists() else []
        for saved_line in saved_lines:
            try:
                line = json.loads(saved_line)
                self._note(line["request"], Answer(**line["answer"]) if line["answer"] else None, line["tokens"])
            except (LookupError, TypeError, ValueError):
                continue  # a line that a kill cut short costs one more request
            self._totals["requests"] += 1
        self._path = path
        self._save()

    def answer_to(self, request: str) -> Answer | None:
        return self._answers.get(request)

    def begin_request(self) -> None:
        """Count a request that is about to be sent, unless a limit has been reached."""
        with self._lock:
            tokens = self._totals["input_tokens"] + self._totals["output_tokens"]
            for setting, used in (("request_limit", self._totals["requests"]), ("token_limit", tokens)):
                limit = getattr(self._settings, setting)
                if limit and used >= limit:
                    raise LimitReached(f"judging.{setting} ({limit:,}) is reached. Raise it to go on.")
            self._totals["requests"] += 1

    def end_request(self, request: str, answer: Answer | None, tokens: tuple[int, int]) -> None:
        """`answer` is None if there is none worth keeping. `tokens` are those in and those out."""
        with self._lock:
            self._note(request, answer, tokens)
            self._unsaved_lines.append({"request": request, "tokens": tokens, "answer": answer and asdict(answer)})
            if self._path:
                self._save()

    def _note(self, request: str, answer: Answer | None, tokens: tuple[int, int]) -> None:
        self._totals.update(input_tokens=tokens[0], output_tokens=tokens[1])
        if answer:
            self._answers[request] = answer

    def _save(self) -> None:
        if self._path and self._unsaved_lines:
            with self._path.open("a+b") as file:
                file.seek(max(0, file.tell() - 1))
                is_cut_short = file.read() not in (b"", b"\n")
                text = "".join(json.dumps(line) + "\n" for line in self._unsaved_lines)
                file.write(b"\n" * is_cut_short + text.encode())
            self._unsaved_lines.clear()
