"""The lean layers give transformers' own log-probs and gradient, and keep less for the backward pass."""

import pytest
import torch
from helpers import config_for, gradient, logprobs_of, perturb, random_groups, relative_error, sequence_of
from peaks import TensorPeak
from safetensors.torch import load_file, save_file
from tiny import save_model

from rlme.learner.learner import Learner

WINDOW = {"sliding_window": 5}
KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2},
}


def is_lean(learner):
    return "forward" in vars(learner.policy.model.model.rotary_emb)


def with_uneven_norms(folder):
    """A new model's norms are all ones and its biases zeros, which would hide a slip in either."""
    tensors = load_file(f"{folder}/model.safetensors")
    for tensor in tensors.values():
        if tensor.ndim == 1:
            tensor += 0.5 * torch.randn_like(tensor)
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize("kind", KINDS)
def test_they_match_the_models_own_layers(tmp_path, kind, lora_rank):
    folder = with_uneven_norms(save_model(tmp_path, kind, **KINDS[kind]))
    settings = {"model.lora_rank": lora_rank, "rollout.temperature": 0.7, "learner.micro_batch_tokens": 16}
    lean = Learner(config_for(folder, settings))
    plain = Learner(config_for(folder, settings | {"learner.share_prefixes": False}))
    assert is_lean(lean) and not is_lean(plain)
    perturb(lean)
    plain.policy.model.load_state_dict(lean.policy.model.state_dict())

    groups = random_groups(seed=3)
    assert relative_error(gradient(lean, groups), gradient(plain, groups)) < 1e-4
    torch.testing.assert_close(logprobs_of(lean, groups[0][0]), logprobs_of(plain, groups[0][0]), atol=1e-4, rtol=0)


def test_a_layer_that_computes_something_else_is_left_as_it_is(tiny, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    assert not is_lean(Learner(config_for(tiny(hidden_act="gelu"))))
    assert not is_lean(Learner(config_for(tiny(sliding_window=8, layer_types=["full_attention"] * 2))))
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, rows: 2 * forward(mlp, rows))
    learner = Learner(config_for(tiny()))
    assert learner.shares_prefixes() and not is_lean(learner)


def test_they_take_less_memory_in_training(tiny, monkeypatch):
    config = config_for(tiny(num_hidden_layers=8, intermediate_size=192))
    groups = [[sequence_of(tuple(range(4, 300)), (5, 6, 7))]]
    lean = Learner(config)
    monkeypatch.setattr("rlme.models.paths.has_lean_layers", lambda _: False)
    usual = Learner(config)
    peaks = []
    for learner in (lean, usual):
        with TensorPeak([]) as counter:
            gradient(learner, groups)
        peaks.append(counter.peak)
    assert peaks[0] < 0.8 * peaks[1]
