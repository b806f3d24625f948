"""Settles the settings that depend on this machine."""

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


def settle(config: Config) -> tuple[Config, str]:
    """The settings with the engine and the precision chosen, and why that engine."""
    has_vllm, has_gpu = find_spec("vllm") is not None, bool(gpu_names())
    engine, reason = config.rollout.engine, "as asked"
    if "vllm" in (engine, config.judging.engine) and not has_vllm:
        raise UserError("vLLM is not installed. Install rlme's `vllm` extra, or choose the transformers engine.")
    if config.cluster.gpus != "auto" and config.cluster.gpus > len(gpu_names()):
        raise UserError(
            f"cluster.gpus is {config.cluster.gpus}, but this machine has {len(gpu_names())}. Lower it, or drop it."
        )
    if engine == "auto":
        engine = "vllm" if has_vllm and has_gpu else "transformers"
        reason = "vLLM is not installed" if not has_vllm else "there is a GPU" if has_gpu else "there is no GPU"
    dtype = config.model.dtype if config.model.dtype != "auto" else "bfloat16" if has_gpu else "float32"
    changes = {
        "rollout": config.rollout.model_copy(update={"engine": engine}),
        "model": config.model.model_copy(update={"dtype": dtype}),
    }
    return config.model_copy(update=changes), reason
