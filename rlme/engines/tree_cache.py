"""The KV cache for episodes of several turns: a prefix tree that grows.

Each token that has been read is a node, and each episode is a path from the root. So an earlier turn
is never computed again, and episodes that have so far made the same calls and got the same results
share all of their work. Unlike in `GroupKVCache`, the paths need not grow in step: in one forward
pass, one episode may read a tool's result while the others write a token each.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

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
_MANY_TOKENS = 16


class _Block(NamedTuple):
    """New nodes whose attention is computed in one call."""

    queries: slice
    keys: Tensor | None  # the nodes that any of them sees; None is all
    mask: Tensor  # [query head of one key head * query, key]: 0 where a key is seen, and otherwise minus infinity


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
        self._blocks: dict[int | None, list[_Block]] = {}  # of the new nodes, by the layer's window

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
        if options.window not in self._blocks:
            self._blocks[options.window] = self._split_into_blocks(options.window, keys_and_values, query)

        outputs = []
        for block in self._blocks[options.window]:
            seen = cache[:, :, :size] if block.keys is None else cache.index_select(2, block.keys)
            key, value = seen[:, None]
            outputs.append(_attention(query[:, :, block.queries], key, value, block.mask, options))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)

    def end_pass(self, states: Tensor) -> None:
        self.states = _with_room(self.states if self.computed else states[:0], 0, len(self.tokens))
        self.states[self.computed : len(self.tokens)] = states
        self.computed = len(self.tokens)
        self._adders = []
        self._blocks = {}

    def _split_into_blocks(self, window: int | None, keys_and_values: Tensor, query: Tensor) -> list[_Block]:
        """An episode that reads many tokens gets a copy of its own keys. For a few, masking the others is cheaper."""
        size = len(self.tokens)
        on_path = {episode: _with_room(self._on_path[episode], 0, size)[:size] for episode in self._adders}
        is_visible = torch.stack([on_path[episode] for episode in self._adders]).tril(self.computed)  # [new, node]
        if window:
            depths = torch.tensor(self.depths)
            is_visible &= depths > depths[self.computed :, None] - window

        counts = Counter(self._adders)
        queries_per_key = query.shape[1] // keys_and_values.shape[1]
        blocks = []
        start = 0
        for reader, run in groupby(self._adders, lambda episode: episode if counts[episode] >= _MANY_TOKENS else None):
            queries = slice(start, start + len(list(run)))
            start = queries.stop
            visible = is_visible[queries]
            keys = None
            if reader is not None:
                keys = visible.any(0).nonzero()[:, 0]
                visible = visible[:, keys]
                keys = to_device(keys, query.device)
            mask = torch.where(to_device(visible, query.device), 0.0, -torch.inf).to(query.dtype)
            blocks.append(_Block(queries, keys, mask.repeat(queries_per_key, 1)))
        return blocks


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    if not options.has_fused_kernel:
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], 1) for heads in (key, value))
        return unfused_attention(query, key, value, mask[: query.shape[2]], options)
    # The query heads that share a key head go as rows of that one, so that its keys are read once.
    rows = query.reshape(1, key.shape[1], -1, query.shape[-1])
    return scaled_dot_product_attention(rows, key, value, mask, scale=options.scale).reshape(query.shape)


def compute_new_nodes(model: Any, trees: Sequence[TreeCache]) -> None:
    """Run the model once, on the new nodes of all these trees."""
    trees = [tree for tree in trees if tree.computed < len(tree.tokens)]
    if not trees:
        return
    tokens: list[int] = []
    positions: list[int] = []
    counts = []
    for tree in trees:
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
