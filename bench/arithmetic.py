"""The arithmetic that a step needs, and the rate at which this machine can do it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlme.config import Config
from rlme.models.devices import best_device, compute_dtype
from rlme.models.loading import linear_layers
from rlme.models.logprobs import TokenPair
from rlme.models.products import linear, prepacked, suits_onednn
from rlme.models.tree import build_tree


def matrix_rate(config: Config) -> float:
    """Operations a second, of the fastest product on offer, at 1,024 rows by the weights of the model's MLP."""
    model = AutoConfig.from_pretrained(config.model.name)
    place: dict[str, Any] = {"device": best_device(), "dtype": compute_dtype(config.model)}
    rows = torch.randn(1024, model.hidden_size, **place)
    weight = torch.randn(model.intermediate_size, model.hidden_size, **place)
    packed = prepacked(weight) if suits_onednn(weight) else weight
    fastest = min(map(_seconds_each, (lambda: rows @ weight.T, lambda: linear(rows, packed))))
    return 2 * len(rows) * weight.numel() / fastest


def _seconds_each(product: Callable[[], torch.Tensor]) -> float:
    product()
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < 1:
        [product() for _ in range(10)][-1][0, 0].item()  # reading a value waits for a GPU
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
