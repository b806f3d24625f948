"""The contract of an engine, which takes and gives token ids."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

Tokens = tuple[int, ...]
TokenPair = tuple[Tokens, Tokens]  # a prompt and its continuation
ADAPTER_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."  # before a parameter's name, in the model that PEFT wraps


@dataclass(frozen=True)
class Request:
    """Asks an engine for completions of a prompt: one for each seed."""

    prompt: Tokens
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters. There is no penalty for repeating: the learner does not model one."""

    max_tokens: int
    temperature: float  # 0 is greedy
    stop: Tokens  # any of these ids ends a completion
    stop_strings: tuple[str, ...] = ()  # so does the token that completes any of these in its text
    adapter: bool = True  # if not, a LoRA policy writes with its initial weights
    top_p: float = 1.0  # these two cut the distribution's tail off; see models/distribution.py
    top_k: int = 0
    on_token: Callable[[int], None] | None = None  # for streaming, from a transformers engine in this process


@dataclass(frozen=True)
class Completion:
    """What an engine generated after a prompt."""

    tokens: Tokens  # with whatever stopped it
    logprobs: tuple[float, ...]  # in the distribution that they were drawn from (the whole, at 1, for greedy)
    finish: Literal["stop", "length"]


@dataclass(frozen=True)
class Turn:
    """Asks an engine for the next reply of an episode."""

    group: int  # the episodes of a group begin with the same prompt
    tokens: Tokens  # the episode so far, which is that of its last turn and more
    seed: int
    max_tokens: int


@dataclass(frozen=True)
class Progress:
    """What has become of the turns that an engine was given, by their episodes' numbers."""

    finished: Mapping[int, Completion]
    unfinished: Collection[int]


@dataclass(frozen=True)
class LogprobQuery:
    """Asks an engine for the log-probability of each target as the reply to a prompt."""

    prompt: Tokens
    targets: tuple[Tokens, ...]


@dataclass(frozen=True)
class Weights:
    """The trainable tensors, on their way from the learner to the engines."""

    tensors: Mapping[str, Any]  # numpy arrays, under their Hugging Face or PEFT names
    lora: Mapping[str, Any] | None = None  # PEFT's adapter config; None for a whole model
    transfer: Mapping[str, Any] | None = None  # in place of tensors: how vLLM fetches them by GPU


def adapter_name(parameter: str) -> str:
    """The name under which PEFT saves an adapter's parameter."""
    return PEFT_PREFIX + parameter.replace(".default.", ".")


class Engine(Protocol):
    """Serves the policy or a judge. vLLM and transformers each implement this, in engines/."""

    def score(self, queries: Sequence[LogprobQuery], adapter: bool = True) -> list[list[float]]:
        """For each query, the summed log-prob of each target.

        With `adapter=False` a LoRA policy answers with its initial weights.
        """

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Return a completion for each seed of each request."""

    def advance(self, turns: Mapping[int, Turn], live: Collection[int], sampling: Sampling, seconds: float) -> Progress:
        """Take on these turns beside the unfinished ones, and decode until one ends or `seconds` have passed.

        What it has read of the `live` episodes is kept for their next turns. All others are forgotten.
        """

    def load(self, weights: Weights) -> None:
        """Serve these weights from now on, with nothing cached from the earlier ones."""
