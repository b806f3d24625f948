"""Reads `data.train` and `data.eval`, each of which names one source or several: `["maths.jsonl=3", "chat.csv"]`."""

import math
import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from rlme.core import UserError
from rlme.core.names import BUILTIN, FROM_PYTHON, unique_names


class Dataset(NamedTuple):
    """One source of rows, among those of a run."""

    name: str  # in the logs, and in a reward's `only_on`
    source: str
    weight: float  # a step's prompts come from the datasets in proportion to this


def read_datasets(setting: str | Sequence[str]) -> list[Dataset]:
    entries = [setting] if isinstance(setting, str) else setting
    weights: dict[str, float] = {}
    for source, suffix in map(split_weight, filter(None, entries)):
        weight = float(suffix.removeprefix("=") or 1)
        if source in weights:
            raise UserError(f"The data {source} is named twice. Name it once, as {source}=WEIGHT.")
        if not 0 < weight < math.inf:
            raise UserError(
                f"The weight of {source} cannot be {weight:g}. Give a number above 0, or leave that data out."
            )
        weights[source] = weight
    return list(map(Dataset, _names(list(weights)), weights, weights.values()))


def split_weight(entry: str) -> tuple[str, str]:
    """("a.csv", "=3") for "a.csv=3". A name such as "year=2026" stays whole where that folder exists."""
    source, _, weight = entry.rpartition("=")
    try:
        float(weight)
    except ValueError:
        return entry, ""
    is_whole = not source or os.path.exists(os.path.expanduser(entry))  # noqa: PTH110, PTH111 - they never raise
    return (entry, "") if is_whole else (source, f"={weight}")


def _names(sources: Sequence[str]) -> list[str]:
    """Each file's name without its suffix, or its folder's where several files have one name."""
    paths = [PurePath(source.removeprefix(FROM_PYTHON).removeprefix(BUILTIN)) for source in sources]
    stems = [path.stem.partition(":")[0] for path in paths]
    names = [
        stem if stems.count(stem) == 1 else path.parent.name or stem for stem, path in zip(stems, paths, strict=True)
    ]
    return unique_names(names)
