"""What a user should hear about their model before it trains."""

from typing import Any

from rlme.config import Config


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
