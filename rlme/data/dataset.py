"""The training and held-out problems of a run. order.py has the order in which training meets them.

A run calls `load_splits` once, before it starts. All that is random here follows from a seed, so
a run that resumes has the same rows.
"""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, TypeVar

from rlme.config import Config
from rlme.config.datasets import Dataset
from rlme.config.schema import LATEST_RULES
from rlme.core import Problem, UserError, derive_seed
from rlme.core.names import BARE_EPISODES
from rlme.data import lookup_task, records_task
from rlme.data.columns import read_options_for, to_problems
from rlme.data.readers import Source, read_rows
from rlme.data.rows import Warn, numbered
from rlme.data.templates import TurnTemplate

_MAX_HELD_OUT_SHARE = 0.25
_FINGERPRINT_DIGITS = 16

Item = TypeVar("Item")


def _bare_episodes(size: int, seed: int, *, held_out: bool) -> list[dict[str, Any]]:
    return [{}] * size


# Each built-in dataset makes its rows from a size and a seed, and has held-out ones of its own.
_BUILT_IN: dict[str, Callable[..., Sequence[Any]]] = {
    lookup_task.NAME: lookup_task.lookup_rows,
    records_task.NAME: records_task.record_rows,
    records_task.EXAMPLES: records_task.example_rows,
    BARE_EPISODES: _bare_episodes,
}


class RowsByName(dict[str, Source]):
    """The rows from Python in a mix, each under the name that the settings have for them."""


def load_problems(source: Source, config: Config, warn: Warn, *, held_out: bool = False) -> list[Problem]:
    """Load all the problems of one source. Where it has splits, `held_out` picks the test split."""
    template = TurnTemplate(config.prompt.template)
    has_environment = bool(config.rollout.env)
    if isinstance(source, str) and source in _BUILT_IN:
        size = config.eval.size if held_out else lookup_task.TRAINING_ROWS
        rows = list(numbered(source, _BUILT_IN[source](size, config.data.seed, held_out=held_out)))
    else:
        split = "test" if held_out else "train"
        options = read_options_for(config.data, warn, split, template=template)
        rows = read_rows(source, replace(options, question_columns=set()) if has_environment else options)
    return to_problems(rows, config.data, warn, template=template, for_environment=has_environment)


def load_splits(
    config: Config, train: Source | RowsByName | None, held_out: Source | RowsByName | None, warn: Warn
) -> tuple[list[Problem], list[Problem]]:
    """Load a run's training problems and its held-out problems, one dataset after another.

    `train` and `held_out` are rows that were passed from Python. Where one is None, the settings
    name it. With no held-out source at all, rows are split off each dataset's training rows.
    """
    data = config.data
    size = config.eval.size
    has_environment = bool(config.rollout.env)
    has_several = len(data.training_sets) > 1 or len(data.held_out_sets) > 1

    def load(dataset: Dataset, rows: Source | RowsByName | None, *, is_held_out: bool) -> list[Problem]:
        source = rows.get(dataset.source) if isinstance(rows, RowsByName) else rows
        problems = load_problems(dataset.source if source is None else source, config, warn, held_out=is_held_out)
        return [replace(problem, dataset=dataset.name) for problem in problems] if has_several else problems

    training_problems: list[Problem] = []
    held_out_problems: list[Problem] = []
    held_out_sets = data.held_out_sets
    for dataset in data.training_sets:
        problems = load(dataset, train, is_held_out=False)
        if not data.eval and dataset.source in _BUILT_IN:
            held_out_sets.append(dataset)  # it makes held-out rows too
        elif not data.eval and size:
            problems, split_off = split_held_out(problems, size, data.seed, data.rules, may_repeat=has_environment)
            held_out_problems += split_off
        training_problems += problems
    for dataset in held_out_sets if size else ():
        held_out_problems += sample_in_order(load(dataset, held_out, is_held_out=True), size, data.seed)

    if not has_environment:  # which makes another problem of the same row each time
        warn_of_overlap(training_problems, held_out_problems, warn)
    return training_problems, held_out_problems


def indices_by_dataset(problems: Sequence[Problem]) -> dict[str, list[int]]:
    """Where each dataset's problems are. A run with only one has them all under ""."""
    indices = defaultdict(list)
    for index, problem in enumerate(problems):
        indices[problem.dataset].append(index)
    return dict(indices)


def sample_in_order(items: Sequence[Item], size: int, seed: int) -> list[Item]:
    """Pick up to `size` items at random, and keep them in their order."""
    rng = random.Random(derive_seed("eval", seed))
    shuffled_indices = rng.sample(range(len(items)), len(items))
    return [items[index] for index in sorted(shuffled_indices[:size])]


def warn_of_overlap(training: Sequence[Problem], held_out: Sequence[Problem], warn: Warn) -> None:
    """Warn if any held-out problem is also trained on."""
    # Only the held-out wordings are kept in memory, since there may be millions of the others.
    held_out_wordings = {_wording(problem) for problem in held_out}
    shared_wordings = held_out_wordings.intersection(map(_wording, training))
    shared = [problem for problem in held_out if _wording(problem) in shared_wordings]
    if shared:
        warn(
            f"{len(shared)} of the {len(held_out)} held-out rows are also training rows "
            f"({shared[0].source} is one), so held-out figures will flatter the model. "
            "Remove them from one side."
        )


def _wording(problem: Problem) -> str:
    """Reduce a problem to what it asks, whatever its case, its spacing and its system turn."""
    earlier_turns = [turn.content for turn in problem.history if turn.role != "system"]
    text = " ".join([*earlier_turns, problem.context, problem.question])
    return " ".join(text.casefold().split())


def split_held_out(
    problems: Sequence[Problem], size: int, seed: int, rules: int = LATEST_RULES, *, may_repeat: bool = False
) -> tuple[list[Problem], list[Problem]]:
    """Divide problems into those to train on and up to `size` to hold out, whatever their labels.

    Rows about one text stay together where they can. Failing that, rows of one wording do. Failing that
    too, a wording `may_repeat` on both sides where an environment tells the rows apart.
    """
    budget = min(size, int(len(problems) * _MAX_HELD_OUT_SHARE))
    held_out_indices = _pick_whole_groups(problems, _context_or_wording, budget, seed)
    fewest = budget / 2 if rules > 1 else 1
    if len(held_out_indices) < fewest:  # most rows are about texts that have too many to hold out
        held_out_indices = max(held_out_indices, _pick_whole_groups(problems, _wording, budget, seed), key=len)
    if len(held_out_indices) < fewest and may_repeat:
        held_out_indices = set(sample_in_order(range(len(problems)), budget, seed))

    training = []
    held_out = []
    for index, problem in enumerate(problems):
        if index in held_out_indices:
            held_out.append(problem)
        else:
            training.append(problem)
    return training, held_out


def _context_or_wording(problem: Problem) -> str:
    return problem.context or _wording(problem)


def _pick_whole_groups(
    problems: Sequence[Problem], key_of: Callable[[Problem], str], budget: int, seed: int
) -> set[int]:
    """Pick up to `budget` indices at random, taking all or none of the problems with one key."""
    groups = defaultdict(list)
    for index, problem in enumerate(problems):
        groups[key_of(problem)].append(index)

    picked: set[int] = set()
    for key in sorted(groups, key=lambda key: derive_seed("split", seed, key)):
        if len(picked) + len(groups[key]) <= budget:
            picked.update(groups[key])
    return picked


def with_labelled_share(problems: list[Problem], share: float) -> list[Problem]:
    """Repeat the labelled problems until they are `share` of all, if they are fewer than that."""
    labelled = [problem for problem in problems if problem.answers]
    if share and not labelled:
        raise UserError("data.labelled_share needs answers, and no training row has one. Fill in some, or drop it.")
    unlabelled_count = len(problems) - len(labelled)
    wanted_count = round(share / (1 - share) * unlabelled_count)
    missing_count = max(0, wanted_count - len(labelled))
    return problems + list(islice(cycle(labelled), missing_count))


def fingerprint(problems: Sequence[Problem]) -> str:
    """Hash the problems' rows, so that a later command can tell whether the data has changed."""
    digest = hashlib.sha256()
    for problem in problems:
        cells = [[str(name), cell] for name, cell in problem.row.items()]
        digest.update(json.dumps(cells, default=str).encode())
    return digest.hexdigest()[:_FINGERPRINT_DIGITS]
