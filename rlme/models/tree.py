"""Lays token sequences out as a prefix tree in one row, so that whatever they share is computed once.

A group's prompt, equal completions and a judge's common opening are all shared prefixes. Nodes are in depth-first
order, so node j is visible to node i exactly when j <= i < end[j]. Attention runs block by block, each block over
its own nodes and the ancestors of its first, so its cost follows the tree's depth and not the row's length.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rlme.core import Tokens

_SMALLEST_BLOCK = {"cpu": 64, "cuda": 512}  # a GPU would rather waste arithmetic than launch more kernels
# Not cuDNN's, which plans anew for each shape, and hardly two blocks have the same.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Tree:
    tokens: list[int]
    depths: list[int]
    ends: list[int]  # one past each node's last descendant
    paths: dict[Tokens, list[int]]  # each sequence's nodes


def build_tree(sequences: Iterable[Tokens]) -> Tree:
    tree = Tree([], [], [], {})
    path: list[int] = []
    previous: Tokens = ()
    for sequence in sorted(set(sequences)):
        shared = _common_length(previous, sequence)
        first = len(tree.tokens)
        path = [*path[:shared], *range(first, first + len(sequence) - shared)]
        tree.tokens.extend(sequence[shared:])
        tree.depths.extend(range(shared, len(sequence)))
        tree.ends.extend([0] * (len(sequence) - shared))
        for node in path:
            tree.ends[node] = len(tree.tokens)
        tree.paths[sequence] = path
        previous = sequence
    return tree


def split_by_budget(sequences: Sequence[Tokens], budget: int) -> list[list[int]]:
    """The sequences' indices, in batches whose trees hold about `budget` nodes.

    A sequence that is mostly shared with the one before may stretch a batch to twice that, since a cut there
    would compute the shared part again.
    """
    batches: list[list[int]] = []
    size = 0
    previous: Tokens = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = _common_length(previous, sequence)
        added = len(sequence) - shared
        if not batches or (added and size + added > (2 * max(budget, shared) if shared >= added else budget)):
            batches.append([])
            size = shared
        batches[-1].append(index)
        size += added
        previous = sequence
    return batches


def _common_length(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class TreeAttention:
    """Attention in which each node sees its ancestors and itself, and a `stem` of earlier keys before them all."""

    def __init__(self, tree: Tree, device: torch.device, stem: int = 0) -> None:
        ends = torch.tensor([stem + len(tree.ends)] * stem + [stem + end for end in tree.ends], device=device)
        self.query_sizes: list[int] = []
        self.masks: list[Tensor] = []
        visible = []
        start = stem
        while start < len(ends):
            # A block as long as its ancestry keeps the copies of keys within twice the row.
            stop = min(len(ends), start + max(_SMALLEST_BLOCK[device.type], stem + tree.depths[start - stem]))
            queries = torch.arange(start, stop, device=device)
            keys = torch.cat([(ends[:start] > start).nonzero()[:, 0], queries])
            allowed = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
            self.masks.append(torch.where(allowed, 0.0, -torch.inf))
            self.query_sizes.append(stop - start)
            visible.append(keys)
            start = stop
        self.key_sizes = [len(keys) for keys in visible]
        self.key_nodes = torch.cat(visible)

    def __call__(self, _: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.masks[0].dtype != value.dtype:
            self.masks = [mask.to(value.dtype) for mask in self.masks]
        if query.is_cuda:  # the fused kernel that takes a mask does not take grouped heads
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        # One gather and one split: slicing for each block would make a row-sized gradient for each.
        keys, values = (part.index_select(2, self.key_nodes).split(self.key_sizes, 2) for part in (key, value))
        blocks = zip(query.split(self.query_sizes, 2), keys, values, self.masks, strict=True)
        with sdpa_kernel(_KERNELS):
            outputs = [scaled_dot_product_attention(*block, scale=scale, enable_gqa=query.is_cpu) for block in blocks]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)
