import pytest
import torch
from helpers import config_for, gradient, load_reference, perturb, random_groups, reference_logprobs, relative_error

import rlme
from rlme.learner.learner import Learner
from rlme.models.quantized import QuantizedLinear

bitsandbytes = pytest.importorskip("bitsandbytes")


def test_the_weights_are_those_of_bitsandbytes_own_layers_and_take_their_room():
    torch.manual_seed(0)
    layer = torch.nn.Linear(128, 96)
    nf4 = bitsandbytes.nn.Params4bit(layer.weight.data.clone(), quant_type="nf4", compress_statistics=False).to("cpu")
    int8 = bitsandbytes.nn.Int8Params(layer.weight.data.clone(), requires_grad=False).to("cpu")
    expected = {
        "4bit": bitsandbytes.functional.dequantize_4bit(nf4.data, nf4.quant_state),
        "8bit": int8.data * int8.SCB[:, None] / 127,
    }
    for bits, weight in expected.items():
        ours = QuantizedLinear(layer, bits, torch.device("cpu"))
        torch.testing.assert_close(ours.weight, weight)
        assert 8 * ours.packed.nbytes / layer.weight.numel() == int(bits[0])


def test_the_gradient_is_that_of_a_plain_model_with_the_rounded_weights(tiny):
    learner = perturb(Learner(config_for(tiny(), {"model.quantize": "4bit"})))
    reference = load_reference(tiny(), learner.weights())
    for name, layer in learner.policy.model.named_modules():
        if isinstance(layer, QuantizedLinear):
            reference.base_model.model.get_submodule(name).weight.data = layer.weight
    sequences = [sequence for group in random_groups(1) for sequence in group]
    learner.settings = learner.settings.changed({"sampler_cap": 0})
    summed = sum(one.weight * reference_logprobs(reference, one.prompt, one.continuation).sum() for one in sequences)
    (-summed / sum(len(one.continuation) for one in sequences)).backward()
    expected = {
        name.removeprefix("base_model.model."): w.grad for name, w in reference.named_parameters() if w.requires_grad
    }
    assert relative_error(gradient(learner, [sequences]), expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "bits", "dtype"), [("llama", "4bit", "float32"), ("gpt2", 8, "float32"), ("qwen3", "nf4", "bfloat16")]
)
def test_engine_and_learner_agree_and_the_export_is_the_trained_model(train, tiny, tmp_path, capsys, kind, bits, dtype):
    run = train({"model.quantize": bits, "model.dtype": dtype}, model=tiny(kind), reward="random", steps=3)
    assert max(line["logprob_gap"] for line in run.metrics) < (1e-4 if dtype == "float32" else 0.05)
    exported = rlme.export(run, tmp_path / "export")
    assert "weights that they were trained on, and not into the original ones" in capsys.readouterr().err
    if dtype == "float32":
        again = train(model=exported, reward="random", steps=1)
        assert [line["text"] for line in again.eval_rollouts[:4]] == [line["text"] for line in run.eval_rollouts[-4:]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.lora_rank": 0}, "needs LoRA"),
        ({"learner.shard": True}, "cannot split"),
        ({"rollout.engine": "vllm"}, "vLLM cannot hold"),
        ({"model.quantize": 3}, "'4bit' or '8bit'"),
    ],
)
def test_what_cannot_be_quantized_is_refused(train, no_weights, settings, message):
    with pytest.raises(rlme.UserError, match=message):
        train({"model.quantize": "4bit"} | settings, reward="random")
