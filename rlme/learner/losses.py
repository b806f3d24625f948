"""The losses, as pure functions of log-probs.

To add a policy-gradient objective, write a function like `cispo` and put it in `OBJECTIVES`. Then add
its name to `LearnerConfig.objective` in config/schema.py.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlme.config import LearnerConfig
from rlme.core import TrainSequence


def cispo(config: LearnerConfig, advantage: float, ratio: Tensor, logprobs: Tensor) -> Tensor:
    """REINFORCE, weighted by a capped ratio that passes no gradient. So no token is ever clipped out."""
    return -ratio.clamp(max=config.ratio_cap).detach() * advantage * logprobs


def ppo(config: LearnerConfig, advantage: float, ratio: Tensor, logprobs: Tensor) -> Tensor:
    """PPO's clipped surrogate."""
    unclipped = ratio * advantage
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * advantage
    return -torch.minimum(unclipped, clipped)


OBJECTIVES: dict[str, Callable[[LearnerConfig, float, Tensor, Tensor], Tensor]] = {
    "cispo": cispo,
    "ppo": ppo,
}


def policy_gradient_losses(
    config: LearnerConfig,
    advantage: float,
    logprobs: Tensor,
    old_logprobs: Tensor,
    engine_logprobs: Tensor,
    reference_logprobs: Tensor | None,
) -> Tensor:
    """The loss of each trained token of one sequence, from four sets of log-probs of those tokens.

    logprobs             the learner's now; only these carry a gradient
    old_logprobs         the learner's before this step's first update
    engine_logprobs      the engine's, as it drew the tokens
    reference_logprobs   the initial model's; None where there is no KL term
    """
    log_ratio = logprobs - old_logprobs
    if config.ratio == "sequence":
        ratio = log_ratio.mean().exp().expand_as(logprobs)
    else:
        ratio = log_ratio.exp().expand_as(logprobs)
    losses = OBJECTIVES[config.objective](config, advantage, ratio, logprobs)

    if config.sampler_cap:
        # Truncated importance sampling, since the engine's distribution is not quite the learner's.
        correction = (old_logprobs - engine_logprobs).exp().clamp(max=config.sampler_cap)
        losses = losses * correction
    if reference_logprobs is not None:
        # Weighted by the ratio, so that its gradient is that of the KL divergence itself.
        losses = losses + config.kl * kl_estimate(logprobs, reference_logprobs) * log_ratio.exp()
    return losses


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimate of the KL divergence from the reference, for each token."""
    return (reference_logprobs - logprobs).exp() - (reference_logprobs - logprobs) - 1


def entropy_scale(config: LearnerConfig, minibatch: Sequence[TrainSequence]) -> float:
    """The factor on each drawn token's entropy. As in TRL, the bonus is a mean over tokens under any aggregation."""
    lengths = [len(sequence.trained_positions) for sequence in minibatch if sequence.loss == "policy_gradient"]
    return config.entropy_bonus / max(1, sum(lengths))


def loss_scales(config: LearnerConfig, minibatch: Sequence[TrainSequence], max_tokens: int) -> list[float]:
    """For each sequence, the factor on the sum of its tokens' losses.

    The factors are fixed over the whole minibatch. So the gradient is the same however the minibatch
    is split into micro-batches or between learners. Each kind of loss is averaged apart.
    """
    sampled_lengths: list[int] = []
    supervised_lengths: list[int] = []
    for sequence in minibatch:
        lengths = supervised_lengths if sequence.loss == "supervised" else sampled_lengths
        lengths.append(len(sequence.trained_positions))
    sampled_tokens = sum(sampled_lengths)
    supervised_tokens = sum(supervised_lengths)

    def scale_of(sequence: TrainSequence) -> float:
        if sequence.loss == "supervised":
            return sequence.weight / supervised_tokens
        if config.aggregation == "token_mean":
            return 1 / sampled_tokens
        if config.aggregation == "sequence_mean":
            return 1 / (len(sequence.trained_positions) * len(sampled_lengths))
        return 1 / (len(sampled_lengths) * max_tokens)  # Dr. GRPO's constant

    return [scale_of(sequence) for sequence in minibatch]
