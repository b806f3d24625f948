"""`--model` with an earlier run, or with anyone's PEFT adapter."""

import json
import shutil

import pytest
import torch
from helpers import load_reference
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from tiny import make_tokenizer

import rlme

IDS = torch.tensor([[5, 6, 7, 8, 9]])


def replies(run, step):
    return [line["text"] for line in run.eval_rollouts if line["step"] == step]


def save_adapter(base, folder, tokenizer=None, **options):
    model = load_reference(base)
    if tokenizer:
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = get_peft_model(
        model, LoraConfig(r=3, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **options)
    ).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("rank", "inside"), [(16, ""), (0, ""), (0, "checkpoints/step-000002")])
def test_a_run_starts_from_what_another_trained_and_outlives_it(train, tmp_path, rank, inside):
    first = train({"model.lora_rank": rank}, reward="random")
    assert replies(first, 2) != replies(first, 0)
    whole = train({"learner.kl": 0.1}, model=first.path / inside, reward="random", steps=2)
    assert replies(whole, 0) == replies(first, 2)
    assert whole.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)

    part = train({"learner.kl": 0.1, "eval.every": 0}, model=first.path / inside, reward="random", steps=1)
    shutil.rmtree(first.path)
    moved = rlme.train(resume=part.path.rename(tmp_path / "moved"), steps=2)
    assert moved.config["model"]["name"] == whole.config["model"]["name"]
    assert replies(moved, 2) == replies(whole, 2)
    by_peft = AutoPeftModelForCausalLM.from_pretrained(whole.path / "model")
    torch.testing.assert_close(
        load_reference(rlme.export(moved, tmp_path / "export"))(IDS).logits, by_peft(IDS).logits, atol=1e-4, rtol=0
    )


def test_the_judge_self_is_the_model_that_the_run_starts_from(train, tiny, tmp_path):
    first = train(reward="random")
    settings = {"audit.quick_prompts": 0}
    from_run = train(settings, model=first, reward="judge", steps=1)
    from_export = train(settings, model=rlme.export(first, tmp_path / "export"), reward="judge", steps=1)
    assert from_run.rollouts == from_export.rollouts
    by_base = train(settings, model=first, reward="judge", judge=tiny(), steps=1)
    assert by_base.metrics[0]["reward"] != pytest.approx(from_run.metrics[0]["reward"], abs=1e-3)


@pytest.mark.parametrize("kind", ["dora", "new tokens"])
def test_anyones_adapter_is_merged_as_peft_runs_it(train, tiny, tmp_path, kind):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(20)])
    options = (
        {"use_dora": True, "use_rslora": True}
        if kind == "dora"
        else {"tokenizer": tokenizer, "modules_to_save": ["embed_tokens", "lm_head"]}
    )
    adapted = save_adapter(tiny(tie_word_embeddings=True), tmp_path / "adapter", **options)
    run = train(model=tmp_path / "adapter", reward="random", steps=1)
    torch.testing.assert_close(load_reference(run.path / "start")(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "/gone"}, "adapter for the model /gone"),
        ({"num_virtual_tokens": 4}, "tuned prompt"),
        (None, "has no adapter_model"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(train, tiny, tmp_path, no_weights, change, message):
    save_adapter(tiny(), tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (change or {})))
    if not change:
        path.with_name("adapter_model.safetensors").unlink()
    with pytest.raises(rlme.UserError, match=message):
        train(model=path.parent, reward="random")


def test_an_adapter_for_other_layers_is_not_passed_off_as_trained(train, tiny, tmp_path):
    save_adapter(tiny(), tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(path.read_text().replace("up_proj", "down_proj"))
    with pytest.raises(rlme.UserError, match="cannot be merged"):
        train(model=path.parent, reward="random")


def test_another_form_of_prompt_is_warned_of(train, cli):
    first = train({"prompt.system": "Be brief."}, reward="random", steps=1)
    outcome = cli("train", "--model", first.path, "--reward=random", "--set=rollout.max_tokens=8", "--dry-run")
    assert """pass --set 'prompt.system="Be brief."'""" in outcome.out
