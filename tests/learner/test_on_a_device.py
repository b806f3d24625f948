"""How the update treats a device that has little memory, and that it must not wait for."""

from contextlib import nullcontext

import pytest
import torch
from helpers import config_for, perturb, random_groups, relative_error
from safetensors.torch import load_file, save_file

import rlme
from rlme.learner.learner import FrozenLogprobs, Learner
from rlme.learner.transfer import tensors_to_send
from rlme.store.checkpoints import LEARNER_FILE

SHORTAGE = "CUDA out of memory. Tried to allocate 2.00 GiB."


def limit_passes_to(tokens, model):
    """Fail a longer pass as a full GPU would: in its backward half, with part of a gradient made."""

    def fail(_gradient=None):
        raise torch.OutOfMemoryError(SHORTAGE)

    def check(_layer, _inputs, outputs):
        if outputs.shape[1] > tokens:
            outputs.register_hook(fail) if outputs.requires_grad else fail()

    model.model.layers[0].register_forward_hook(check)


@pytest.mark.parametrize("kl", [0.0, 0.1])
def test_running_out_of_memory_halves_the_micro_batch_and_changes_no_update(tiny, kl):
    settings = {"learner.kl": kl, "learner.minibatches": 2, "learner.epsilon": 1e-6}
    cramped, roomy = (perturb(Learner(config_for(tiny(), settings))) for _ in range(2))
    limit_passes_to(40, cramped.policy.model)
    groups = random_groups(0, groups=6, samples=6, longest=12)
    found, expected = (learner.update(groups, 1) for learner in (cramped, roomy))
    assert found.pop("micro_batch_tokens") in (16, 32)
    assert found == pytest.approx(expected, rel=1e-4)
    assert relative_error(cramped.policy.parameters, roomy.policy.parameters) < 1e-5


def test_the_user_hears_of_the_halving_or_that_it_did_not_help(train, monkeypatch):
    def give_learners_room_for(tokens, build=Learner.__init__):
        def build_with_a_limit(learner, *arguments):
            build(learner, *arguments)
            limit_passes_to(tokens, learner.policy.model)

        monkeypatch.setattr(Learner, "__init__", build_with_a_limit)

    give_learners_room_for(200)
    run = train({"rollout.prompts": 6}, reward="random")
    assert any("ran out of memory, and goes on" in warning for warning in run.info["warnings"])

    give_learners_room_for(0)
    with pytest.raises(rlme.RlmeError, match="learner ran out of memory"):
        train(reward="random")


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("name", ["Qwen3", "Gemma 2"])
def test_the_passes_of_an_update_never_wait_for_the_device(family, monkeypatch, name, rank):
    """A tensor on the meta device has no values, so reading one fails, as does mixing it with the CPU's."""
    monkeypatch.setattr("rlme.learner.adapters.suits_onednn", lambda _: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    settings = {"model.lora_rank": rank, "learner.micro_batch_tokens": 30}
    learner = Learner(config_for(family(name), settings))
    learner.policy.model.to("meta")
    sequences = [sequence for group in random_groups(0, longest=20) for sequence in group]
    totals = learner._backward_my_share(sequences, [1.0] * len(sequences), FrozenLogprobs(), 1.0)
    assert totals["loss"].is_meta
    assert all(weight.grad is not None for weight in learner.policy.parameters.values())


@pytest.mark.parametrize("rank", [0, 4])
def test_a_vision_tower_does_not_train_and_a_checkpoint_that_holds_one_loads(family, tmp_path, rank):
    config = config_for(family("Gemma 3"), {"model.lora_rank": rank})
    learner = Learner(config)
    assert all("language_model" in name for name in learner.policy.parameters)
    learner.update(random_groups(0), 1)
    learner.save_state(str(tmp_path))

    tower = {"weight/model.vision_tower.encoder.layers.0.mlp.fc1.lora_B.default.weight": torch.zeros(32, 4)}
    save_file(load_file(tmp_path / LEARNER_FILE) | tower, tmp_path / LEARNER_FILE)
    resumed = Learner(config)
    resumed.load_state(str(tmp_path))
    assert relative_error(resumed.policy.parameters, learner.policy.parameters) == 0

    stranger = {"weight/model.language_model.layers.7.mlp.up_proj.weight": torch.zeros(1)}
    save_file(load_file(tmp_path / LEARNER_FILE) | stranger, tmp_path / LEARNER_FILE)
    with pytest.raises(rlme.UserError, match=r"has no model\.language_model\.layers\.7"):
        resumed.load_state(str(tmp_path))


def test_a_transfer_sends_a_checkpoints_buffers_too_and_a_tied_weight_once(family):
    model = Learner(config_for(family("Gemma 4"), {"model.lora_rank": 0})).policy.model
    assert set(tensors_to_send(model)) == set(model.state_dict()) - {"lm_head.weight"}
    assert set(tensors_to_send(model)) > set(dict(model.named_parameters()))
