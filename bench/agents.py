"""The benchmark of episodes: what several turns cost beside one, and a step with a tool beside TRL's."""

import random
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import rlme
from bench.trial import trial
from bench.turns import FIRST_STEPS, spread
from rlme.config import Flags, resolve
from rlme.core import Request, Sampling
from rlme.planning.plan import make_plan
from rlme.planning.python_arguments import PythonObjects
from rlme.reporting.terminal import Display
from rlme.rollout.sampler import Sampler

_TURNS = 4
_REPLY_TOKENS = 24
_ANSWER_WORDS = 22  # with the template's own, 32 tokens
_WORDS = [" cat", " dog", " red", " sun", " map", " tea", " sea", " oak"]  # a token each
_TRL_MICRO_BATCHES = (4, 8, 16)
_COMMON = {"eval.size": 0, "checkpoint.every": 0, "seed": 1, "steps": FIRST_STEPS}


class Chatter(rlme.Environment):
    """It answers each reply with words of its own, so that no two episodes share a later turn."""

    def step(self, reply: str) -> str:
        return "".join(random.Random(reply).choices(_WORDS, k=_ANSWER_WORDS))


class EndlessSampler(Sampler):
    def sampling(self, temperature: float | None = None, max_tokens: int | None = None) -> Sampling:
        return replace(super().sampling(temperature, max_tokens), stop=())


def turns_against_one(repeats: int) -> Iterator[str]:
    found = trial("bench.agents:time_turns", repeats)
    yield f"an episode reads {found['read']:.0f} tokens after its prompt, and writes {found['written']:.0f}"
    yield f"{_TURNS} turns: {spread(found['turns'])} s"
    for name, description in (("own", "each episode has its own"), ("shared", "a group shares")):
        ratios = [turns / one for turns, one in zip(found["turns"], found[name], strict=True)]
        yield f"one turn, where {description} added tokens: {spread(found[name])} s; ratio {spread(ratios, '.2f')}"


def time_turns(repeats: int) -> dict[str, Any]:
    """On Ray. The single turn's prompt ends with all the tokens that an episode read between its replies."""
    values = {"reward": "random", "rollout.env": "bench.agents:Chatter", "data.train": "builtin:lookup"}
    values |= {"rollout.samples": 8, "rollout.max_turns": _TURNS, "rollout.max_tokens": _REPLY_TOKENS}  # type: ignore[dict-item]
    flags = Flags(setup="small", values=values | _COMMON)
    seconds: dict[str, list[float]] = {"turns": [], "own": [], "shared": []}
    with (
        closing(Display()) as display,
        make_plan(resolve(flags), flags, PythonObjects(), display, trains=False) as plan,
        plan.load_models(display) as models,
    ):
        sampler = EndlessSampler(plan.config, plan.tokenizer, models.engines, plan.world, plan.max_length)
        prompts = [plan.prompts[row] for row in range(plan.config.rollout.prompts)]
        for repeat in range(repeats):
            began = time.perf_counter()
            groups = sampler.sample_groups(prompts, (repeat,))
            seconds["turns"].append(time.perf_counter() - began)

            read = [
                [tuple(t for t, own in zip(one.tokens, one.mask, strict=True) if not own) for one in g] for g in groups
            ]
            requests = {
                "own": [Request(tokens, (seed,)) for group in read for seed, tokens in enumerate(group)],
                "shared": [Request(group[0], tuple(range(len(group)))) for group in read],
            }
            for name, batch in requests.items():
                began = time.perf_counter()
                models.engines.generate(batch, sampler.sampling(max_tokens=_TURNS * _REPLY_TOKENS))
                seconds[name].append(time.perf_counter() - began)
    return {**seconds, "read": len(read[0][0]) - len(prompts[0].tokens), "written": sum(groups[0][0].mask)}


def tool_task_against_trl(repeats: int, folder: Path) -> Iterator[str]:
    """Both sides start from one warm start, with the same template, and train on `builtin:records`."""
    model = trial("bench.agents:warm_start", str(folder))["model"]
    tried = {
        size: _step(trial("bench.with_trl:train_with_tool", {"model.name": model, **_COMMON, "steps": 1}, size))
        for size in _TRL_MICRO_BATCHES
    }
    micro_batch = min(tried, key=lambda size: tried[size]["seconds"])
    yield f"TRL is fastest with micro-batches of {micro_batch}"

    ours, theirs = [], []
    for repeat in range(repeats):
        ours.append(_step(trial("bench.agents:train_with_tool", model, str(folder / f"tools-{repeat}"))))
        theirs.append(_step(trial("bench.with_trl:train_with_tool", {"model.name": model, **_COMMON}, micro_batch)))
    for key in ("seconds", "seconds/sample", "tool_calls"):
        ratios = [their[key] / our[key] for our, their in zip(ours, theirs, strict=True)]
        figures = [spread((step[key] for step in side), ".2f") for side in (ours, theirs)]
        yield f"{key}: rlme {figures[0]}, TRL {figures[1]}; ratio {spread(ratios, '.2f')}"


def warm_start(folder: str) -> dict[str, Any]:
    settings = {"eval.size": 0}
    run = rlme.sft(
        setup="records", data="builtin:records_examples", steps=24, out=Path(folder, "warm"), settings=settings
    )
    return {"model": str(rlme.export(run, Path(folder, "warm-model")))}


def train_with_tool(model: str, out: str) -> dict[str, Any]:
    return {"steps": rlme.train(setup="records", recipe="rlvr", model=model, settings=_COMMON, out=out).metrics}


def _step(run: dict[str, Any]) -> dict[str, float]:
    return {key: fmean(step[key] for step in run["steps"]) for key in ("seconds", "seconds/sample", "tool_calls")}
