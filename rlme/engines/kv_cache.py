"""The KV cache that `decode_shared` keeps for a batch of groups.

Each prompt is stored once for all its replies. Room for the longest reply is set aside at the
start, so nothing is copied as the replies grow.

In the shapes below, `head` is a key-value head. Under grouped-query attention each serves several
query heads, which `query` counts.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlme.core import Tokens
from rlme.models.attention import AttentionOptions, soft_cap, softmax_with_sinks
from rlme.models.devices import to_device
from rlme.models.products import float32_bmm
from rlme.models.sharing import LayerId, hidden_states
from rlme.models.tree import TreeAttention, build_tree, split_by_budget

Cell = tuple[int, int]  # where a reply is in the cache: its group, and its slot in that group


class _LayerCache:
    def __init__(self, prompts: Tensor, replies: Tensor) -> None:
        self.prompts = prompts  # [key or value, group, head, token, dim]
        self.replies = replies  # [key or value, group, head, slot, token, dim]
        self.heads = prompts.shape[2]
        # The same memory, as batches of matrices for `bmm`.
        self.prompt_keys, self.prompt_values = prompts.flatten(1, 2)  # [group * head, token, dim]
        self.reply_keys, self.reply_values = replies.flatten(1, 3)  # [group * head * slot, token, dim]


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
        step = self.reply_length
        self.reply_length += 1
        # Most layers of a model are alike, and get the same answers from these two.
        grid_indices = functools.cache(functools.partial(self._grid_indices, branches))
        score_mask = functools.cache(self._score_mask)

        def attend(layer: LayerId, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            cache = self.layers[layer]
            dim = key.shape[-1]
            to_grid, from_grid = grid_indices(cache.heads)

            def on_grid(heads: Tensor) -> Tensor:
                """From [1, head * query, branch, dim] to [group * head * slot, query, dim]."""
                return heads.transpose(1, 2).reshape(len(from_grid), -1, dim).index_select(0, to_grid)

            cache.reply_keys[:, step : step + 1] = on_grid(key)
            cache.reply_values[:, step : step + 1] = on_grid(value)
            visible = slice(max(0, step + 1 - options.window) if options.window else 0, step + 1)
            mask = score_mask(cache.heads, options.window)
            output = _attend_to_prompts_and_replies(on_grid(query), cache, visible, mask, options)
            return output.index_select(0, from_grid).view(1, len(tokens), -1, dim)

        positions = [self.prompt_lengths[group] + step for (group, _), *_ in branches]
        return hidden_states(self.model, tokens, positions, attend)

    def _grid_indices(self, branches: list[list[Cell]], heads: int) -> tuple[Tensor, Tensor]:
        """Return the indices that turn [branch * head] into [group * head * slot], and those that turn it back."""
        # The cells of finished replies compute branch 0, and nothing reads them.
        branch_of_cell = [[0] * self.slots for _ in self.prompt_lengths]
        for branch, cells in enumerate(branches):
            for group, slot in cells:
                branch_of_cell[group][slot] = branch
        head = torch.arange(heads)
        to_grid = torch.tensor(branch_of_cell)[:, None] * heads + head[:, None]  # [group, head, slot]

        # A branch's cells all compute the same, so its output is read from the first.
        groups, slots = torch.tensor([cells[0] for cells in branches]).T[..., None]
        from_grid = (groups * heads + head) * self.slots + slots  # [branch, head]
        return to_device(to_grid.flatten(), self.model.device), to_device(from_grid.flatten(), self.model.device)

    def _score_mask(self, heads: int, window: int | None) -> Tensor:
        """Minus infinity for the prompt tokens that the newest tokens do not see, and 0 for the rest.

        It is [group * head, 1, token], for a prompt's tokens and then the visible ones of a reply.
        """
        is_hidden = self.distances <= 0  # padding
        if window:
            is_hidden |= self.distances + self.reply_length > window
        visible_reply_tokens = min(self.reply_length, window or self.reply_length)
        mask = pad(torch.where(is_hidden, -torch.inf, 0.0), (0, visible_reply_tokens))
        return mask.repeat_interleave(heads, 0)[:, None]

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

        for layer, cache in self.layers.items():
            # Indexing by group and slot at once needs those two dimensions side by side.
            kept = cache.replies[..., : self.reply_length, :].transpose(2, 3)
            kept = kept[:, groups[:, None], slots].transpose(2, 3)
            replies = kept.new_empty(*kept.shape[:4], self.max_tokens, kept.shape[5])
            replies[..., : self.reply_length, :] = kept
            self.layers[layer] = _LayerCache(cache.prompts.index_select(1, groups), replies)

        self.prompt_lengths = [self.prompt_lengths[group] for group in kept_slots]
        self.distances = self.distances[groups]
        self.slots = new_slots


def _attend_to_prompts_and_replies(
    queries: Tensor, cache: _LayerCache, visible: slice, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """Compute each cell's attention over its group's prompt and the `visible` part of its reply, in one softmax.

    `queries` and the result are [group * head * slot, query, dim].
    """
    prompts, prompt_length, dim = cache.prompt_keys.shape
    by_reply = queries.shape[:2]
    by_prompt = (prompts, by_reply.numel() // prompts)  # all of a group's queries meet its prompt in one product

    # Scores are float32. Qwen2's keys have biases in the hundreds, so its scores are large numbers
    # that differ by little.
    prompt_scores = float32_bmm(queries.view(*by_prompt, dim), cache.prompt_keys.mT)
    reply_scores = float32_bmm(queries, cache.reply_keys[:, visible].mT)
    scores = torch.cat([prompt_scores, reply_scores.view(*by_prompt, -1)], -1)  # [group * head, slot * query, token]
    scores = soft_cap(scores.mul_(options.scale), options.softcap).add_(mask)

    sinks = options.sinks
    if sinks is not None:
        _, groups, heads, slots, _, _ = cache.replies.shape
        sinks = sinks.view(heads, -1).repeat(groups, slots)[..., None]
    weights = softmax_with_sinks(scores, sinks).to(queries.dtype)

    output = torch.bmm(weights.view(*by_reply, -1)[..., prompt_length:], cache.reply_values[:, visible])
    output.view(*by_prompt, dim).baddbmm_(weights[..., :prompt_length], cache.prompt_values)
    return output
