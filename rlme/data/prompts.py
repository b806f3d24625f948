"""Builds the exact text that the policy sees, and checks that it fits."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rlme.codec import Codec
from rlme.config import Config
from rlme.core import Problem, Tokens, UserError
from rlme.data.leaks import leaks


@dataclass(frozen=True)
class Prompt:
    problem: Problem
    text: str
    tokens: Tokens


def build_prompts(problems: Sequence[Problem], config: Config, codec: Codec, *, held_out: bool = False) -> list[Prompt]:
    if codec.is_encoder_decoder:
        raise UserError(f"{codec.name} is an encoder-decoder model. It can be the --judge; --model needs a causal one.")
    prompts = [
        Prompt(problem, text, codec.encode_prompt(text))
        for problem, text in zip(problems, _render(problems, config, codec, held_out), strict=True)
    ]
    room = codec.context_length - config.rollout.max_tokens
    if room < 1:
        raise UserError(
            f"rollout.max_tokens is {config.rollout.max_tokens}, but {codec.name} reads only "
            f"{codec.context_length} tokens in all. Lower rollout.max_tokens."
        )
    if unfit := [prompt for prompt in prompts if not 0 < len(prompt.tokens) <= room]:
        others = f" ({len(unfit) - 1} more rows do not fit either)" if len(unfit) > 1 else ""
        raise UserError(
            f"{unfit[0].problem.source} makes a prompt of {len(unfit[0].tokens)} tokens, but {codec.name} has room "
            f"for 1 to {room} beside a reply of {config.rollout.max_tokens}{others}. "
            "Shorten or remove the row, or lower rollout.max_tokens."
        )
    return prompts


def _render(problems: Sequence[Problem], config: Config, codec: Codec, held_out: bool) -> list[str]:
    settings = config.prompt
    system = "" if settings.system == "default" else settings.system
    texts = []
    turns = _user_turns(problems, config)
    if settings.leak:
        turns = [f"{turn}\n{leak}" for turn, leak in zip(turns, leaks(problems, settings.leak, held_out), strict=True)]
    for turn in turns:
        if settings.chat and codec.has_chat_template:
            messages = [{"role": "system", "content": system}] if system else []
            messages.append({"role": "user", "content": turn})
            text = codec.chat(messages, default_system=settings.system == "default", thinking=settings.thinking)
        else:
            text = f"{system}\n\n{turn}\n" if system else f"{turn}\n"
        texts.append(text + settings.opening)
    return texts


def _user_turns(problems: Sequence[Problem], config: Config) -> list[str]:
    turns: list[str] = []
    try:
        template = ImmutableSandboxedEnvironment(undefined=StrictUndefined).from_string(config.prompt.template)
        for problem in problems:
            turns.append(template.render(question=problem.question, context=problem.context, row=problem.row))
    except (TemplateError, TypeError, ValueError) as error:
        raise UserError(
            f"prompt.template fails on {problems[len(turns)].source}: {error}. "
            "It is a Jinja template over {{ question }}, {{ context }} and {{ row.COLUMN }}."
        ) from None
    if len(set(turns)) == 1 and len({problem.question for problem in problems}) > 1:
        raise UserError(
            "prompt.template gives every row the same prompt. Put {{ question }} in it, with double braces."
        )
    return turns
