"""Loads a transformers model for an engine, the learner or an export, and finds its parts."""

import weakref
from collections.abc import Iterable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    FineGrainedFP8Config,
    Mxfp4Config,
)
from transformers.pytorch_utils import Conv1D

from rlme.config.schema import ModelConfig
from rlme.core import UserError, Weights, first_line
from rlme.core.tokens import adapter_name
from rlme.models.architectures import has_towers, is_classifier, load_model_config, quiet_transformers
from rlme.models.devices import best_device
from rlme.models.products import float32_linear
from rlme.models.quantized import QuantizedLinear

# gpt-oss and Ministral 3 are published in these formats, whose kernels have no backward pass.
_UNPACKED_FORMATS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def load_model(
    config: ModelConfig, dtype: torch.dtype, device: torch.device | None = None, max_length: int | None = None
) -> Any:
    """Load a language model or a classifier, in eval mode. `max_length` is the run's longest sequence.

    It stays in eval mode even while it trains: with dropout, the learner would score a sample
    differently from the engine that drew it.
    """
    quiet_transformers()
    trust_remote_code = config.trust_remote_code
    try:
        model_config = load_model_config(config.name, trust_remote_code)
        model = auto_class_for(model_config).from_pretrained(
            config.name, dtype=dtype, trust_remote_code=trust_remote_code, **_loading_options(model_config)
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the weights of {config.name} ({first_line(error)}). Name a complete language model."
        ) from None
    for weight in model.parameters():
        if weight.dtype == torch.bfloat16:  # MXFP4 unpacks to this, whatever was asked for
            weight.data = weight.data.to(dtype)
    if max_length:
        _pin_rotary_frequencies(model, max_length)
    head = model.get_output_embeddings()
    if head in linear_layers(model).values():
        # See head.py. The reference is weak, so that a head that is replaced is freed at once.
        head.forward = partial(_float32_forward, weakref.proxy(head))
    device = device or best_device()
    if config.quantize != "none":
        for name in list(adapted_layers(model)):  # one at a time, so that the device never holds them all whole
            model.set_submodule(name, QuantizedLinear(model.get_submodule(name), config.quantize, device))
    return model.to(device).eval()


def _loading_options(model_config: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if getattr(model_config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # transformers' default leaves the cap out
    quantization = getattr(model_config, "quantization_config", None) or {}
    if quantization_class := _UNPACKED_FORMATS.get(quantization.get("quant_method", "")):
        options["quantization_config"] = quantization_class(dequantize=True)
    return options


def _pin_rotary_frequencies(model: Any, max_length: int) -> None:
    """Give every sequence the frequencies of the longest, as vLLM does.

    Some kinds of RoPE, such as Phi's, choose them by the longest sequence in each batch. A reply's
    log-probs would then depend on its batch.
    """
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("longrope", "dynamic"):
            module(torch.zeros(1), torch.tensor([[max_length - 1]]))
            module.rope_type = "default"  # which leaves the frequencies as they are


def _float32_forward(layer: Any, inputs: Tensor) -> Tensor:
    return float32_linear(inputs, layer.weight, layer.bias)


def twin_of(model: Any) -> Any:
    """Copy a model's modules and config, but not its weights, which the two then share."""
    already_copied = {id(weight): weight for weight in model.parameters()}
    return deepcopy(model, already_copied)


def empty_model(model_config: Any, trust_remote_code: bool = False) -> Any:
    """Build the model with its shapes alone, and no memory behind them."""
    with torch.device("meta"):
        return auto_class_for(model_config).from_config(model_config, trust_remote_code=trust_remote_code)


def auto_class_for(model_config: Any) -> Any:
    """Choose the class of transformers that opens this model with its trained head."""
    if is_classifier(model_config):
        return AutoModelForSequenceClassification
    if model_config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    kind = type(model_config)
    if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText  # such as Mistral 3, which opens only with its vision tower
    return AutoModelForCausalLM


def linear_layers(model: Any) -> dict[str, Any]:
    """Find the model's linear layers, by name. GPT-2's Conv1D is one, with a transposed weight."""
    layers = {}
    for name, module in model.named_modules():
        if type(module) in (torch.nn.Linear, QuantizedLinear, Conv1D):
            layers[name] = module
    return layers


def language_model(model: Any) -> Any:
    """Find the part of a causal model that turns tokens into hidden states."""
    return model.get_decoder() if has_towers(model.config) else model.base_model


def language_modules(model: Any) -> set[torch.nn.Module]:
    """Find the modules that text passes through: all but those of a vision or an audio tower."""
    if not has_towers(model.config):
        return set(model.modules())
    return {*language_model(model).modules(), model.get_output_embeddings()}


def tower_weights(model: Any) -> set[Tensor]:
    """Find the weights that text does not pass through."""
    text_weights = {weight for module in language_modules(model) for weight in module.parameters(recurse=False)}
    return set(model.parameters()) - text_weights


def is_in_a_tower(model: Any, name: str) -> bool:
    """Say whether a weight's name leads into one of the modules that text does not pass through."""
    text_modules = language_modules(model)
    for module_name, module in model.named_modules():
        if name.startswith(f"{module_name}.") and text_modules.isdisjoint(module.modules()):
            return True
    return False


def adapted_layers(model: Any) -> dict[str, Any]:
    """Find the layers that LoRA adapts, by name: the language model's linear layers, but for the head."""
    modules = language_modules(model) - {model.get_output_embeddings()}
    return {name: layer for name, layer in linear_layers(model).items() if layer in modules}


def merge_trained_weights(model: Any, weights: Weights) -> None:
    """Turn the model that a run began with into the one that it trained, in place.

    Adapters are merged into its weights. The weights of a whole model replace them.
    """
    tensors = {name: torch.from_numpy(array) for name, array in weights.tensors.items()}
    if not weights.lora:
        model.load_state_dict(tensors, strict=False)  # not strict, as a tied weight is saved once
        return

    layers = linear_layers(model)
    check_adapters_have_layers(weights, layers)
    scale = weights.lora["lora_alpha"] / weights.lora["r"]
    for name, layer in layers.items():
        if (up := tensors.get(adapter_name(f"{name}.lora_B.weight"))) is not None:
            update = scale * (up @ tensors[adapter_name(f"{name}.lora_A.weight")])
            layer.weight.data += update.T if type(layer) is Conv1D else update


def check_adapters_have_layers(weights: Weights, layer_names: Iterable[str]) -> None:
    """Refuse an adapter that would be dropped, which would pass the untrained model off as the trained one."""
    known_names = {adapter_name(f"{name}.lora_B.weight") for name in layer_names}
    for name, array in weights.tensors.items():
        if ".lora_B." in name and name not in known_names and array.any():
            raise UserError(f"The model has no layer for the adapter's {name}. Give the model that the run began with.")
