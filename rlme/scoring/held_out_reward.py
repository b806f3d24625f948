"""Reads the trained reward on held-out replies, without disturbing the training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from rlme.core import Sample, Score, UserError
from rlme.scoring.checked import CheckedReward
from rlme.scoring.endpoint_requests import AccountError
from rlme.scoring.measures import Measure
from rlme.scoring.weighted import WeightedRewards, named_parts, weighted_sum


class HeldOutReward:
    """Make this before anything is scored, since it notes the rewards' initial state."""

    def __init__(self, trained: WeightedRewards, on_task: CheckedReward | None) -> None:
        """`on_task` tells whether a reply fits its prompt. It may also be one of the trained rewards."""
        self._trained = trained
        self._on_task = on_task
        self.context = trained.context
        self._initial_state = deepcopy(self.context.state())

    def score(self, replies: Sequence[Sample], untrained: Sequence[Sample]) -> list[dict[str, Any]]:
        """Returns each reply's fields for eval_rollouts.jsonl. `untrained` are step 0's replies.

        reward    the weighted sum that the run trains on
        parts     its terms
        goal      the same sum without on_task, which only guards
        on_task   1 if the reply fits its own prompt better than other prompts, else 0
        """
        rewards = [term.reward for term in self._trained.terms]
        with self._initial_reward_state():
            scores = {reward: self._score_leniently(reward, replies, untrained) for reward in rewards}
            if self._on_task and self._on_task not in scores:
                scores[self._on_task] = self._score_leniently(self._on_task, replies, untrained)

        goal_weights = [0.0 if reward is self._on_task else weight for reward, weight in self._trained.terms]
        if not any(goal_weights):  # on_task is all that the run trains on
            goal_weights = self._trained.weights

        fields = []
        for index in range(len(replies)):
            reply_scores = [scores[reward][index] for reward in rewards]
            values = [score.value if score else None for score in reply_scores]
            on_task_score = scores[self._on_task][index] if self._on_task else None
            fields.append(
                {
                    "reward": weighted_sum(values, self._trained.weights),
                    "parts": named_parts(reply_scores, self._trained.names),
                    "goal": weighted_sum(values, goal_weights),
                    "on_task": on_task_score.parts["fits"] if on_task_score else None,
                }
            )
        return fields

    @contextmanager
    def _initial_reward_state(self) -> Iterator[None]:
        """A reward with state, such as a schedule, must measure every evaluation by the same rule."""
        current_state = deepcopy(self.context.state())
        steps_done = self.context.steps_done
        self.context.restore(deepcopy(self._initial_state))
        self.context.steps_done = 0
        try:
            yield
        finally:
            self.context.restore(current_state)
            self.context.steps_done = steps_done

    def _score_leniently(
        self, reward: CheckedReward, replies: Sequence[Sample], untrained: Sequence[Sample]
    ) -> list[Score | None]:
        """Held-out rows may lack a column that the reward reads. That gets a warning, and ends no run."""
        failure_in_training = reward.last_failure
        reward.last_failure = ""
        try:
            measure = Measure(reward, needs_labels=reward.labels == "required")
            scores = measure.score_held_out(replies, untrained)
            failure = reward.last_failure
        except AccountError:
            raise
        except UserError as error:
            scores = [None] * len(replies)
            failure = str(error)
        reward.last_failure = failure_in_training
        if failure:
            self.context.warn(f"The reward {reward.name} could not score every held-out reply ({failure}).")
        return scores
