"""Which engine and precision a model gets, before it loads."""

import pytest
from helpers import config_for, scorer_for
from rlme.rewards import Judge
from transformers import AutoConfig

from rlme.core import UserError
from rlme.engines import vllm_support
from rlme.engines.choice import choose_engine, choose_judge_engine
from rlme.models.architectures import _OVERFLOW_IN_FLOAT16

MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


def choose(kind, settings=None, changes=None, **options):
    config = config_for("a model", {"model.dtype": "auto", "model.lora_rank": 8} | (settings or {}))
    model_config = AutoConfig.for_model(kind, **changes or {})
    config, _ = choose_engine(config, 1, model_config=model_config, assume_vllm=True, **options)
    return config.rollout.engine, config.model.dtype


def test_a_gpu_without_bfloat16_gets_float16_unless_the_model_overflows_in_it():
    assert choose("llama") == ("vllm", "bfloat16")
    assert choose("llama", has_bfloat16=False) == ("vllm", "float16")
    assert choose("gemma2", has_bfloat16=False) == ("transformers", "float32")
    assert choose("gemma2", {"model.lora_rank": 0}, has_bfloat16=False) == ("vllm", "float32")


def test_a_precision_that_cannot_work_is_refused():
    with pytest.raises(UserError, match=r"no bfloat16. Set model.dtype to auto"):
        choose("llama", {"model.dtype": "bfloat16"}, has_bfloat16=False)
    with pytest.raises(UserError, match="overflows in float16"):
        choose("gemma3", {"model.dtype": "float16"})
    with pytest.raises(UserError, match="a judge overflows in float16"):
        choose_judge_engine(
            config_for("a model", {"model.dtype": "float16"}), "a judge", AutoConfig.for_model("gemma2")
        )


def test_vllm_serves_a_quantized_model_only_in_its_precision_and_with_its_weights():
    assert choose("gpt_oss", changes=MXFP4)[0] == "vllm"
    assert choose("gpt_oss", changes=MXFP4, has_bfloat16=False)[0] == "transformers"
    assert choose("llama", {"model.lora_rank": 0}, MXFP4)[0] == "transformers"
    assert choose("llama", {"model.lora_rank": 0}, MXFP4, trains=False)[0] == "vllm"


def test_a_judge_that_vllm_cannot_serve_falls_back_with_a_note_unless_vllm_was_asked_for(family):
    warnings = []
    with scorer_for(Judge("Good?", model=family("Qwen3.5")), settings={"rollout.engine": "vllm"}, warnings=warnings):
        assert any("runs on the transformers engine: vLLM's kernels" in warning for warning in warnings)
    with pytest.raises(UserError, match=r"Drop judging\.engine"):
        choose_judge_engine(config_for("a model", {"judging.engine": "vllm"}), "judge", AutoConfig.for_model("qwen3_5"))


@pytest.mark.vllm
def test_an_architecture_that_vllm_lacks_falls_back():
    assert choose("rwkv", changes={"architectures": ["RwkvForCausalLM"]})[0] == "transformers"
    with pytest.raises(UserError, match="vLLM does not have RwkvForCausalLM"):
        choose("rwkv", {"rollout.engine": "vllm"}, {"architectures": ["RwkvForCausalLM"]})


@pytest.mark.slow
@pytest.mark.vllm
def test_what_is_read_from_vllms_source_is_what_vllm_says():
    from vllm import ModelRegistry
    from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS
    from vllm.model_executor.models import supports_lora
    from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS, _TRANSFORMERS_SUPPORTED_MODELS

    assert set(_OVERFLOW_IN_FLOAT16) == set(_FLOAT16_NOT_SUPPORTED_MODELS)
    models = vllm_support.registered_models()
    assert set(models) == set(ModelRegistry.get_supported_archs())

    said = {}
    for architecture in _TEXT_GENERATION_MODELS | _TRANSFORMERS_SUPPORTED_MODELS:
        if model_class := ModelRegistry._try_load_model_cls(architecture):  # some need a GPU's libraries
            said[architecture] = supports_lora(model_class)
    assert len(said) > 80
    assert {architecture: vllm_support.has_lora(*models[architecture]) for architecture in said} == said
