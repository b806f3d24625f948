"""Everything about a run that can be read, checked and said before any model loads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rlme.cluster.workers import (
    Engines,
    Job,
    RemoteLearner,
    judge_job,
    learner_job,
    rollout_jobs,
    start_workers,
)
from rlme.codec import Codec
from rlme.config import Config
from rlme.core import UserError
from rlme.data.dataset import load_splits
from rlme.data.prompts import build_prompts
from rlme.data.readers import Source
from rlme.engines.choice import settle
from rlme.runs.display import Display
from rlme.scoring import registry
from rlme.scoring.context import POLICY_NAMES, RewardContext
from rlme.scoring.scorer import Accuracy, Scorer

_JUDGING_ROOM = 2048  # for a judge's template, where the policy's engine also serves as the judge


@dataclass(frozen=True)
class Objects:
    """What only Python can pass, and the settings can merely name."""

    rewards: Sequence[tuple[Any, float]] = ()
    data: Source | None = None
    eval_data: Source | None = None


class Plan:
    def __init__(self, config: Config, objects: Objects, display: Display) -> None:
        rewards = objects.rewards or list(config.reward.items())
        for name in [reward for reward, _ in rewards if isinstance(reward, str)]:
            registry.find(name)  # a misspelt name is refused before the slow imports
        problems, held_out = load_splits(config, objects.data, objects.eval_data)
        self.codec = Codec(config.model.name, config.model.trust_remote_code)
        config, self.engine_reason = settle(config)
        self.prompts = build_prompts(problems, config, self.codec)
        self.held_out = build_prompts(held_out, config, self.codec) if held_out else []
        longest = max(len(prompt.tokens) for prompt in self.prompts + self.held_out) + config.rollout.max_tokens
        self.max_length = min(self.codec.context_length, 2 * longest + _JUDGING_ROOM)

        self.context = RewardContext(config, problems, display.warn, self.max_length)
        self.scorer = Scorer(self.context, rewards, problems)
        self.accuracy = Accuracy(self.context, problems + held_out)
        self.config = config.model_copy(update={"rewards": self.context.resolved_options})

    def summary(self) -> Mapping[str, str]:
        config, prompt = self.config, self.config.prompt
        rank = config.model.lora_rank
        form = ["chat template" if prompt.chat and self.codec.has_chat_template else "plain text"]
        if prompt.system != "default":
            form.append("your system turn" if prompt.system else "no system turn")
        if prompt.opening:
            form.append(f'replies begun with "{prompt.opening}" (prompt.opening)')
        measure = self.accuracy.measure
        return {
            "model": f"{config.model.name}, {f'LoRA rank {rank}' if rank else 'all weights'}, {config.model.dtype}",
            "data": f"{config.data.train}: {len(self.prompts)} rows to train on, {len(self.held_out)} held out",
            "prompt": ", ".join(form),
            "reward": self.scorer.describe(),
            "accuracy": f"by {measure.name}, for the logs" if measure else "not measured: the data has no answers",
            "steps": f"{config.steps} of {config.rollout.prompts} prompts x {config.rollout.samples} samples, up to "
            f"{config.rollout.max_tokens} tokens (rollout.max_tokens), learning rate {config.learning_rate:g}",
            "engine": f"{config.rollout.engine} ({self.engine_reason}), {'on Ray' if config.cluster.ray else 'no Ray'}",
        }

    @property
    def jobs(self) -> list[Job]:
        judges = [judge_job(self.config, self.context.handles[name].codec.name) for name in self._separate_judges]
        return [learner_job(self.config), *judges, *rollout_jobs(self.config, self.max_length)]

    @contextmanager
    def start(self) -> Iterator[tuple[RemoteLearner, Engines]]:
        """Load every model, and connect the rewards to theirs."""
        with start_workers(self.jobs, self.config.cluster.ray) as (learner, *hosts):
            judges = {name: Engines([hosts.pop(0)]) for name in self._separate_judges}
            engines = Engines(hosts)
            for name, handle in self.context.handles.items():
                handle.worker = judges.get(name, engines)
            yield RemoteLearner(learner), engines

    @property
    def _separate_judges(self) -> list[str]:
        # With LoRA the engine still holds the initial model, so a frozen self needs no second copy.
        on_the_engine = POLICY_NAMES if self.config.model.lora_rank else ("live",)
        return [name for name in self.context.handles if name not in on_the_engine]


def refuse_unused_judge(values: Mapping[str, Any], context: RewardContext) -> None:
    for key, flag in (("rewards.judge.question", "--question"), ("rewards.judge.model", "--judge")):
        if values.get(key) is not None and "judge" not in context.consulted:
            raise UserError(f"{flag} has no effect, since this reward uses no judge. Drop it, or add --reward judge.")
