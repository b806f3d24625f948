"""Scores a step's episodes: by the rewards, for training, and by their labels, for the logs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlme.core import Episode, ScoredGroup
from rlme.scoring.measures import Measure
from rlme.scoring.weighted import WeightedRewards


@dataclass(frozen=True)
class Scorer:
    rewards: WeightedRewards
    accuracy: Measure

    @property
    def asks_the_policy(self) -> bool:
        """Whether some reward reads a model that the policy's own engines serve."""
        return any(not handle.needs_worker for handle in self.rewards.context.handles.values())

    def score(
        self, episode_groups: Sequence[Sequence[Episode]], step: int, first_draw: Sequence[ScoredGroup] = ()
    ) -> list[ScoredGroup]:
        """Takes a list of episodes for each prompt. Rewards get all at once, so they can batch.

        Groups that join a step later pass its `first_draw`, so that they are standardised on its scale.
        """
        sample_groups = []
        for episodes in episode_groups:
            sample_groups.append([episode.sample for episode in episodes])
        earlier_scores = [score for group in first_draw for score in group.scores]
        with self.rewards.context.training(steps_done=step - 1):
            reward_scores = self.rewards.score(sample_groups, scale_of=earlier_scores)
        accuracies = self.accuracy.score(sample_groups)

        groups = []
        for index, episodes in enumerate(episode_groups):
            scores = []
            for score, accuracy in zip(reward_scores[index], accuracies[index], strict=True):
                scores.append(replace(score, accuracy=accuracy))
            groups.append(ScoredGroup(episodes, scores))
        return groups
