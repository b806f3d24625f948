"""`Engine.advance` on the transformers engine, against one plain forward pass over each whole episode."""

import math
import random

import pytest
import torch
from helpers import config_for, load_reference, reference_logprobs, workers_for

from rlme.cluster.engine_pool import EnginePool
from rlme.core import Request, Sampling, Turn
from rlme.engines import tree_cache
from rlme.engines.transformers_engine import TransformersEngine

SAMPLING = Sampling(max_tokens=6, temperature=0.7, stop=tuple(range(100)))


def play(engine, seed, turn_count=3):
    """Groups with a common start, whose turns arrive at random times. Returns each turn with its completion."""
    rng = random.Random(seed)

    def tokens(most):
        return tuple(rng.randrange(4, 500) for _ in range(rng.randint(1, most)))

    start = tokens(20)
    waiting = {}
    for group in range(5):
        prompt = start + tokens(30) * (group > 0)
        for sample in range(rng.choice([1, 6])):
            waiting[len(waiting)] = Turn(group, prompt, rng.choice([1, sample]), rng.randint(1, 6))
    turns_left = dict.fromkeys(waiting, turn_count)
    given, played = {}, []
    while turns_left:
        new = {number: waiting.pop(number) for number in list(waiting) if not played or rng.random() < 0.5}
        given |= new
        progress = engine.advance(new, list(turns_left), SAMPLING, rng.choice([0, math.inf]))
        for number, completion in progress.finished.items():
            turn = given.pop(number)
            played.append((turn, completion))
            turns_left[number] -= 1
            if turns_left[number]:
                result = rng.choice([(7, 8, 9), tokens(25)])
                waiting[number] = Turn(turn.group, turn.tokens + completion.tokens + result, turn.seed + 9, 6)
            else:
                del turns_left[number]
        assert set(progress.unfinished) == set(given)
    engine.advance({}, (), SAMPLING, 0)
    return played


def assert_matches_reference(played, reference):
    with torch.no_grad():
        for turn, completion in played:
            expected = reference_logprobs(reference, turn.tokens, completion.tokens, SAMPLING.temperature)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-4)
            assert 0 < len(completion.tokens) <= turn.max_tokens


@pytest.mark.parametrize("name", ["Qwen3", "Gemma 2", "gpt-oss", "Qwen3.5"])
def test_each_turn_is_drawn_from_the_whole_episode_so_far(family, name):
    engine = TransformersEngine(config_for(family(name)))
    assert_matches_reference(play(engine, name), load_reference(family(name)))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "ouro"])
def test_a_small_cache_and_short_passes_change_no_token(tiny, kind):
    engine = TransformersEngine(config_for(tiny(kind), {"rollout.batch_tokens": 150}))
    engine.prefill_tokens = 7
    for turn, completion in play(engine, kind):
        [[alone]] = engine.generate([Request(turn.tokens, (turn.seed,))], Sampling(turn.max_tokens, 0.7, SAMPLING.stop))
        assert (completion.tokens, completion.finish) == (alone.tokens, alone.finish)
        assert completion.logprobs == pytest.approx(alone.logprobs, abs=2e-4)


def test_no_token_is_computed_twice(tiny, monkeypatch):
    computed = []
    real = tree_cache.hidden_states
    monkeypatch.setattr(tree_cache, "hidden_states", lambda *given: computed.extend(given[1]) or real(*given))
    played = play(TransformersEngine(config_for(tiny())), 1, turn_count=4)
    read = [(turn.tokens + completion.tokens)[:-1] for turn, completion in played]
    distinct_prefixes = {tokens[:end] for tokens in read for end in range(1, len(tokens) + 1)}
    assert len(distinct_prefixes) <= len(computed) <= 1.02 * len(distinct_prefixes)  # two trees may share a token


@pytest.mark.vllm
def test_vllm_draws_each_turn_from_the_whole_episode_and_drops_what_an_interrupt_left(tiny):
    config = config_for(tiny(), {"rollout.engine": "vllm", "cluster.ray": False})
    with workers_for(config) as (worker,):
        engine = EnginePool([worker])
        engine.advance({99: Turn(0, (5, 6), 1, 300)}, [99], Sampling(300, 1, ()), 0)
        assert_matches_reference(play(engine, 2), load_reference(tiny()))
