"""RLTT: every loop's log-probability of a token takes a share of its policy gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def with_loop_credit(kind: str, output: Any, read: Callable[[Tensor], Tensor], nodes: list[int]) -> Tensor:
    """The value is the last loop's, which drew the token, so ratios and the gap hold. The slope is the sum's."""
    if not torch.is_grad_enabled():
        return read(output.last_hidden_state)
    by_loop = torch.stack([read(states) for states in output.loop_states])
    if kind == "exit":
        weights = output.exit_probabilities[:, 0, nodes].detach()
    else:
        weights = torch.arange(1.0, len(by_loop) + 1, device=by_loop.device)[:, None] ** (kind == "rising")
    credited = (by_loop * weights / weights.sum(0)).sum(0)
    return by_loop[-1].detach() + (credited - credited.detach())
