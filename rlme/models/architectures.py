"""What can be known about a model without its weights: its config, and anything unusual about its architecture.

An architecture that transformers lacks is a plugin: a subclass of `Architecture`, listed in pyproject.toml under the
entry-point group `rlme.architectures` by its `model_type`.
"""

from collections.abc import Callable
from importlib.metadata import entry_points
from logging import getLogger
from pathlib import Path
from typing import Any

from rlme.core import UserError
from rlme.core.names import ARCHITECTURE_GROUP
from rlme.models.sources import whole_model_behind

FIRST_WITH_BFLOAT16 = (8, 0)  # CUDA's compute capability: Ampere. Older cards only emulate it, slowly
# The model types whose activations pass float16's largest number. vLLM refuses the same ones.
_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")


class Architecture:
    """How rlme must treat a family of models. This base class stands for every ordinary transformer."""

    vllm_obstacle = ""  # why vLLM cannot run it, where it cannot

    def register(self) -> None:
        """Let transformers' Auto classes open it."""

    def builtin_folder(self, name: str) -> Path | None:
        """The folder of the model called `name`, if that is a `builtin:` model that this plugin makes."""
        return None

    def make_missing_weights(self, name: str, say: Callable[[str], None]) -> None:
        """Called just before the model loads, so that a dry run never waits for a built-in model to be made."""

    def check_trainable(self, name: str, model_config: Any) -> None:
        """Raise `UserError` where a model with this config cannot be trained."""
        if is_classifier(model_config):
            raise UserError(f"{name} is a sequence classifier, which writes nothing. Give a language model as --model.")

    def describe(self, model_config: Any) -> str:
        """A few words for the first lines of a run."""
        return ""

    def passes(self, model_config: Any) -> int:
        """How many times a token goes through the layers. The memory for activations and caches grows with it."""
        return 1


def architecture_of(model_config: Any) -> Architecture:
    """The plugin for this model's type, or the ordinary architecture."""
    for plugin in entry_points(group=ARCHITECTURE_GROUP, name=model_config.model_type):
        return plugin.load()()
    return Architecture()


def has_towers(model_config: Any) -> bool:
    """Whether the language model is one part among others, such as a vision tower."""
    return model_config.get_text_config() is not model_config


def is_classifier(model_config: Any) -> bool:
    """Whether its weights are those of a sequence classifier, such as a reward model."""
    classes = [*(model_config.architectures or ()), *getattr(model_config, "auto_map", ())]
    has_head_for_text = any(name.endswith("ForCausalLM") for name in classes)
    return not has_head_for_text and any(name.endswith("ForSequenceClassification") for name in classes)


def automatic_dtype(model_config: Any, on_gpu: bool, has_bfloat16: bool) -> str:
    """What `model.dtype=auto` means: 16 bits on an NVIDIA GPU, in a form that suits the card and the model."""
    if not on_gpu:
        return "float32"
    if has_bfloat16:
        return "bfloat16"
    return "float32" if overflows_in_float16(model_config) else "float16"


def overflows_in_float16(model_config: Any) -> bool:
    return model_config is not None and model_config.model_type in _OVERFLOW_IN_FLOAT16


def length_to_serve(model_config: Any, needed: int, wanted: int) -> int:
    """The most tokens to set the workers up for: `wanted`, which has room to spare, unless that changes the model.

    With LongRoPE, as in Phi, a worker that is set up for more than the model's original length stretches the
    positions of every sequence. So a run whose sequences fit in that length is kept within it.
    """
    rope = getattr(model_config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and needed <= rope["original_max_position_embeddings"]:
        return min(wanted, rope["original_max_position_embeddings"])
    return wanted


def find_builtin_model(name: str) -> str:
    """The folder that a `builtin:` name stands for. Any other name comes back as it is."""
    for architecture in _all_plugins():
        if folder := architecture.builtin_folder(name):
            return str(folder)
    return name


def load_model_config(name: str, trust_remote_code: bool) -> Any:
    """The model's config.json, as transformers reads it."""
    from transformers import AutoConfig

    name = whole_model_behind(name)
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except ValueError:
        # Registering a plugin imports its modelling code, which is slow. So it waits for a type that is unknown.
        for architecture in _all_plugins():
            architecture.register()
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def quiet_transformers() -> None:
    """Turn off the progress bars and notices of transformers and the hub, which would break up rlme's own output."""
    from huggingface_hub.utils import disable_progress_bars, logging
    from transformers.utils import logging as transformers_logging

    logging.set_verbosity_error()
    disable_progress_bars()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    getLogger("bitsandbytes").setLevel("ERROR")  # PEFT imports it, and it asks for a kernel that rlme does not use


def _all_plugins() -> list[Architecture]:
    return [plugin.load()() for plugin in entry_points(group=ARCHITECTURE_GROUP)]
