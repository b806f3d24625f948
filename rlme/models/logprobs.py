"""Log-probabilities of given continuations under a causal model, with or without a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlme.core import Tokens
from rlme.models.head import chunked_logprobs, log_softmax
from rlme.models.sharing import Stem, run_tree
from rlme.models.tree import build_tree, split_by_budget

Pair = tuple[Tokens, Tokens]  # a prompt and its continuation
Readout = Callable[[Any, Callable[[Tensor], Tensor], list[int]], Tensor]
"""The targets' log-probs, from a model's output, what reads them off hidden states, and the node before each."""


def _off_the_last_states(output: Any, read: Callable[[Tensor], Tensor], _: list[int]) -> Tensor:
    return read(output.last_hidden_state)


def micro_batches(pairs: Sequence[Pair], budget: int, shared: bool) -> list[list[int]]:
    """The pairs' indices, grouped for one forward pass each."""
    if shared:
        return split_by_budget([_inputs(pair) for pair in pairs], budget)
    equal: dict[Tokens, list[int]] = {}
    for index, pair in enumerate(pairs):
        equal.setdefault(_inputs(pair), []).append(index)
    return list(equal.values())


def passes_by_prompt(pairs: Sequence[Pair], budget: int) -> list[tuple[Tokens, list[list[int]]]]:
    """Micro-batches that compute no prompt twice. Those of a group that outgrows one come with their common stem."""
    groups: dict[Tokens, list[int]] = {}
    for index, (prompt, _) in enumerate(pairs):
        groups.setdefault(prompt, []).append(index)
    whole: list[list[int]] = []
    stemmed, room = [], 0
    for prompt, indices in groups.items():
        replies = [(prompt[-1], *pairs[index][1][:-1]) for index in indices]
        size = len(prompt) - 1 + len(build_tree(replies).tokens)
        if size > budget and len(batches := split_by_budget(replies, budget)) > 1:
            stemmed.append((prompt[:-1], [[indices[place] for place in batch] for batch in batches]))
            continue
        if size > room:
            whole.append([])
            room = budget
        whole[-1] += indices
        room -= size
    return [((), whole), *stemmed]


def token_logprobs(
    model: Any,
    pairs: Sequence[Pair],
    temperature: float,
    shared: bool,
    stem: Stem | None = None,
    readout: Readout = _off_the_last_states,
) -> list[Tensor]:
    """The log-prob of each token of each continuation, in float32. A `stem` is how all the prompts begin."""
    if stem:
        pairs = [(prompt[stem.length :], continuation) for prompt, continuation in pairs]
    return _shared(model, pairs, temperature, stem, readout) if shared else _plain(model, pairs, temperature)


def _inputs(pair: Pair) -> Tokens:
    # The last token is predicted, never read.
    return (pair[0] + pair[1])[:-1]


def _shared(model: Any, pairs: Sequence[Pair], temperature: float, stem: Stem | None, readout: Readout) -> list[Tensor]:
    tree = build_tree(map(_inputs, pairs))
    nodes = [node for pair in pairs for node in tree.paths[_inputs(pair)][len(pair[0]) - 1 :]]
    targets = torch.tensor([token for _, continuation in pairs for token in continuation], device=model.device)
    predicting, rows = torch.tensor(nodes, device=model.device).unique(return_inverse=True)

    def read(states: Tensor) -> Tensor:
        return chunked_logprobs(model.get_output_embeddings(), states[0, predicting], rows, targets, temperature)

    logprobs = readout(run_tree(model, tree, stem), read, nodes)
    return list(logprobs.split([len(continuation) for _, continuation in pairs]))


def _plain(model: Any, pairs: Sequence[Pair], temperature: float) -> list[Tensor]:
    """The model's own forward pass over one sequence, which all the pairs of a micro-batch have in common."""
    keep = max(len(continuation) for _, continuation in pairs)
    ids = torch.tensor([_inputs(pairs[0])], device=model.device)
    logprobs = log_softmax(model(input_ids=ids, use_cache=False, logits_to_keep=keep).logits[0, -keep:], temperature)
    return [logprobs[list(range(keep - len(targets), keep)), list(targets)] for _, targets in pairs]
