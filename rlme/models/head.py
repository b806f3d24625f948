"""Log-probs from the last hidden states, with one chunk of logits in memory at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlme.models.products import linear

CHUNK_LOGITS = 2**25  # 128 MiB in float32


def chunked_logprobs(head: Any, states: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """The log-prob of `targets[i]` after `states[rows[i]]`."""

    def pick(chunk: Tensor, chunk_rows: Tensor, chunk_targets: Tensor) -> Tensor:
        # In the layer's own precision: where that is float32, rounded logits would blur small differences.
        with torch.autocast(chunk.device.type, enabled=False):
            return log_softmax(head(chunk.to(head.weight.dtype)), temperature)[chunk_rows, chunk_targets]

    needs_gradient = torch.is_grad_enabled() and states.requires_grad
    is_frozen = type(head) is torch.nn.Linear and not head.weight.requires_grad and head.weight.dtype == torch.float32
    size = max(1, CHUNK_LOGITS // head.out_features // (4 if is_frozen else 1))
    chunks = states.split(size)
    logprobs = torch.zeros(len(rows), device=states.device)
    for number, chunk in enumerate(chunks):
        wanted = (rows // size == number).nonzero()[:, 0]
        arguments = (chunk, rows[wanted] - number * size, targets[wanted])
        if needs_gradient and is_frozen:
            picked = _FrozenHead.apply(*arguments, head, temperature)
        elif needs_gradient and number < len(chunks) - 1:  # the last chunk is the first that the backward pass needs
            picked = checkpoint(pick, *arguments, use_reentrant=False)
        else:
            picked = pick(*arguments)
        logprobs = logprobs.index_copy(0, wanted, picked)
    return logprobs


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)


class _FrozenHead(torch.autograd.Function):
    """A log-prob's slope is its token's row of the weights less the expected row, so no logits are kept or redone."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, rows: Tensor, targets: Tensor, head: Any, temperature: float) -> Tensor:
        logprobs = log_softmax(linear(states, head.weight, head.bias), temperature)
        picked = logprobs[rows, targets]
        expected = linear(logprobs.exp_(), head.weight.T)
        ctx.save_for_backward((head.weight[targets] - expected[rows]) / temperature, rows)
        ctx.shape = states.shape
        return picked

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        slopes, rows = ctx.saved_tensors
        return slopes.new_zeros(ctx.shape).index_add_(0, rows, slopes * gradients[0][:, None]), None, None, None, None
