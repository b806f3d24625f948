import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import config_for
from tiny import END

from rlme.algorithms.batch import Batch
from rlme.core import Completion, EpisodeScore, Message, Problem, ScoredGroup
from rlme.data.prompts import Prompts
from rlme.data.tokenizer import Tokenizer
from rlme.rollout.sampler import Sampler
from rlme.rollout.steps import TrainingRollouts


class SeedEngine:
    """Its completion spells out the seed, and ends in the stop token where the seed is even."""

    def generate(self, requests, sampling):
        return [[self.complete(seed) for seed in request.seeds] for request in requests]

    def begin_generate(self, requests, sampling):
        return SimpleNamespace(result=lambda: self.generate(requests, sampling))

    def complete(self, seed):
        tokens = (4 + seed % 491, 4 + seed % 487, 9 if seed % 2 else END)
        return Completion(tokens, (-0.5, -1.0, -1.5), "length" if seed % 2 else "stop")


@pytest.fixture
def sampler(tiny):
    config = config_for(tiny(), {"rollout.max_tokens": 8, "rollout.prompts": 2, "rollout.samples": 4})
    return Sampler(config, Tokenizer(tiny()), SeedEngine())


@pytest.fixture
def prompts(sampler):
    problems = [Problem(question=f"What is {number} + 1?") for number in range(6)]
    return Prompts(problems, sampler.config, sampler.tokenizer)


def test_an_episode_masks_exactly_what_the_policy_wrote(sampler, prompts):
    episode = sampler.to_episode(prompts[0], Completion((20, 21, END), (-1.0, -2.0, -3.0), "stop"))
    assert episode.tokens == (*prompts[0].tokens, 20, 21, END)
    assert episode.mask == (False,) * len(prompts[0].tokens) + (True,) * 3
    assert episode.messages == (
        Message("user", "What is 0 + 1?"),
        Message("assistant", sampler.tokenizer.decode((20, 21))),
    )
    assert (episode.sample.tokens, episode.truncated) == ((20, 21, END), False)


def test_the_learner_gets_the_drawn_ids_and_not_those_of_the_text(sampler, prompts):
    tokenizer = sampler.tokenizer
    drawn = (*tokenizer.encode("1"), *tokenizer.encode("2"), 511, END)
    assert len(tokenizer.encode("12")) == 1 and len(tokenizer.hf_tokenizer) <= 511

    episode = sampler.to_episode(prompts[0], Completion(drawn, (-1.0,) * 4, "stop"))
    group = ScoredGroup([episode], [EpisodeScore(reward=1.0, training_reward=1.0, parts={})])
    [[sequence]] = Batch(1, [group], "centred").to_sequences()
    assert episode.sample.text == "12"
    assert (sequence.prompt, sequence.continuation) == (prompts[0].tokens, drawn)


def test_prompts_draw_the_same_episodes_together_or_apart(sampler, prompts):
    apart = sampler.sample_groups(list(prompts)[:2], (7,)) + sampler.sample_groups(
        list(prompts)[2:], (7,), first_index=2
    )
    assert sampler.sample_groups(prompts, (7,)) == apart
    assert sampler.sample_groups(prompts, (8,)) != apart


def test_prefetched_episodes_survive_a_checkpoint_and_are_marked_stale(sampler, prompts):
    sampler = replace(sampler, config=sampler.config.changed({"rollout.overlap": 2}))
    before, after = (TrainingRollouts(sampler, prompts, sampler.engine) for _ in range(2))
    fresh = {step: before.for_step(step) for step in (2, 3, 4)}
    before.prefetch(1)
    snapshot = before.snapshot()
    before.for_step(2)  # which must not change what was noted
    after.restore(json.loads(json.dumps(snapshot())))
    for step, staleness in ((2, 1), (3, 2), (4, 0)):
        stale = [[replace(episode, staleness=staleness) for episode in group] for group in fresh[step]]
        assert after.for_step(step) == stale
