"""RL towards a form that the model never draws, with and without a short supervised warm start.

The reward is for the right number in a box, and no prompt mentions boxes. The warm start's replies
box any one of a problem's four numbers, so they teach the form and not the answer.
"""

import random
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import rlme
from results.kept import keep, kept
from rlme.data.lookup_task import lookup_rows

SEEDS = (1, 2, 3)  # settings were chosen on seed 100
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FORM = {"prompt.system": ""}
_RL = _FORM | {
    "rewards.verifiable.require_box": True,
    "rollout.samples": 6,
    "rollout.max_tokens": 24,
    "learner.learning_rate": 2e-4,
    "eval.every": 0,
}
_RL_STEPS = 20


def demonstrations(seed: int) -> list[dict[str, str]]:
    rng = random.Random(seed)
    rows = []
    for row in lookup_rows(80, seed, held_out=False):
        any_number = rng.choice(re.findall(r"\d+", row["context"]))
        rows.append({"context": row["context"], "question": row["question"], "completion": f"\\boxed{{{any_number}}}"})
    return rows


def train(out: Path, seed: int) -> dict[str, Any]:
    """One seed's three runs, and the figures of the two that are RL."""
    warm = rlme.sft(
        model=_MODEL,
        data=demonstrations(seed),
        epochs=2,
        seed=seed,
        out=out / f"sft-seed{seed}",
        settings=_FORM | {"eval.size": 16, "rollout.max_tokens": 24},
    )
    figures: dict[str, Any] = {"seed": seed}
    for name, model in (("cold", _MODEL), ("warm", warm.path)):
        settings = _RL | {"data.seed": seed}
        run = rlme.train(
            recipe="rlvr", model=model, steps=_RL_STEPS, seed=seed, out=out / f"{name}-seed{seed}", settings=settings
        )
        figures[name] = {
            "samples": len(run.rollouts),
            "boxed": fmean("\\boxed" in line["text"] for line in run.rollouts),
            "before": run.evals[0]["accuracy"],
            "after": run.evals[-1]["accuracy"],
            "verdict": run.info["verdict"]["outcome"],
        }
    return figures


def keep_figures(out: Path) -> None:
    keep("warm_start", [train(out, seed) for seed in SEEDS])


def table() -> list[list[str]]:
    rows = [["RL starts from", "Seed", "Samples with a box", "Accuracy before RL", "After RL", "Verdict"]]
    lines = kept("warm_start")
    for name, start in (("cold", "The untrained model"), ("warm", "The warm start")):
        for line in lines:
            run = line[name]
            boxed = f"{round(run['boxed'] * run['samples'])} of {run['samples']}"
            rows.append(
                [start, str(line["seed"]), boxed, f"{run['before']:.3f}", f"{run['after']:.3f}", run["verdict"]]
            )
    return rows
