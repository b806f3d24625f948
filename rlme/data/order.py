"""The order in which training meets its rows. It follows from the seed and the step, so no state need be saved."""

import math
import random
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from rlme.config import Config
from rlme.core import Problem, derive_seed
from rlme.data.dataset import indices_by_dataset


class RowOrder:
    """Takes rows from the datasets in proportion to their weights. Each dataset goes through epochs of its own."""

    def __init__(self, problems: Sequence[Problem], config: Config) -> None:
        self._rows_by_dataset = list(indices_by_dataset(problems).values())
        self._weights = [Fraction(dataset.weight) for dataset in config.data.training_sets]
        self._batch_size = config.rollout.prompts

    def batch(self, step: int, seed: int) -> list[int]:
        """The indices of the problems that a step trains on. Steps count from 1."""
        indices = []
        for position in range((step - 1) * self._batch_size, step * self._batch_size):
            dataset, taken = self._dataset_at(position)
            rows = self._rows_by_dataset[dataset]
            dataset_seed = derive_seed("dataset", seed, dataset) if dataset else seed
            indices.append(rows[_row_at(taken, len(rows), dataset_seed)])
        return indices

    def _dataset_at(self, position: int) -> tuple[int, int]:
        """Which dataset gives the row at this place in the run, and how many it has given before.

        The first takes its share of the places, evenly spread. The next takes its share of the rest, and so on.
        """
        for dataset, weight in enumerate(self._weights):
            share = weight / sum(self._weights[dataset:])
            taken = math.floor(position * share + Fraction(1, 2))
            if math.floor((position + 1) * share + Fraction(1, 2)) > taken:
                break
            position -= taken
        return dataset, taken


def batch_indices(row_count: int, size: int, seed: int, step: int) -> list[int]:
    """The rows that a step takes from one dataset alone."""
    return [_row_at(position, row_count, seed) for position in range((step - 1) * size, step * size)]


def _row_at(position: int, row_count: int, seed: int) -> int:
    epoch, offset = divmod(position, row_count)
    return _epoch_order(row_count, seed, epoch)[offset]


@lru_cache(maxsize=64)
def _epoch_order(row_count: int, seed: int, epoch: int) -> list[int]:
    rng = random.Random(derive_seed("order", seed, epoch))
    return rng.sample(range(row_count), row_count)
