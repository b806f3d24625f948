"""The learning rate of each step: a linear warm-up, and then `learner.schedule`.

It follows from the step and the settings alone, so a checkpoint holds nothing of it.
"""

import math
from collections.abc import Callable

from rlme.config.schema import Config

# From the share of the decay that has passed to the share of the rate that is left.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def learning_rate_at(config: Config, step: int) -> float:
    """Steps count from 1. The rate would reach 0 one step after the last, so that no step is wasted."""
    warmup_steps = config.learner.warmup_steps
    if step <= warmup_steps:
        return config.learning_rate * (step / warmup_steps)
    progress = (step - 1 - warmup_steps) / max(1, config.steps - warmup_steps)
    return config.learning_rate * _DECAYS[config.learner.schedule](progress)
