"""What must hold in the 16-bit precisions that GPUs use. The CPU computes in them too, only slowly."""

import shutil
from dataclasses import replace

import pytest
import torch
from helpers import config_for, gradient, perturb, random_groups, relative_error, sequence_of
from safetensors.torch import load_file, save_file

import rlme
from rlme.config.schema import ModelConfig
from rlme.core import LogprobQuery, Request, Sampling
from rlme.engines.transformers_engine import TransformersEngine
from rlme.learner import learner as learner_module
from rlme.learner import loss_scaling
from rlme.learner.learner import Learner
from rlme.models.devices import compute_dtype, device_for
from rlme.models.products import float32_linear


def edited_copy(original, folder, edit):
    shutil.copytree(original, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for name, tensor in tensors.items():
        edit(name, tensor)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("judge", ["llama", "t5", "Gemma 2", "Qwen3.5"])
def test_a_judges_verdicts_are_not_rounded_to_16_bits(tiny, family, judge, dtype):
    folder = tiny(judge) if judge.islower() else family(judge)
    engine = TransformersEngine(config_for(folder, {"model.dtype": dtype}))
    states = []
    engine.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    cap = getattr(engine.model.config, "final_logit_softcapping", None)

    for last_token in range(30, 35):
        ((yes, no),) = engine.score([LogprobQuery((5, 6, 7, last_token), ((20,), (21,)))])
        logits = states[-1].flatten().double() @ engine.model.get_output_embeddings().weight.double().T
        logits = cap * (logits / cap).tanh() if cap else logits
        assert yes - no == pytest.approx((logits[20] - logits[21]).item(), abs=1e-5)


def test_the_float32_product_has_the_usual_gradient():
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 16), (9000, 16), (9000,)])
    expected_outputs = torch.nn.functional.linear(inputs, weight, bias)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = float32_linear(inputs, weight, bias)
    slope = torch.randn(outputs.shape)
    gradients = [torch.autograd.grad(each, (inputs, weight, bias), slope) for each in (outputs, expected_outputs)]
    assert outputs.dtype == torch.float32
    for found, expected in zip(*gradients, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("rank", [0, 4])
def test_key_biases_in_the_hundreds_leave_the_gap_small_in_bfloat16(family, tmp_path, rank):
    """Qwen2's real checkpoints have such biases. They are largest where RoPE turns slowly."""

    def enlarge_biases(name, tensor):
        if name.endswith("k_proj.bias"):
            tensor.view(2, 16)[:, -1] = torch.tensor([300.0, -200.0])

    config = config_for(
        edited_copy(family("Qwen2.5"), tmp_path, enlarge_biases), {"model.dtype": "bfloat16", "model.lora_rank": rank}
    )
    prompt = tuple(range(20, 50))
    (replies,) = TransformersEngine(config).generate([Request(prompt, (1, 2, 3, 4))], Sampling(16, 1.0, ()))
    group = [sequence_of(prompt, reply.tokens, 1.0, reply.logprobs) for reply in replies]
    assert Learner(config).update([group], 1)["logprob_gap"] < 0.012


def float16_error(folder, rank, advantage_size):
    groups = [[replace(each, weight=each.weight * advantage_size) for each in group] for group in random_groups(0)]
    gradients = []
    for dtype in ("float16", "float32"):
        learner = perturb(Learner(config_for(folder, {"model.dtype": dtype, "model.lora_rank": rank})), 0.02)
        gradients.append(gradient(learner, groups))
    return relative_error(*gradients)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("advantage_size", [1e-12, 5e-5, 1.0, 1e7])
def test_float16_gives_the_gradient_of_float32_for_advantages_of_any_size(tiny, rank, advantage_size):
    assert float16_error(tiny(), rank, advantage_size) < 0.01


def test_without_loss_scaling_a_judges_small_advantages_would_be_lost(tiny, monkeypatch):
    monkeypatch.setattr(learner_module, "loss_factors", lambda *_: [1.0])
    assert float16_error(tiny(), 4, 5e-6) > 0.3


def test_a_float16_gradient_that_overflows_is_computed_again(tiny, monkeypatch):
    monkeypatch.setattr(loss_scaling, "_LARGEST_TOKEN_WEIGHT", 2**20)
    assert float16_error(tiny(), 0, 1.0) < 0.01


def test_a_float16_run_resumes_exactly(train):
    settings = {"model.dtype": "float16"}
    whole, first_half = (train(settings, reward="random", steps=steps) for steps in (4, 2))
    resumed = rlme.train(resume=first_half, steps=4)
    assert [line["grad_norm"] for line in resumed.metrics] == [line["grad_norm"] for line in whole.metrics]
    assert min(line["grad_norm"] for line in whole.metrics) > 0
    assert len({(run.path / "model/adapter_model.safetensors").read_bytes() for run in (whole, resumed)}) == 1


@pytest.mark.parametrize(
    ("name", "capability", "dtype"),
    [("Qwen3", (7, 5), torch.float16), ("Gemma 3", (7, 5), torch.float32), ("Gemma 3", (8, 0), torch.bfloat16)],
)
def test_a_card_without_bfloat16_computes_in_float16_if_the_model_can(family, monkeypatch, name, capability, dtype):
    settings = ModelConfig(name=family(name))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert compute_dtype(settings) == dtype


@pytest.mark.parametrize(
    ("settings", "device"), [({}, "mps"), ({"cluster.mps": False}, "cpu"), ({"learner.workers": 2}, "cpu")]
)
def test_apples_gpu_is_used_where_it_is_there(monkeypatch, settings, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert device_for(config_for("unused", settings)).type == device


def test_a_run_resumes_in_another_precision(train):
    run = train({"model.dtype": "bfloat16"}, reward="random", steps=1)
    run = rlme.train(resume=run, steps=2, settings={"model.dtype": "auto"})
    assert run.config["model"]["dtype"] == "float32"
    assert run.metrics[1]["logprob_gap"] < 1e-4 < run.metrics[0]["logprob_gap"]
