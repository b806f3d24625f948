"""`model.quantize`: linear layers whose frozen weights are held in 4 or 8 bits, in bitsandbytes' formats.

A layer unpacks its weight for each product. bitsandbytes' own 8-bit layer also rounds its inputs, in a
way that depends on the rest of the batch, so an engine and a learner would disagree about one token.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

_NF4_BLOCK = 64  # weights that share a scale, as in QLoRA


class QuantizedLinear(torch.nn.Linear):
    """It is a `Linear` so that PEFT adapts it. Its `weight` is unpacked anew whenever it is read."""

    def __init__(self, layer: Any, bits: str, device: torch.device) -> None:
        """`bits` is "4bit", which is NF4, or "8bit", which is int8 with a scale for each row."""
        from bitsandbytes import functional

        torch.nn.Module.__init__(self)  # `Linear`'s own would make a weight
        weight = layer.weight.detach().to(device)
        if not isinstance(layer, torch.nn.Linear):  # GPT-2's Conv1D
            weight = weight.T.contiguous()
        self.out_features, self.in_features = weight.shape
        self.bits = bits
        self.dtype = weight.dtype
        self.bias = layer.bias

        if bits == "4bit":
            packed, state = functional.quantize_4bit(weight, blocksize=_NF4_BLOCK, quant_type="nf4")
            scales = state.absmax
        else:
            packed, scales, _ = functional.int8_vectorwise_quant(weight.half())
        # As parameters, they are shared with an engine that borrows the learner's weights.
        self.packed = Parameter(packed, requires_grad=False)
        self.scales = Parameter(scales, requires_grad=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        from bitsandbytes import functional

        if self.bits == "8bit":
            return functional.int8_vectorwise_dequant(self.packed, self.scales).to(self.dtype)
        shape = torch.Size([self.out_features, self.in_features])
        state = functional.QuantState(self.scales, shape, blocksize=_NF4_BLOCK, quant_type="nf4", dtype=self.dtype)
        return functional.dequantize_4bit(self.packed, state).view(shape)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _QuantizedProduct.apply(inputs.to(self.dtype), self)
        return outputs if self.bias is None else outputs + self.bias


class _QuantizedProduct(torch.autograd.Function):
    """Computes `inputs @ layer.weight.T`. The backward pass unpacks the weight again, so that it is not kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return inputs @ layer.weight.T

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return grad_outputs[0] @ ctx.layer.weight, None
