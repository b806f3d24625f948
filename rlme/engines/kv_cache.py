"""The KV cache that `decode_shared` keeps for a batch of groups.

Each prompt is stored once for all its replies. Room for the longest reply is set aside at the
start, so nothing is copied as the replies grow.

In the shapes below, `head` is a key-value head. Under grouped-query attention each serves several
query heads, which `query` counts.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlme.core import Tokens
from rlme.models.attention import AttentionOptions, soft_cap, softmax_with_sinks
from rlme.models.devices import to_device
from rlme.models.products import float32_matmul
from rlme.models.sharing import LayerId, hidden_states
from rlme.models.tree import TreeAttention, build_tree, split_by_budget

_KEYS = 0
_VALUES = 1

Cell = tuple[int, int]  # where a reply is in the cache: its group, and its slot in that group


@dataclass
class _LayerCache:
    prompts: Tensor  # [key or value, group, head, token, dim]
    replies: Tensor  # [key or value, group, head, slot, token, dim]


class GroupKVCache:
    """Runs the model a token at a time, and keeps the keys and values of all that it has read.

    The cache is a grid, with a group for each prompt and in it a slot for each reply. Making it
    runs the prefill, in passes of `prefill_tokens`. Then `prompt_states`, [group, hidden], predicts
    each first token.
    """

    def __init__(self, model: Any, prompts: Sequence[Tokens], slots: int, max_tokens: int, prefill_tokens: int) -> None:
        self.model = model
        self.slots = slots  # in each group
        self.max_tokens = max_tokens
        self.layers: dict[LayerId, _LayerCache] = {}
        self.reply_length = 0  # the same for all replies, which grow in step

        self.prompt_lengths = [len(prompt) for prompt in prompts]
        # How far each prompt token lies before its reply's first; 0 or less is padding.
        distances = torch.tensor(self.prompt_lengths)[:, None] - torch.arange(max(self.prompt_lengths))
        self.distances = to_device(distances, model.device)  # [group, prompt token]

        states: dict[int, Tensor] = {}
        for groups in split_by_budget(prompts, prefill_tokens):
            batch_states = self._prefill(groups, [prompts[group] for group in groups])
            states.update(zip(groups, batch_states, strict=True))
        self.prompt_states = torch.stack([states[group] for group in range(len(prompts))])

    def _prefill(self, groups: list[int], prompts: list[Tokens]) -> Tensor:
        """Run these groups' prompts as one prefix tree, and store their keys and values.

        Returns the hidden state of each prompt's last token, [group, hidden].
        """
        device = self.model.device
        tree = build_tree(prompts)
        attention = TreeAttention(tree, device)

        longest_prompt = self.distances.shape[1]
        padded_paths = []
        last_nodes = []
        for prompt in prompts:
            path = tree.paths[prompt]
            padded_paths.append(path + [0] * (longest_prompt - len(path)))
            last_nodes.append(path[-1])
        nodes = to_device(padded_paths, device)  # [group, prompt token]
        group_indices = to_device(groups, device)

        def attend(layer: LayerId, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            if layer not in self.layers:
                self.layers[layer] = self._allocate(key)
            # [key or value, head, node, dim] to [key or value, group, head, token, dim]
            self.layers[layer].prompts[:, group_indices] = torch.cat([key, value])[:, :, nodes].transpose(1, 2)
            return attention(layer, query, key, value, options)

        return hidden_states(self.model, tree.tokens, tree.depths, attend)[to_device(last_nodes, device)]

    def _allocate(self, key: Tensor) -> _LayerCache:
        """Make an empty cache for the layer that computed this key."""
        groups, longest_prompt = self.distances.shape
        _, heads, _, dim = key.shape
        return _LayerCache(
            prompts=key.new_empty(2, groups, heads, longest_prompt, dim),
            replies=key.new_empty(2, groups, heads, self.slots, self.max_tokens, dim),
        )

    def extend(self, tokens: list[int], branches: list[list[Cell]]) -> Tensor:
        """Take one decoding step, and return each branch's new hidden state, [branch, hidden].

        `branches[i]` lists the cells of replies that are equal so far, and all go on with
        `tokens[i]`. The model runs on a row for each branch. Only attention spreads those rows
        over the grid.
        """
        groups = len(self.prompt_lengths)
        slots = self.slots
        step = self.reply_length
        device = self.model.device

        # The cells of finished replies compute row 0, and nothing reads them.
        row_of_cell = [[0] * slots for _ in range(groups)]
        for row, cells in enumerate(branches):
            for group, slot in cells:
                row_of_cell[group][slot] = row
        rows = to_device(row_of_cell, device).flatten()  # [group * slot]

        # A branch's cells all compute the same, so its output is read from the first.
        first_cells = [cells[0] for cells in branches]
        first_groups, first_slots = to_device(first_cells, device).T

        @functools.cache
        def is_hidden(window: int | None) -> Tensor:
            """Which prompt tokens the new tokens do not see, [group, 1, 1, prompt token]."""
            distances = self.distances[:, None, None]
            is_padding = distances <= 0
            return is_padding | (distances + step >= window) if window else is_padding

        def attend(layer: LayerId, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            cache = self.layers[layer]
            _, heads, _, dim = key.shape

            new_entries = torch.cat([key, value]).index_select(2, rows)
            new_entries = new_entries.view(2, heads, groups, slots, dim)
            cache.replies[..., step, :] = new_entries.transpose(1, 2)
            first_visible = max(0, step + 1 - options.window) if options.window else 0
            replies = cache.replies[..., first_visible : step + 1, :]

            queries = query[0].index_select(1, rows).view(heads, -1, groups, slots, dim)
            queries = queries.permute(2, 0, 3, 1, 4).contiguous()  # [group, head, slot, query, dim]

            output = _attend_to_prompts_and_replies(queries, cache.prompts, replies, is_hidden(options.window), options)
            return output[first_groups, :, first_slots].reshape(1, len(tokens), -1, dim)

        self.reply_length += 1
        positions = [self.prompt_lengths[group] + step for group, _ in first_cells]
        return hidden_states(self.model, tokens, positions, attend)

    def shrink(self, cells: list[Cell]) -> list[Cell]:
        """Drop all cells but these, once they fit in half the grid. Return where each now is."""
        kept_slots: dict[int, list[int]] = {}  # by group
        for group, slot in cells:
            kept_slots.setdefault(group, []).append(slot)
        new_slots = max(map(len, kept_slots.values()))

        old_size = len(self.prompt_lengths) * self.slots
        new_size = len(kept_slots) * new_slots
        if 2 * new_size > old_size:
            return cells

        self._keep_only(kept_slots, new_slots)
        new_group = {group: index for index, group in enumerate(kept_slots)}
        return [(new_group[group], kept_slots[group].index(slot)) for group, slot in cells]

    def _keep_only(self, kept_slots: dict[int, list[int]], new_slots: int) -> None:
        """Copy these slots of these groups into a smaller grid, with `new_slots` in each group."""
        # A group that keeps fewer slots fills up with repeats of them, which nothing reads.
        padded_slots = [(slots * new_slots)[:new_slots] for slots in kept_slots.values()]
        groups = to_device(list(kept_slots), self.model.device)  # [group]
        slots = to_device(padded_slots, self.model.device)  # [group, slot]

        for cache in self.layers.values():
            # Indexing by group and slot at once needs those two dimensions side by side.
            kept = cache.replies[..., : self.reply_length, :].transpose(2, 3)
            kept = kept[:, groups[:, None], slots].transpose(2, 3)
            cache.prompts = cache.prompts[:, groups]
            cache.replies = kept.new_empty(*kept.shape[:4], self.max_tokens, kept.shape[5])
            cache.replies[..., : self.reply_length, :] = kept

        self.prompt_lengths = [self.prompt_lengths[group] for group in kept_slots]
        self.distances = self.distances[groups]
        self.slots = new_slots


def _attend_to_prompts_and_replies(
    queries: Tensor, prompts: Tensor, replies: Tensor, is_hidden: Tensor, options: AttentionOptions
) -> Tensor:
    """Compute each cell's attention over its group's prompt and its own reply, in one softmax.

    `queries` and the result are [group, head, slot, query, dim].
    `prompts` and `replies` are laid out as in `_LayerCache`.
    """
    _, _, heads, slots, reply_length, _ = replies.shape

    # Scores are float32. Qwen2's keys have biases in the hundreds, so its scores are large numbers
    # that differ by little. All of a group's queries meet its prompt in one product.
    prompt_scores = float32_matmul(queries.flatten(2, 3), prompts[_KEYS].mT)
    reply_scores = float32_matmul(queries, replies[_KEYS].mT).flatten(2, 3)
    scores = torch.cat([prompt_scores, reply_scores], -1)  # [group, head, slot * query, token]
    scores = soft_cap(scores.mul_(options.scale), options.softcap)
    scores[..., :-reply_length].masked_fill_(is_hidden, -torch.inf)

    sinks = None if options.sinks is None else options.sinks.view(heads, 1, -1, 1)
    weights = softmax_with_sinks(scores.unflatten(2, (slots, -1)), sinks).to(replies.dtype)

    output = weights[..., -reply_length:] @ replies[_VALUES]
    prompt_weights = weights[..., :-reply_length].flatten(2, 3)
    output += (prompt_weights @ prompts[_VALUES]).view_as(output)
    return output
