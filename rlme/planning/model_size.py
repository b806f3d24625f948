"""Reads the dimensions that a model's memory depends on, from a copy of it that has shapes and no weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rlme.cluster.placement import Job
from rlme.config.schema import ModelConfig
from rlme.models.architectures import architecture_of, load_model_config
from rlme.models.lean_layers import has_lean_layers
from rlme.models.loading import adapted_layers, empty_model, language_model, tower_weights
from rlme.models.paths import config_allows_sharing

# These compute their activation function in several steps, and each step makes a tensor.
_STEPWISE_ACTIVATIONS = ("NewGELUActivation", "FastGELUActivation", "GptOssExperts")
_BITS_OF_SCALES = 0.75  # for each packed weight, with the padding that kernels add
_USUAL_STATE_SIZE = 128  # of a recurrent layer that does not name its own


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """Counts of numbers, not of bytes. A width is for one token, and is summed over all the layers."""

    weights: int
    tower_weights: int  # of a vision tower, which no token passes through
    linear_weights: int  # of the linear layers but the head
    head_weights: int
    is_tied: bool  # the head is the embeddings
    packed_weights: int  # that a quantized checkpoint holds in fewer bits, as vLLM keeps them
    packed_bits: float  # for each of those, with its share of the scales
    is_quantized: bool
    can_share_prefixes: bool
    has_fused_attention: bool
    has_fused_activation: bool
    has_lean_layers: bool
    caps_logits: bool
    vocabulary: int
    hidden_size: int
    layers: int
    passes: int  # of a token through the layers
    attention_heads: int

    linear_inputs: int  # the widths of the linear layers but the head
    linear_outputs: int
    inner_width: int  # of the outputs that stay inside a feed-forward block
    expert_width: int  # inputs plus outputs of the experts that one token goes to
    norm_width: int
    query_width: int
    key_width: int  # the values' is the same
    recurrent_width: int  # of the values of linear-attention and state-space layers
    state: int  # that those layers keep for one sequence, however long it is


ModelSizes = Mapping[str, ModelSize]  # by the model's name


def model_sizes(jobs: Iterable[Job]) -> ModelSizes:
    models = {job.config.model.name: job.config.model for job in jobs}
    return {name: model_size(model) for name, model in models.items()}


def model_size(settings: ModelConfig) -> ModelSize:
    model_config = load_model_config(settings.name, settings.trust_remote_code)
    text_config = model_config.get_text_config()
    model = empty_model(model_config, settings.trust_remote_code)
    # A classifier has next to no head. It is counted as a tied one, which overstates its work.
    head = model.get_output_embeddings() or model.get_input_embeddings()
    decoder = language_model(model)
    modules = list(decoder.modules())

    linear_shapes = [_inputs_and_outputs(layer) for layer in adapted_layers(model).values()]
    heads = getattr(text_config, "num_attention_heads", 1)
    query_widths, key_widths = _attention_widths(modules, heads, text_config.hidden_size)
    recurrent_layers = [module for module in modules if hasattr(module, "A_log")]  # their rate of decay
    quantization = getattr(model_config, "quantization_config", None) or {}
    return ModelSize(
        weights=sum(weight.numel() for weight in model.parameters()),
        tower_weights=sum(weight.numel() for weight in tower_weights(model)),
        linear_weights=sum(inputs * outputs for inputs, outputs in linear_shapes),
        head_weights=head.weight.numel(),
        is_tied=head.weight is model.get_input_embeddings().weight,
        packed_weights=_packed_weights(model, quantization),
        packed_bits=_packed_bits(quantization),
        is_quantized=bool(quantization),
        can_share_prefixes=config_allows_sharing(model_config) and not recurrent_layers,
        has_fused_attention=_has_fused_attention(modules, text_config),
        has_fused_activation=not any(type(module).__name__ in _STEPWISE_ACTIVATIONS for module in modules),
        has_lean_layers=has_lean_layers(decoder),
        caps_logits=bool(getattr(text_config, "final_logit_softcapping", None)),
        vocabulary=head.weight.shape[0],
        hidden_size=text_config.hidden_size,
        layers=text_config.num_hidden_layers,
        passes=architecture_of(model_config).passes(model_config),
        attention_heads=heads,
        linear_inputs=sum(inputs for inputs, _ in linear_shapes),
        linear_outputs=sum(outputs for _, outputs in linear_shapes),
        inner_width=_inner_width(model, text_config.hidden_size),
        expert_width=_expert_width(decoder, text_config),
        norm_width=_norm_width(decoder, heads),
        query_width=query_widths,
        key_width=key_widths,
        recurrent_width=sum(_recurrent_width(layer, text_config) for layer in recurrent_layers),
        state=sum(_recurrent_width(layer, text_config) * _state_size(layer) for layer in recurrent_layers),
    )


def _packed_weights(model: Any, quantization: dict[str, Any]) -> int:
    """MXFP4 packs the experts, and other formats the linear layers too."""
    if not quantization:
        return 0
    weights = _expert_stacks(model)
    if quantization.get("quant_method") != "mxfp4":
        weights += [layer.weight for layer in adapted_layers(model).values()]
    return sum(weight.numel() for weight in weights)


def _packed_bits(quantization: dict[str, Any]) -> float:
    usual_bits = 4 if quantization.get("quant_method") == "mxfp4" else 8
    return quantization.get("bits", usual_bits) + _BITS_OF_SCALES


def _inputs_and_outputs(layer: Any) -> tuple[int, int]:
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, torch.nn.Linear) else (rows, columns)  # GPT-2's is transposed


def _attention_widths(modules: list[Any], heads: int, hidden_size: int) -> tuple[int, int]:
    """The widths of the queries and of the keys. They are read from each layer, since layers may differ."""
    queries = keys = 0
    for module in modules:
        if _is_attention(module) and not any(map(_is_attention, module.children())):
            width = heads * getattr(module, "head_dim", hidden_size // heads)
            queries += width
            keys += width // getattr(module, "num_key_value_groups", 1)
    return queries, keys


def _is_attention(module: Any) -> bool:
    return type(module).__name__.endswith("Attention") and not hasattr(module, "A_log")


def _has_fused_attention(modules: list[Any], text_config: Any) -> bool:
    """torch's fused kernels take no cap on the scores, no sinks, and none of T5's biases."""
    has_sinks = any(hasattr(module, "sinks") for module in modules)
    return not (has_sinks or getattr(text_config, "attn_logit_softcapping", None) or text_config.is_encoder_decoder)


def _inner_width(model: Any, hidden_size: int) -> int:
    width = 0
    for name, layer in adapted_layers(model).items():
        parent = model.get_submodule(name.rpartition(".")[0])
        inputs, outputs = _inputs_and_outputs(layer)
        if inputs == hidden_size and not _is_attention(parent) and not hasattr(parent, "A_log"):
            width += outputs
    return width


def _expert_stacks(model: Any) -> list[Any]:
    """transformers stacks a layer's experts into weights of [expert, rows, columns]."""
    return [weight for name, weight in model.named_parameters() if "experts" in name and weight.ndim == 3]


def _expert_width(decoder: Any, text_config: Any) -> int:
    experts_per_token = getattr(text_config, "num_experts_per_tok", None) or getattr(text_config, "top_k_experts", 0)
    return (experts_per_token or 1) * sum(sum(stack.shape[1:]) for stack in _expert_stacks(decoder))


def _norm_width(decoder: Any, heads: int) -> int:
    """A norm inside an attention layer runs on each head."""
    width = 0
    for parent in decoder.modules():
        for name, module in parent.named_children():
            if "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None:
                is_per_head = _is_attention(parent) and len(module.weight) == getattr(parent, "head_dim", 0)
                repeats = heads if is_per_head else 1
                if is_per_head and name.startswith("k"):
                    repeats //= getattr(parent, "num_key_value_groups", 1)
                width += repeats * len(module.weight)
    return width


def _recurrent_width(layer: Any, text_config: Any) -> int:
    return layer.out_proj.in_features if hasattr(layer, "out_proj") else text_config.hidden_size


def _state_size(layer: Any) -> int:
    """How many numbers the layer's state has for each number of its values."""
    return getattr(layer, "head_k_dim", None) or getattr(layer, "ssm_state_size", _USUAL_STATE_SIZE)
