"""Each architecture takes the fastest path that gives transformers' own log-probs and gradient."""

import json
from pathlib import Path

import pytest
import torch
from families import FAMILIES
from helpers import config_for, gradient, load_reference, perturb, reference_logprobs, relative_error, sequence_of
from safetensors.torch import load_file, save_file

from rlme.core import LogprobQuery, Request, Sampling
from rlme.engines.transformers_engine import TransformersEngine
from rlme.learner.learner import Learner
from rlme.models.paths import ForwardPath

PROMPTS = [tuple(range(10, 13)), tuple(range(20, 40)), tuple(range(50, 58))]
TREE = ForwardPath(shares_prefixes=True, has_separate_head=True)
ROWS = ForwardPath(shares_prefixes=False, has_separate_head=True)
OWN_LOGITS = ForwardPath(shares_prefixes=False, has_separate_head=False)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
OTHERS = {
    "cohere": (TREE, {}),
    "granite": (TREE, {"logits_scaling": 4.0}),
    # Its window is in its mask alone, where our attention would not see it.
    "qwen2_moe": (ROWS, EXPERTS | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "lfm2": (ROWS, {"layer_types": ["conv", "full_attention"]}),
    # Its cache takes in left padding.
    "recurrent_gemma": (OWN_LOGITS, {"lru_width": 64, "attention_window_size": 8, "num_hidden_layers": 3}),
}


def sample(engine, prompts=PROMPTS):
    """Replies end at several lengths, most of them past the windows."""
    return engine.generate([Request(prompt, (1, 2, 3)) for prompt in prompts], Sampling(12, 1.0, tuple(range(30))))


def check_against_transformers(folder, path):
    config = config_for(folder, {"model.lora_rank": 4, "learner.micro_batch_tokens": 30})
    learner = perturb(Learner(config), 0.02)
    engine = TransformersEngine(config)
    engine.load(learner.weights())
    assert engine.path == learner.policy.path == path

    passes = []
    engine.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    groups = sample(engine)
    passes.clear()
    assert sample(engine) == groups
    assert len(passes) <= (12 if path.shares_prefixes or engine._pads else 12 + 17)

    reference = load_reference(folder, learner.weights())
    token_count = sum(len(reply.tokens) for group in groups for reply in group)
    sequences = []
    for prompt, group in zip(PROMPTS, groups, strict=True):
        (scores,) = engine.score([LogprobQuery(prompt, tuple(reply.tokens for reply in group))])
        for advantage, reply, score in zip((-1.0, 0.3, 0.7), group, scores, strict=True):
            expected = reference_logprobs(reference, prompt, reply.tokens)
            assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert score == pytest.approx(expected.sum().item(), abs=1e-3)
            (-advantage * expected.sum() / token_count).backward()
            sequences.append(sequence_of(prompt, reply.tokens, advantage, reply.logprobs))

    expected = {name.removeprefix("base_model.model."): weight.grad for name, weight in reference.named_parameters()}
    expected = {name: grad for name, grad in expected.items() if grad is not None}
    assert relative_error(gradient(learner, [sequences]), expected) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_samples_in_one_batch_with_transformers_logprobs_and_gradient(family, name):
    check_against_transformers(family(name), ROWS if name == "Qwen3.5" else TREE)


@pytest.mark.parametrize("kind", OTHERS)
def test_so_do_architectures_with_other_oddities(tiny, kind):
    path, changes = OTHERS[kind]
    check_against_transformers(tiny(kind, **changes), path)


@pytest.mark.parametrize(("max_length", "length"), [(256, 20), (512, 300)])
def test_phis_positions_follow_the_runs_length_and_not_the_batchs(family, max_length, length):
    """Past 256 tokens, transformers changes the frequencies of every token in the batch."""
    folder = family("Phi-4-mini")
    prompt = tuple(4 + index for index in range(length))
    engine = TransformersEngine(config_for(folder), max_length)
    query, short, long = (LogprobQuery(tokens, ((7, 8),)) for tokens in (prompt, prompt[:9], prompt * 2))

    expected = reference_logprobs(load_reference(folder), prompt, (7, 8)).sum().item()
    assert engine.score([query]) == [[pytest.approx(expected, abs=1e-4)]]
    assert engine.score([short, long])[0] == pytest.approx(engine.score([short])[0], abs=1e-4)


def test_a_checkpoint_in_fp8_is_unpacked_and_trains(tiny, tmp_path):
    original = Path(tiny())
    tensors = load_file(original / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 1 / 64)
    save_file(tensors, tmp_path / "model.safetensors")
    quantization = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | quantization))

    groups = [[sequence_of((5, 6, 7), (8, 9, 10))]]
    found, expected = (gradient(perturb(Learner(config_for(str(path)))), groups) for path in (tmp_path, original))
    assert 0 < relative_error(found, expected) < 0.3  # fp8 keeps three bits


@pytest.mark.parametrize("rank", [0, 4])
def test_gpt_oss_in_mxfp4_is_unpacked_and_trains(family, tmp_path, rank):
    original = Path(family("gpt-oss"))
    tensors = load_file(original / "model.safetensors")
    for name in [name for name in tensors if "experts" in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        # Each byte holds two numbers, here both 1.0, and a scale of 122 stands for 2 ** -5.
        tensors[name + "_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        tensors[name + "_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    quantization = {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | quantization))

    learner = Learner(config_for(str(tmp_path), {"model.lora_rank": rank}))
    experts = learner.policy.model.model.layers[0].mlp.experts.down_proj
    assert experts.dtype == torch.float32 and (experts == 2**-5).all()
    assert learner.update([[sequence_of((5, 6, 7), (8, 9, 10))]], 1)["grad_norm"] > 0
    assert not hasattr(learner.policy.model.config, "quantization_config")
