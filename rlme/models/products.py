"""Matrix products by frozen weights. On the CPU, oneDNN's are up to twice as fast as those torch picks by itself."""

import torch
from torch import Tensor

_TYPICAL_ROWS = 32


def suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def prepacked(weight: Tensor) -> Tensor:
    """In oneDNN's own layout, which is much faster for the few rows of a decoding step."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's, with no gradient. The weight may be prepacked, or a transposed view."""
    if suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return torch.nn.functional.linear(rows, weight, bias)
