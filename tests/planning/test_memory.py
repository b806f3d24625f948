"""The memory estimate, against the measured peaks of real learners and engines on the CPU."""

import random
from functools import cache

import pytest
from families import FAMILIES
from helpers import config_for
from peaks import estimated_and_measured, save_sized_family

LOWEST, HIGHEST = 0.88, 1.5  # the estimate, over the measurement


@pytest.fixture(scope="module")
def sized_family(tmp_path_factory):
    return cache(lambda name, **sizes: save_sized_family(tmp_path_factory.mktemp("sized"), name, **sizes))


def ratio(model, role, prompt_tokens, settings):
    usual = {"rollout.engine": "transformers", "rollout.prompts": 2, "rollout.samples": 3, "eval.size": 0}
    estimated, measured = estimated_and_measured(config_for(model, usual | settings), role, prompt_tokens)
    print(f"{estimated / measured:.2f} of {measured / 1e6:.0f} MB: {role}, {prompt_tokens}, {settings}")
    return estimated / measured


@pytest.mark.parametrize(
    ("role", "prompt_tokens", "settings"),
    [
        ("learner", 30, {"model.dtype": "bfloat16", "rollout.max_tokens": 50}),
        ("learner", 300, {"model.lora_rank": 0, "rollout.max_tokens": 60, "learner.micro_batch_tokens": 64}),
        ("learner", 100, {"learner.recompute": True, "learner.kl": 0.1, "rollout.max_tokens": 50}),
        ("rollout", 200, {"rollout.max_tokens": 8}),
    ],
)
def test_the_estimate_is_close_to_the_measured_peak(sized_family, role, prompt_tokens, settings):
    assert LOWEST < ratio(sized_family("Qwen3"), role, prompt_tokens, settings) < HIGHEST


@pytest.mark.slow
@pytest.mark.parametrize("role", ["learner", "learner again", "rollout", "judge"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_estimate_is_close_for_every_family_under_random_settings(sized_family, name, role):
    rng = random.Random(f"{role} of {name}")
    sizes = {"hidden": rng.choice([128, 256]), "layers": rng.choice([4, 8]), "inner": rng.choice([2, 4])}
    model = sized_family(name, vocabulary=rng.choice([1000, 8000, 32000]), **sizes)
    settings = {
        "model.dtype": rng.choice(["float32", "bfloat16"]),
        "model.lora_rank": rng.choice([0, 16]),
        "learner.kl": rng.choice([0, 0.1]),
        "learner.recompute": rng.random() < 0.3,
        "learner.share_prefixes": rng.random() < 0.85,
        "learner.micro_batch_tokens": rng.choice([128, 400, 1024]),
        "rollout.samples": rng.choice([2, 5]),
        "rollout.max_tokens": rng.choice([10, 20] if role == "rollout" else [20, 70, 150]),
    }
    assert LOWEST < ratio(model, role.split()[0], rng.choice([15, 120, 500]), settings) < HIGHEST
