from dataclasses import replace

import pytest
import torch
from helpers import (
    config_for,
    gradient,
    load_reference,
    logprobs_of,
    perturb,
    random_groups,
    reference_logprobs,
    relative_error,
    sequence_of,
)
from tiny import END
from torch.utils._python_dispatch import TorchDispatchMode

from rlme.core import TrainSequence
from rlme.learner.learner import Learner
from rlme.models import head as output_layer


def learner_for(folder, **settings):
    return perturb(Learner(config_for(folder, {key.replace("__", "."): value for key, value in settings.items()})))


def weights_of(learner):
    return {name: weight.detach().clone() for name, weight in learner.policy.parameters.items()}


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_the_shared_path_has_the_plain_paths_gradient(tiny, kind, rank, monkeypatch):
    monkeypatch.setattr(output_layer, "CHUNK_LOGITS", 7 * 512)
    shared, plain = (learner_for(tiny(kind), model__lora_rank=rank, learner__share_prefixes=on) for on in (True, False))
    assert shared.shares_prefixes() and not plain.shares_prefixes()
    for groups in (random_groups(0), random_groups(1, groups=2, samples=8, longest=90)):
        assert relative_error(gradient(shared, groups), gradient(plain, groups)) < 1e-5


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
def test_completions_of_1_and_9_tokens_give_one_gradient_in_one_micro_batch_or_two(tiny, aggregation):
    groups = [[sequence_of((5, 6), (END,), 1.0), sequence_of((7, 8), range(20, 29), -0.5)]]
    one, two = (learner_for(tiny(), learner__aggregation=aggregation, learner__micro_batch_tokens=n) for n in (99, 1))
    assert [len(list(learner.policy.forward_passes(groups[0]))) for learner in (one, two)] == [1, 2]
    assert relative_error(gradient(one, groups), gradient(two, groups)) < 1e-5


def test_a_prompt_and_equal_completions_are_computed_once_and_flat_groups_never(tiny):
    learner, seen = learner_for(tiny()), []
    learner.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    first, second = (20, 9, 9, END), (21, 9, 9, END)
    group = [sequence_of(tuple(range(30, 80)), reply, 1.0) for reply in (first, second, first, first)]
    flat = [sequence_of((5, 6, 7), reply, 0.0) for reply in (first, second)]
    learner.update([group, flat], 1)
    assert seen == [50 + 3 + 3]


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_a_group_larger_than_a_micro_batch_still_computes_its_prompt_once(tiny, kind, rank):
    small = learner_for(tiny(kind), model__lora_rank=rank, learner__micro_batch_tokens=20)
    plain, seen = learner_for(tiny(kind), model__lora_rank=rank, learner__share_prefixes=False), []
    small.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    replies = [range(first, first + 15) for first in (20, 40, 60)]
    group = [sequence_of(tuple(range(100, 200)), reply, index - 0.5) for index, reply in enumerate(replies)]
    assert relative_error(gradient(small, [group]), gradient(plain, [group])) < 1e-5
    assert seen == [99, 15, 15, 15]
    mixed = [group, *random_groups(0, samples=6, longest=30)]
    assert relative_error(gradient(small, mixed), gradient(plain, mixed)) < 1e-5


def test_skipping_flat_groups_is_exact_even_for_a_step_with_nothing_else(tiny, monkeypatch):
    live, flat = random_groups(0), [[replace(s, weight=0.0) for s in group] for group in random_groups(1)]
    skipping, thorough = (learner_for(tiny(), learner__learning_rate=1e-3, learner__epsilon=1e-6) for _ in range(2))
    monkeypatch.setattr(thorough, "_has_gradient", lambda _: True)
    for step, groups in enumerate([live + flat, flat], 1):
        norms = [learner.update(groups, step)["grad_norm"] for learner in (skipping, thorough)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-5)
    assert relative_error(weights_of(skipping), weights_of(thorough)) < 1e-6


@pytest.mark.parametrize("rank", [0, 4])
def test_recomputing_layers_keeps_less_and_changes_no_gradient(tiny, rank):
    found, kept = [], []
    for recompute in (True, False):
        learner, sizes = learner_for(tiny(), model__lora_rank=rank, learner__recompute=recompute), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, to=sizes: to.append(t.numel()) or t, lambda t: t):
            found.append(gradient(learner, random_groups(0, longest=60)))
        kept.append(sum(sizes))
    assert relative_error(*found) < 1e-5 and kept[0] < 0.7 * kept[1]


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_tokens_that_the_policy_did_not_write_are_read_but_not_trained_on(tiny, share_prefixes):
    learner = learner_for(tiny(), model__lora_rank=0, learner__share_prefixes=share_prefixes)
    prompt, two_turns = (5, 6, 7), (20, 21, 30, 31, 32, 22, END)
    is_policys = (True, True, False, False, False, True, True)
    sequence = TrainSequence(tokens=prompt + two_turns, mask=(False,) * 3 + is_policys, weight=1.0, loss="supervised")

    model = load_reference(tiny(), learner.weights())
    logprobs = reference_logprobs(model, prompt, two_turns)
    (-logprobs[torch.tensor(is_policys)].mean()).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    assert relative_error(gradient(learner, [[sequence]]), expected) < 1e-5


def test_dropout_is_off(tiny):
    learner = learner_for(tiny("gpt2", resid_pdrop=0.5, attn_pdrop=0.5))
    first, second = (logprobs_of(learner, sequence_of((5, 6, 7), (8, 9))) for _ in range(2))
    assert torch.equal(first, second)


def test_the_end_token_is_trained_on_though_padding_shares_its_id(tiny):
    learner, pair = learner_for(tiny(), learner__learning_rate=0.01), ((5, 6), (END,))
    before = logprobs_of(learner, sequence_of(*pair)).item()
    learner.update([[sequence_of(*pair, engine_logprobs=(before,))]], 1)
    assert logprobs_of(learner, sequence_of(*pair)).item() > before + 0.5


def test_a_bfloat16_weight_of_002_moves_under_updates_of_1e_6(tiny):
    settings = {"model.dtype": "bfloat16", "model.lora_rank": 0, "learner.learning_rate": 1e-6}
    learner = Learner(config_for(tiny(num_hidden_layers=1), settings))
    weight = learner.policy.parameters["model.norm.weight"]
    weight.data.fill_(0.02)
    groups = random_groups(0, groups=1, samples=2, longest=3)
    for step in range(1, 101):
        learner.update(groups, step)
    assert (weight - 0.02).abs().median().item() == pytest.approx(1e-4, rel=0.1)


@pytest.mark.parametrize("trains", [True, False])
def test_the_output_layer_runs_in_chunks_at_a_real_models_size(trains):
    class LargestTensor(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    # All 8 x 4,096 tokens would take minutes of arithmetic; the largest tensor does not depend on their number.
    tokens, head, kept = 1024, torch.nn.Linear(8, 152_000, bias=False).requires_grad_(trains), []
    states = torch.randn(tokens, 8, requires_grad=True)
    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            picked = output_layer.chunked_logprobs(
                output_layer.Head(head, 152_000), states, torch.arange(tokens), torch.arange(tokens), 1.0
            )
        picked.sum().backward()
    assert max(largest.size, sum(kept)) <= 1.1 * output_layer.CHUNK_LOGITS < tokens * 152_000 / 4
    assert states.grad.abs().sum(1).min() > 0


def test_the_output_layer_sees_completion_tokens_only(tiny):
    learner, seen = learner_for(tiny(), model__lora_rank=0), []
    learner.policy.model.lm_head.register_forward_hook(lambda _, states, __: seen.append(len(states[0])))
    logprobs_of(learner, sequence_of(range(10, 110), (5, 6, 7)))
    assert seen == [3]


def test_the_sampler_correction_is_capped(tiny):
    learner, pair = learner_for(tiny()), ((5, 6), (7,))
    logprob = logprobs_of(learner, sequence_of(*pair)).item()
    exact, doubled, far_off = (
        gradient(learner, [[sequence_of(*pair, engine_logprobs=(logprob - gap,))]]) for gap in (0, 0.6931472, 5)
    )
    assert relative_error(doubled, {name: 2 * tensor for name, tensor in exact.items()}) < 1e-5
    assert relative_error(far_off, doubled) < 1e-5


def test_the_rate_warms_up_and_each_of_several_updates_is_clipped(tiny):
    learner = learner_for(
        tiny(),
        learner__learning_rate=1e-3,
        learner__warmup_steps=4,
        learner__max_grad_norm=1e-3,
        learner__epochs=2,
        learner__minibatches=3,
    )
    applied = []
    learner.optimizer.register_step_pre_hook(
        lambda *_: applied.append(torch.nn.utils.get_total_norm([p.grad for p in learner.policy.parameters.values()]))
    )
    metrics = [learner.update(random_groups(step), step) for step in (1, 4, 5)]
    assert [line["learning_rate"] for line in metrics] == pytest.approx([2.5e-4, 1e-3, 1e-3])
    assert applied == pytest.approx([1e-3] * 18, rel=1e-3)
    assert metrics[0]["grad_norm"] > 0.01


@pytest.mark.parametrize("rank", [0, 4])
def test_the_kl_term_is_to_the_initial_model_and_pulls_towards_it(tiny, rank):
    learner = learner_for(tiny(), model__lora_rank=rank, learner__kl=1.0, learner__learning_rate=1e-3)
    groups = [[replace(sample, weight=0.0) for sample in group] for group in random_groups(0)]
    pair = (groups[0][0].prompt, groups[0][0].continuation)
    first, *_, last = (learner.update(groups, step)["kl"] for step in range(1, 6))
    initial = logprobs_of(learner, groups[0][0], reference=True)
    assert torch.allclose(initial, reference_logprobs(load_reference(tiny()), *pair), atol=1e-5)
    assert last < 0.9 * first
