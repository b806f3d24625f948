"""Chooses the engine and the precision where the settings say `auto`, from the hardware and the model.

To add an engine, implement `Engine` (core/tokens.py) and list its class in `ENGINES`. Then add its
name to `RolloutConfig.engine` in config/schema.py.
"""

from importlib.util import find_spec
from typing import Any

from rlme.config import Config
from rlme.core import UserError
from rlme.engines.vllm_support import find_obstacle
from rlme.models.architectures import architecture_of, automatic_dtype, overflows_in_float16

CLASSIFIER = "classifier"  # for a reward model; no setting chooses it
# By name, so that only the worker that runs an engine imports it.
ENGINES = {
    "transformers": "rlme.engines.transformers_engine:TransformersEngine",
    "vllm": "rlme.engines.vllm_engine:VllmEngine",
    CLASSIFIER: "rlme.engines.classifier:ClassifierEngine",
}


def gpu_names() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def choose_engine(
    config: Config,
    gpus: int,
    *,
    model_config: Any = None,
    trains: bool = True,
    has_bfloat16: bool = True,
    assume_vllm: bool = False,
) -> tuple[Config, str]:
    """Returns the settings with both choices written in, and the reason for that engine.

    `model_config` is transformers' config of the model, and `has_bfloat16` is about the GPUs.
    `assume_vllm` is for a dry run that plans for another machine.
    """
    has_vllm = assume_vllm or find_spec("vllm") is not None
    dtype = _choose_dtype(config, gpus, has_bfloat16, model_config)
    vllm_obstacle = architecture_of(model_config).vllm_obstacle if model_config else ""
    if config.model.quantize != "none":
        _check_quantizing(config.model.name, model_config)
        vllm_obstacle = "vLLM cannot hold the weights of model.quantize"
    wants_vllm = config.rollout.engine == "vllm" or (config.rollout.engine == "auto" and gpus > 0)
    if wants_vllm and has_vllm and model_config and not vllm_obstacle:
        uses_lora = config.model.lora_rank > 0
        vllm_obstacle = find_obstacle(model_config, dtype, uses_lora=uses_lora, reloads=trains and not uses_lora)
    if not vllm_obstacle and gpus and config.model.lora_rank and dtype == "float32":
        vllm_obstacle = "vLLM's GPU kernels for LoRA take no float32"

    engine: str = config.rollout.engine
    reason = "as the settings say"
    if engine == "vllm" and vllm_obstacle:
        raise UserError(f"{vllm_obstacle}. Drop --engine, or choose transformers.")
    if "vllm" in (engine, config.judging.engine) and not has_vllm:
        raise UserError("vLLM is not installed. Install rlme's `vllm` extra, or choose the transformers engine.")
    if engine == "auto":
        engine, reason = _automatic_engine(has_vllm, gpus, vllm_obstacle)

    if config.rollout.tensor_parallel > 1 and not (engine == "vllm" and gpus):
        raise UserError(f"rollout.tensor_parallel needs vLLM on GPUs, not {engine} ({reason}). Drop it.")
    return config.changed({"rollout.engine": engine, "model.dtype": dtype}), reason


def choose_judge_engine(config: Config, name: str, model_config: Any) -> tuple[str, str]:
    """Returns the engine for a judge with a worker of its own, and a note if that is not the one wanted."""
    check_float16(config.model.dtype, name, model_config)
    is_automatic = config.judging.engine == "auto"
    wanted_engine = config.rollout.engine if is_automatic else config.judging.engine
    # A judge such as flan-t5 is small, and always runs on transformers.
    if wanted_engine != "vllm" or model_config.is_encoder_decoder:
        return "transformers", ""

    obstacle = architecture_of(model_config).vllm_obstacle or find_obstacle(model_config, config.model.dtype)
    if not obstacle:
        return "vllm", ""
    if not is_automatic:
        raise UserError(f"The judge {name} cannot run on vLLM: {obstacle}. Drop judging.engine.")
    return "transformers", f"The judge {name} runs on the transformers engine: {obstacle}."


def _check_quantizing(name: str, model_config: Any) -> None:
    if not find_spec("bitsandbytes"):
        raise UserError("model.quantize needs bitsandbytes, which is not installed. Install rlme's `quantize` extra.")
    if getattr(model_config, "quantization_config", None):
        raise UserError(f"{name} is quantized already. Drop model.quantize, or give the model's unquantized form.")


def _choose_dtype(config: Config, gpus: int, has_bfloat16: bool, model_config: Any) -> str:
    dtype = config.model.dtype
    if dtype == "bfloat16" and gpus and not has_bfloat16:
        raise UserError("This GPU has no bfloat16. Set model.dtype to auto, which picks a precision that it has.")
    if dtype != "auto":
        check_float16(dtype, config.model.name, model_config)
        return dtype
    return automatic_dtype(model_config, gpus > 0, has_bfloat16)


def check_float16(dtype: str, name: str, model_config: Any) -> None:
    if dtype == "float16" and overflows_in_float16(model_config):
        raise UserError(f"{name} overflows in float16. Set model.dtype to float32, or choose another model.")


def _automatic_engine(has_vllm: bool, gpus: int, vllm_obstacle: str) -> tuple[str, str]:
    if vllm_obstacle:
        return "transformers", vllm_obstacle
    if not has_vllm:
        return "transformers", "vLLM is not installed"
    if not gpus:
        return "transformers", "there is no GPU"
    return "vllm", "there is a GPU"
