"""The arithmetic that a step needs, and the rate at which this machine can do it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlme.config import Config
from rlme.models.devices import best_device, compute_dtype
from rlme.models.loading import linear_layers
from rlme.models.logprobs import TokenPair
from rlme.models.products import linear, prepacked, suits_onednn
from rlme.models.tree import build_tree


def matrix_rate(config: Config, seconds: float = 1.0) -> float:
    """Operations a second, of the fastest matrix product on offer. Each kind is timed for so many `seconds`.

    A CPU multiplies 1,024 rows by the weights of the model's MLP. A GPU needs a larger product to be kept busy.
    """
    device = best_device()
    if device.type == "cpu":
        model = AutoConfig.from_pretrained(config.model.name)
        row_count, inputs, outputs = 1024, model.hidden_size, model.intermediate_size
    else:
        row_count = inputs = outputs = 8192
    dtype = compute_dtype(config.model)
    rows = torch.randn(row_count, inputs, device=device, dtype=dtype)
    weight = torch.randn(outputs, inputs, device=device, dtype=dtype)
    packed = prepacked(weight) if suits_onednn(weight) else weight

    plain_seconds = _seconds_each(lambda: rows @ weight.T, seconds)
    packed_seconds = _seconds_each(lambda: linear(rows, packed), seconds)
    return 2 * row_count * weight.numel() / min(plain_seconds, packed_seconds)


def _seconds_each(product: Callable[[], torch.Tensor], seconds: float) -> float:
    product()[0, 0].item()  # reading a value waits for a GPU
    began = time.perf_counter()
    count = 0
    while time.perf_counter() - began < seconds:
        for _ in range(10):
            result = product()
        result[0, 0].item()
        count += 10
    return (time.perf_counter() - began) / count


@dataclass
class Arithmetic:
    """Counts a token that several sequences share once, and the output layer only where a token is drawn."""

    config: Config

    def __post_init__(self) -> None:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.config.model.name))
        head = model.get_output_embeddings()
        shapes = [layer.weight.shape for layer in linear_layers(model).values() if layer is not head]
        self.head, self.body = head.weight.numel(), sum(shape.numel() for shape in shapes)
        self.adapters = self.config.model.lora_rank * sum(map(sum, shapes))
        self.attention = 2 * model.config.num_hidden_layers * model.config.num_attention_heads * model.config.head_dim

    def sampling(self, pairs: Sequence[TokenPair]) -> float:
        tokens, drawn, attended = _counts(pairs)
        return 2 * (tokens * self.body + drawn * self.head + attended * self.attention)

    def learning(self, pairs: Sequence[TokenPair]) -> float:
        """A frozen weight takes two products, forward and backward; adapters and attention take three."""
        tokens, drawn, attended = _counts(pairs)
        return 4 * (tokens * self.body + drawn * self.head) + 6 * (tokens * self.adapters + attended * self.attention)


def _counts(pairs: Sequence[TokenPair]) -> tuple[int, int, int]:
    tree = build_tree((prompt + reply)[:-1] for prompt, reply in pairs)
    drawing = {node for prompt, reply in pairs for node in tree.paths[(prompt + reply)[:-1]][len(prompt) - 1 :]}
    return len(tree.tokens), len(drawing), sum(tree.depths) + len(tree.tokens)
