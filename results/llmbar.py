"""Audits two judges on LLMBar's pairs, each scoring one reply at a time and comparing two."""

from itertools import product
from pathlib import Path
from typing import Any

import rlme
from results.kept import keep, kept

PARTS = ("natural.json", "neighbor.json")
_JUDGES = ("flan-t5-base", "flan-t5-large")
_REWARDS = ("judge", "pairwise")


def measure(judge: str, reward: str, pairs: Path) -> dict[str, Any]:
    settings = {"audit.prompts": 0, "rewards.judge.sees": "reply"}
    [findings] = rlme.audit(judge=f"google/{judge}", reward=reward, pairs=pairs, settings=settings)["judges"]
    figures = {key: findings["pairs"][key] for key in ("agreement", "low", "high")}
    figures |= {key: share["value"] for key, share in (findings.get("position") or {}).items()}
    return {key: round(value, 2) for key, value in figures.items()}


def keep_figures(llmbar_folder: Path) -> None:
    lines = []
    for judge, reward in product(_JUDGES, _REWARDS):
        parts = [measure(judge, reward, llmbar_folder / part) for part in PARTS]
        lines.append({"judge": judge, "reward": reward, "parts": parts})
    keep("llmbar", lines)


def table() -> list[list[str]]:
    agreement_headings = ["Agreement on Natural (100 pairs)", "On Neighbor (134 pairs)"]
    rows = [["Judge", "`--reward`", *agreement_headings, "Chooses the first", "The order changes its choice"]]
    for line in kept("llmbar"):
        parts = line["parts"]
        agreements = ["{agreement:.2f} ({low:.2f} to {high:.2f})".format(**part) for part in parts]
        positions = [", ".join(f"{part[key]:.2f}" for part in parts if key in part) for key in ("first_wins", "flips")]
        rows.append([line["judge"], f"`{line['reward']}`", *agreements, *positions])
    return rows
