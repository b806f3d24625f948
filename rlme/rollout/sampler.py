"""Turns prompts into episodes. Training, evaluation and the audit all sample through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from rlme.config import Config
from rlme.core import Completion, Engine, Episode, Message, Request, Sampling, derive_seed
from rlme.data.prompts import Prompt, Prompts
from rlme.data.tokenizer import Tokenizer
from rlme.rollout.conversation import Conversation
from rlme.rollout.playing import play
from rlme.rollout.stops import Stops, find_stops
from rlme.rollout.turn_format import TurnFormat
from rlme.rollout.world import World


@dataclass(frozen=True)
class Sampler:
    """Each of its sampling methods returns a list of episodes for each prompt."""

    config: Config
    tokenizer: Tokenizer
    engine: Engine
    world: World | None = None  # the tools and the environment, if episodes have several turns
    max_length: int = 0  # the most tokens that the engine holds for one of those

    def sample_groups(
        self, prompts: Sequence[Prompt], seed_parts: tuple[int, ...], first_index: int = 0
    ) -> list[list[Episode]]:
        """Draw `rollout.samples` episodes for each prompt."""
        seeds = self.group_seeds(len(prompts), seed_parts, first_index)
        starts = [derive_seed("start", group_seeds[0]) for group_seeds in seeds]
        return self.generate(
            [replace(prompt, start_seed=start) for prompt, start in zip(prompts, starts, strict=True)], seeds
        )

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
        sampling = self.sampling(temperature, max_tokens)
        if self.world:
            return self._play(self.world, prompts, seeds, sampling)
        return self.to_groups(prompts, self.engine.generate(make_requests(prompts, seeds), sampling))

    def _play(
        self, world: World, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], sampling: Sampling
    ) -> list[list[Episode]]:
        """Episodes of several turns, in waves of `rollout.episodes_at_once`."""
        turn_format = TurnFormat(Prompts([], self.config, self.tokenizer, tools=world.schemas))
        jobs = [(group, seed) for group, group_seeds in enumerate(seeds) for seed in group_seeds]

        def conversations(wave: Sequence[tuple[int, int]]) -> list[Conversation]:
            return [Conversation(prompts[group], world, turn_format, group=group, seed=seed) for group, seed in wave]

        groups: list[list[Episode]] = [[] for _ in prompts]
        size = self.config.rollout.episodes_at_once
        for start in range(0, len(jobs), size):
            wave = jobs[start : start + size]
            episodes = play(partial(conversations, wave), world, self.engine, sampling, self.max_length)
            for (group, _), episode in zip(wave, episodes, strict=True):
                groups[group].append(episode)

        for interaction in (episode.interaction for group in groups for episode in group):
            if interaction and interaction.failure:
                message = (
                    f"The environment failed: {interaction.failure}. Such episodes are counted, and teach nothing."
                )
                world.warn(message, topic=interaction.failure.split()[0])
        if any(len({episode.prompt for episode in group if any(episode.mask)}) > 1 for group in groups):
            world.warn(
                "A group's episodes began with different first turns, so their rewards compare luck and not skill. "
                "Have `reset` draw from `self.seed`.",
                topic="starts",
            )
        return groups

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
