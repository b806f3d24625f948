"""RLTT: every loop's log-prob of a token takes a share of that token's policy gradient.

The policy gives `with_loop_credit` to `token_logprobs` as its readout, unless `looped.credit` is
`last`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def with_loop_credit(kind: str, output: Any, logprobs_from: Callable[[Tensor], Tensor], nodes: list[int]) -> Tensor:
    """Return the last loop's log-probs, with the gradient of a weighted mean of every loop's.

    The last loop drew the tokens. So its values keep the importance ratios, and the gap to the
    engine's log-probs, correct.
    """
    if not torch.is_grad_enabled():
        return logprobs_from(output.last_hidden_state)

    by_loop = [logprobs_from(states) for states in output.loop_states]
    weights = _loop_weights(kind, output, nodes)
    weighted_mean = (torch.stack(by_loop, -2) * weights / weights.sum(0)).sum(-2)  # over the loops
    # The term in parentheses is zero, but has the mean's gradient.
    return by_loop[-1].detach() + (weighted_mean - weighted_mean.detach())


def _loop_weights(kind: str, output: Any, nodes: list[int]) -> Tensor:
    """Return each loop's weight, not yet normalised, as [loop, target] or [loop, 1]."""
    if kind == "exit":
        return output.exit_probabilities[:, 0, nodes].detach()

    loops = len(output.loop_states)
    device = output.last_hidden_state.device
    if kind == "rising":
        return torch.arange(1.0, loops + 1, device=device)[:, None]
    return torch.ones(loops, 1, device=device)  # uniform
