"""The model card of an export: what the model was trained for, how that went, and how to use it.

It may be published, so it has no held-out prompts, no paths and no endpoints' addresses.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from rlme.config import Config
from rlme.core import UserError
from rlme.core.names import short_name
from rlme.models.sources import adapter_folder, whole_model_behind
from rlme.store.saved_weights import SavedWeights, find_saved_weights

CURVES = "curves.png"
_MARKUP = re.compile(r"[\\`*_\[\]<>&#|~$]")


def model_card(saved: SavedWeights, config: Config, name: str, has_curves: bool) -> str:
    """`name` is what the export is called, and `config` holds the prompt settings that it carries."""
    base, *earlier_runs = reversed(_lineage(saved))
    metadata = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [rlme]"]
    if not PurePath(base).is_absolute():
        metadata.append(f"base_model: {json.dumps(base)}")
    method = "supervised training" if config.is_supervised else "reinforcement learning"
    if earlier_runs:
        method = f"earlier training and then {method}"

    paragraphs = [
        "\n".join(["---", *metadata, "---"]),
        f"# {_as_text(name)}",
        f"This is {_as_text(_public_name(base))} after {method} with rlme. {describe_merge(saved)}",
        "## What it was trained for",
        *_goal(saved, config),
        "## How that went",
        *([f"![The run's curves]({CURVES})"] if has_curves else []),
        *_verdict(saved),
        "## Use",
        *_usage(config, name),
        *_tools(saved),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _lineage(saved: SavedWeights) -> list[str]:
    """The model that the run began with, and as long as that is a run or an adapter that is still there, its own."""
    names = [saved.run.config["model"]["name"]]
    with suppress(UserError):
        while (earlier := find_saved_weights(names[-1])) and earlier.run.config["model"]["name"] not in names:
            names.append(earlier.run.config["model"]["name"])
        if Path(names[-1]).is_dir() and adapter_folder(names[-1]):
            names.append(whole_model_behind(names[-1]))
    return names


def describe_merge(saved: SavedWeights) -> str:
    model = saved.config.model
    if not model.lora_rank:
        return "All its weights were trained, and are saved in float32."
    if model.quantize == "none":
        return "The LoRA adapters are merged into the base model's weights, and saved in float32."
    return (
        f"The LoRA adapters are merged into the {model.quantize} weights that they were trained on, and not into "
        "the original ones. Those are unpacked, and saved in float32."
    )


def _goal(saved: SavedWeights, config: Config) -> Iterator[str]:
    if config.is_supervised:
        yield f"It was trained for {config.steps} steps to write the replies in its training data."
        return
    rewards = ", ".join(f"{short_name(name)} ({weight:g})" for name, weight in config.reward.items())
    yield f"It was trained for {config.steps} steps on these rewards, with their weights: {_as_text(rewards)}."
    for judge, questions in _questions(saved, config):
        yield f"The judge ({_as_text(judge)}) was asked:"
        yield _quoted("\n".join(questions))


def _questions(saved: SavedWeights, config: Config) -> Iterator[tuple[str, list[str]]]:
    """The model and the questions of each trained judge, be they from the settings or from an object in Python."""
    python_options = saved.run.info.get("python_options") or {}

    def options_of(name: str) -> dict[str, Any]:
        return config.rewards.get(name, {}) | python_options.get(name, {})

    for name in map(short_name, config.reward):
        if name == "concise":
            wrapped = options_of(name).get("reward", "judge")
            name = wrapped if isinstance(wrapped, str) else "judge"
        options = options_of(name)
        asked = options.get("criteria") or options.get("question")
        if name == "pairwise":
            asked = asked or options_of("judge").get("question")
        if asked:
            model = options.get("model") or options_of("judge").get("model", "self")
            yield ", ".join(map(_public_name, _as_list(model))), list(map(_wording, _as_list(asked)))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _wording(question: Any) -> str:
    """A question or a criterion may be a table, which has its weight too."""
    if isinstance(question, dict):
        return str(question.get("text") or question.get("question") or question)
    return str(question)


def _verdict(saved: SavedWeights) -> Iterator[str]:
    verdict = saved.run.verdict
    if not verdict:
        yield "The run has no verdict, since it had not ended."
        return
    yield f"Verdict: **{_as_text(verdict['outcome'])}**"
    yield "\n".join(f"- {_as_text(reason)}" for reason in verdict["reasons"])
    if saved.folder.name != "model":
        best = saved.run.best if saved.folder.name == "best" else None
        step = best["step"] if best else int(saved.folder.name.removeprefix("step-"))
        yield f"The verdict is about the run's last weights. These are the weights of step {step}."


def _tools(saved: SavedWeights) -> Iterator[str]:
    if tools := saved.run.info.get("tools"):
        yield "It was trained with these tools. Send them as each request's `tools`:"
        yield _quoted(json.dumps(tools, indent=2, ensure_ascii=False), language="json")


def _usage(config: Config, name: str) -> Iterator[str]:
    yield "The chat template builds the prompts of training, with any system turn and any words that begin the reply."
    yield _quoted(
        "from transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", {json.dumps(name)})\n'
        'print(generate([{"role": "user", "content": "Hello"}], tokenizer=generate.tokenizer))',
        language="python",
    )
    if config.prompt.opening:
        yield "A reply goes on from these words, which are in the prompt:"
        yield _quoted(config.prompt.opening)
    if config.rollout.stop:
        yield "Give a server these texts as `stop`:"
        yield _quoted(json.dumps(config.rollout.stop, ensure_ascii=False))


def _public_name(name: str) -> str:
    """A folder's own name without its path, or a hosted model's without its address."""
    name = name.partition("@")[0]
    return PurePath(name).name if PurePath(name).is_absolute() else name


def _as_text(text: str) -> str:
    """Anyone's text, on one line and with nothing that Markdown would read as markup."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _quoted(text: str, language: str = "text") -> str:
    """Anyone's text in a code block, whose fence is longer than any in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
