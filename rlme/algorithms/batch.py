"""A step's scored groups, and how they become the sequences that the learner trains on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

from rlme.algorithms.advantages import compute_advantages
from rlme.core import Episode, ScoredGroup, TrainSequence


class Batch:
    """All that one step drew and scored. In a plain run, `trained` is the same as `drawn`."""

    def __init__(self, step: int, groups: Sequence[ScoredGroup], advantage_function: str) -> None:
        self.step = step
        # The step's first draw. Its metrics come from these alone, since no reward has sifted them.
        self.drawn = list(groups)
        # Further groups that resampling drew. They are logged whether or not they are trained on.
        self.resampled: list[ScoredGroup] = []
        # The groups that the update uses.
        self.trained = list(groups)
        # What the stages and the learner add to the step's line in metrics.jsonl.
        self.metrics: dict[str, Any] = {}
        # Lines that a stage adds to a log of its own, by the log's name.
        self.logs: dict[str, list[dict[str, Any]]] = {}

        self._advantage_function = advantage_function
        self._added_sequences: defaultdict[int, list[TrainSequence]] = defaultdict(list)

    def advantages(self, group: ScoredGroup) -> list[float]:
        return compute_advantages(group.training_rewards, self._advantage_function)

    def add_sequence(self, group_index: int, sequence: TrainSequence) -> None:
        """Train on one more sequence, in the same minibatch as `trained[group_index]`."""
        self._added_sequences[group_index].append(sequence)

    def to_sequences(self) -> list[list[TrainSequence]]:
        """For each trained group: its episodes weighted by their advantages, and any added sequences."""
        sequence_groups = []
        for index, group in enumerate(self.trained):
            sequences = []
            for episode, advantage in zip(group.episodes, self.advantages(group), strict=True):
                if any(episode.mask):  # its environment may have crashed before the first reply
                    sequences.append(_policy_gradient_sequence(episode, advantage))
            sequence_groups.append(sequences + self._added_sequences[index])
        return sequence_groups


class BatchStage(Protocol):
    """Optional work between scoring and the update, such as resampling or a method's own."""

    @property
    def name(self) -> str:
        """Its time is logged as `seconds/NAME`."""

    def apply(self, batch: Batch) -> None:
        """Replace groups in `batch.trained`, add sequences, or add metrics and log lines."""


def _policy_gradient_sequence(episode: Episode, advantage: float) -> TrainSequence:
    return TrainSequence(
        tokens=episode.tokens,
        mask=episode.mask,
        weight=advantage,
        engine_logprobs=episode.logprobs,
    )
