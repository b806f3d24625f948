"""Gives the learner's weights and adapters the names under which vLLM finds their layers.

One layer can have three names. For Qwen3.5 these are:

    model.layers.0.mlp.up_proj                    in the learner, which opens only the language model
    model.language_model.layers.0.mlp.up_proj     in the checkpoint
    language_model.model.layers.0.mlp.up_proj     in vLLM, which opens the model with its vision parts

vLLM reads a checkpoint's names, and transformers knows how to write them. A mixture's experts, which
it fuses in memory, are split again on the way. So a weight is first converted as if to be saved, and
a name that then leads nowhere in vLLM's model is put under its language model.

A `skeleton` is the learner's model with shapes and no values. The functions that take vLLM's `model`
run in its workers, through `LLM.apply_model`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlme.core.tokens import PEFT_PREFIX
from rlme.models.loading import linear_layers


def accept_learners_weights(model: Any, skeleton: Any) -> None:
    """Have `model.load_weights` take the learner's tensors. A reload and a GPU transfer both end in it."""
    load_weights = model.load_weights

    def convert(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for learner_name, tensor in weights:  # one at a time, since splitting makes copies
            if learner_name in skeleton.all_tied_weights_keys:  # a checkpoint has a tied weight once
                continue
            for name, part in revert_weight_conversion(skeleton, {learner_name: tensor}).items():
                yield _placed(model, name), part

    model.load_weights = lambda weights: load_weights(convert(weights))


def checkpoint_layer_names(skeleton: Any) -> dict[str, str]:
    """Map each layer that can have an adapter to its name in a checkpoint."""
    head = skeleton.get_output_embeddings()
    names = {}
    for layer_name, layer in linear_layers(skeleton).items():
        saved = revert_weight_conversion(skeleton, {f"{layer_name}.weight": layer.weight})
        if layer is not head and len(saved) == 1:  # no adapter is served for a layer that is saved in pieces
            names[layer_name] = next(iter(saved)).removesuffix(".weight")
    return names


def vllm_layer_names(model: Any, checkpoint_names: Mapping[str, str]) -> dict[str, list[str]]:
    """Map each of the learner's layers to the layers in vLLM that must have its adapter."""
    names = {}
    for layer_name, checkpoint_name in checkpoint_names.items():
        name = _placed(model, checkpoint_name)
        names[layer_name] = [name]
        # Where keys also serve as values, as in the larger Gemma 4, vLLM has the layer twice.
        parent, _, short_name = layer_name.rpartition(".")
        if short_name == "k_proj" and f"{parent}.v_proj" not in checkpoint_names:
            names[layer_name].append(name.removesuffix("k_proj") + "v_proj")
    return names


def rename_adapters(tensors: Mapping[str, Any], vllm_names: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Rename PEFT's tensors for vLLM, and leave out the adapters that are zero and so change nothing."""
    renamed = {}
    for tensor_name, tensor in tensors.items():
        layer_name, marker, matrix = tensor_name.removeprefix(PEFT_PREFIX).partition(".lora_")
        if not tensors[f"{PEFT_PREFIX}{layer_name}.lora_B.weight"].any():
            continue
        for name in vllm_names.get(layer_name, [layer_name]):
            renamed[f"{PEFT_PREFIX}{name}{marker}{matrix}"] = tensor
    return renamed


def ignored_adapters(model: Any, adapter_id: int) -> list[str]:
    """List the loaded adapters that belong to no layer of vLLM's model. vLLM drops those without a word."""
    manager = model.lora_manager
    return sorted(set(manager.get_adapter(adapter_id).loras) - set(manager.modules))


def _placed(model: Any, name: str) -> str:
    """Put a name under vLLM's language model, if it leads nowhere from the top."""
    if not hasattr(model, "get_language_model"):
        return name
    parts = dict(model.named_children())
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    mapped_name = mapper.map_name(name) if mapper else name  # None for a weight that vLLM does not want
    if mapped_name is None or mapped_name.partition(".")[0] in parts:
        return name
    for prefix, part in parts.items():
        if part is model.get_language_model():
            return f"{prefix}.{name}"
    return name
