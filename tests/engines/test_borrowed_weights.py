"""An engine in the learner's process serves the learner's own base weights, and never changes them."""

import pytest
import torch
from helpers import config_for, load_reference, perturb, reference_logprobs

from rlme.core import LogprobQuery, Request, Sampling
from rlme.engines.transformers_engine import TransformersEngine
from rlme.learner.learner import Learner

PROMPT = tuple(range(10, 22))
REPLY = (30, 31, 32)


def addresses(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_each_version_is_served_exactly_from_one_copy_of_the_base(tiny, kind):
    config = config_for(tiny(kind))
    learner = Learner(config)
    engine = TransformersEngine(config, None, learner.lend_base_model())
    frozen = [weight for weight in learner.policy.model.parameters() if not weight.requires_grad]
    before = [weight.clone() for weight in frozen]
    served = [*engine.model.parameters(), *(layer.weight for layer in engine.layers.values())]
    assert addresses(served) == addresses(frozen)

    query = [LogprobQuery(PROMPT, (REPLY,))]
    untrained = reference_logprobs(load_reference(tiny(kind)), PROMPT, REPLY).sum().item()
    for sleeps in (False, True, False):
        perturb(learner)
        engine.load(learner.weights())
        reference = load_reference(tiny(kind), learner.weights())
        if sleeps:
            engine.sleep()
        for reply in engine.generate([Request(PROMPT, (1, 2, 3))], Sampling(6, 1.0, ()))[0]:
            assert reply.logprobs == pytest.approx(
                reference_logprobs(reference, PROMPT, reply.tokens).tolist(), abs=1e-4
            )
        assert engine.score(query, adapter=False)[0][0] == pytest.approx(untrained, abs=1e-4)
        assert engine.score(query)[0][0] != pytest.approx(untrained, abs=1e-3)

    assert any(layer.folded is not None for layer in engine.layers.values())
    engine.sleep()
    assert all(layer.folded is None for layer in engine.layers.values())
    assert all(map(torch.equal, frozen, before))


def test_a_learner_that_trains_every_weight_lends_none(tiny):
    assert Learner(config_for(tiny(), {"model.lora_rank": 0})).lend_base_model() is None
