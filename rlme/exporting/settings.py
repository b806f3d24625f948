"""Makes an export behave as its model did in training: its prompts, where its replies end, and how they are drawn."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlme.config import Config
from rlme.data.tokenizer import Tokenizer
from rlme.data.tokenizer_files import EXPORT_FILE
from rlme.exporting.template import export_template, gives_trained_prompts, words_around_question
from rlme.rollout.stops import find_stops


def save_tokenizer(
    config: Config, tokenizer: Tokenizer, folder: Path, warn: Callable[[str], None], *, has_tools: bool
) -> None:
    """Write the tokenizer with the chat template and the end token of training. This changes `tokenizer`."""
    settings = {
        f"prompt.{key}": getattr(config.prompt, key) for key in ("system", "opening", "chat", "verbatim", "thinking")
    }
    settings["rollout.stop"] = config.rollout.stop
    if words_around_question(config.prompt.template):
        settings["prompt.template"] = config.prompt.template
    else:
        warn(f"prompt.template needs more than a question, so word each request as it does: {config.prompt.template}")

    template = export_template(config, tokenizer, has_tools)
    if not gives_trained_prompts(template, config, tokenizer, has_tools):
        warn("The export's chat template does not give exactly the prompts of training. `rlme data` prints those.")

    hf_tokenizer = tokenizer.hf_tokenizer
    # llama.cpp knows only the tokenizer's end token, and a base model's is not the one that ends a turn.
    if config.prompt.chat and (end_of_turn := tokenizer.leading_control_token(tokenizer.end_of_turn)) is not None:
        hf_tokenizer.eos_token = hf_tokenizer.convert_ids_to_tokens(end_of_turn)
    if template:
        exported = {"settings": settings, "chat_template": hf_tokenizer.chat_template}
        (folder / EXPORT_FILE).write_text(json.dumps(exported, indent=2) + "\n", encoding="utf-8")
        hf_tokenizer.chat_template = template
    tokenizer.save(folder)


def generation_config(config: Config, tokenizer: Tokenizer, original: Any) -> Any:
    """The stops and the sampling of training. The base model's top-k and penalties never applied there."""
    from transformers import GenerationConfig

    rollout = config.rollout
    stops = find_stops(config, tokenizer)
    sampling = {"temperature": rollout.temperature, "top_p": rollout.top_p, "top_k": rollout.top_k}
    samples = original.do_sample or sampling != {"temperature": 1, "top_p": 1, "top_k": 0}
    return GenerationConfig(
        bos_token_id=original.bos_token_id,
        pad_token_id=original.pad_token_id,
        eos_token_id=list(stops.tokens) or None,
        stop_strings=list(stops.strings) or None,
        **({"do_sample": True, **sampling} if samples else {}),
    )
