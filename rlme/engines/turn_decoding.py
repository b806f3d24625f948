"""The transformers engine's token loop for episodes of several turns, which is continuous batching.

A turn joins the batch as soon as it arrives and leaves it when it ends, whatever the others are doing.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

import torch

from rlme.core import Progress, Sampling, Turn
from rlme.engines.decoding import Decode, Reply, draw_next_tokens
from rlme.engines.tree_cache import TreeCache, compute_new_nodes
from rlme.models.head import Head

# Each tree costs a few calls in every layer, and each node attends over its whole tree. So small groups share one.
_EPISODES_IN_A_TREE = 8
_TRUNK = -1  # stands for an episode, on the path of the tokens that all prompts begin with


@dataclass
class _Episode:
    tokens: list[int]
    reply: Reply | None = None  # None between its turns


@dataclass
class _Tree:
    """Episodes that share a cache. If that has to make room for others, it is computed again later."""

    episodes: dict[int, _Episode] = field(default_factory=dict)
    groups: set[int] = field(default_factory=set)
    cache: TreeCache | None = None

    @property
    def writers(self) -> dict[int, _Episode]:
        return {number: episode for number, episode in self.episodes.items() if episode.reply}

    @property
    def size(self) -> int:
        """The nodes that it holds, or at most would hold."""
        if self.cache:
            return len(self.cache.tokens)
        sequences = {tuple(episode.tokens) for episode in self.episodes.values()}
        return sum(map(len, sequences))


class TurnDecoder:
    """Implements `Engine.advance` for a model that can share prefixes. It serves one version of the weights."""

    def __init__(self, model: Any, decode: Decode, pass_tokens: int, cache_tokens: int) -> None:
        self._model = model
        self._head = Head.of(model)
        self._decode = decode
        self._pass_tokens = pass_tokens
        self._cache_tokens = cache_tokens
        self._trees: list[_Tree] = []
        self._trunk = TreeCache()

    def advance(self, turns: Mapping[int, Turn], live: Collection[int], sampling: Sampling, seconds: float) -> Progress:
        deadline = time.monotonic() + seconds
        self._forget_all_but(set(live))
        if not self._trees and turns:
            self._read_trunk(turns.values())
        for number, turn in turns.items():
            reply = Reply(turn.seed, replace(sampling, max_tokens=turn.max_tokens), self._decode)
            self._tree_of(turn.group).episodes[number] = _Episode(list(turn.tokens), reply)

        finished = {}
        while any(tree.writers for tree in self._trees):
            for number, episode in self._step(sampling).items():
                if episode.reply and episode.reply.finished:
                    finished[number] = episode.reply.completion()
                    episode.reply = None
            if finished or time.monotonic() > deadline:
                break
        return Progress(finished, [number for tree in self._trees for number in tree.writers])

    def _forget_all_but(self, live: set[int]) -> None:
        for tree in self._trees:
            tree.episodes = {number: episode for number, episode in tree.episodes.items() if number in live}
        self._trees = [tree for tree in self._trees if tree.episodes]

    def _read_trunk(self, turns: Collection[Turn]) -> None:
        """The system turn and the list of tools are computed once, and each tree begins as a copy of them."""
        shared = commonprefix([turn.tokens for turn in turns])  # noqa: RUF071 - they are tokens
        self._trunk = TreeCache()
        while self._trunk.extend(_TRUNK, shared, self._pass_tokens):
            compute_new_nodes(self._model, [self._trunk])

    def _tree_of(self, group: int) -> _Tree:
        for tree in self._trees:
            if group in tree.groups:
                return tree
        if not self._trees or len(self._trees[-1].episodes) >= _EPISODES_IN_A_TREE:
            self._trees.append(_Tree())
        self._trees[-1].groups.add(group)
        return self._trees[-1]

    def _step(self, sampling: Sampling) -> dict[int, _Episode]:
        """One forward pass. Each episode that has read all its tokens then draws another. Returns those."""
        writers = []
        caches = []
        for tree in self._trees_that_fit():
            tree.cache = tree.cache or self._trunk.copy()
            caches.append(tree.cache)
            writers += [(tree.cache, number, episode) for number, episode in tree.writers.items()]

        room = self._pass_tokens
        for cache, number, episode in writers:
            room -= cache.extend(number, episode.tokens, most_new_nodes=max(room, 1))
        compute_new_nodes(self._model, caches)

        ready = {}
        row_by_node: dict[tuple[TreeCache, int], int] = {}  # episodes that are equal so far share a row
        rows = []
        for cache, number, episode in writers:
            path = cache.paths[number]
            if len(path) == len(episode.tokens):
                ready[number] = episode
                rows.append(row_by_node.setdefault((cache, path[-1]), len(row_by_node)))
        if ready:
            states = torch.stack([cache.states[node] for cache, node in row_by_node])
            replies = [episode.reply for episode in ready.values() if episode.reply]
            draw_next_tokens(self._head(states), rows, replies, sampling)
            for episode, reply in zip(ready.values(), replies, strict=True):
                episode.tokens.append(reply.tokens[-1])
        return ready

    def _trees_that_fit(self) -> list[_Tree]:
        """The oldest trees keep their caches, as far as there is room. One that has work always does."""
        fitting: list[_Tree] = []
        total = 0
        for tree in self._trees:
            total += tree.size
            if total > self._cache_tokens and fitting:
                tree.cache = None
            elif tree.writers:
                fitting.append(tree)
        return fitting
