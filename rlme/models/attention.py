"""The ways in which a layer's attention may differ from the plain kind, and the maths of each.

The prefix tree (tree.py) and the engine's KV cache both compute attention with these.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

UNFUSED_QUERIES = 256  # whose scores `unfused_attention` holds at once


class AttentionOptions(NamedTuple):
    """Holds what an attention layer asks for, beside its queries, keys and values."""

    scale: float
    window: int | None = None  # a token sees this many of the latest tokens, itself included
    softcap: float | None = None  # scores are squashed to within this bound, as in Gemma 2
    sinks: Tensor | None = None  # [query head]; a score that takes weight and adds nothing, as in gpt-oss

    @property
    def has_fused_kernel(self) -> bool:
        return self.softcap is None and self.sinks is None


def soft_cap(values: Tensor, bound: float | None) -> Tensor:
    return values if bound is None else bound * torch.tanh(values / bound)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Turn scores, [..., key], into weights. `sinks` broadcasts against [..., 1]."""
    if sinks is None:
        return scores.softmax(-1)
    total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks.float())
    return (scores - total).exp()


def unfused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Compute attention step by step, for the options that torch's fused kernels lack.

    The tensors are [1, query head, token, dim]. `mask`, [query, key], is added to the scores.
    """
    sinks = None if options.sinks is None else options.sinks[:, None, None]

    def attend(queries: Tensor, mask_rows: Tensor) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):
            scores = options.scale * (queries.float() @ key.float().mT)
            weights = softmax_with_sinks(soft_cap(scores, options.softcap) + mask_rows, sinks)
            return weights.to(value.dtype) @ value

    outputs = []
    for queries, mask_rows in zip(query.split(UNFUSED_QUERIES, 2), mask.split(UNFUSED_QUERIES), strict=True):
        # The backward pass computes the scores again, so that none are kept.
        outputs.append(checkpoint(attend, queries, mask_rows, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs, 2)
