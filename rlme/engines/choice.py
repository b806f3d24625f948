"""Settles the settings that depend on the hardware."""

from importlib.util import find_spec

from rlme.config import Config
from rlme.core import UserError

ENGINES = {
    "transformers": "rlme.engines.transformers_engine:TransformersEngine",
    "vllm": "rlme.engines.vllm_engine:VllmEngine",
}


def gpu_names() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def settle(config: Config, gpus: int, *, is_imagined: bool = False, is_looped: bool = False) -> tuple[Config, str]:
    """The settings with the engine and the precision chosen, and why that engine. Imagined GPUs come with vLLM."""
    has_vllm = is_imagined or find_spec("vllm") is not None
    engine, reason = config.rollout.engine, "as the settings say"
    dtype = config.model.dtype if config.model.dtype != "auto" else "bfloat16" if gpus else "float32"
    obstacles = {
        "vLLM does not run looped models": is_looped,
        "vLLM's GPU kernels for LoRA take no float32": gpus and config.model.lora_rank and dtype == "float32",
    }
    if engine != "transformers" and (obstacle := next((own for own, holds in obstacles.items() if holds), None)):
        if engine == "vllm":
            raise UserError(f"{obstacle}. Drop --engine, or choose transformers.")
        engine, reason = "transformers", obstacle
    if "vllm" in (engine, config.judging.engine) and not has_vllm:
        raise UserError("vLLM is not installed. Install rlme's `vllm` extra, or choose the transformers engine.")
    if engine == "auto":
        engine = "vllm" if has_vllm and gpus else "transformers"
        reason = "vLLM is not installed" if not has_vllm else "there is a GPU" if gpus else "there is no GPU"
    if config.rollout.tensor_parallel > 1 and not (engine == "vllm" and gpus):
        raise UserError(f"rollout.tensor_parallel needs vLLM on GPUs, not {engine} ({reason}). Drop it.")
    return config.changed({"rollout.engine": engine, "model.dtype": dtype}), reason
