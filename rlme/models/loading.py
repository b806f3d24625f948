"""Loads a transformers model for an engine, the learner or an export, and finds its parts."""

from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)
from transformers.pytorch_utils import Conv1D

from rlme.config.schema import ModelConfig
from rlme.core import UserError, Weights, first_line
from rlme.models.architectures import load_model_config, quiet_transformers
from rlme.models.devices import best_device


def load_model(config: ModelConfig, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """Load a causal or an encoder-decoder model, in eval mode.

    It stays in eval mode even while it trains: with dropout, the learner would score a sample
    differently from the engine that drew it.
    """
    quiet_transformers()
    trust_remote_code = config.trust_remote_code
    try:
        auto_class = auto_class_for(load_model_config(config.name, trust_remote_code))
        model = auto_class.from_pretrained(config.name, dtype=dtype, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the weights of {config.name} ({first_line(error)}). Name a complete language model."
        ) from None
    return model.to(device or best_device()).eval()


def empty_model(model_config: Any, trust_remote_code: bool = False) -> Any:
    """Build the model with its shapes alone, and no memory behind them."""
    with torch.device("meta"):
        return auto_class_for(model_config).from_config(model_config, trust_remote_code=trust_remote_code)


def auto_class_for(model_config: Any) -> Any:
    """Choose the class of transformers that opens this model as a language model."""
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
        if type(module) in (torch.nn.Linear, Conv1D):
            layers[name] = module
    return layers


def merge_trained_weights(model: Any, weights: Weights) -> None:
    """Turn the model that a run began with into the one that it trained, in place.

    Adapters are merged into its weights. The weights of a whole model replace them.
    """
    tensors = {name: torch.from_numpy(array) for name, array in weights.tensors.items()}
    if not weights.lora:
        model.load_state_dict(tensors, strict=False)  # not strict, as a tied weight is saved once
        return

    from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

    is_transposed = any(type(layer) is Conv1D for layer in linear_layers(model).values())
    peft_model = get_peft_model(model, LoraConfig(**weights.lora, fan_in_fan_out=is_transposed))
    set_peft_model_state_dict(peft_model, tensors)
    peft_model.merge_and_unload()
