"""Adds LoRA adapters to the policy's model, through PEFT.

On the CPU it also replaces each adapted layer's forward pass by a faster one, which runs the layer
and its adapter as one operation.
"""

from functools import partial
from itertools import chain
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor

from rlme.config import Config
from rlme.core import UserError, derive_seed, first_line
from rlme.models.loading import adapted_layers
from rlme.models.products import linear, suits_onednn


def add_adapters(model: Any, config: Config) -> Any:
    """Give each of the `adapted_layers` an adapter, in place. Return PEFT's wrapped model."""
    layers = adapted_layers(model)
    lora_config = _lora_config(layers, _target_names(model, layers), config)

    with torch.random.fork_rng():
        torch.manual_seed(derive_seed("adapters", config.seed))
        try:
            peft_model = get_peft_model(model, lora_config).eval()
        except ValueError as error:
            raise UserError(
                f"PEFT cannot add adapters to {config.model.name} ({first_line(error)}). "
                "Train all its weights, with --set model.lora_rank=0."
            ) from None

    # Whatever else PEFT has adapted is frozen at zero, where it does nothing.
    for name, weight in model.named_parameters():
        layer_name = name.partition(".lora_")[0]
        if layer_name not in layers:
            weight.requires_grad_(False)

    for module in model.modules():
        if type(module) is LoraLinear and config.model.quantize == "none" and suits_onednn(module.weight):
            module.forward = partial(_fused_forward, module)
    return peft_model


def _target_names(model: Any, layers: dict[str, Any]) -> list[str]:
    """Name the layers to PEFT: by their endings, such as `q_proj`, unless other parts end so too.

    PEFT would adapt those as well: a vision tower's layers, or fused experts, which no engine serves.
    """
    endings = {name.rpartition(".")[2] for name in layers}
    other_names = [name for name, _ in chain(model.named_modules(), model.named_parameters()) if name not in layers]
    is_ambiguous = any(name.rpartition(".")[2] in endings for name in other_names)
    return sorted(layers if is_ambiguous else endings)


def _lora_config(layers: dict[str, Any], target_names: list[str], config: Config) -> LoraConfig:
    is_transposed = any(not isinstance(layer, torch.nn.Linear) for layer in layers.values())
    return LoraConfig(
        r=config.model.lora_rank,
        lora_alpha=config.model.lora_alpha,
        target_modules=target_names,
        fan_in_fan_out=is_transposed,
        task_type="CAUSAL_LM",
    )


def _fused_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Stand in for the forward pass of PEFT's LoRA layer."""
    base = layer.base_layer
    if layer.disable_adapters:
        return base(inputs)

    # GPT-2's Conv1D keeps its weight transposed.
    weight = base.weight if isinstance(base, torch.nn.Linear) else base.weight.T
    down = layer.lora_A["default"].weight
    up = layer.lora_B["default"].weight
    scale = layer.scaling["default"]

    outputs = _FusedLoraLinear.apply(inputs.flatten(0, -2), weight, base.bias, down, up, scale)
    return outputs if inputs.ndim == 2 else outputs.view(*inputs.shape[:-1], -1)


class _FusedLoraLinear(torch.autograd.Function):
    """Computes `rows @ weight.T + bias + scale * rows @ down.T @ up.T`, for a frozen weight.

    The adapter's term is added in place, where PEFT makes three more tensors of the output's size.
    `rows` is [token, in], `weight` [out, in], `down` [rank, in] and `up` [out, rank].
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        low_rank = (rows @ down.T).mul_(scale)  # [token, rank]
        ctx.save_for_backward(rows, weight, down, up, low_rank)
        ctx.scale = scale
        return linear(rows, weight, bias).addmm_(low_rank, up.T)  # [token, out]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, down, up, low_rank = ctx.saved_tensors
        grad_output = grad_outputs[0].contiguous()  # [token, out]
        grad_low_rank = (grad_output @ up).mul_(ctx.scale)  # [token, rank]

        grad_rows = None
        if ctx.needs_input_grad[0]:
            grad_rows = linear(grad_output, weight.T).addmm_(grad_low_rank, down)
        grad_down = grad_low_rank.T @ rows
        grad_up = (low_rank.T @ grad_output).T
        return grad_rows, None, None, grad_down, grad_up, None
