"""What the transformers engine must do beyond the contract of every engine."""

import math

import pytest
import torch
from helpers import config_for, load_reference, perturb, reference_logprobs, sequence_of
from transformers import AutoModelForSeq2SeqLM

import rlme
from rlme.core import LogprobQuery, Request, Sampling
from rlme.engines.decoding import _inverse_cdf
from rlme.engines.transformers_engine import TransformersEngine
from rlme.learner.learner import Learner
from rlme.learner.policy import Policy


def tokens_of(group):
    return [reply.tokens for reply in group]


def test_engine_and_learner_both_apply_the_temperature_to_logprobs(tiny):
    """At a temperature of 0.5, logits of 0 and ln 2 give the second token a probability of 0.8."""

    def two_token_head():
        head = torch.nn.Linear(64, 2)
        head.weight.data.zero_()
        head.bias.data = torch.tensor([0, math.log(2)])
        return head

    config = config_for(tiny(), {"rollout.temperature": 0.5})
    engine = TransformersEngine(config)
    engine.model.lm_head = two_token_head()
    policy = Policy(config)
    policy.model.lm_head = two_token_head()
    (replies,) = engine.generate([Request((5, 6), tuple(range(20)))], Sampling(1, 0.5, ()))
    second = next(reply for reply in replies if reply.tokens == (1,))
    assert second.logprobs[0] == pytest.approx(math.log(0.8))
    sequence = sequence_of((5, 6), (1,))
    assert policy.logprobs_without_gradient([sequence])[sequence].item() == pytest.approx(math.log(0.8))


def test_the_cache_budget_and_the_plain_path_change_no_sample(tiny):
    requests = [Request(tuple(range(10, 10 + size)), tuple(range(size, size + 6))) for size in (3, 9, 4, 20)]
    drawn = []
    for settings in ({}, {"rollout.batch_tokens": 1}, {"learner.share_prefixes": False}):
        engine = TransformersEngine(config_for(tiny(), settings))
        groups = engine.generate(requests, Sampling(30, 1, tuple(range(60))))
        drawn.append([tokens_of(group) for group in groups])
    assert drawn[0] == drawn[1] == drawn[2]


def test_replies_that_begin_alike_and_then_part_keep_their_own_logprobs(tiny):
    prompt = (8, 9, 10)
    model = load_reference(tiny())
    engine = TransformersEngine(config_for(tiny()))
    (replies,) = engine.generate([Request(prompt, tuple(range(16)))], Sampling(8, 0.1, ()))
    assert len({reply.tokens[:1] for reply in replies}) < len({reply.tokens for reply in replies})
    for reply in replies:
        assert reply.logprobs == pytest.approx(reference_logprobs(model, prompt, reply.tokens, 0.1).tolist(), abs=1e-3)


def test_an_encoder_decoder_scores_targets_as_transformers_does(tiny):
    model = AutoModelForSeq2SeqLM.from_pretrained(tiny("t5")).eval()
    queries = [LogprobQuery(tuple(range(5, 5 + size)), ((20,), (21,), (20, 30, 40))) for size in (9, 2, 5)]
    for query, scores in zip(queries, TransformersEngine(config_for(tiny("t5"))).score(queries), strict=True):
        losses = [model(torch.tensor([query.prompt]), labels=torch.tensor([target])).loss for target in query.targets]
        expected = [-loss.item() * len(target) for loss, target in zip(losses, query.targets, strict=True)]
        assert scores == pytest.approx(expected, abs=1e-4)


def test_a_diverged_model_stops_the_run_with_advice_on_the_learning_rate(train):
    with pytest.raises(rlme.RlmeError, match=r"Lower learner\.learning_rate"):
        train({"model.lora_rank": 0, "learner.learning_rate": 1e30}, reward="random", steps=3)


@pytest.mark.parametrize("size", [5, 128, 1000])
def test_the_inverse_cdf_by_blocks_equals_the_one_over_the_whole_vocabulary(size):
    generator = torch.Generator().manual_seed(size)
    probabilities = (6 * torch.randn(3, size, generator=generator)).softmax(-1)
    rows = torch.tensor([0, 1, 2] * 100)
    quantiles = torch.rand(300, 1, dtype=torch.float64, generator=generator)
    cumulative = probabilities.double().cumsum(-1)[rows]
    expected = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:], right=True)[:, 0]
    assert torch.equal(_inverse_cdf(probabilities, rows, quantiles), expected)


def test_an_adapter_for_a_layer_that_the_model_lacks_is_refused(tiny):
    weights = perturb(Learner(config_for(tiny(num_hidden_layers=3)))).weights()
    with pytest.raises(rlme.UserError, match=r"no layer for the adapter's .*layers\.2"):
        TransformersEngine(config_for(tiny())).load(weights)
