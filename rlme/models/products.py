"""Matrix products that are faster, or more precise, than torch's usual ones.

`linear` is for frozen weights. On the CPU it goes through oneDNN, which is up to twice as fast as
what torch picks by itself. The `float32_` products take 16-bit numbers and do not round the result.
"""

from typing import Any

import torch
from torch import Tensor

_TYPICAL_ROWS = 32  # the batch size that oneDNN chooses a weight's layout for
_WEIGHT_ROWS_AT_ONCE = 8192  # that are copied to float32, on a device that needs a copy


def suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def prepacked(weight: Tensor) -> Tensor:
    """Copy a weight into oneDNN's layout, which is much faster for a decoding step's few rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `rows @ weight.T + bias` as torch's `linear` does, but with no gradient.

    The weight, [out, in], may be prepacked or a transposed view.
    """
    if suits_onednn(weight):
        # The last three arguments say that no activation is fused onto the product.
        return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return torch.nn.functional.linear(rows, weight, bias)


def float32_bmm(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two batches of matrices in float32, with no gradient."""
    if left.dtype == torch.float32:
        return torch.bmm(left, right)
    if left.is_cuda:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def float32_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute what torch's `linear` does, under autocast too, but give the result in float32."""
    device_type = inputs.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
    if dtype == torch.float32:
        return torch.nn.functional.linear(inputs, weight, bias)

    rows = inputs.reshape(-1, inputs.shape[-1])
    with torch.autocast(device_type, enabled=False):
        outputs = _Float32Linear.apply(rows.to(dtype), weight.to(dtype)).view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


class _Float32Linear(torch.autograd.Function):
    """Computes `rows @ weight.T` in float32. The backward pass is in their own precision."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        if rows.is_cuda:
            return torch.mm(rows, weight.T, out_dtype=torch.float32)
        return torch.cat([rows.float() @ part.float().T for part in weight.split(_WEIGHT_ROWS_AT_ONCE)], 1)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad_output = grad_outputs[0].to(rows.dtype)
        grad_weight = grad_output.T @ rows if ctx.needs_input_grad[1] else None
        return grad_output @ weight, grad_weight
