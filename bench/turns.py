"""Has two sides take turns at the same work, and compares them turn by turn.

A shared machine's speed drifts. So each ratio is between trials that ran one after the other.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from bench import with_rlme, work
from bench.arithmetic import matrix_rate
from bench.trial import trial
from bench.trl_choice import TRL_CHOICES, python_for, trl_choice

FIRST_STEPS = 4  # later ones differ between the sides, since each has learned in its own way

Figures = dict[str, float]


def spread(values: Iterable[float], form: str = ".1f") -> str:
    ordered = sorted(values)
    return f"{median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


def against_trl(name: str, settings: work.Settings, turns: int, folder: Path) -> Iterator[str]:
    choice = trl_choice(name, settings)
    yield f"TRL samples by {choice['sampler']}, with micro-batches of {choice['micro_batch']}; see {TRL_CHOICES}"
    config = work.config_of(settings)
    ours, theirs, shares = [], [], []
    for turn in range(1, turns + 1):
        out = folder / f"{name}-{turn}"
        rate_before = matrix_rate(config)
        run = trial("bench.with_rlme:train", settings, str(out))
        rate = max(rate_before, matrix_rate(config))  # whatever disturbs a reading can only lower it
        ours.append(_figures(run))
        shares.append(_shares(run, with_rlme.needed_operations(settings, str(out)), rate))
        yield f"turn {turn}, rlme: {_in_a_line(ours[-1] | shares[-1])}"

        run = trial("bench.with_trl:train", settings, choice, str(out / "trl"), python=python_for(choice["sampler"]))
        theirs.append(_figures(run))
        yield f"turn {turn}, TRL: {_in_a_line(theirs[-1])}"

    yield from _side_by_side("rlme", ours, "TRL", theirs)
    for key in shares[0]:
        yield f"{key}: {spread(turn_shares[key] for turn_shares in shares)}"
    if settings["steps"] > FIRST_STEPS:
        for side, adapter in (("rlme", out / "model"), ("TRL", out / "trl")):
            accuracy = trial("bench.with_rlme:accuracy", settings, str(adapter))["accuracy"]
            yield f"{side}'s held-out accuracy after its last turn: {accuracy:.3f}"


def judge_against_verifier(turns: int, folder: Path) -> Iterator[str]:
    """The first steps of `small`, under the reward of `rlvr` and under that of `rlme`."""
    figures: dict[str, list[Figures]] = {"verifiable": [], "judge": []}
    for turn in range(1, turns + 1):
        for reward, reward_figures in figures.items():
            settings = {**work.small(FIRST_STEPS), "reward": reward, "audit.quick_prompts": 0}
            run = trial("bench.with_rlme:train", settings, str(folder / f"{reward}-{turn}"))
            scoring = fmean(step["seconds/score"] for step in run["steps"])
            flat_share = fmean(step["flat_share"] for step in run["steps"])
            reward_figures.append(_figures(run) | {"scoring, s": scoring, "flat groups, %": 100 * flat_share})
            yield f"turn {turn}, {reward}: {_in_a_line(reward_figures[-1])}"
    yield from _side_by_side("rlvr", figures["verifiable"], "rlme", figures["judge"])


def _figures(run: Mapping[str, Any]) -> Figures:
    steps = run["steps"][:FIRST_STEPS]
    return {
        "step, s": fmean(step["seconds"] for step in steps),
        "sampling, s": fmean(step["seconds/sample"] for step in steps),
        "update, s": fmean(step["seconds/update"] for step in steps),
        "reply, tokens": fmean(step["length_tokens"] for step in steps),
        "start-up, s": run["first_step_began"] - run["began"],
        "whole run, s": run["wall"],
        "peak, GB": run["peak_gb"],
    }


def _shares(run: Mapping[str, Any], operations: Mapping[str, Sequence[float]], rate: float) -> Figures:
    """How much of the matrix rate each phase of rlme's first steps reached, and what they spent on neither."""
    steps = run["steps"][:FIRST_STEPS]
    shares = {"matrix rate, GFLOP/s": rate / 1e9}
    for phase, counts in operations.items():
        seconds = sum(step[f"seconds/{phase}"] for step in steps)
        shares[f"{phase}, % of it"] = 100 * sum(counts[:FIRST_STEPS]) / seconds / rate
    overhead = sum(step["seconds/overhead"] for step in steps) / sum(step["seconds"] for step in steps)
    return shares | {"Ray, weight sync and logging, %": 100 * overhead}


def _in_a_line(figures: Figures) -> str:
    return "; ".join(f"{key} {value:.2f}" for key, value in figures.items())


def _side_by_side(name: str, turns: list[Figures], other_name: str, other_turns: list[Figures]) -> Iterator[str]:
    for key in turns[0]:
        values = [figures[key] for figures in turns]
        other_values = [figures[key] for figures in other_turns]
        line = f"{key}: {name} {spread(values, '.2f')}, {other_name} {spread(other_values, '.2f')}"
        if all(values):
            ratios = [other / value for value, other in zip(values, other_values, strict=True)]
            line += f"; {other_name} over {name} {spread(ratios, '.2f')}"
        yield line
