"""Adds LoRA adapters through PEFT, and runs each layer with its adapter as one operation."""

from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor

from rlme.config import Config
from rlme.core import UserError, derive_seed, first_line
from rlme.models.loading import linear_layers
from rlme.models.products import linear, suits_onednn


def add_adapters(model: Any, config: Config) -> Any:
    head = model.get_output_embeddings()
    layers = {name: layer for name, layer in linear_layers(model).items() if layer is not head}
    lora = LoraConfig(
        r=config.model.lora_rank,
        lora_alpha=config.model.lora_alpha,
        target_modules=sorted({name.rpartition(".")[2] for name in layers}),
        fan_in_fan_out=not all(isinstance(layer, torch.nn.Linear) for layer in layers.values()),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng():
        torch.manual_seed(derive_seed("adapters", config.seed))
        try:
            peft = get_peft_model(model, lora).eval()
        except ValueError as error:
            raise UserError(
                f"PEFT cannot add adapters to {config.model.name} ({first_line(error)}). Train all its weights, with "
                "--set model.lora_rank=0."
            ) from None
    # PEFT also adapts the fused experts of some models, which no engine would serve. Frozen at zero, they do nothing.
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.requires_grad and name.partition(".lora_")[0] in layers)
    for layer in model.modules():
        if type(layer) is LoraLinear and suits_onednn(layer.weight):
            layer.forward = partial(_forward, layer)
    return peft


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    base = layer.base_layer
    if layer.disable_adapters:
        return base(inputs)
    weight = base.weight if isinstance(base, torch.nn.Linear) else base.weight.T  # GPT-2's Conv1D
    adapter = layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
    outputs = _Adapted.apply(inputs.reshape(-1, inputs.shape[-1]), weight, base.bias, *adapter)
    return outputs.view(*inputs.shape[:-1], -1)


class _Adapted(torch.autograd.Function):
    """The adapter's share is added in place, where PEFT makes three more tensors of the output's size."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        low = (rows @ down.T).mul_(scale)
        ctx.save_for_backward(rows, weight, down, up, low)
        ctx.scale = scale
        return linear(rows, weight, bias).addmm_(low, up.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, down, up, low = ctx.saved_tensors
        of_outputs = gradients[0].contiguous()
        of_low = (of_outputs @ up).mul_(ctx.scale)
        of_rows = linear(of_outputs, weight.T).addmm_(of_low, down) if ctx.needs_input_grad[0] else None
        return of_rows, None, None, of_low.T @ rows, (low.T @ of_outputs).T, None
