"""Keeps the backward pass within float16's narrow range, by a factor on the loss.

Advantages can be a million times smaller in one step than in the next. So the factor is worked out
afresh for each minibatch, and not carried along as torch's `GradScaler` does. A gradient that still
overflows is computed again with a smaller one, so no step is skipped.
"""

import math
from collections.abc import Sequence

import torch

_LARGEST_TOKEN_WEIGHT = 16  # about what a scale of 65,536 gives a mean over 4,096 tokens
_LARGEST_EXPONENT = 100  # the factor itself must fit in float32
_BACKOFF = 16
_ATTEMPTS = 4


def loss_factors(dtype: torch.dtype, token_weights: Sequence[float]) -> list[float]:
    """The factors to try, in turn. They are powers of two, so they round nothing.

    `token_weights` holds, for each sequence, about how much one of its log-probs counts in the loss.
    """
    largest = max(token_weights, default=0.0)
    if dtype != torch.float16 or not 0 < largest < math.inf:
        return [1.0]
    exponent = math.floor(math.log2(_LARGEST_TOKEN_WEIGHT) - math.log2(largest))
    first = 2.0 ** min(exponent, _LARGEST_EXPONENT)
    return [first / _BACKOFF**attempt for attempt in range(_ATTEMPTS)]
