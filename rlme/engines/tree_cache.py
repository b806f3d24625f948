"""The KV cache for episodes of several turns: a prefix tree that grows.

Each token that has been read is a node, and each episode is a path from the root. So an earlier turn
is never computed again, and episodes that have so far made the same calls and got the same results
share all of their work. Unlike in `GroupKVCache`, the paths need not grow in step: in one forward
pass, one episode may read a tool's result while the others write a token each.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rlme.models.attention import AttentionOptions, unfused_attention
from rlme.models.devices import to_device
from rlme.models.sharing import LayerId, hidden_states
from rlme.models.tree import MASKED_KERNELS

_ROOT = -1
_SPARE_SHARE = 0.5  # of room, when a tensor has to grow


class TreeCache:
    """`extend` adds nodes, and `compute_new_nodes` then runs the model on them."""

    def __init__(self) -> None:
        self.tokens: list[int] = []  # of each node; a node comes after its ancestors
        self.depths: list[int] = []
        self.computed = 0  # the nodes before this one have their keys, values and states
        self.states = torch.empty(0, 0)  # [node, hidden]
        self.paths: defaultdict[int, list[int]] = defaultdict(list)  # each episode's nodes
        self._children: dict[tuple[int, int], int] = {}  # by parent and token
        self._layers: dict[LayerId, Tensor] = {}  # [key or value, head, node, dim]
        self._on_path: dict[int, Tensor] = {}  # for each episode: [node], True on its path
        self._adders: list[int] = []  # the episode that added each new node

    def copy(self) -> "TreeCache":
        """A tree with the same nodes and no episodes. It gets tensors of its own when it first grows."""
        tree = TreeCache()
        tree.tokens = list(self.tokens)
        tree.depths = list(self.depths)
        tree.computed = self.computed
        tree.states = self.states[: self.computed]
        tree._children = dict(self._children)
        tree._layers = {layer: cache[:, :, : self.computed] for layer, cache in self._layers.items()}
        return tree

    def extend(self, episode: int, tokens: Sequence[int], most_new_nodes: int) -> int:
        """Lengthen an episode's path towards the end of all its `tokens`. Returns how many nodes that added."""
        path = self.paths[episode]
        old_length = len(path)
        old_size = len(self.tokens)
        for token in tokens[old_length:]:
            edge = (path[-1] if path else _ROOT, token)
            if edge not in self._children:
                if len(self.tokens) - old_size == most_new_nodes:
                    break
                self._children[edge] = len(self.tokens)
                self.tokens.append(token)
                self.depths.append(len(path))
                self._adders.append(episode)
            path.append(self._children[edge])

        on_path = self._on_path.get(episode, torch.empty(0, dtype=torch.bool))
        self._on_path[episode] = _with_room(on_path, 0, len(self.tokens))
        self._on_path[episode][path[old_length:]] = True
        return len(self.tokens) - old_size

    def attend(self, layer: LayerId, keys_and_values: Tensor, query: Tensor, options: AttentionOptions) -> Tensor:
        """Store the new nodes' keys and values, and attend. `query` and the result are [1, query head, node, dim]."""
        size = len(self.tokens)
        cache = self._layers[layer] = _with_room(self._layers.get(layer, keys_and_values[:, :, :0]), 2, size)
        cache[:, :, self.computed : size] = keys_and_values
        key, value = cache[:, None, :, :size]
        queries_per_key = query.shape[1] // key.shape[1]

        if not options.has_fused_kernel:
            key, value = (heads.repeat_interleave(queries_per_key, 1) for heads in (key, value))
            return unfused_attention(query, key, value, self._mask(options.window, 1, query), options)
        # The query heads that share a key head go as rows of that one, so that its keys are read once.
        rows = query.reshape(1, key.shape[1], -1, query.shape[-1])
        mask = self._mask(options.window, queries_per_key, query)
        return scaled_dot_product_attention(rows, key, value, mask, scale=options.scale).reshape(query.shape)

    def begin_pass(self) -> None:
        self._masks: dict[tuple[int | None, int], Tensor] = {}  # most layers have the same

    def end_pass(self, states: Tensor) -> None:
        self.states = _with_room(self.states if self.computed else states[:0], 0, len(self.tokens))
        self.states[self.computed : len(self.tokens)] = states
        self.computed = len(self.tokens)
        self._adders = []
        self._masks = {}

    def _mask(self, window: int | None, repeats: int, like: Tensor) -> Tensor:
        """[repeat * new node, node]: 0 for a new node's ancestors and itself, and otherwise minus infinity."""
        if (window, repeats) not in self._masks:
            size = len(self.tokens)
            on_path = torch.stack([_with_room(self._on_path[episode], 0, size)[:size] for episode in self._adders])
            is_visible = on_path.tril(self.computed)
            if window:
                depths = torch.tensor(self.depths)
                is_visible &= depths > depths[self.computed :, None] - window
            mask = torch.where(to_device(is_visible, like.device), 0.0, -torch.inf).to(like.dtype)
            self._masks[window, repeats] = mask.repeat(repeats, 1)
        return self._masks[window, repeats]


def compute_new_nodes(model: Any, trees: Sequence[TreeCache]) -> None:
    """Run the model once, on the new nodes of all these trees."""
    trees = [tree for tree in trees if tree.computed < len(tree.tokens)]
    if not trees:
        return
    tokens: list[int] = []
    positions: list[int] = []
    counts = []
    for tree in trees:
        tree.begin_pass()
        tokens += tree.tokens[tree.computed :]
        positions += tree.depths[tree.computed :]
        counts.append(len(tree.tokens) - tree.computed)

    def attend(layer: LayerId, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        by_tree = zip(trees, torch.cat([key, value]).split(counts, 2), query.split(counts, 2), strict=True)
        outputs = [tree.attend(layer, keys_and_values, queries, options) for tree, keys_and_values, queries in by_tree]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    with sdpa_kernel(MASKED_KERNELS):
        states = hidden_states(model, tokens, positions, attend)
    for tree, tree_states in zip(trees, states.split(counts), strict=True):
        tree.end_pass(tree_states)


def _with_room(tensor: Tensor, dimension: int, size: int) -> Tensor:
    """The tensor itself if it has that size, and otherwise a larger copy, filled up with zeros."""
    if tensor.shape[dimension] >= size:
        return tensor
    spare_shape = list(tensor.shape)
    spare_shape[dimension] = int(size * (1 + _SPARE_SHARE)) - tensor.shape[dimension]
    return torch.cat([tensor, tensor.new_zeros(spare_shape)], dimension)
