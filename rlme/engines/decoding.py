"""The token loop of the transformers engine."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlme.core import Completion, Request, RlmeError, Sampling
from rlme.engines.kv_cache import GroupCache
from rlme.models.head import log_softmax

_BLOCK = 128


class _Reply:
    """A completion in the making, with a random stream of its own."""

    def __init__(self, seed: int, sampling: Sampling) -> None:
        self.random, self.sampling = random.Random(seed), sampling
        self.tokens: list[int] = []
        self.logprobs: list[float] = []

    @property
    def stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.sampling.stop

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.tokens) == self.sampling.max_tokens

    def completion(self) -> Completion:
        return Completion(tuple(self.tokens), tuple(self.logprobs), "stop" if self.stopped else "length")


def _draw(logits: Tensor, rows: list[int], replies: list[_Reply], temperature: float) -> None:
    """Give each reply its next token, from its row of the logits."""
    logprobs = log_softmax(logits, temperature or 1)
    if temperature:
        points = torch.tensor([[reply.random.random()] for reply in replies], dtype=torch.float64, device=logits.device)
        tokens = _quantiles(logprobs.exp(), rows, points).clamp(max=logits.shape[1] - 1)
    else:
        tokens = logprobs.argmax(-1)[rows]
    for reply, token, logprob in zip(replies, tokens.tolist(), logprobs[rows, tokens].tolist(), strict=True):
        reply.tokens.append(token)
        reply.logprobs.append(logprob)


def _quantiles(probabilities: Tensor, rows: list[int], points: Tensor) -> Tensor:
    """The token at each point of its row's distribution. Finding its block first spares a slow sum over all tokens."""
    short = -probabilities.shape[1] % _BLOCK
    blocks = (pad(probabilities, (0, short)) if short else probabilities).unflatten(1, (-1, _BLOCK))
    edges = pad(blocks.sum(-1).cumsum(-1, dtype=torch.float64), (1, 0))[rows]
    if edges[:, -1].isnan().any():
        raise RlmeError("The model's log-probs are not numbers. Lower learner.learning_rate.")
    points = points * edges[:, -1:]
    block = torch.searchsorted(edges, points, right=True) - 1
    start, end = edges.gather(1, block), edges.gather(1, block + 1)
    inside = blocks[rows, block[:, 0]].cumsum(-1, dtype=torch.float64)
    place = torch.searchsorted(inside, (points - start) / (end - start) * inside[:, -1:], right=True)
    return (block * _BLOCK + place)[:, 0]


def decode_shared(model: Any, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
    """All requests at once. Replies that are equal so far take one row, and finished ones take none."""
    groups = [[_Reply(seed, sampling) for seed in request.seeds] for request in requests]
    cache = GroupCache(model, [request.prompt for request in requests], max(map(len, groups)), sampling.max_tokens)
    cells = {reply: (group, slot) for group, replies in enumerate(groups) for slot, reply in enumerate(replies)}
    states, alike = cache.prompt_states, groups
    while True:
        rows = [row for row, replies in enumerate(alike) for _ in replies]
        live = [reply for replies in alike for reply in replies]
        _draw(model.get_output_embeddings()(states), rows, live, sampling.temperature)
        branches: dict[tuple[int, int], list[_Reply]] = {}
        for row, reply in zip(rows, live, strict=True):
            if not reply.finished:
                branches.setdefault((row, reply.tokens[-1]), []).append(reply)
        if not branches:
            return [[reply.completion() for reply in replies] for replies in groups]
        live = [reply for reply in live if not reply.finished]
        cells = dict(zip(live, cache.shrink([cells[reply] for reply in live]), strict=True))
        alike = list(branches.values())
        states = cache.extend([token for _, token in branches], [[cells[reply] for reply in same] for same in alike])


def decode_plain(model: Any, request: Request, sampling: Sampling) -> list[Completion]:
    """For any architecture: `generate` keeps the model's own cache, and is made to take the tokens that we draw."""
    replies = [_Reply(seed, sampling) for seed in request.seeds]

    def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
        if rows := [row for row, reply in enumerate(replies) if not reply.finished]:
            _draw(logits, rows, [replies[row] for row in rows], sampling.temperature)
        forced = torch.full_like(logits, -torch.inf)
        forced[range(len(replies)), [reply.tokens[-1] for reply in replies]] = 0
        return forced

    ids = torch.tensor([request.prompt] * len(replies), device=model.device)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        logits_processor=[force_our_draw],
        do_sample=False,
        max_new_tokens=sampling.max_tokens,
        eos_token_id=list(sampling.stop) or None,
        pad_token_id=0,
    )
    return [reply.completion() for reply in replies]
