"""Reads the arguments that Python callers pass."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlme.core import UserError
from rlme.core.names import FROM_PYTHON
from rlme.scoring import registry
from rlme.scoring.scorer import unique_names


def weighted(reward: Any) -> list[tuple[Any, float]]:
    """One reward, a `(reward, weight)` pair, a list of either, or a mapping to weights, as a list of pairs."""

    def is_pair(entry: Any) -> bool:
        return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], int | float)

    if isinstance(reward, Mapping):
        reward = list(reward.items())
    entries = reward if isinstance(reward, list | tuple) and not is_pair(reward) else [reward]
    if not entries:
        raise UserError("A list of rewards is empty. Give at least one reward.")
    return [entry if is_pair(entry) else (entry, 1.0) for entry in entries]


def saved_names(rewards: Sequence[Any]) -> list[str]:
    """How the saved settings name rewards, those that were passed as objects included."""
    return unique_names([r if isinstance(r, str) else FROM_PYTHON + registry.name_of(r) for r in rewards])
