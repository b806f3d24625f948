"""The built-in task with a tool: a warm start, and then RL with labels and without."""

import time
from pathlib import Path
from typing import Any

import rlme
from results.kept import keep, kept

SEEDS = (2, 3, 4)  # settings were chosen on seeds 1 and 100
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RECIPES = {"rlvr": "`verifiable`", "rlme": "A judge, with no labels"}


def train(out: Path, seed: int) -> dict[str, Any]:
    data = {"data.seed": seed}
    (untrained,) = rlme.evaluate(_MODEL, setup="records", samples=0, show=0, ray=False, settings=data)
    began = time.monotonic()
    warm = rlme.sft(
        setup="records",
        data="builtin:records_examples",
        steps=24,
        seed=seed,
        out=out / f"sft-seed{seed}",
        ray=False,
        settings=data | {"eval.size": 16, "learner.schedule": "constant"},
    )
    warm_seconds = time.monotonic() - began

    figures: dict[str, Any] = {"seed": seed, "untrained": untrained["accuracy"]}
    for recipe in _RECIPES:
        began = time.monotonic()
        run = rlme.train(
            setup="records",
            recipe=recipe,
            model=warm,
            seed=seed,
            out=out / f"{recipe}-seed{seed}",
            ray=False,
            settings=data | {"eval.every": 0},
        )
        figures[recipe] = {
            "before": run.evals[0]["accuracy"],
            "after": run.evals[-1]["accuracy"],
            "verdict": run.info["verdict"]["outcome"],
            "minutes": round((warm_seconds + time.monotonic() - began) / 60, 1),
        }
    return figures


def keep_figures(out: Path) -> None:
    lines = []
    for seed in SEEDS:
        lines.append(train(out, seed))
        keep("records", lines)  # a seed takes half an hour, so a later failure must not lose it


def table() -> list[list[str]]:
    rows = [
        ["Reward", "Seed", "Untrained", "After the warm start", "After RL", "Verdict", "Minutes, with the warm start"]
    ]
    lines = kept("records")
    for recipe, reward in _RECIPES.items():
        for line in lines:
            run = line[recipe]
            accuracies = [f"{accuracy:.3f}" for accuracy in (line["untrained"], run["before"], run["after"])]
            rows.append([reward, str(line["seed"]), *accuracies, run["verdict"], f"{run['minutes']:.0f}"])
    return rows
