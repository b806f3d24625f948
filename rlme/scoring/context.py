"""Starts rewards, and gives them what they ask for."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from rlme.codec import Codec
from rlme.config import Config
from rlme.core import Problem, Reward, Sample, UserError, suggest
from rlme.scoring import registry
from rlme.scoring.checked import CheckedReward
from rlme.scoring.functions import FunctionReward
from rlme.scoring.handles import ModelHandle
from rlme.scoring.samples import make_sample, without_labels

POLICY_NAMES = ("self", "live")


class RewardContext:
    def __init__(
        self, config: Config, problems: Sequence[Problem], warn: Callable[[str], None], policy_length: int | None = None
    ) -> None:
        self.config, self.seed, self.warn = config, config.seed, warn
        self._problems, self._policy_length = problems, policy_length
        self.handles: dict[str, ModelHandle] = {}
        self.started: list[CheckedReward] = []
        self.consulted: set[str] = set()
        self.resolved_options = dict(config.rewards)

    @cached_property
    def problems(self) -> list[tuple[str, Sample]]:
        return [(problem.source, without_labels(make_sample(problem, ""))) for problem in self._problems]

    def model(self, name: str) -> ModelHandle:
        if name not in self.handles:
            is_policy = name in POLICY_NAMES
            source = self.config.model.name if is_policy else str(Path(name).resolve()) if Path(name).is_dir() else name
            codec = Codec(source, self.config.model.trust_remote_code)
            self.handles[name] = ModelHandle(name, codec, (is_policy and self._policy_length) or codec.context_length)
        return self.handles[name]

    def options(self, name: str) -> Mapping[str, Any]:
        self.consulted.add(name)
        return self.config.rewards.get(name, {})

    def reward(self, reward: Any) -> CheckedReward:
        target = registry.find(reward) if isinstance(reward, str) else reward
        name = registry.short_name(reward) if isinstance(reward, str) else registry.name_of(reward)
        if inspect.isclass(target) and issubclass(target, Reward):
            target = self._construct(name, target)
        if not isinstance(target, Reward):
            if inspect.isclass(target) or not callable(target):
                raise UserError(f"{name} is not a reward. Give a function of one sample, or a subclass of rlme.Reward.")
            target = FunctionReward(name, target, self.options(name))
        checked = CheckedReward(name, target)
        self.started.append(checked)
        target.start(self)
        if isinstance(reward, str) and not isinstance(registry.find(reward), Reward):
            self.resolved_options[name] = {**_plain_settings(target), **self.options(name)}
        return checked

    def check_all_options(self) -> None:
        """A setup may configure a plugin that this run does not use, but not misspell its name or its options."""
        known = registry.plugin_names() | {reward.name for reward in self.started}
        for name, options in self.config.rewards.items():
            if name not in known:
                raise UserError(f"There are settings for rewards.{name}, but no such reward. {suggest(name, known)}")
            if name in registry.plugin_names():
                registry.check_options(name, registry.find(name), options)

    def state(self) -> list[Any]:
        return [checked.reward.state() for checked in self.started]

    def restore(self, states: Sequence[Any]) -> None:
        for checked, state in zip(self.started, states, strict=True):
            checked.reward.restore(state)

    def close(self) -> None:
        with ExitStack() as stack:
            for checked in self.started:
                stack.callback(checked.reward.close)

    def _construct(self, name: str, kind: type[Reward]) -> Reward:
        options = registry.check_options(name, kind, self.options(name))
        try:
            return kind(**options)
        except TypeError as error:
            raise UserError(f"Cannot make the reward {name}: {error}. Its options go under rewards.{name}.") from None


def _plain_settings(reward: Reward) -> dict[str, Any]:
    """The constructor's arguments that the reward keeps under their own names, where TOML can hold them."""
    names = [] if isinstance(reward, FunctionReward) else inspect.signature(type(reward)).parameters
    values = {name: getattr(reward, name, None) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, str | int | float)}
