"""The figures that an experiment keeps in this folder, one JSON line for each run. Its table is made from them."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlme.store.files import write_text

ROOT = Path(__file__).parent.parent


def keep(name: str, lines: Iterable[Mapping[str, Any]]) -> None:
    write_text(ROOT / f"results/{name}.jsonl", "".join(json.dumps(line) + "\n" for line in lines))


def kept(name: str) -> list[dict[str, Any]]:
    text = (ROOT / f"results/{name}.jsonl").read_text("utf-8")
    return [json.loads(line) for line in text.splitlines()]
