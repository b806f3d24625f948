"""The work that is timed, as rlme's settings. TRL is given the same."""

import json
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlme.cluster.hardware import Hardware, this_machine
from rlme.config import Config, Flags, resolve
from rlme.data.dataset import load_splits
from rlme.data.order import batch_indices
from rlme.data.prompts import Prompt, Prompts
from rlme.data.tokenizer import Tokenizer
from rlme.engines.choice import choose_engine

Settings = Mapping[str, Any]

FIXED_SIZES = {"long_prompts": (256, 32), "long_replies": (32, 128)}
_COMMON = {"eval.size": 0, "checkpoint.every": 0, "seed": 1}


def config_of(settings: Settings) -> Config:
    """The settings in full, with this machine's precision and engine written in."""
    machine = this_machine()
    has_bfloat16 = Hardware([machine], machine.gpus).has_bfloat16
    config, _ = choose_engine(resolve(Flags(setup="small", values=settings)), machine.gpus, has_bfloat16=has_bfloat16)
    return config


def small(steps: int) -> Settings:
    return _COMMON | {"reward": "verifiable", "steps": steps}


def fixed(name: str, folder: Path) -> Settings:
    """One of `FIXED_SIZES`, on the `small` setup's model with replies that never stop."""
    prompt_tokens, reply_tokens = FIXED_SIZES[name]
    model = endless(config_of({}).model.name, folder / "endless")
    data = random_words(model, 12, prompt_tokens, folder / f"{name}.jsonl")
    return random_work(model, data, prompts=4, reply_tokens=reply_tokens)


def random_work(model: str, data: str, *, prompts: int, reply_tokens: int) -> Settings:
    """Two steps on prompts of `random_words`, with random rewards, so that nothing merges or is skipped."""
    return _COMMON | {
        "steps": 2,
        "reward": "bench.work:chance",
        "model.name": model,
        "data.train": data,
        "prompt.chat": False,
        "prompt.opening": "",
        "rollout.prompts": prompts,
        "rollout.samples": 8,
        "rollout.max_tokens": reply_tokens,
    }


def chance(completions: list[str], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def endless(name: str, folder: Path) -> str:
    """A copy of the model whose end token lies beyond its output layer, so that it is never drawn."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if not folder.exists():
        model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        tokenizer.add_tokens([f"<unused{n}>" for n in range(model.config.vocab_size - len(tokenizer))])
        tokenizer.add_special_tokens({"eos_token": "<never>"})
        model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def random_words(model: str, rows: int, tokens: int, path: Path) -> str:
    """Each word is one token, and the prompt's closing newline is another."""
    tokenizer, rng = Tokenizer(model), random.Random(0)
    texts = [tokenizer.decode([token]) for token in range(min(8000, len(tokenizer.hf_tokenizer)))]
    words = [text for text in texts if text[:1] == " " and text[1:].isalpha() and len(tokenizer.encode(text * 2)) == 2]
    lines = [json.dumps({"question": "".join(rng.choices(words, k=tokens - 1))}) for _ in range(rows)]
    path.write_text("\n".join(lines))
    return str(path)


def prompts_in_order(config: Config) -> list[Prompt]:
    """As rlme's run meets them."""
    prompts = Prompts(load_splits(config, None, None, print)[0], config, Tokenizer(config.model.name))
    steps = range(1, config.steps + 1)
    return [
        prompts[row] for step in steps for row in batch_indices(len(prompts), config.rollout.prompts, config.seed, step)
    ]
