"""The prefix tree: its nodes, its batches and its attention."""

import random
from itertools import product

import pytest
import torch

from rlme.models.attention import AttentionOptions
from rlme.models.tree import TreeAttention, build_tree, split_by_budget


def branching_sequences(seed):
    """Draw sequences that branch off each other at random points. The last one comes twice."""
    rng = random.Random(seed)
    sequences = [(1,)]
    for _ in range(rng.randint(1, 12)):
        parent = rng.choice(sequences)
        tail = tuple(rng.randrange(3) for _ in range(rng.choice([1, 2, 30, 200])))
        sequences.append(parent[: rng.randint(0, len(parent))] + tail)
    return [*sequences, sequences[-1]]


def attention_by_the_formula(query, key, value, options):
    """One sequence, in float64. A sink is one more key, whose value is zero."""
    scores = options.scale * query.double() @ key.double().mT
    if options.softcap:
        scores = options.softcap * (scores / options.softcap).tanh()
    is_visible = torch.ones(scores.shape[-2:]).tril().triu(1 - (options.window or 10**6)).bool()
    exponentials = scores.exp() * is_visible
    sinks = 0 if options.sinks is None else options.sinks.exp()[:, None, None]
    return (exponentials / (exponentials.sum(-1, keepdim=True) + sinks) @ value.double()).float()


@pytest.mark.parametrize("seed", range(24))
def test_tree_attention_is_causal_attention_on_each_sequence(seed):
    window, softcap, sinks = list(product([None, 1, 40], [None, 1.5], [None, torch.tensor([2.0, -1.0])]))[seed % 12]
    options = AttentionOptions(0.3, window, softcap, sinks)
    sequences = branching_sequences(seed)
    tree = build_tree(sequences)
    prefixes = set()
    for sequence in sequences:
        prefixes.update(sequence[: end + 1] for end in range(len(sequence)))
    assert len(tree.tokens) == len(prefixes)

    # [query or key or value, 1, head, node, dim]
    parts = torch.randn(3, 1, 2, len(tree.tokens), 8, generator=torch.Generator().manual_seed(seed))
    output = TreeAttention(tree, torch.device("cpu"))(None, *parts, options)
    for sequence, path in tree.paths.items():
        assert tuple(tree.tokens[node] for node in path) == sequence
        expected = attention_by_the_formula(*parts[:, :, :, path], options).transpose(1, 2)
        assert torch.allclose(output[:, path], expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(15))
def test_batches_hold_every_sequence_once_and_stay_near_the_budget(seed):
    sequences = branching_sequences(seed)
    budget = 100
    batches = split_by_budget(sequences, budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
    for batch in batches:
        chosen = [sequences[index] for index in batch]
        assert len(build_tree(chosen).tokens) <= 2 * max(budget, *map(len, chosen))


def test_a_packed_group_does_not_cost_the_square_of_its_length():
    def attended_pairs(samples):
        tree = build_tree((*range(100), *[1000 + sample] * 128) for sample in range(samples))
        return sum(mask.numel() for mask in TreeAttention(tree, torch.device("cpu")).masks(None, torch.float32))

    assert attended_pairs(80) < 12 * attended_pairs(8)
