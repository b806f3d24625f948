"""Top-p, top-k and the entropy bonus, against transformers' own warpers and plain autograd."""

from collections import Counter

import pytest
import torch
from helpers import config_for, gradient, load_reference, logprobs_of, perturb, relative_error, sequence_of
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlme.core import Request, Sampling
from rlme.engines.transformers_engine import TransformersEngine
from rlme.learner.learner import Learner
from rlme.models.distribution import Distribution

CUTS = [(0.8, 0), (1.0, 5), (0.6, 20)]


def warped(logits, top_p, top_k):
    if top_k:
        logits = TopKLogitsWarper(top_k)(None, logits)
    return (TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits).log_softmax(-1)


@pytest.mark.parametrize(("top_p", "top_k"), [*CUTS, (0.99, 0), (1e-6, 0), (0.9, 10**6)])
def test_the_kept_tokens_are_those_of_transformers(top_p, top_k):
    # Flat rows have a nucleus of thousands of tokens, and sharp ones of a few.
    sharpness = torch.linspace(0.1, 8, 24)[:, None]
    logits = torch.randn(24, 3000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * sharpness
    found = Distribution(1, top_p, top_k).truncate(logits.log_softmax(-1))
    torch.testing.assert_close(found, warped(logits, top_p, top_k))


def test_a_drawn_token_beyond_the_cut_counts_as_kept():
    logprobs = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    found = Distribution(top_k=2).renormalise(logprobs, torch.tensor([0, 0]), logprobs[0, [1, 3]])
    assert found.exp().tolist() == pytest.approx([0.3 / 0.8, 0.05 / 0.85])


def test_the_engine_draws_in_the_renormalised_proportions(tiny):
    engine = TransformersEngine(config_for(tiny()))
    (drawn,) = engine.generate([Request((5, 6, 7), tuple(range(3000)))], Sampling(1, 0.5, (), top_p=0.7, top_k=8))
    logits = load_reference(tiny())(torch.tensor([[5, 6, 7]])).logits[:, -1]
    expected = warped(logits / 0.5, 0.7, 8)[0].exp()
    counts = Counter(completion.tokens[0] for completion in drawn)
    assert set(counts) == set(expected.nonzero()[:, 0].tolist())
    assert all(abs(count / 3000 - expected[token]) < 0.03 for token, count in counts.items())


@pytest.mark.parametrize(("top_p", "top_k"), [*CUTS, (1.0, 0)])
def test_engine_and_learner_agree_and_the_gradient_is_the_plain_one(tiny, monkeypatch, top_p, top_k):
    monkeypatch.setattr("rlme.models.head.CHUNK_LOGITS", 512 * 20)
    settings = {
        "rollout.top_p": top_p,
        "rollout.top_k": top_k,
        "rollout.temperature": 0.7,
        "learner.entropy_bonus": 0.3,
    }
    config = config_for(tiny(), settings | {"learner.micro_batch_tokens": 16})
    learner, engine = perturb(Learner(config)), TransformersEngine(config)
    engine.load(learner.weights())
    (drawn,) = engine.generate([Request((5, 6, 7), (1, 2, 3))], Sampling(8, 0.7, (), top_p=top_p, top_k=top_k))
    sequences = [
        sequence_of((5, 6, 7), reply.tokens, weight, reply.logprobs)
        for reply, weight in zip(drawn, (1, -0.5, 0), strict=True)
    ]
    for sequence in sequences:
        assert logprobs_of(learner, sequence).tolist() == pytest.approx(sequence.engine_logprobs, abs=1e-4)
    taught = sequence_of((9, 8), (100, 200, 300), loss="supervised")  # it was not drawn, so nothing is cut

    reference, loss = load_reference(tiny(), learner.weights()), 0
    for sequence in [*sequences, taught]:
        logits = reference(torch.tensor([sequence.tokens])).logits[0, len(sequence.prompt) - 1 : -1] / 0.7
        places = (range(len(logits)), list(sequence.continuation))
        if sequence is taught:
            loss -= logits.log_softmax(-1)[places].mean()
        else:
            entropies = torch.distributions.Categorical(logits=logits).entropy()
            loss -= (sequence.weight * warped(logits, top_p, top_k)[places] + 0.3 * entropies).sum() / 24
    loss.backward()
    expected = {
        name.removeprefix("base_model.model."): w.grad for name, w in reference.named_parameters() if w.requires_grad
    }
    assert relative_error(gradient(learner, [[*sequences, taught]]), expected) < 1e-4


def test_a_run_with_top_p_passes_the_gap_check_and_starts_with_no_kl(train):
    run = train({"rollout.top_p": 0.5, "rollout.top_k": 30, "learner.kl": 0.1, "learner.epochs": 2}, reward="random")
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-3
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert run.metrics[0]["entropy"] < torch.tensor(30).log()
