"""The loss of one reply, and its share of a batch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlme.config import LearnerConfig
from rlme.core import Example, Lesson


def token_losses(
    config: LearnerConfig, advantage: float, new: Tensor, old: Tensor, sampled: Tensor, initial: Tensor | None
) -> Tensor:
    """Each token's loss, from its log-prob now, before this step's updates, in the engine and in the initial model."""
    log_ratio = new - old
    ratio = (log_ratio.mean() if config.ratio == "sequence" else log_ratio).exp().expand_as(new)
    if config.objective == "cispo":
        losses = -ratio.clamp(max=config.ratio_cap).detach() * advantage * new
    else:
        losses = -torch.minimum(ratio * advantage, ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * advantage)
    if config.sampler_cap:
        losses = losses * (old - sampled).exp().clamp(max=config.sampler_cap)
    if initial is not None:
        # Weighted by the ratio, so that its gradient is that of the KL divergence itself.
        losses = losses + config.kl * kl_estimate(new, initial) * log_ratio.exp()
    return losses


def kl_estimate(new: Tensor, initial: Tensor) -> Tensor:
    return (initial - new).exp() - (initial - new) - 1


def example_weights(config: LearnerConfig, batch: Sequence[Example], max_tokens: int) -> list[float]:
    """The weight of each example's tokens. Fixed over the whole batch, so no way of splitting it moves the gradient."""
    lengths = [len(example.tokens) for example in batch if not isinstance(example, Lesson)]
    total = sum(lengths) if config.aggregation == "token_mean" else len(lengths) * max_tokens
    taught = sum(len(example.tokens) for example in batch) - sum(lengths)

    def weight(example: Example) -> float:
        if isinstance(example, Lesson):
            return example.weight / taught
        return 1 / (len(example.tokens) * len(lengths) if config.aggregation == "sequence_mean" else total)

    return list(map(weight, batch))
