"""A linear layer for inference only, whose weight and adapter can be swapped."""

from typing import Any

import torch
from torch import Tensor

from rlme.models.loading import linear_layers
from rlme.models.products import linear, prepacked, suits_onednn


class ServingLinear(torch.nn.Module):
    """The adapter stays apart from the weight, so a sync copies little and the initial model is still there."""

    def __init__(self, layer: Any, prepack: bool) -> None:
        super().__init__()
        self.transposed = not isinstance(layer, torch.nn.Linear)  # GPT-2's Conv1D
        self.prepack = prepack and suits_onednn(layer.weight)
        self.bias = layer.bias
        self.adapter: tuple[Tensor, Tensor] | None = None
        self.use_adapter = True
        self.set_weight(layer.weight.detach())
        self.out_features = self.weight.shape[0]

    def set_weight(self, weight: Tensor) -> None:
        weight = weight.T if self.transposed else weight
        self.weight = prepacked(weight) if self.prepack else weight

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = linear(rows, self.weight, self.bias)
        if self.adapter and self.use_adapter:
            outputs.addmm_(rows @ self.adapter[0], self.adapter[1])
        return outputs.view(*inputs.shape[:-1], -1)


def serve_linear_layers(model: Any, prepack: bool) -> dict[str, ServingLinear]:
    layers = {}
    for name in list(linear_layers(model)):
        layers[name] = ServingLinear(model.get_submodule(name), prepack)
        model.set_submodule(name, layers[name])
    return layers
