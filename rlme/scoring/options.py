"""Makes a reward object from what the user named or passed, and from its options in the settings."""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlme.config import Config
from rlme.core import BaseReward, UserError
from rlme.scoring import registry
from rlme.scoring.functions import lift

COMMON_OPTIONS = ("use", "only_on")  # rlme reads these itself, in any reward's section


def datasets_of(name: str, config: Config) -> list[str]:
    """The datasets that `rewards.NAME.only_on` names."""
    only_on = config.rewards.get(name, {}).get("only_on", [])
    return [str(dataset) for dataset in (only_on if isinstance(only_on, list) else [only_on])]


def find_reward(name: str, config: Config) -> Any:
    """The class, function or object behind a name. A section with `use` is a copy of that reward."""
    used = config.rewards.get(name, {}).get("use", name)
    if not isinstance(used, str):
        raise UserError(f"rewards.{name}.use cannot be {used!r}. Give the name of a reward, such as judge.")
    return registry.find(used)


def build_reward(name: str, source: Any, options: Mapping[str, Any], config: Config) -> BaseReward:
    """`source` is a `Reward` object, a subclass of `Reward`, or a function."""
    if isinstance(source, BaseReward):
        return _fill_in_options(name, source, options) if options else source
    if inspect.isclass(source) and issubclass(source, BaseReward):
        arguments = registry.check_options(name, source, options)
        try:
            return source(**arguments)
        except TypeError as error:
            raise UserError(f"Cannot make the reward {name}: {error}. Options go under rewards.{name}.") from None
    if inspect.isclass(source) or not callable(source):
        raise UserError(f"{name} is not a reward. Give a function, or a subclass of rlme.Reward.")
    return lift(name, source, options, config)


def passed_arguments(instance: Any) -> dict[str, Any]:
    """The arguments of a dataclass instance that are not at their defaults."""
    if not dataclasses.is_dataclass(instance):
        return {}
    passed = {}
    for field in dataclasses.fields(instance):
        if not field.init:
            continue
        value = getattr(instance, field.name)
        if value != field.default:
            passed[field.name] = str(value) if isinstance(value, Path) else value
    return passed


def simple_arguments(reward: BaseReward) -> dict[str, Any]:
    """The constructor's arguments that the reward keeps as attributes, and that TOML can hold."""
    arguments = {}
    for name in inspect.signature(type(reward)).parameters:
        value = getattr(reward, name, None)
        if isinstance(value, str | int | float):
            arguments[name] = value
    return arguments


def _fill_in_options(name: str, reward: Any, options: Mapping[str, Any]) -> BaseReward:
    """A copy of a reward object, in which the settings fill the arguments that it left at their defaults."""
    if not dataclasses.is_dataclass(type(reward)):
        raise UserError(f"{name} is an object already, so rewards.{name} cannot apply. Pass its options to its class.")
    passed = passed_arguments(reward)
    defaults = {field.name: field.default for field in dataclasses.fields(reward)}

    changes = {}
    for option, value in registry.check_options(name, type(reward), options).items():
        if option not in passed:
            changes[option] = value
        elif defaults[option] == ():
            # A list that is empty by default, such as a judge's extra questions, takes both sides' entries.
            changes[option] = [*value, *(entry for entry in passed[option] if entry not in value)]
    return dataclasses.replace(reward, **changes)
