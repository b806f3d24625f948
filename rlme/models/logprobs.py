"""Computes the log-probs of given continuations under a causal model, with or without a gradient.

The learner trains on them, and the transformers engine scores a judge's verdicts with them. Both
first split their pairs into micro-batches, and then call `token_logprobs` for each:

    for batch in micro_batches(pairs, budget, path):
        logprobs = token_logprobs(model, [pairs[index] for index in batch], path)

`path` is what `choose_path` said of the model. If it shares prefixes, a micro-batch runs as one
prefix tree. If not, each sequence takes a row of the model's own forward pass: the plain path.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlme.core import Tokens
from rlme.core.batching import padded_batches
from rlme.core.tokens import TokenPair
from rlme.models.devices import to_device
from rlme.models.head import Head, chunked_logprobs
from rlme.models.loading import language_model
from rlme.models.paths import ForwardPath
from rlme.models.sharing import SharedPrefix, run_tree
from rlme.models.tree import build_tree, split_by_budget

# Takes the first four arguments of `chunked_logprobs`, and returns [target] or, with more to tell, [any, target].
HeadReader = Callable[[Head, Tensor, Tensor, Tensor], Tensor]
_AT_TEMPERATURE_1: HeadReader = partial(chunked_logprobs, temperature=1.0)

# Turns hidden states, [row, node, hidden], into the log-probs of the targets, [target].
LogprobsFromStates = Callable[[Tensor], Tensor]

# Decides which hidden states the targets' log-probs come from. It is given the model's output, a
# `LogprobsFromStates`, and the node before each target. It returns the log-probs, [target].
Readout = Callable[[Any, LogprobsFromStates, list[int]], Tensor]


class PrefixSplit(NamedTuple):
    """Holds micro-batches, and the shared prefix that is to be computed once before them."""

    prefix: Tokens  # empty if there is none
    micro_batches: list[list[int]]  # indices of pairs


def micro_batches(pairs: Sequence[TokenPair], budget: int, path: ForwardPath) -> list[list[int]]:
    """Split the pairs' indices into batches of one forward pass each, of about `budget` tokens."""
    if path.shares_prefixes:
        return split_by_budget([_input_tokens(pair) for pair in pairs], budget)

    # Pairs with equal inputs, such as a judge's yes and no, take one row.
    indices_by_input: dict[Tokens, list[int]] = {}
    for index, pair in enumerate(pairs):
        indices_by_input.setdefault(_input_tokens(pair), []).append(index)
    indices_by_row = list(indices_by_input.values())
    lengths = [len(tokens) for tokens in indices_by_input]

    batches = []
    for rows in padded_batches(lengths, lengths, budget):
        batches.append([index for row in rows for index in indices_by_row[row]])
    return batches


def split_by_prompt(pairs: Sequence[TokenPair], budget: int) -> list[PrefixSplit]:
    """Split the pairs' indices into micro-batches that compute no prompt twice.

    The first item has no prefix: its micro-batches hold whole groups. Each later item is one group
    that is too large for a micro-batch, with its prompt as the shared prefix.
    """
    groups: dict[Tokens, list[int]] = {}
    for index, (prompt, _) in enumerate(pairs):
        groups.setdefault(prompt, []).append(index)

    packed_batches: list[list[int]] = []
    split_groups: list[PrefixSplit] = []
    room = 0  # for more tokens in the last of the packed batches
    for prompt, indices in groups.items():
        # The prompt's last token predicts a reply's first, so it goes with each reply.
        prefix = prompt[:-1]
        branches = []
        for index in indices:
            _, continuation = pairs[index]
            branches.append((prompt[-1], *continuation[:-1]))
        group_size = len(prefix) + len(build_tree(branches).tokens)

        if group_size > budget:
            batches = _split_group(indices, branches, budget)
            if len(batches) > 1:
                split_groups.append(PrefixSplit(prefix, batches))
                continue

        if group_size > room:
            packed_batches.append([])
            room = budget
        packed_batches[-1] += indices
        room -= group_size
    return [PrefixSplit((), packed_batches), *split_groups]


def _split_group(indices: list[int], branches: list[Tokens], budget: int) -> list[list[int]]:
    """Split a group's indices into micro-batches, by the tokens that follow its shared prefix."""
    batches = []
    for members in split_by_budget(branches, budget):
        batches.append([indices[member] for member in members])
    return batches


def _read_last_states(output: Any, logprobs_from: LogprobsFromStates, _nodes: list[int]) -> Tensor:
    return logprobs_from(output.last_hidden_state)


def token_logprobs(
    model: Any,
    pairs: Sequence[TokenPair],
    path: ForwardPath,
    read_head: HeadReader = _AT_TEMPERATURE_1,
    prefix: SharedPrefix | None = None,
    readout: Readout = _read_last_states,
) -> list[Tensor]:
    """Return the float32 log-prob of each token of each continuation, for one micro-batch.

    A `prefix` is the start of all the prompts, which has been computed already. Where `read_head`
    gives several numbers for a token, each result is [any, token].
    """
    if prefix:
        pairs = [(prompt[prefix.length :], continuation) for prompt, continuation in pairs]
    inputs = [_input_tokens(pair) for pair in pairs]
    if path.shares_prefixes:
        tree = build_tree(inputs)
        output, nodes_by_input = run_tree(model, tree, prefix), tree.paths
    else:
        output, nodes_by_input = _run_rows(model, inputs, path)

    targets: list[int] = []
    nodes: list[int] = []  # the node before each target, whose hidden state predicts it
    for (prompt, continuation), tokens in zip(pairs, inputs, strict=True):
        targets += continuation
        nodes += nodes_by_input[tokens][len(prompt) - 1 :]
    # A node that predicts several targets goes through the head once.
    unique_nodes, rows = torch.tensor(nodes).unique(return_inverse=True)

    def logprobs_from(states: Tensor) -> Tensor:
        predicting_states = states.flatten(0, 1)[to_device(unique_nodes, states.device)]
        head = Head.of(model) if path.has_separate_head else Head(torch.nn.Identity(), states.shape[-1])
        return read_head(head, predicting_states, rows, torch.tensor(targets))

    if path.has_separate_head:
        logprobs = readout(output, logprobs_from, nodes)  # [target]
    else:
        logprobs = logprobs_from(output.logits)
    lengths = [len(continuation) for _, continuation in pairs]
    return list(logprobs.split(lengths, -1))


def _input_tokens(pair: TokenPair) -> Tokens:
    """Return the tokens that the model reads. The last one is only predicted."""
    prompt, continuation = pair
    return (prompt + continuation)[:-1]


def _run_rows(model: Any, inputs: list[Tokens], path: ForwardPath) -> tuple[Any, dict[Tokens, list[int]]]:
    """Run the model's own forward pass, with a row for each distinct input.

    Returns its output and each input's nodes, which are counted along the rows, one after another.
    The padding is on the right, where no token of a causal model can see it.
    """
    width = max(map(len, inputs))
    padded_rows = []
    nodes_by_input = {}
    for row, tokens in enumerate(dict.fromkeys(inputs)):
        padded_rows.append(tokens + (0,) * (width - len(tokens)))
        nodes_by_input[tokens] = list(range(row * width, row * width + len(tokens)))

    module = language_model(model) if path.has_separate_head else model
    return module(input_ids=to_device(padded_rows, model.device), use_cache=False), nodes_by_input
