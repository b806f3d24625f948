"""Reads the trained reward, and whether replies are on task, on held-out replies without disturbing the training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from rlme.core import Group, Score, UserError
from rlme.scoring.checked import CheckedReward
from rlme.scoring.measures import Measure
from rlme.scoring.scorer import Scorer, parts_of, weighted_sum


class HeldOutReward:
    def __init__(self, scorer: Scorer, on_task: CheckedReward | None) -> None:
        """Make it before any scoring. `on_task` may be one of the scorer's own rewards."""
        self.scorer, self.on_task = scorer, on_task
        self._first_state = deepcopy(scorer.context.state())

    def score(self, groups: Sequence[Group]) -> list[dict[str, Any]]:
        """For each group's one reply, its fields in eval_rollouts.jsonl."""
        rewards = [reward for reward, _ in self.scorer.terms]
        with self._as_at_the_start():
            needed = dict.fromkeys(filter(None, [*rewards, self.on_task]))
            scores = {reward: self._score_by(reward, groups) for reward in needed}
        weights = [weight for _, weight in self.scorer.terms]
        goal_weights = [0.0 if reward is self.on_task else weight for reward, weight in self.scorer.terms]
        lines = []
        for index in range(len(groups)):
            terms = [scores[reward][index] for reward in rewards]
            values = [term.value if term else None for term in terms]
            fit = scores[self.on_task][index] if self.on_task else None
            line = {"reward": weighted_sum(values, weights), "parts": parts_of(terms, self.scorer.names)}
            line["goal"] = weighted_sum(values, goal_weights) if any(goal_weights) else line["reward"]
            line["on_task"] = fit.parts["fits"] if fit else None
            lines.append(line)
        return lines

    @contextmanager
    def _as_at_the_start(self) -> Iterator[None]:
        """A reward with state, such as a schedule or a coin, must measure every evaluation by the same rule."""
        context = self.scorer.context
        now = deepcopy(context.state())
        context.restore(deepcopy(self._first_state))
        try:
            yield
        finally:
            context.restore(now)

    def _score_by(self, reward: CheckedReward, groups: Sequence[Group]) -> list[Score | None]:
        """Held-out rows may lack what a reward reads in the training rows, which is no reason to end the run."""
        failure_in_training, reward.last_failure = reward.last_failure, ""
        try:
            scores = [score for (score,) in Measure(reward, reward.labels == "required").score(groups)]
            failure = reward.last_failure
        except UserError as error:
            scores, failure = [None] * len(groups), str(error)
        reward.last_failure = failure_in_training
        if failure:
            self.scorer.context.warn(f"The reward {reward.name} could not score every held-out reply ({failure}).")
        return scores
