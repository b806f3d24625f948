"""The output layer, or head: turns the last hidden states into the log-probs of chosen tokens.

Logits are float32 in every precision. In bfloat16, those near 20 would be 0.125 apart, and a judge
would give close replies the same score.

A batch's logits, [token, vocabulary], would be its largest tensor by far. So `logprobs.py` asks
this module, which keeps only one chunk of them in memory at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlme.models.attention import soft_cap
from rlme.models.devices import to_device
from rlme.models.distribution import Distribution
from rlme.models.products import linear

CHUNK_LOGITS = 2**25  # 128 MiB in float32
_GPU_CHUNK_FACTOR = 4  # a GPU takes chunks that are this many times larger
_FROZEN_CHUNK_DIVISOR = 4  # a frozen head takes chunks that are this many times smaller


@dataclass(frozen=True)
class Head:
    """A model's output layer, with what the model does to its logits afterwards."""

    layer: Any
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> "Head":
        """Read it from the model's config. `choose_path` checks that it gives the model's own logits."""
        config = model.config.get_text_config()
        multiplier = getattr(config, "logit_scale", None) or 1.0  # Cohere
        divisor = getattr(config, "logits_scaling", None) or 1.0  # Granite
        softcap = getattr(config, "final_logit_softcapping", None)  # Gemma
        layer = model.get_output_embeddings()
        return cls(layer, layer.out_features, multiplier / divisor, softcap)

    def __call__(self, states: Tensor) -> Tensor:
        logits = self.layer(states)
        if self.scale != 1:
            logits = logits * self.scale
        return soft_cap(logits, self.softcap)

    @property
    def is_frozen_float32_product(self) -> bool:
        if type(self.layer) is not torch.nn.Linear or self.scale != 1 or self.softcap:
            return False
        return not self.layer.weight.requires_grad and self.layer.weight.dtype == torch.float32


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """Turn logits into float32 log-probs at a temperature, for engine and learner alike."""
    if temperature == 1:
        return logits.float().log_softmax(-1)
    return (logits.float() / temperature).log_softmax(-1)


def chunk_logits(on_gpu: bool) -> int:
    """The most logits that are computed at once."""
    return CHUNK_LOGITS * _GPU_CHUNK_FACTOR if on_gpu else CHUNK_LOGITS


def chunked_logprobs(head: Head, states: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return, for each i, the log-prob of the token `targets[i]` after `states[rows[i]]`.

    `states` is [row, hidden]. `rows`, `targets` and the result are [target]. Several targets may
    follow one row. `rows` and `targets` are on the CPU, so that sorting them out waits for no GPU.
    """

    def pick(chunk: Tensor, chunk_rows: Tensor, chunk_targets: Tensor) -> Tensor:
        return log_softmax(head(chunk), temperature)[chunk_rows, chunk_targets]

    def pick_from_frozen_head(chunk: Tensor, chunk_rows: Tensor, chunk_targets: Tensor) -> Tensor:
        return _FrozenHead.apply(chunk, chunk_rows, chunk_targets, head.layer, temperature)

    if _needs_gradient(states) and head.is_frozen_float32_product:
        return _in_chunks(pick_from_frozen_head, head, states, rows, targets, recomputes=False)
    return _in_chunks(pick, head, states, rows, targets, recomputes=_needs_gradient(states))


def chunked_statistics(head: Head, states: Tensor, rows: Tensor, targets: Tensor, distribution: Distribution) -> Tensor:
    """As `chunked_logprobs`, but [3, target], for top-p, top-k and the entropy bonus.

    The three are the target's log-prob, the same among the tokens that are kept, and the entropy at its place.
    """

    def pick(chunk: Tensor, chunk_rows: Tensor, chunk_targets: Tensor) -> Tensor:
        logprobs = log_softmax(head(chunk), distribution.temperature)  # [row, vocabulary]
        picked = logprobs[chunk_rows, chunk_targets]
        entropies = -(logprobs.exp() * logprobs).sum(-1)
        return torch.stack([picked, distribution.renormalise(logprobs, chunk_rows, picked), entropies[chunk_rows]])

    return _in_chunks(pick, head, states, rows, targets, recomputes=_needs_gradient(states))


def _needs_gradient(states: Tensor) -> bool:
    return torch.is_grad_enabled() and states.requires_grad


def _in_chunks(
    pick: Callable[..., Tensor], head: Head, states: Tensor, rows: Tensor, targets: Tensor, *, recomputes: bool
) -> Tensor:
    """Call `pick` on each chunk of the states with its own targets, and join the results in the targets' order.

    If it `recomputes`, the backward pass computes the logits again. The last chunk's are simply
    kept, since they are the first that it needs.
    """
    rows_per_chunk = _rows_per_chunk(head, on_gpu=states.is_cuda)
    chunks = states.split(rows_per_chunk)
    picked = []
    order = []
    for index, chunk in enumerate(chunks):
        in_chunk = (rows // rows_per_chunk == index).nonzero()[:, 0]  # indices into `targets`
        chunk_rows = to_device(rows[in_chunk] - index * rows_per_chunk, states.device)
        arguments = (chunk, chunk_rows, to_device(targets[in_chunk], states.device))
        if recomputes and index < len(chunks) - 1:
            picked.append(checkpoint(pick, *arguments, use_reentrant=False, preserve_rng_state=False))
        else:
            picked.append(pick(*arguments))
        order.append(in_chunk)
    return torch.cat(picked, -1).index_select(-1, to_device(torch.cat(order).argsort(), states.device))


def _rows_per_chunk(head: Head, on_gpu: bool) -> int:
    rows = chunk_logits(on_gpu) // head.vocabulary
    if head.is_frozen_float32_product:
        rows //= _FROZEN_CHUNK_DIVISOR
    return max(1, rows)


class _FrozenHead(torch.autograd.Function):
    """Computes log-probs under a head that does not train, with no logits kept or computed twice.

    The gradient of a token's log-prob by the hidden state is that token's row of the head's weight,
    less the row expected under the model's distribution. The forward pass saves only this.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, rows: Tensor, targets: Tensor, head: Any, temperature: float) -> Tensor:
        # A softmax in place, so that the chunk is in memory only once.
        logits = linear(states / temperature, head.weight, None if head.bias is None else head.bias / temperature)
        logits -= logits.amax(-1, keepdim=True)  # [row, vocabulary]
        target_logits = logits[rows, targets]  # [target]
        odds = logits.exp_()
        totals = odds.sum(-1)  # [row]
        picked = target_logits - totals.log()[rows]

        expected_weight = linear(odds, head.weight.T) / totals[:, None]  # [row, hidden]
        slopes = (head.weight[targets] - expected_weight[rows]) / temperature  # [target, hidden]
        ctx.save_for_backward(slopes, rows)
        ctx.states_shape = states.shape
        return picked

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        slopes, rows = ctx.saved_tensors
        grad_picked = grad_outputs[0]  # [target]
        grad_states = slopes.new_zeros(ctx.states_shape)  # [row, hidden]
        grad_states.index_add_(0, rows, slopes * grad_picked[:, None])
        return grad_states, None, None, None, None
