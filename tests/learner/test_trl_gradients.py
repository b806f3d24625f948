"""TRL's GRPOTrainer as the oracle: the same samples and rewards must give the same gradient at each update."""

from dataclasses import replace

import pytest
import torch
from helpers import config_for, load_reference, perturb, random_groups, relative_error, sequence_of
from tiny import make_tokenizer

from rlme.algorithms.advantages import compute_advantages
from rlme.learner.learner import Learner

SAMPLES, LONGEST, RATE = 4, 9, 0.03
PPO = {"objective": "ppo", "ratio": "token", "advantage": "standardised"}
METHODS = {
    "grpo": ({"loss_type": "grpo"}, PPO | {"aggregation": "sequence_mean"}),
    "dr_grpo": (
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        PPO | {"aggregation": "constant", "advantage": "centred"},
    ),
    "dapo": ({"loss_type": "dapo", "epsilon_high": 0.28}, PPO | {"clip_high": 0.28}),
    "cispo": (
        {"loss_type": "cispo", "scale_rewards": "none", "epsilon_high": 1.1, "importance_sampling_level": "sequence"},
        {"ratio_cap": 1.1},
    ),
    "cispo_token": ({"loss_type": "cispo", "epsilon_high": 1.1}, PPO | {"objective": "cispo", "ratio_cap": 1.1}),
    "gspo": (
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        PPO | {"aggregation": "sequence_mean", "ratio": "sequence"},
    ),
    "entropy": (
        {"loss_type": "grpo", "entropy_coef": 0.5},
        PPO | {"aggregation": "sequence_mean", "entropy_bonus": 0.5},
    ),
    "grpo_kl": ({"loss_type": "grpo", "beta": 0.5}, PPO | {"aggregation": "sequence_mean", "kl": 0.5}),
}


def record_gradients(optimizer, named_parameters):
    recorded, trained = [], [(name, weight) for name, weight in named_parameters if weight.requires_grad]
    optimizer.register_step_pre_hook(
        lambda *_: recorded.append({name.removeprefix("base_model.model."): w.grad.clone() for name, w in trained})
    )
    return recorded


def trl_gradients(model, groups, options, folder):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    samples = [sample for group in groups for sample in group]

    def given_samples(prompts, trainer):
        return {
            "prompt_ids": [list(sample.prompt) for sample in samples],
            "completion_ids": [list(sample.continuation) for sample in samples],
            "logprobs": None,
        }

    def given_rewards(completions, **_):
        return [sample.weight for sample in samples]

    arguments = GRPOConfig(
        folder,
        per_device_train_batch_size=len(samples),
        num_generations=SAMPLES,
        max_completion_length=LONGEST,
        temperature=0.8,
        num_iterations=2,
        max_steps=2,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], RATE)
    recorded = record_gradients(optimizer, model.named_parameters())
    GRPOTrainer(
        model,
        given_rewards,
        arguments,
        Dataset.from_list([{"prompt": "unused"}] * len(groups)),
        processing_class=make_tokenizer(),
        rollout_func=given_samples,
        optimizers=(optimizer, None),
    ).train()
    return recorded


CASES = [(kind, method, 0) for kind in ("llama", "qwen3", "gpt2") for method in ("grpo", "dr_grpo", "dapo", "cispo")]
CASES += [("llama", "cispo", 4), ("gpt2", "dapo", 4), ("qwen3", "grpo", 4)]
CASES += [("llama", "cispo_token", 0), ("llama", "gspo", 0), ("llama", "entropy", 4)]


@pytest.mark.parametrize(("kind", "method", "rank"), [*CASES, ("llama", "grpo_kl", 0)])
def test_two_updates_on_one_batch_have_trls_gradients(tiny, tmp_path, monkeypatch, kind, method, rank):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    theirs, ours = METHODS[method]
    settings = {f"learner.{key}": value for key, value in ours.items()} | {
        "learner.epochs": 2,
        "learner.max_grad_norm": 0,
        "learner.sampler_cap": 0,
        "learner.learning_rate": RATE,
        "model.lora_rank": rank,
        "rollout.max_tokens": LONGEST,
        "rollout.temperature": 0.8,
    }
    learner = perturb(Learner(config_for(tiny(kind), settings)), 0.02)
    # The random numbers serve as rewards here. The last group is flat.
    groups = random_groups(3, groups=3, samples=SAMPLES, longest=LONGEST)
    groups[-1] = [replace(sample, weight=0.5) for sample in groups[-1]]
    if kind == "gpt2":
        # TRL pads prompts on the left and passes no positions, which shifts GPT-2's learned ones.
        for group in groups:
            group[:] = [sequence_of((sample.prompt * 3)[:6], sample.continuation, sample.weight) for sample in group]
    expected = trl_gradients(load_reference(tiny(kind), learner.weights()), groups, theirs, tmp_path)

    # Plain SGD on both sides: Adam's first step would blow rounding errors up to the size of the rate.
    learner.optimizer = torch.optim.SGD(learner.policy.parameters.values(), RATE)
    found = record_gradients(learner.optimizer, learner.policy.parameters.items())
    for group in groups:
        advantages = compute_advantages([sample.weight for sample in group], learner.settings.advantage)
        group[:] = [replace(sample, weight=advantage) for sample, advantage in zip(group, advantages, strict=True)]
    learner.update(groups, 1)

    assert len(found) == len(expected) == 2
    assert relative_error(found[0], expected[0]) < 1e-4
    assert relative_error(found[1], expected[1]) < 1e-4
    assert relative_error(found[1], found[0]) > 0.01, "the second update must be off-policy"
