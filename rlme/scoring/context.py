"""Starts a run's rewards, gives them what they ask for, and keeps their state.

This implements `rlme.Context`. Every reward of a run is started through `RewardContext.reward`, be it
trained on, a monitor, or wrapped inside another.
"""

import dataclasses
import inspect
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from rlme.config import Config
from rlme.config.question import inherit_options
from rlme.config.rubric import RUBRIC, read_rubric
from rlme.core import BaseReward, Classifier, LanguageModel, Problem, Sample, UserError, make_sample, suggest
from rlme.core.names import installed_rewards, short_name
from rlme.scoring import registry
from rlme.scoring.checked import CheckedReward
from rlme.scoring.classifier_handle import ClassifierHandle
from rlme.scoring.endpoint import Endpoint
from rlme.scoring.handles import ModelHandle, make_handle
from rlme.scoring.ledger import Ledger
from rlme.scoring.options import (
    COMMON_OPTIONS,
    build_reward,
    datasets_of,
    find_reward,
    passed_arguments,
    simple_arguments,
)

_JUDGE_TEMPLATE_TOKENS = 2048  # room to spare


def judging_length(episode_tokens: int) -> int:
    """Room for a judge's prompt about such an episode. It is twice that, since not every row was tokenized."""
    return 2 * episode_tokens + _JUDGE_TEMPLATE_TOKENS


class RewardContext:
    def __init__(
        self,
        config: Config,
        problems: Sequence[Problem],
        warn: Callable[[str], None],
        *,
        engine_length: int | None = None,
        on_policy_engine: Collection[str] = (),
    ) -> None:
        """`on_policy_engine` names the models that need no worker of their own, such as `live`.

        `engine_length` limits the context of a model that is the policy, or that runs on vLLM.
        """
        self.config = config
        self.seed = config.seed
        turns = config.rollout.max_turns if config.is_interactive else 1
        self.max_tokens = min(turns * config.rollout.max_tokens, config.episode_tokens)
        self.warn = warn
        self.steps_done = 0  # for TRL's functions, as `trainer_state.global_step`
        self.is_training = False
        self.ledger = Ledger(config.judging)
        self._problems = problems
        self._engine_length = engine_length
        self._on_policy_engine = on_policy_engine

        self.started: list[CheckedReward] = []  # in order; a checkpoint lists their states so
        self.judges: list[CheckedReward] = []  # the rewards that asked for a model, but not on_task
        self.endpoint_askers: list[CheckedReward] = []
        self.handles: dict[str, ModelHandle | ClassifierHandle] = {}  # the models that rlme must load for them
        self.used_sections: set[str] = set()  # each NAME whose `[rewards.NAME]` a reward has read
        self.used_judge_options: set[str] = set()  # of `[rewards.judge]`, by other kinds of judge
        self.resolved_options = dict(config.rewards)  # with the defaults written in, for config.toml
        self.object_options: dict[str, dict[str, Any]] = {}  # as Python passed them, by plugin

        self._endpoints: dict[str, Endpoint] = {}
        self._starting: list[CheckedReward] = []  # a stack, since a reward may start another
        self._sources: dict[CheckedReward, Any] = {}  # the class, function or object behind each

    # What a reward may ask for: see `Context` in core/rewards.py.

    @property
    def problems(self) -> list[tuple[str, Sample]]:
        may_see_labels = self._starting and self._starting[-1].labels != "hidden"
        problems = self._labelled_problems if may_see_labels else self._unlabelled_problems
        if self._starting and self._starting[-1].only_on:
            return [(source, sample) for source, sample in problems if self._starting[-1].applies_to(sample.dataset)]
        return problems

    def model(self, name: str) -> LanguageModel:
        self._note_asker(self.judges)
        if "://" in name:
            self._note_asker(self.endpoint_askers)
            if name not in self._endpoints:
                self._endpoints[name] = Endpoint(name, self.config.judging, self.ledger, self.warn)
            return self._endpoints[name]

        handle = self.handles.get(name)
        if not isinstance(handle, ModelHandle):
            needs_worker = name not in self._on_policy_engine
            handle = self.handles[name] = make_handle(name, self.config, self._engine_length, needs_worker, self.warn)
        return handle

    def classifier(self, name: str) -> Classifier:
        self._note_asker(self.judges)
        handle = self.handles.get(name)
        if not isinstance(handle, ClassifierHandle):
            handle = self.handles[name] = ClassifierHandle(name, self.config)
        return handle

    def reward(self, reward: Any) -> CheckedReward:
        if isinstance(reward, str):
            name = short_name(reward)
            source = find_reward(reward, self.config)
            if any(outer.name == name for outer in self._starting):
                raise UserError(f"The reward {name} wraps itself. Give it another reward to wrap, such as judge.")
        else:
            name = registry.name_of(reward)
            source = reward

        checked = self._start(name, self._build(name, source), source)

        # A copy's options and borrowed ones are not written out, so that they follow the originals.
        given_options = self.config.rewards.get(name, {})
        if inspect.isclass(source) and "use" not in given_options:
            borrowed = getattr(source, "judge_options", ())
            defaults = {key: value for key, value in simple_arguments(checked.reward).items() if key not in borrowed}
            self.resolved_options[name] = defaults | given_options
        return checked

    # What the run asks for.

    def start_variant(self, original: CheckedReward, variant: BaseReward) -> CheckedReward:
        """Start a changed copy of a started reward, as it is. It must ask for no model that is not loaded."""
        return self._start(original.name, variant, source=variant)

    @contextmanager
    def training(self, steps_done: int) -> Iterator[None]:
        """The replies that are scored in this block will be trained on."""
        self.steps_done = steps_done
        self.is_training = True
        try:
            yield
        finally:
            self.is_training = False

    def options(self, name: str) -> dict[str, Any]:
        """The options under `[rewards.NAME]`. A section with `use` begins with that reward's options."""
        options = self.config.rewards.get(name, {})
        original = short_name(options.get("use", name))
        self.used_sections.add(original)
        inherited = _own_options(self.config.rewards.get(original, {}))
        if original != name:
            inherited |= self.object_options.get(original, {})
        return inherit_options(inherited, _own_options(options))

    def check_all_options(self) -> None:
        """A setup may configure a reward that this run does not use, but may not misspell anything."""
        started_names = {reward.name for reward in self.started}
        known_names = installed_rewards() | started_names
        for name, options in self.config.rewards.items():
            if name not in known_names and "use" not in options:
                hint = suggest(name, known_names)
                raise UserError(f"There are settings for rewards.{name}, but no such reward. {hint}")
            names_code = ":" in str(options.get("use", ""))  # which must not run for an unused reward
            if name not in started_names and not names_code:
                registry.check_options(name, find_reward(name, self.config), _own_options(options))

    def link_twin(self, reward: CheckedReward) -> None:
        """If an identical reward has been started, let the two share scores: see `CheckedReward.twin`."""
        for other in self.started:
            is_identical = other.name == reward.name and self._origin(other) is self._origin(reward)
            if other is not reward and is_identical and other.reward.state() is None:
                reward.twin = other
                other.twin = reward
                return

    def state(self) -> list[Any]:
        """Every reward's state, for a checkpoint."""
        states = []
        for checked in self.started:
            state = checked.reward.state()
            if not _is_json(state):
                raise UserError(
                    f"The state of the reward {checked.name} would not survive a checkpoint. Have `state` "
                    "return only numbers, text, lists, and dicts whose keys are text."
                )
            states.append(state)
        return states

    def restore(self, states: Sequence[Any]) -> None:
        # Not strict: a resume may change eval.on_task, whose reward starts last and has no state.
        for checked, state in zip(self.started, states, strict=False):
            checked.reward.restore(state)

    def object_options_as_json(self) -> Any:
        """For run.json, so that a resume can check that Python passes the same options again."""

        def to_json(value: Any) -> Any:
            if dataclasses.is_dataclass(value):
                return passed_arguments(value)
            return getattr(value, "__name__", type(value).__name__)

        return json.loads(json.dumps(self.object_options, default=to_json))

    def close(self) -> None:
        with ExitStack() as stack:  # closes every one, even if some raise
            for endpoint in self._endpoints.values():
                stack.callback(endpoint.close)
            for checked in self.started:
                stack.callback(checked.close)

    def _start(self, name: str, reward: BaseReward, source: Any) -> CheckedReward:
        # A reward inside another sees only the rows of that one.
        only_on = datasets_of(name, self.config) or (self._starting[-1].only_on if self._starting else ())
        checked = CheckedReward(name, reward, self.config.cluster.timeout, only_on)
        self.started.append(checked)
        self._sources[checked] = source
        self._starting.append(checked)
        try:
            checked.start(self)
        finally:
            self._starting.pop()
        return checked

    def _build(self, name: str, source: Any) -> BaseReward:
        options = self._borrowed_from_judge(source) | self.options(name)
        is_plugin_object = isinstance(source, BaseReward) and name in installed_rewards()
        if is_plugin_object and (passed := passed_arguments(source)):
            # Such as Judge("Is it polite?"). Its arguments are checked as settings would be.
            if name == RUBRIC and "criteria" in passed:
                passed["criteria"] = read_rubric(passed["criteria"])
            self.object_options.setdefault(name, passed)
            source = dataclasses.replace(source, **registry.check_options(name, type(source), passed))
        try:
            return build_reward(name, source, options, self.config)
        except SystemExit:
            raise UserError(f"The reward {name} called sys.exit in its constructor. Remove that call.") from None

    def _borrowed_from_judge(self, source: Any) -> dict[str, Any]:
        """Other kinds of judge take some options from `[rewards.judge]`, such as the model that `--judge` names."""
        names = getattr(source, "judge_options", ())
        self.used_judge_options.update(names)
        return {key: value for key, value in self.config.rewards.get("judge", {}).items() if key in names}

    def _note_asker(self, askers: list[CheckedReward]) -> None:
        """Add the reward that is starting to a list, unless it is on_task, which is a guard and no judge."""
        if self._starting and self._starting[-1] not in askers and not self._starting[-1].is_on_task:
            askers.append(self._starting[-1])

    def _origin(self, reward: CheckedReward) -> Any:
        """What a reward was made from. An object with no arguments of its own counts as its class."""
        source = self._sources[reward]
        is_plain_object = isinstance(source, BaseReward) and dataclasses.is_dataclass(source)
        return type(source) if is_plain_object and not passed_arguments(source) else source

    @cached_property
    def _labelled_problems(self) -> list[tuple[str, Sample]]:
        return [(problem.source, make_sample(problem, "")) for problem in self._problems]

    @cached_property
    def _unlabelled_problems(self) -> list[tuple[str, Sample]]:
        return [(source, sample.without_labels()) for source, sample in self._labelled_problems]


def _own_options(options: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that any reward's section may have, and that are not passed to the reward."""
    return {key: value for key, value in options.items() if key not in COMMON_OPTIONS}


def _is_json(value: Any) -> bool:
    """Whether the value would come back from JSON as it is, tuples aside."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(inner) for key, inner in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float | None)
