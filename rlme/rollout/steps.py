"""Chooses the prompts of each training step, and has the sampler draw their episodes.

With `rollout.overlap=N`, the engines draw up to N steps ahead of the learner. Step s is always drawn
by the weights of step s - 1 - N, however fast each worker is, so such a run repeats and resumes exactly.
"""

from collections.abc import Callable
from typing import Any

from rlme.cluster.engine_pool import EnginePool
from rlme.core import Completion, Episode, derive_seed
from rlme.data.order import RowOrder
from rlme.data.prompts import Prompt, Prompts
from rlme.rollout.sampler import Sampler, make_requests

Draw = Callable[[], list[list[Completion]]]  # waits for one step's completions, by prompt


class TrainingRollouts:
    """The source of the episodes that a run trains on: one list of them for each prompt."""

    def __init__(self, sampler: Sampler, prompts: Prompts, engines: EnginePool) -> None:
        self._sampler = sampler
        self._prompts = prompts
        self._engines = engines
        self._config = sampler.config
        self._order = RowOrder(prompts.problems, sampler.config)
        self._ahead: list[Draw] = []  # the coming steps that `prefetch` has begun, in order

    def for_step(self, step: int) -> list[list[Episode]]:
        """Draw this step's episodes, or hand over those that `prefetch` began."""
        prompts = self._prompts_of(step, self._config.seed)
        if not self._ahead:
            return self._sampler.sample_groups(prompts, seed_parts=(step,))
        draw = self._ahead.pop(0)
        staleness = min(self._config.rollout.overlap, step - 1)
        return self._sampler.to_groups(prompts, draw(), staleness)

    def replacements(self, step: int, attempt: int, count: int) -> list[list[Episode]]:
        """Draw episodes for `count` other prompts, when a step wants to replace some of its own."""
        # Each attempt shuffles the data in its own way, so that later steps keep their prompts.
        order_seed = derive_seed("resample", self._config.seed, attempt)
        prompts = self._prompts_of(step, order_seed)[:count]
        return self._sampler.sample_groups(prompts, seed_parts=(step, attempt))

    def prefetch(self, step: int) -> None:
        """Have the engines begin those of the `rollout.overlap` steps after `step` that they have not begun.

        That includes steps after the last, which a resume with more steps will need.
        """
        while len(self._ahead) < self._config.rollout.overlap:
            coming_step = step + len(self._ahead) + 1
            prompts = self._prompts_of(coming_step, self._config.seed)
            requests = make_requests(prompts, self._sampler.group_seeds(len(prompts), (coming_step,)))
            self._ahead.append(self._engines.begin_generate(requests, self._sampler.sampling()).result)

    def snapshot(self) -> Callable[[], list[Any]]:
        """Note the steps that are ahead now. The function waits for their groups, and returns them as JSON data.

        A checkpoint must hold them. A resume could not draw them, since their weights are gone.
        """
        draws = list(self._ahead)

        def state() -> list[Any]:
            groups = [group for draw in draws for group in draw()]
            return [[(reply.tokens, reply.logprobs, reply.finish) for reply in group] for group in groups]

        return state

    def restore(self, state: list[Any]) -> None:
        """Take back what a `snapshot` returned."""
        groups = []
        for group in state:
            groups.append([Completion(tuple(tokens), tuple(logprobs), finish) for tokens, logprobs, finish in group])
        size = self._config.rollout.prompts
        self._ahead = [_finished_draw(groups[start : start + size]) for start in range(0, len(groups), size)]

    def _prompts_of(self, step: int, order_seed: int) -> list[Prompt]:
        return [self._prompts[row] for row in self._order.batch(step, order_seed)]


def _finished_draw(groups: list[list[Completion]]) -> Draw:
    return lambda: groups
