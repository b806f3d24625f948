"""Runs a transformers model with attention of our own, through its attention interface."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rlme.core import Tokens
from rlme.models.tree import Tree, TreeAttention, build_tree

# (slot, query, key, value, scale) to output. In: [batch, head, token, dim]. Out: [batch, token, head, dim].
Attention = Callable[[Any, Tensor, Tensor, Tensor, float | None], Tensor]
_NAME = "rlme"


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("sliding_window", "softcap", "s_aux", "position_bias")):
        raise NotImplementedError("only plain causal attention can share a prefix")
    if key.shape != value.shape:
        raise NotImplementedError("keys and values are stored side by side")
    return options["rlme_attention"](module, query, key, value, options.get("scaling")), None


AttentionInterface.register(_NAME, _attend)


def run_model(model: Any, tokens: list[int], positions: list[int], attention: Attention) -> Any:
    """The output of the model without its head. A layer that runs several times has a slot for each."""
    calls: Counter[Any] = Counter()

    def in_its_slot(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        calls[module] += 1
        return attention((module, calls[module]), query, key, value, scale)

    ids, places = torch.tensor([[tokens], [positions]], device=model.device)
    return model.base_model(input_ids=ids, position_ids=places, use_cache=False, rlme_attention=in_its_slot)


def hidden_states(model: Any, tokens: list[int], positions: list[int], attention: Attention) -> Tensor:
    """The last hidden state of each token, [token, width]."""
    return run_model(model, tokens, positions, attention).last_hidden_state[0]


class Stem:
    """A prompt that several forward passes go on from. It is computed once, and `backward` ends its gradient once."""

    def __init__(self, model: Any, tokens: Tokens) -> None:
        self.length = len(tokens)
        self.computed: list[Tensor] = []
        self.keys_and_values: dict[Any, Tensor] = {}  # cut from the graph, so that the passes' gradients add up here
        attention = TreeAttention(build_tree([tokens]), model.device)

        def attend(slot: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            self.computed.append(torch.stack([key, value]))
            self.keys_and_values[slot] = self.computed[-1].detach().requires_grad_()
            return attention(slot, query, key, value, scale)

        hidden_states(model, list(tokens), list(range(self.length)), attend)

    def backward(self) -> None:
        pairs = zip(self.computed, self.keys_and_values.values(), strict=True)
        gradients: dict[Tensor, Any] = {whole: cut.grad for whole, cut in pairs if whole.requires_grad}
        torch.autograd.backward(list(gradients), list(gradients.values()))


def run_tree(model: Any, tree: Tree, stem: Stem | None = None) -> Any:
    start = stem.length if stem else 0
    attention = TreeAttention(tree, model.device, start)

    def attend(slot: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if stem:
            key, value = torch.cat([stem.keys_and_values[slot], torch.stack([key, value])], 3)
        return attention(slot, query, key, value, scale)

    return run_model(model, tree.tokens, [start + depth for depth in tree.depths], attend)


def enable_sharing(model: Any) -> bool:
    """Switch the model to our attention if it then still gives its own logits, and say whether it did.

    Trying it, rather than listing architectures, also catches recurrent layers and logits that are scaled or capped.
    """
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or ["full_attention"])
    windowed = getattr(config, "sliding_window", None) and not hasattr(config, "layer_types")
    # These change every token's positions with the longest sequence in the batch.
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if config.is_encoder_decoder or layer_types != {"full_attention"} or windowed or rope in ("dynamic", "longrope"):
        return False
    original = config._attn_implementation
    probe = (3, 4, 8, 9, 5)
    tree = build_tree([(3, 4, 5, 6, 7), probe])
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([probe], device=model.device), use_cache=False).logits[0].float()
        try:
            model.set_attn_implementation(_NAME)
            found = model.get_output_embeddings()(run_tree(model, tree).last_hidden_state[0, tree.paths[probe]]).float()
            tolerance = 1e-4 if model.dtype == torch.float32 else 5e-2
            if config._attn_implementation == _NAME and (found - expected).norm() <= tolerance * expected.norm():
                return True
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            pass
    model.set_attn_implementation(original)
    return False
