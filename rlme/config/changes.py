"""Tells the settings that make a run what it is from those that only place, watch or prolong it."""

from collections.abc import Iterator, Mapping
from typing import Any

# These change no result beyond rounding. The data's place may change, since its fingerprint may not.
_MAY_CHANGE = (
    "steps",
    "audit.pairs",
    "checkpoint.",
    "cluster.",
    "data.train",
    "data.eval",
    "eval.on_task",
    "judging.concurrency",
    "judging.key_variable",
    "judging.retries",
    "judging.timeout",
    "learner.micro_batch_tokens",
    "learner.recompute",
    "learner.shard",
    "learner.workers",
    "log.",
    "model.gpu_needed",
    "model.trust_remote_code",
    "monitor.keep_best",
    "monitor.stop",
    "rollout.batch_tokens",
    "rollout.gpu_memory",
    "rollout.max_logprob_gap",
    "rollout.tensor_parallel",
    "rollout.workers",
)


def changeable(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _flatten(settings) if key.startswith(_MAY_CHANGE)}


def essential(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _flatten(settings) if not key.startswith(_MAY_CHANGE)}


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and prefix + key != "reward":
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
