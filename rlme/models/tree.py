"""Lays token sequences out as a prefix tree, so that whatever they share is computed once.

A group's prompt, equal completions and a judge's common opening are all shared prefixes. The
learner's passes, a judge's scoring and the engine's prefill each build a tree here, and give the
model its nodes as one row of tokens. For the sequences (5, 6, 7, 8) and (5, 6, 9):

    node     0  1  2  3  4            5 - 6 - 7 - 8
    token    5  6  7  8  9                 `- 9
    depth    0  1  2  3  2
    end      5  5  4  4  5

Nodes are in depth-first order, so node j is visible to node i exactly when j <= i < end[j].
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rlme.core import Tokens
from rlme.models.attention import AttentionOptions, unfused_attention
from rlme.models.devices import to_device

# In nodes. A GPU would rather waste arithmetic than launch more kernels.
_SMALLEST_CPU_BLOCK = 64
_SMALLEST_GPU_BLOCK = 512
# cuDNN's kernel is left out: it plans anew for each shape, and hardly two blocks have the same.
MASKED_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class PrefixTree:
    """Holds a prefix tree as flat lists, with an entry for each node in depth-first order."""

    tokens: list[int]
    depths: list[int]  # the node's position in the sequences that pass through it
    ends: list[int]  # one past the node's last descendant
    paths: dict[Tokens, list[int]]  # the nodes of each sequence


def build_tree(sequences: Iterable[Tokens]) -> PrefixTree:
    tree = PrefixTree(tokens=[], depths=[], ends=[], paths={})
    previous: Tokens = ()
    path: list[int] = []
    # Sorted order is depth-first order: each sequence branches off the one before it.
    for sequence in sorted(set(sequences)):
        shared = _shared_prefix_length(previous, sequence)
        added = len(sequence) - shared
        first_new_node = len(tree.tokens)
        new_nodes = range(first_new_node, first_new_node + added)
        path = [*path[:shared], *new_nodes]

        tree.tokens.extend(sequence[shared:])
        tree.depths.extend(range(shared, len(sequence)))
        tree.ends.extend([0] * added)
        for node in path:
            tree.ends[node] = len(tree.tokens)
        tree.paths[sequence] = path
        previous = sequence
    return tree


def split_by_budget(sequences: Sequence[Tokens], budget: int) -> list[list[int]]:
    """Split the sequences' indices into batches whose trees hold about `budget` nodes each."""
    batches: list[list[int]] = []
    nodes_in_batch = 0
    previous: Tokens = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = _shared_prefix_length(previous, sequence)
        added = len(sequence) - shared

        # A sequence that is mostly shared with the one before may stretch the batch to twice its
        # size, since a cut here would compute the shared part again.
        is_mostly_shared = shared >= added
        limit = 2 * max(budget, shared) if is_mostly_shared else budget
        overflows = added > 0 and nodes_in_batch + added > limit
        if not batches or overflows:
            batches.append([])
            nodes_in_batch = shared

        batches[-1].append(index)
        nodes_in_batch += added
        previous = sequence
    return batches


def _shared_prefix_length(first: Tokens, second: Tokens) -> int:
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))


class TreeAttention:
    """Computes attention in which each node of a tree sees its ancestors and itself.

    It runs block by block. A block of consecutive nodes attends to itself and to the ancestors of
    its first node, so the cost follows the tree's depth and not the length of the row.

    With a `prefix_length`, the keys and values begin with that many tokens of a shared prefix,
    which every node sees. Those tokens have no queries.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, prefix_length: int = 0) -> None:
        # Nodes are numbered as the keys are: the prefix comes first, as ancestors of all the rest.
        key_count = prefix_length + len(tree.ends)
        ends = torch.tensor([key_count] * prefix_length + [prefix_length + end for end in tree.ends])
        depths = [*range(prefix_length), *(prefix_length + depth for depth in tree.depths)]
        smallest_block = _SMALLEST_CPU_BLOCK if device.type == "cpu" else _SMALLEST_GPU_BLOCK

        # The blocks are found on the CPU, since on a GPU each would wait for the one before.
        self.query_counts: list[int] = []  # of each block
        keys_by_block = []
        start = prefix_length
        while start < key_count:
            # A block as long as its ancestry keeps the copies of keys within twice the row.
            stop = min(key_count, start + max(smallest_block, depths[start]))
            ancestors = (ends[:start] > start).nonzero()[:, 0]
            keys_by_block.append(torch.cat([ancestors, torch.arange(start, stop)]))
            self.query_counts.append(stop - start)
            start = stop

        self.key_counts = [len(keys) for keys in keys_by_block]
        self.key_nodes = to_device(torch.cat(keys_by_block), device)
        self.ends = to_device(ends, device)
        self.depths = to_device(depths, device)
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Each block's mask, [query, key]: 0 where the query sees the key, and otherwise minus infinity."""
        if (window, dtype) not in self._masks:
            masks = []
            for keys, query_count in zip(self.key_nodes.split(self.key_counts), self.query_counts, strict=True):
                queries = keys[-query_count:, None]
                is_visible = (keys <= queries) & (queries < self.ends[keys])
                if window:
                    is_visible &= self.depths[keys] > self.depths[queries] - window
                masks.append(torch.where(is_visible, 0.0, -torch.inf).to(dtype))
            self._masks[window, dtype] = masks
        return self._masks[window, dtype]

    def __call__(self, _layer: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Take queries, keys and values as [1, head, node, dim]. Return [1, node, head, dim]."""
        # Of the kernels that take a mask, only the CPU's fused one takes grouped-query heads.
        groups_heads = query.is_cpu and options.has_fused_kernel
        if not groups_heads:
            key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
            value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        if options.has_fused_kernel:
            attend = partial(scaled_dot_product_attention, scale=options.scale, enable_gqa=groups_heads)
        else:
            attend = partial(unfused_attention, options=options)

        # One gather and one split: slicing for each block would make a row-sized gradient for each.
        key_blocks = key.index_select(2, self.key_nodes).split(self.key_counts, 2)
        value_blocks = value.index_select(2, self.key_nodes).split(self.key_counts, 2)
        query_blocks = query.split(self.query_counts, 2)
        masks = self.masks(options.window, value.dtype)

        with sdpa_kernel(MASKED_KERNELS):
            outputs = [attend(*block) for block in zip(query_blocks, key_blocks, value_blocks, masks, strict=True)]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)
