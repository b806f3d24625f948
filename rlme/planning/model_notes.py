"""What a user should hear about their model before it trains."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from rlme.config import Config
from rlme.store.saved_weights import find_saved_weights


def frozen_experts_note(config: Config, model_config: Any) -> str:
    """Say how much of a mixture of experts LoRA leaves out. For any other run, return ""."""
    settings = model_config.get_text_config().to_dict()
    if not config.model.lora_rank or not any("expert" in name and value for name, value in settings.items()):
        return ""

    from rlme.models.loading import adapted_layers, empty_model

    model = empty_model(model_config, config.model.trust_remote_code)
    adapted = {layer.weight for layer in adapted_layers(model).values()}
    frozen_count = 0
    for name, weight in model.named_parameters():
        if "expert" in name and weight not in adapted:
            frozen_count += weight.numel()
    if not frozen_count:
        return ""
    return (
        f"This model is a mixture of experts, and LoRA adapts only its attention and any dense layers. The routed "
        f"experts, {frozen_count / model.num_parameters():.0%} of its weights, stay as they are. "
        "To train them too, --set model.lora_rank=0."
    )


def starting_model_notes(config: Config) -> Iterator[str]:
    """Where `model.name` is an earlier run: the ways in which this run does not meet that model as it was trained."""
    saved = find_saved_weights(config.model.name)
    if not saved:
        return
    earlier = saved.config
    flags = []
    for key in ("system", "opening", "chat", "thinking"):
        if (value := getattr(earlier.prompt, key)) != getattr(config.prompt, key):
            flags.append("--set " + shlex.quote(f"prompt.{key}={json.dumps(value, ensure_ascii=False)}"))
    if flags:
        yield f"{saved.run.path} was trained on prompts of another form. To keep that form, pass {' '.join(flags)}."
    if config.model.quantize != "none":
        yield f"{saved.run.path} is merged and then quantized, so this run starts only near what it trained."
