"""Runs a transformers model with rlme's own attention, so that sequences can share prefixes.

`choose_path` switches a model over, through transformers' attention interface. From then on,
each forward pass brings the attention function that its layers are to call: `logprobs.py` brings
attention over a prefix tree, and the engine brings attention over its KV cache.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rlme.core import Tokens
from rlme.models.attention import AttentionOptions
from rlme.models.devices import to_device
from rlme.models.loading import language_model
from rlme.models.tree import PrefixTree, TreeAttention, build_tree

# An attention module, and which of its calls in a forward pass this is. A layer that runs several
# times has other keys and values each time.
LayerId = tuple[torch.nn.Module, int]

# Takes (layer, query, key, value, options), with tensors of [batch, head, token, dim].
# Returns [batch, token, head, dim].
Attention = Callable[[LayerId, Tensor, Tensor, Tensor, AttentionOptions], Tensor]

IMPLEMENTATION = "rlme"  # the name under which transformers knows our attention


def _dispatch_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any
) -> tuple[Tensor, None]:
    """Hand a layer's call on to the attention function that came with this forward pass."""
    if given.get("position_bias") is not None:
        raise NotImplementedError("a bias by position cannot follow a tree")
    if key.shape != value.shape:
        raise NotImplementedError("keys and values are stored side by side")
    options = AttentionOptions(
        scale=given.get("scaling") or query.shape[-1] ** -0.5,
        window=given.get("sliding_window") or None,
        softcap=given.get("softcap"),
        sinks=given.get("s_aux"),
    )
    return given["rlme_attention"](module, query, key, value, options), None  # no attention weights


AttentionInterface.register(IMPLEMENTATION, _dispatch_attention)


def run_model(model: Any, tokens: list[int], positions: list[int], attention: Attention) -> Any:
    """Run the model without its head on one row of tokens, and return its output."""
    calls: Counter[torch.nn.Module] = Counter()

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        calls[module] += 1
        layer = (module, calls[module])
        return attention(layer, query, key, value, options)

    # Both go to the device in one copy. Each is [1, token].
    input_ids, position_ids = to_device([[tokens], [positions]], model.device)
    return language_model(model)(input_ids=input_ids, position_ids=position_ids, use_cache=False, rlme_attention=attend)


def hidden_states(model: Any, tokens: list[int], positions: list[int], attention: Attention) -> Tensor:
    """Return the last hidden state of each token, [token, hidden]."""
    return run_model(model, tokens, positions, attention).last_hidden_state[0]


class SharedPrefix:
    """Holds the keys and values of a shared prefix that several training passes go on from.

    The prefix goes through the model once, here. Each later pass attends to its keys and values,
    and leaves a gradient on them. After the last pass, `backward` takes the sum of those gradients
    back through the prefix, also once.
    """

    def __init__(self, model: Any, tokens: Tokens) -> None:
        self.length = len(tokens)
        # Both hold [key or value, 1, head, token, dim] for each layer. The passes see only the
        # detached tensors, so that their gradients stop there and add up.
        self._attached: dict[LayerId, Tensor] = {}
        self.keys_and_values: dict[LayerId, Tensor] = {}
        attention = TreeAttention(build_tree([tokens]), model.device)

        def attend(layer: LayerId, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            stacked = torch.stack([key, value])
            self._attached[layer] = stacked
            self.keys_and_values[layer] = stacked.detach().requires_grad_()
            return attention(layer, query, key, value, options)

        hidden_states(model, list(tokens), list(range(self.length)), attend)

    def backward(self) -> None:
        tensors = []
        gradients: list[Any] = []
        for layer, attached in self._attached.items():
            if attached.requires_grad:
                tensors.append(attached)
                gradients.append(self.keys_and_values[layer].grad)
        torch.autograd.backward(tensors, gradients)


def run_tree(model: Any, tree: PrefixTree, prefix: SharedPrefix | None = None) -> Any:
    """Run the model without its head on a tree's nodes, which follow `prefix` if there is one."""
    prefix_length = prefix.length if prefix else 0
    attention = TreeAttention(tree, model.device, prefix_length)

    def attend(layer: LayerId, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if prefix:
            # Join them along the tokens of [key or value, 1, head, token, dim].
            key, value = torch.cat([prefix.keys_and_values[layer], torch.stack([key, value])], 3)
        return attention(layer, query, key, value, options)

    positions = [prefix_length + depth for depth in tree.depths]
    return run_model(model, tree.tokens, positions, attend)
