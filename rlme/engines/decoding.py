"""The token loop of the transformers engine.

`decode_shared` is the fast path, for a model that can share prefixes, and `decode_plain` takes any
other. Both draw a reply's tokens from that reply's own seed, so that it does not depend on what
else is in the batch.
"""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlme.core import Completion, Request, RlmeError, Sampling
from rlme.core.errors import OVERFLOW_ADVICE
from rlme.engines.kv_cache import Cell, GroupKVCache
from rlme.models.devices import to_device
from rlme.models.distribution import Distribution
from rlme.models.head import Head, log_softmax

_VOCABULARY_BLOCK = 128  # tokens; see `_inverse_cdf`


Decode = Callable[[Sequence[int]], str]  # from ids to text; it is called only for stop strings


class Reply:
    """Holds a completion while it is being drawn, and its stream of random numbers."""

    def __init__(self, seed: int, sampling: Sampling, decode: Decode) -> None:
        self.rng = random.Random(seed)
        self.sampling = sampling
        self.decode = decode
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.stopped = False

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.sampling.on_token:
            self.sampling.on_token(token)
        self.stopped = token in self.sampling.stop or self._has_stop_string()

    def _has_stop_string(self) -> bool:
        if not self.sampling.stop_strings:
            return False
        # A token holds at least a byte. One more is read, since decoding may drop a leading space.
        longest = max(len(stop.encode()) for stop in self.sampling.stop_strings)
        tail = self.decode(self.tokens[-longest - 1 :])
        return any(stop in tail for stop in self.sampling.stop_strings)

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.tokens) == self.sampling.max_tokens

    def completion(self) -> Completion:
        return Completion(tuple(self.tokens), tuple(self.logprobs), "stop" if self.stopped else "length")


def decode_shared(
    model: Any, requests: Sequence[Request], sampling: Sampling, decode: Decode, prefill_tokens: int
) -> list[list[Completion]]:
    """Decode all the requests at once, and return a group of completions for each.

    Replies that are equal so far form a branch, which takes one row of the batch. Finished replies
    take none.
    """
    groups = [_new_replies(request, sampling, decode) for request in requests]
    prompts = [request.prompt for request in requests]
    largest_group = max(len(replies) for replies in groups)
    cache = GroupKVCache(model, prompts, largest_group, sampling.max_tokens, prefill_tokens)
    head = Head.of(model)

    cells: dict[Reply, Cell] = {}
    for group, replies in enumerate(groups):
        for slot, reply in enumerate(replies):
            cells[reply] = (group, slot)

    branches = groups  # before the first token, a group's replies are all equal
    states = cache.prompt_states  # [branch, hidden]
    while True:
        rows: list[int] = []  # each active reply's row of `states`
        active: list[Reply] = []
        for row, branch in enumerate(branches):
            rows += [row] * len(branch)
            active += branch
        draw_next_tokens(head(states), rows, active, sampling)

        # Replies stay in one branch only if they drew the same token.
        unfinished = []
        by_row_and_token: dict[tuple[int, int], list[Reply]] = {}
        for row, reply in zip(rows, active, strict=True):
            if not reply.finished:
                unfinished.append(reply)
                by_row_and_token.setdefault((row, reply.tokens[-1]), []).append(reply)
        if not unfinished:
            return [_completions(replies) for replies in groups]
        branches = list(by_row_and_token.values())

        new_cells = cache.shrink([cells[reply] for reply in unfinished])
        cells = dict(zip(unfinished, new_cells, strict=True))

        tokens = []
        cells_by_branch = []
        for branch in branches:
            tokens.append(branch[0].tokens[-1])
            cells_by_branch.append([cells[reply] for reply in branch])
        states = cache.extend(tokens, cells_by_branch)


def decode_plain(
    model: Any, requests: Sequence[Request], sampling: Sampling, decode: Decode, pads: bool
) -> list[list[Completion]]:
    """Decode all the requests at once with a model of any architecture, in a row for each reply.

    transformers' `generate` runs the loop and keeps the model's own cache. We draw the tokens, and
    make it take them by ruling out all others.

    If the model `pads`, shorter prompts are padded on the left. If not, the rows begin as long as
    the shortest prompt, and the longer ones are fed their remaining tokens one at a time.
    """
    groups = [_new_replies(request, sampling, decode) for request in requests]
    replies = [reply for group in groups for reply in group]
    prompts = [request.prompt for request in requests for _ in request.seeds]
    longest = max(map(len, prompts))
    width = longest if pads else min(map(len, prompts))
    unread = [deque(prompt[width:]) for prompt in prompts]

    def force_our_tokens(_input_ids: Tensor, logits: Tensor) -> Tensor:
        rows = [row for row, reply in enumerate(replies) if not reply.finished and not unread[row]]
        if rows:
            draw_next_tokens(logits, rows, [replies[row] for row in rows], sampling)
        tokens = [rest.popleft() if rest else reply.tokens[-1] for rest, reply in zip(unread, replies, strict=True)]
        forced_logits = torch.full_like(logits, -torch.inf)  # [reply, vocabulary]
        return forced_logits.scatter_(1, to_device(tokens, logits.device)[:, None], 0)

    def are_finished(input_ids: Tensor, _scores: Any, **_: Any) -> Tensor:
        return to_device([reply.finished for reply in replies], input_ids.device)

    input_ids = []
    mask = []
    for prompt in prompts:
        padding = [0] * (width - len(prompt))
        input_ids.append([*padding, *prompt[:width]])
        mask.append(padding + [1] * (width - len(padding)))
    model.generate(
        to_device(input_ids, model.device),
        attention_mask=to_device(mask, model.device),
        logits_processor=[force_our_tokens],
        do_sample=False,
        max_new_tokens=longest - width + sampling.max_tokens,
        stopping_criteria=[are_finished],
        pad_token_id=0,
    )
    return [_completions(group) for group in groups]


def _new_replies(request: Request, sampling: Sampling, decode: Decode) -> list[Reply]:
    return [Reply(seed, sampling, decode) for seed in request.seeds]


def _completions(replies: list[Reply]) -> list[Completion]:
    return [reply.completion() for reply in replies]


def draw_next_tokens(logits: Tensor, rows: list[int], replies: list[Reply], sampling: Sampling) -> None:
    """Append a token and its log-prob to each reply. `replies[i]` draws from `logits[rows[i]]`.

    A temperature of 0 takes the likeliest token, and gives its log-prob at a temperature of 1.
    """
    logprobs = log_softmax(logits, sampling.temperature or 1)  # [row, vocabulary]
    row_indices = to_device(rows, logits.device)
    if sampling.temperature:
        logprobs = Distribution(top_p=sampling.top_p, top_k=sampling.top_k).truncate(logprobs)
        precision = torch.float32 if logits.is_mps else torch.float64  # Apple's GPU has no float64
        quantiles = to_device([[reply.rng.random()] for reply in replies], logits.device, precision)  # [reply, 1]
        last_token = logits.shape[1] - 1
        tokens = _inverse_cdf(logprobs.exp(), row_indices, quantiles).clamp(max=last_token)
    else:
        tokens = logprobs.argmax(-1)[row_indices]

    # This is a decoding step's one wait for the device. float32 holds every id exactly.
    token_ids, token_logprobs = torch.stack([tokens.float(), logprobs[row_indices, tokens]]).tolist()
    if any(map(math.isnan, token_logprobs)):
        raise RlmeError(f"The model's log-probs are not numbers. {OVERFLOW_ADVICE}")
    for reply, token, logprob in zip(replies, token_ids, token_logprobs, strict=True):
        reply.append(int(token), logprob)


def _inverse_cdf(probabilities: Tensor, rows: Tensor, quantiles: Tensor) -> Tensor:
    """Find, for each i, the token at `quantiles[i]` of the distribution `probabilities[rows[i]]`.

    A cumulative sum over the whole vocabulary is slow. So this first finds the block of tokens that
    holds the quantile, and then sums inside that block alone.
    """
    padding = -probabilities.shape[1] % _VOCABULARY_BLOCK
    if padding:
        probabilities = pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(1, (-1, _VOCABULARY_BLOCK))  # [row, block, token]

    # `edges` is the probability mass before each block, and then the total: [draw, block + 1].
    block_cdf = blocks.sum(-1).cumsum(-1, dtype=quantiles.dtype)
    edges = pad(block_cdf, (1, 0))[rows]
    mass = quantiles * edges[:, -1:]  # [draw, 1]; the total is only close to 1
    last_block = blocks.shape[1] - 1
    block = (torch.searchsorted(edges, mass, right=True) - 1).clamp(0, last_block)  # in range even for NaN
    block_start = edges.gather(1, block)
    block_end = edges.gather(1, block + 1)

    token_cdf = blocks[rows, block[:, 0]].cumsum(-1, dtype=quantiles.dtype)  # [draw, token]
    quantile_in_block = (mass - block_start) / (block_end - block_start)
    offset = torch.searchsorted(token_cdf, quantile_in_block * token_cdf[:, -1:], right=True)
    return (block * _VOCABULARY_BLOCK + offset)[:, 0]
