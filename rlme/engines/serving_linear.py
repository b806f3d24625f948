"""The linear layers of the transformers engine, which take new weights after each update."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlme.models.loading import linear_layers
from rlme.models.products import float32_linear, linear, prepacked, suits_onednn
from rlme.models.quantized import QuantizedLinear


class Adapter(NamedTuple):
    """Holds a layer's LoRA adapter, which adds `inputs @ down @ up` to its output."""

    down: Tensor  # [in, rank]
    up: Tensor  # [rank, out], with LoRA's scale in it


class ServingLinear(torch.nn.Module):
    """Stands in for a linear layer, for inference only. Its weight and adapter can be swapped.

    The adapter never changes the weight. So a weight sync copies little, and turning `use_adapter`
    off gives the initial model back.

    A CPU decodes fastest from a prepacked weight. A weight of the engine's own is prepacked once.
    One that `is_borrowed` from the learner must stay as it is, so the layer samples from a prepacked
    copy with the adapter folded in, which it drops while the learner needs the memory.
    """

    def __init__(self, layer: Any, *, prepack: bool, is_borrowed: bool, is_head: bool) -> None:
        super().__init__()
        self.is_transposed = not isinstance(layer, torch.nn.Linear)  # GPT-2's Conv1D
        # A copy of the head, for each step, would cost about the time that it saves.
        self.prepack = prepack and suits_onednn(layer.weight) and not (is_borrowed and is_head)
        self.is_borrowed = is_borrowed
        self.bias = layer.bias
        # Logits are never rounded; see models/head.py.
        self.product = float32_linear if is_head and layer.weight.dtype != torch.float32 else linear
        self.adapter: Adapter | None = None
        self.use_adapter = True
        self.folded: Tensor | None = None
        self.dtype = layer.weight.dtype
        # A quantized weight stays packed, since holding it whole is what that setting avoids.
        self.quantized = layer if isinstance(layer, QuantizedLinear) else None
        if self.quantized:
            self.prepack = False
        else:
            self.set_weight(layer.weight.detach())
        self.out_features = self.weight.shape[0]

    @property
    def weight(self) -> Tensor:
        """[out, in]"""
        return self.quantized.weight if self.quantized else self._weight

    def set_weight(self, weight: Tensor) -> None:
        """Take a weight that is laid out as the original layer's was."""
        if self.is_transposed:
            weight = weight.T
        self._weight = prepacked(weight) if self.prepack and not self.is_borrowed else weight

    def set_adapter(self, adapter: Adapter | None) -> None:
        self.adapter = adapter
        self.folded = None

    def fold(self) -> None:
        """Make the copy that a borrowed weight samples from, unless it is there already."""
        if self.folded is not None or not (self.is_borrowed and self.prepack):
            return
        weight = self.weight
        if self.adapter:
            weight = torch.addmm(weight, self.adapter.up.T, self.adapter.down.T)
        self.folded = prepacked(weight)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.use_adapter and self.folded is not None:
            return self.product(inputs, self.folded, self.bias)
        rows = inputs.reshape(-1, inputs.shape[-1])  # [token, in]
        outputs = self.product(rows, self.weight, self.bias)  # [token, out]
        if self.adapter and self.use_adapter:
            outputs.addmm_(rows @ self.adapter.down, self.adapter.up)
        return outputs.view(*inputs.shape[:-1], -1)


def serve_linear_layers(model: Any, prepack: bool, is_borrowed: bool) -> dict[str, ServingLinear]:
    """Replace each of the model's linear layers by a `ServingLinear`, and return them by name."""
    layers = {}
    # Hold only the names, so that each original layer is freed as soon as it is replaced.
    head = model.get_output_embeddings()
    for name in list(linear_layers(model)):
        layer = model.get_submodule(name)
        layers[name] = ServingLinear(layer, prepack=prepack, is_borrowed=is_borrowed, is_head=layer is head)
        model.set_submodule(name, layers[name])
    return layers
