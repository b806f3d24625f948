"""Finds TRL's fastest settings for a piece of work, once on each machine."""

import json
import sys
from pathlib import Path
from typing import Any

from bench import work
from bench.trial import TrialFailed, trial
from rlme.engines.choice import gpu_names

TRL_CHOICES = Path("runs/bench-trl-settings.json")
_VLLM_PYTHON = Path(".venv-vllm/bin/python")


def python_for(sampler: str) -> str:
    """vLLM's CPU build has an environment of its own."""
    if sampler == "vLLM" and _VLLM_PYTHON.exists() and not gpu_names():
        return str(_VLLM_PYTHON.absolute())
    return sys.executable


def trl_choice(name: str, settings: work.Settings) -> dict[str, Any]:
    """Return the fastest `sampler` and `micro_batch`, and all that was `tried`."""
    known = json.loads(TRL_CHOICES.read_text()) if TRL_CHOICES.exists() else {}
    if name not in known:
        failures: dict[str, list[str]] = {}  # a sampler that fails on one piece of work is not tried again
        for choice in known.values():
            failures |= choice["tried"]["failed"]
        samplers = _time_samplers(settings, failures)
        updates = _time_micro_batches(settings)
        known[name] = {
            "sampler": min(samplers, key=samplers.__getitem__),
            "micro_batch": int(min(updates, key=updates.__getitem__)),
            "tried": {"samplers": samplers, "failed": failures, "micro_batches": updates},
        }
        TRL_CHOICES.parent.mkdir(exist_ok=True)
        TRL_CHOICES.write_text(json.dumps(known, indent=1))
    return known[name]


def _time_samplers(settings: work.Settings, failures: dict[str, list[str]]) -> dict[str, float]:
    seconds = {}
    for sampler in ("generate", "continuous batching", "vLLM"):
        if sampler in failures:
            continue
        try:
            timing = trial("bench.with_trl:time_sampling", settings, sampler, python=python_for(sampler))
            seconds[sampler] = timing["seconds"]
        except TrialFailed as error:
            failures[sampler] = [error.cause]
    return seconds


def _time_micro_batches(settings: work.Settings) -> dict[str, float]:
    group = work.config_of(settings).rollout.samples
    sizes = [size for size in range(2, 2 * group + 1) if 2 * group % size == 0]
    if gpu_names():
        sizes.append(4 * group)
    return trial("bench.with_trl:time_micro_batches", settings, sizes)["seconds"]
