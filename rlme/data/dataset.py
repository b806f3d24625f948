"""The training and held-out problems of a run, and the order in which training meets them."""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle, islice

from rlme.config import Config
from rlme.core import Problem, UserError, derive_seed
from rlme.data import lookup_task
from rlme.data.columns import to_problems
from rlme.data.readers import Source, read_rows

_LARGEST_HELD_OUT_SHARE = 0.25


def load_problems(source: Source, config: Config, *, held_out: bool = False) -> list[Problem]:
    if isinstance(source, str) and source == lookup_task.NAME:
        size = config.eval.size if held_out else lookup_task.TRAINING_ROWS
        rows = lookup_task.lookup_rows(size, config.data.seed, held_out=held_out)
        return to_problems([(f"{source}, row {number}", row) for number, row in enumerate(rows, 1)], config.data)
    return to_problems(read_rows(source, hub_split="test" if held_out else "train"), config.data)


def load_splits(config: Config, train: Source | None, held_out: Source | None) -> tuple[list[Problem], list[Problem]]:
    """The two sides, from the sources that Python passed, else from those in the settings."""
    train = config.data.train if train is None else train
    if held_out is None:
        held_out = config.data.eval or (train if isinstance(train, str) and train == lookup_task.NAME else None)
    problems = load_problems(train, config)
    if not config.eval.size:
        return problems, []
    if held_out is None:
        return split(problems, config.eval.size, config.data.seed)
    others = load_problems(held_out, config, held_out=True)
    chosen = random.Random(derive_seed("eval", config.data.seed)).sample(range(len(others)), len(others))
    return problems, [others[index] for index in sorted(chosen[: config.eval.size])]


def split(problems: Sequence[Problem], size: int, seed: int) -> tuple[list[Problem], list[Problem]]:
    """Hold out up to `size` rows, whatever their labels. Rows about one text stay together where they can."""
    budget = min(size, int(len(problems) * _LARGEST_HELD_OUT_SHARE))
    held: set[int] = set()
    for keys in ([p.context or p.question for p in problems], [p.context + p.question for p in problems]):
        units = defaultdict(list)
        for index, key in enumerate(keys):
            units[key].append(index)
        for key in sorted(units, key=lambda key: derive_seed("split", seed, key)):
            if len(held) + len(units[key]) <= budget:
                held.update(units[key])
        if held:
            break
    return [p for index, p in enumerate(problems) if index not in held], [problems[index] for index in sorted(held)]


def with_labelled_share(problems: list[Problem], share: float) -> list[Problem]:
    """With the labelled rows repeated, where they are less than `share` of all."""
    labelled = [problem for problem in problems if problem.answers]
    if share and not labelled:
        raise UserError("data.labelled_share needs answers, and no training row has one. Fill in some, or drop it.")
    wanted = round(share / (1 - share) * (len(problems) - len(labelled)))
    return problems + list(islice(cycle(labelled), max(0, wanted - len(labelled))))


def batch_indices(rows: int, size: int, seed: int, step: int) -> list[int]:
    """The rows of a step (from 1). Each pass over the data is shuffled anew, and needs no state."""
    positions = range((step - 1) * size, step * size)
    return [_shuffled(rows, seed, position // rows)[position % rows] for position in positions]


@lru_cache(maxsize=2)
def _shuffled(rows: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed("order", seed, epoch)).sample(range(rows), rows)


def fingerprint(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(json.dumps(dict(problem.row), default=str).encode())
    return digest.hexdigest()[:16]
