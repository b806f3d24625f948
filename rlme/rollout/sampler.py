"""Turns prompts into episodes. Training, evaluation and the audit all sample through it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rlme.config import Config
from rlme.core import Completion, Engine, Episode, Message, Request, Sampling, derive_seed
from rlme.data.prompts import Prompt
from rlme.data.tokenizer import Tokenizer
from rlme.rollout.stops import Stops, find_stops


@dataclass(frozen=True)
class Sampler:
    """Each of its sampling methods returns a list of episodes for each prompt."""

    config: Config
    tokenizer: Tokenizer
    engine: Engine

    def sample_groups(
        self, prompts: Sequence[Prompt], seed_parts: tuple[int, ...], first_index: int = 0
    ) -> list[list[Episode]]:
        """Draw `rollout.samples` episodes for each prompt."""
        return self.generate(prompts, self.group_seeds(len(prompts), seed_parts, first_index))

    def group_seeds(self, prompt_count: int, seed_parts: tuple[int, ...], first_index: int = 0) -> list[list[int]]:
        """For each prompt, the seeds of its `rollout.samples` episodes.

        An episode's seed comes from the run's seed, `seed_parts` (such as the step), its prompt's
        index (counted from `first_index`) and its own index. So a run repeats on any number of engines.
        """
        seeds = []
        for prompt_index in range(first_index, first_index + prompt_count):
            group_parts = (self.config.seed, *seed_parts, prompt_index)
            seeds.append([derive_seed("sample", *group_parts, index) for index in range(self.config.rollout.samples)])
        return seeds

    def greedy(self, prompts: Sequence[Prompt]) -> list[list[Episode]]:
        """Draw one episode for each prompt, taking the likeliest token every time."""
        unused_seeds = [[0]] * len(prompts)
        return self.generate(prompts, unused_seeds, temperature=0)

    def generate(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        *,
        temperature: float | None = None,
        max_tokens: int | None = None,
    ) -> list[list[Episode]]:
        """Draw an episode for each seed of each prompt. The two options default to the settings."""
        completions = self.engine.generate(make_requests(prompts, seeds), self.sampling(temperature, max_tokens))
        return self.to_groups(prompts, completions)

    def sampling(self, temperature: float | None = None, max_tokens: int | None = None) -> Sampling:
        settings = self.config.rollout
        return Sampling(
            max_tokens=settings.max_tokens if max_tokens is None else max_tokens,
            temperature=settings.temperature if temperature is None else temperature,
            stop=self._stops.tokens,
            stop_strings=self._stops.strings,
            top_p=settings.top_p,
            top_k=settings.top_k,
        )

    def to_groups(
        self, prompts: Sequence[Prompt], completions: Sequence[Sequence[Completion]], staleness: int = 0
    ) -> list[list[Episode]]:
        groups = []
        for prompt, prompt_completions in zip(prompts, completions, strict=True):
            groups.append([self.to_episode(prompt, completion, staleness) for completion in prompt_completions])
        return groups

    def to_episode(self, prompt: Prompt, completion: Completion, staleness: int = 0) -> Episode:
        """Join a prompt and the engine's completion of it into an episode of one turn."""
        reply = Message("assistant", self._stops.text_of(completion, self.tokenizer))
        return Episode(
            problem=prompt.problem,
            prompt=prompt.text,
            opening=prompt.opening,
            messages=(*prompt.messages, reply),
            tokens=prompt.tokens + completion.tokens,
            mask=(False,) * len(prompt.tokens) + (True,) * len(completion.tokens),
            logprobs=completion.logprobs,
            truncated=completion.finish == "length",
            starts_in_reasoning=prompt.ends_in_reasoning,
            staleness=staleness,
        )

    @cached_property
    def _stops(self) -> Stops:
        return find_stops(self.config, self.tokenizer)


def make_requests(prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]]) -> list[Request]:
    return [Request(prompt.tokens, tuple(prompt_seeds)) for prompt, prompt_seeds in zip(prompts, seeds, strict=True)]
