"""Draws groups of samples for prompts: tokens for the learner, text for rewards."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlme.codec import Codec
from rlme.config import Config
from rlme.core import Completion, Engine, Request, Sample, Sampling, Trajectory, derive_seed
from rlme.data.dataset import batch_indices
from rlme.data.prompts import Prompt, Prompts
from rlme.scoring.samples import make_sample


@dataclass(frozen=True)
class Rollout:
    """One prompt's replies."""

    prompt: Prompt
    completions: Sequence[Completion]
    samples: Sequence[Sample]

    def trajectories(self, advantages: Sequence[float]) -> list[Trajectory]:
        pairs = zip(self.completions, advantages, strict=True)
        return [Trajectory(self.prompt.tokens, completion, advantage) for completion, advantage in pairs]


@dataclass(frozen=True)
class Sampler:
    config: Config
    codec: Codec
    engine: Engine
    prompts: Prompts

    def for_step(self, step: int) -> list[Rollout]:
        rows = batch_indices(len(self.prompts), self.config.rollout.prompts, self.config.seed, step)
        return self._sample_groups([self.prompts[row] for row in rows], step)

    def for_audit(self, count: int) -> list[Rollout]:
        """Rows with labels first, since they tell an audit the most."""
        order = batch_indices(len(self.prompts), len(self.prompts), derive_seed("audit", self.config.seed), 1)
        problems = self.prompts.problems
        distinct = {(problems[row].history, problems[row].context, problems[row].question): row for row in order}
        rows = sorted(distinct.values(), key=lambda row: not problems[row].answers)[:count]
        return self._sample_groups([self.prompts[row] for row in rows], step=0)

    def greedy(self, prompts: Sequence[Prompt]) -> list[Rollout]:
        return self._draw(prompts, [(0,)] * len(prompts), temperature=0)

    def _sample_groups(self, prompts: Sequence[Prompt], step: int) -> list[Rollout]:
        settings, seed = self.config.rollout, self.config.seed
        seeds = [
            tuple(derive_seed("sample", seed, step, place, sample) for sample in range(settings.samples))
            for place in range(len(prompts))
        ]
        return self._draw(prompts, seeds, settings.temperature)

    def _draw(self, prompts: Sequence[Prompt], seeds: Sequence[tuple[int, ...]], temperature: float) -> list[Rollout]:
        requests = [Request(prompt.tokens, own) for prompt, own in zip(prompts, seeds, strict=True)]
        groups = self.engine.generate(
            requests, Sampling(self.config.rollout.max_tokens, temperature, self.codec.stop_tokens)
        )
        return [
            Rollout(prompt, group, [self._sample(prompt, completion) for completion in group])
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    def _sample(self, prompt: Prompt, completion: Completion) -> Sample:
        truncated = completion.finish == "length"
        text = self.codec.decode(completion.tokens if truncated else completion.tokens[:-1])
        return make_sample(prompt.problem, text, prompt=prompt.text, tokens=completion.tokens, truncated=truncated)
