"""Tells the settings that define a run from those that a resume may change."""

from collections.abc import Iterator, Mapping
from typing import Any

# Prefixes of the keys that only place, watch or prolong a run. They change no result beyond rounding.
# The data may move, since its fingerprint is checked apart.
_MAY_CHANGE = (
    "steps",
    "audit.best_of",
    "audit.pairs",
    "checkpoint.",
    "cluster.",
    "data.train",
    "data.eval",
    "eval.every",
    "eval.on_task",
    "judging.concurrency",
    "judging.headers",
    "judging.key_variable",
    "judging.request_limit",
    "judging.retries",
    "judging.timeout",
    "judging.token_limit",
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
    "rollout.episodes_at_once",
    "rollout.gpu_memory",
    "rollout.max_logprob_gap",
    "rollout.max_sequences",
    "rollout.tensor_parallel",
    "rollout.tool_timeout",
    "rollout.workers",
)


def changeable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a resume may change, by dotted key."""
    return {key: value for key, value in _flatten(settings) if key.startswith(_MAY_CHANGE)}


def essential(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that make a run what it is, by dotted key."""
    return {key: value for key, value in _flatten(settings) if not key.startswith(_MAY_CHANGE)}


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict) and key != "reward":  # the table of weights is one value
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value
