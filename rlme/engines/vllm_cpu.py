"""What vLLM's build for the CPU needs, and its builds for GPUs do not. The tests run on that build."""

from typing import Any

KV_CACHE_BYTES = 2**30


def options(skeleton: Any) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM` that are for the CPU alone."""
    return {
        # A seeded request crashes vLLM if its prefill is split over two passes.
        "enable_chunked_prefill": False,
        # A model with a recurrent state, such as Qwen3.5, caches a prefix only by such a split.
        "enable_prefix_caching": not skeleton._is_stateful,
        "enforce_eager": True,
        "kv_cache_memory_bytes": KV_CACHE_BYTES,
    }


def use_plain_experts() -> None:
    """With LoRA on, vLLM picks a GPU's kernel for a mixture's experts. Ours have no adapters, and need none."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    FusedMoEConfig.is_lora_enabled = property(fget=lambda _: False, fset=lambda *_: None)


def repack_weights(model: Any) -> None:
    """A tied head and a mixture's experts compute from packed weights, which a reload does not pack anew."""
    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if type(module).__name__ == "ParallelLMHead" and hasattr(module, "cpu_linear"):
            method.process_weights_after_loading(module)
        elif hasattr(module, "w13_weight"):
            method.moe_kernel.fused_experts.process_weights_after_loading(module)
