"""Has a model answer held-out problems, and measures its replies.

Both kinds of evaluation use this: the one during training (evaluation.py), and `rlme eval`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlme.core import Group, Sample, Score, derive_seed
from rlme.core.episodes import with_reply
from rlme.data.prompts import Prompts
from rlme.monitor.episode_metrics import Line, turns_of
from rlme.rollout.sampler import Sampler
from rlme.scoring.measures import Measure


@dataclass(frozen=True)
class ProblemResult:
    """A model's replies to one held-out problem: the greedy one first, and then any sampled ones."""

    replies: Group
    accuracies: Sequence[Score | None]  # for each reply
    in_majority: Sequence[bool] = ()  # for each sampled reply: whether its answer is the commonest
    readings: Mapping[str, float | None] = field(default_factory=dict)  # each monitor's, of the greedy reply

    @property
    def greedy(self) -> Sample:
        return self.replies[0]

    @property
    def greedy_accuracy(self) -> Score | None:
        return self.accuracies[0]


@dataclass(frozen=True)
class HeldOutSet:
    """Held-out prompts, with the measures that their replies are judged by."""

    prompts: Prompts
    accuracy: Measure
    monitors: Mapping[str, Measure]
    majority_vote: Measure = field(default=Measure(None))  # needed only for sampled replies

    def evaluate(
        self, sampler: Sampler, rows: range | None = None, samples: int = 0, untrained: Sequence[Line] = ()
    ) -> list[ProblemResult]:
        """Evaluate these rows, or all. Each gets a greedy reply, and `samples` more if it has a use.

        `untrained` holds step 0's reply to each, for a monitor that compares replies.
        """
        rows = range(len(self.prompts)) if rows is None else rows
        prompts = [self.prompts[row] for row in rows]
        greedy = [episode.sample for (episode,) in sampler.greedy(prompts)]

        replies = [[sample] for sample in greedy]
        votes: list[list[bool]] = [[] for _ in rows]
        if samples and self.accuracy.reward:  # sampled replies serve only for pass@k and its kin
            seeds = [_seeds_for(sampler.config.seed, row, samples) for row in rows]
            for group, episodes in zip(replies, sampler.generate(prompts, seeds), strict=True):
                group += [episode.sample for episode in episodes]
            votes = self._in_majority([group[1:] for group in replies])

        accuracies = self.accuracy.score(replies)
        rivals = untrained_samples(greedy, untrained)
        readings = {name: monitor.readings(greedy, rivals) for name, monitor in self.monitors.items()}
        results = []
        for index in range(len(rows)):
            problem_readings = {name: values[index] for name, values in readings.items()}
            results.append(ProblemResult(replies[index], accuracies[index], votes[index], problem_readings))
        return results

    def _in_majority(self, groups: Sequence[Group]) -> list[list[bool]]:
        votes = []
        for scores in self.majority_vote.score(groups):
            votes.append([score is not None and score.value > 0 for score in scores])
        return votes


def untrained_samples(replies: Sequence[Sample], lines: Sequence[Line]) -> list[Sample]:
    """Step 0's replies to the same prompts, from their lines in the log. With none, `replies` are step 0's."""
    if len(lines) != len(replies):
        return list(replies)
    return [with_reply(reply, line["text"], turns_of(line)) for reply, line in zip(replies, lines, strict=True)]


def _seeds_for(run_seed: int, row: int, count: int) -> list[int]:
    return [derive_seed("eval", run_seed, row, index) for index in range(count)]
