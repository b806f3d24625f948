"""The KV cache of a batch of groups: each prompt is stored once, and nothing is copied as replies grow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlme.core import Tokens
from rlme.models.sharing import hidden_states
from rlme.models.tree import TreeAttention, build_tree, split_by_budget

_PREFILL_TOKENS = 1024


@dataclass
class _Layer:
    prompts: Tensor  # [key or value, group, head, token, dim]
    replies: Tensor  # [key or value, group, head, slot, token, dim]


class GroupCache:
    """Holds a grid of sequences: a row for each prompt, and in it a slot for each of its replies."""

    def __init__(self, model: Any, prompts: Sequence[Tokens], slots: int, max_tokens: int) -> None:
        self.model, self.slots, self.max_tokens = model, slots, max_tokens
        self.lengths = [len(prompt) for prompt in prompts]
        places = torch.arange(max(self.lengths), device=model.device)
        self.padding = places >= torch.tensor(self.lengths, device=model.device)[:, None]
        self.layers: dict[Any, _Layer] = {}
        self.written = 0
        states: dict[int, Tensor] = {}
        for groups in split_by_budget(prompts, _PREFILL_TOKENS):
            states |= dict(zip(groups, self._prefill(groups, [prompts[group] for group in groups]), strict=True))
        self.prompt_states = torch.stack([states[group] for group in range(len(prompts))])

    def _prefill(self, groups: list[int], prompts: list[Tokens]) -> Tensor:
        tree = build_tree(prompts)
        attention = TreeAttention(tree, self.model.device)
        width = self.padding.shape[1]
        paths = [tree.paths[prompt] for prompt in prompts]
        nodes = torch.tensor([path + [0] * (width - len(path)) for path in paths], device=self.model.device)

        def attend(name: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            if name not in self.layers:
                shape, dim = (2, len(self.lengths), key.shape[1]), key.shape[3]
                self.layers[name] = _Layer(
                    key.new_empty(*shape, width, dim), key.new_empty(*shape, self.slots, self.max_tokens, dim)
                )
            self.layers[name].prompts[:, groups] = torch.cat([key, value])[:, :, nodes].transpose(1, 2)
            return attention(name, query, key, value, scale)

        return hidden_states(self.model, tree.tokens, tree.depths, attend)[[path[-1] for path in paths]]

    def extend(self, tokens: list[int], members: list[list[tuple[int, int]]]) -> Tensor:
        """Append `tokens[i]` to the sequences at `members[i]`, which are equal so far; return each one's state."""
        groups, slots, at = len(self.lengths), self.slots, self.written
        row_of_cell = [[0] * slots for _ in range(groups)]  # finished cells compute row 0, and nothing reads them
        for row, cells in enumerate(members):
            for group, slot in cells:
                row_of_cell[group][slot] = row
        rows = torch.tensor(row_of_cell, device=self.model.device).flatten()
        first_group, first_slot = torch.tensor([cells[0] for cells in members], device=self.model.device).T
        padding = self.padding[:, None, None]

        def attend(name: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            layer, heads, dim = self.layers[name], key.shape[1], key.shape[3]
            new = torch.cat([key, value]).index_select(2, rows).view(2, heads, groups, slots, dim)
            layer.replies[..., at, :] = new.transpose(1, 2)
            replies = layer.replies[..., : at + 1, :]
            queries = (query[0] * (scale or dim**-0.5)).index_select(1, rows).view(heads, -1, groups, slots, dim)
            queries = queries.permute(2, 0, 3, 1, 4).contiguous()  # [group, head, slot, query head, dim]
            on_prompt = (queries.flatten(2, 3) @ layer.prompts[0].mT).masked_fill_(padding, -torch.inf)
            scores = torch.cat([on_prompt, (queries @ replies[0].mT).flatten(2, 3)], -1)
            weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
            output = weights[..., -at - 1 :].unflatten(2, (slots, -1)) @ replies[1]
            output += (weights[..., : -at - 1] @ layer.prompts[1]).view_as(output)
            return output[first_group, :, first_slot].reshape(1, len(tokens), -1, dim)

        self.written += 1
        return hidden_states(self.model, tokens, [self.lengths[cells[0][0]] + at for cells in members], attend)

    def shrink(self, cells: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Where these cells fit in half the grid, drop the others. Returns each one's place afterwards."""
        kept: dict[int, list[int]] = {}
        for group, slot in cells:
            kept.setdefault(group, []).append(slot)
        slots = max(map(len, kept.values()))
        if 2 * len(kept) * slots > len(self.lengths) * self.slots:
            return cells
        groups = torch.tensor(list(kept), device=self.model.device)
        chosen = torch.tensor([(row * slots)[:slots] for row in kept.values()], device=self.model.device)
        for layer in self.layers.values():
            filled = layer.replies[..., : self.written, :].transpose(2, 3)[:, groups[:, None], chosen].transpose(2, 3)
            layer.prompts = layer.prompts[:, groups]
            layer.replies = filled.new_empty(*filled.shape[:4], self.max_tokens, filled.shape[5])
            layer.replies[..., : self.written, :] = filled
        self.lengths, self.padding, self.slots = [self.lengths[group] for group in kept], self.padding[groups], slots
        rows = {group: row for row, group in enumerate(kept)}
        return [(rows[group], kept[group].index(slot)) for group, slot in cells]
