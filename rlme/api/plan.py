"""Everything about a run that can be read, checked and said before any model loads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from rlme.api.precheck import notices
from rlme.cluster.worker import Job
from rlme.cluster.workers import (
    Engines,
    RemoteLearner,
    judge_job,
    learner_job,
    rollout_jobs,
    start_workers,
)
from rlme.codec import Codec
from rlme.config import Config, Flags
from rlme.core import UserError
from rlme.data.dataset import load_splits, with_labelled_share
from rlme.data.prompts import Prompts
from rlme.data.readers import Source
from rlme.engines.choice import settle
from rlme.runs.display import Display
from rlme.scoring.context import POLICY_NAMES, RewardContext, find_reward
from rlme.scoring.measures import accuracy_measure, start_monitors
from rlme.scoring.scorer import Scorer

_JUDGING_ROOM = 2048  # for a judge's template, where the policy's engine also serves as the judge
_SECOND_JUDGE = "second_judge"


@dataclass(frozen=True)
class Objects:
    """What only Python can pass, and the settings can merely name."""

    rewards: Sequence[tuple[Any, float]] = ()
    data: Source | None = None
    eval_data: Source | None = None
    monitors: Sequence[Any] = ()


class Plan:
    def __init__(self, config: Config, objects: Objects, display: Display, flags: Flags) -> None:
        config = _with_second_judge(config)
        for notice in notices(config):
            display.say(notice)
        rewards = objects.rewards or list(config.reward.items())
        monitors = [*(objects.monitors or config.monitor.rewards), *([_SECOND_JUDGE] if config.monitor.judge else [])]
        for name in [*(reward for reward, _ in rewards), *monitors]:
            if isinstance(name, str):
                find_reward(name, config)  # a misspelt name is refused before the slow imports
        problems, held_out = load_splits(config, objects.data, objects.eval_data, display.warn)
        problems = with_labelled_share(problems, config.data.labelled_share)
        self.codec = Codec(config.model.name, config.model.trust_remote_code)
        config, self.engine_reason = settle(config)
        self.prompts = Prompts(problems, config, self.codec)
        self.held_out = Prompts(held_out, config, self.codec, held_out=True)
        longest = max(self.prompts.longest, self.held_out.longest) + config.rollout.max_tokens
        self.max_length = min(self.codec.context_length, 2 * longest + _JUDGING_ROOM)

        self.context = RewardContext(config, problems, display.warn, 2 * longest + _JUDGING_ROOM)
        with ExitStack() as on_error:
            on_error.callback(self.close)
            self.scorer = Scorer(self.context, rewards, problems)
            self.judges = list(self.context.judges)
            refuse_unused_judge(flags.values, self.context, has_second_judge=bool(config.monitor.judge))
            self.accuracy = accuracy_measure(self.context, problems + held_out)
            self.monitors = start_monitors(self.context, monitors, held_out)
            self.context.check_all_options()
            on_error.pop_all()
        self.config = config.model_copy(update={"rewards": self.context.resolved_options})

    def close(self) -> None:
        self.context.close()

    def summary(self) -> Mapping[str, str]:
        config, prompt = self.config, self.config.prompt
        rank = config.model.lora_rank
        form = ["chat template" if prompt.chat and self.codec.has_chat_template else "plain text"]
        if any(problem.history for problem in self.prompts.problems):
            form.append("the rows' own earlier turns")
        elif prompt.system != "default":
            form.append("your system turn" if prompt.system else "no system turn")
        if prompt.opening:
            form.append(f'replies begun with "{prompt.opening}" (prompt.opening)')
        measure = self.accuracy.reward
        unmeasured = "not measured" + ("" if config.eval.measure == "none" else ": the data has no answers")
        labelled = sum(bool(problem.answers) for problem in self.held_out.problems) if measure else 0
        monitors = [f"{labelled} held-out labels"] if labelled else []
        monitors += [monitor.reward.describe() for monitor in self.monitors.values() if monitor.reward]
        when = f"every {config.eval.every} steps" if config.eval.every else "at the start and the end"
        blind = "none, so a gamed reward may go unnoticed; add a few labels by --eval-data, or a --monitor-judge"
        return {
            "model": f"{config.model.name}, {f'LoRA rank {rank}' if rank else 'all weights'}, {config.model.dtype}",
            "data": f"{config.data.train}: {len(self.prompts)} rows to train on, {len(self.held_out)} held out",
            "prompt": ", ".join(form),
            "reward": self.scorer.describe(),
            "accuracy": f"by {measure.name}, for the logs" if measure else unmeasured,
            "monitor": f"{'; '.join(monitors)}, read {when}" if monitors else blind,
            "steps": f"{config.steps} of {config.rollout.prompts} prompts x {config.rollout.samples} samples, up to "
            f"{config.rollout.max_tokens} tokens (rollout.max_tokens), learning rate {config.learning_rate:g}",
            "engine": f"{config.rollout.engine} ({self.engine_reason}), {'on Ray' if config.cluster.ray else 'no Ray'}",
        }

    def jobs(self, learn: bool = True) -> list[Job]:
        judges = [judge_job(self.config, self.context.handles[name]) for name in self._separate_judges]
        return [*([learner_job(self.config)] if learn else []), *judges, *rollout_jobs(self.config, self.max_length)]

    @contextmanager
    def start(self, learn: bool = True) -> Iterator[tuple[RemoteLearner | None, Engines]]:
        """Load every model, and connect the rewards to theirs."""
        with start_workers(self.jobs(learn), self.config.cluster, self.context.warn) as started:
            workers = list(started)
            learner = RemoteLearner(workers.pop(0)) if learn else None
            judges = {name: Engines([workers.pop(0)]) for name in self._separate_judges}
            engines = Engines(workers)
            for name, handle in self.context.handles.items():
                handle.worker = judges.get(name, engines)
            yield learner, engines

    @property
    def _separate_judges(self) -> list[str]:
        # With LoRA the engine still holds the initial model, so a frozen self needs no second copy.
        on_the_engine = POLICY_NAMES if self.config.model.lora_rank else ("live",)
        return [name for name in self.context.handles if name not in on_the_engine]


def refuse_unused_judge(values: Mapping[str, Any], context: RewardContext, has_second_judge: bool = False) -> None:
    flags = {"rewards.judge.model": "--judge"} | ({} if has_second_judge else {"rewards.judge.question": "--question"})
    for key, flag in flags.items():
        if values.get(key) is not None and "judge" not in context.consulted:
            raise UserError(f"{flag} has no effect, since this reward uses no judge. Drop it, or add --reward judge.")
        if values.get(key) is not None and key.rpartition(".")[2] in context.object_options.get("judge", {}):
            raise UserError(f"`{flag[2:]}` is given both to rlme.train and to the Judge. Give it once.")


def _with_second_judge(config: Config) -> Config:
    if not config.monitor.judge:
        return config
    options = {"use": "judge", "anchor": 0.0, **config.rewards.get(_SECOND_JUDGE, {}), "model": config.monitor.judge}
    return config.model_copy(update={"rewards": config.rewards | {_SECOND_JUDGE: options}})
