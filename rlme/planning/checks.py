"""Checks on the settings that several commands share. It imports nothing slow, so refusals are quick."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from rlme.config import Config, Flags
from rlme.core import UserError
from rlme.core.names import FROM_PYTHON, installed_rewards
from rlme.scoring import registry

if TYPE_CHECKING:
    from rlme.scoring.context import RewardContext

SECOND_JUDGE = "second_judge"  # the name of the monitor that `monitor.judge` adds


def announce_code(config: Config, say: Callable[[str], None]) -> None:
    """Say which files and modules the settings are about to run, since they may be someone else's."""
    for source in code_sources([*reward_names(config), *config.log.to]):
        say(f"Running the code in {source}, which the settings name.")


def reward_names(config: Config) -> list[Any]:
    """Every value in the settings that may name a reward."""
    names = [*config.reward, *config.monitor.rewards, config.eval.measure]
    for options in config.rewards.values():
        names += [options.get("use", ""), options.get("reward", "")]
    return names


def code_sources(names: Iterable[Any]) -> list[str]:
    """The `file.py` or `module` of each name that has the form `source:object`."""
    sources = set()
    for name in names:
        if isinstance(name, str) and ":" in name and not name.startswith(FROM_PYTHON):
            sources.add(name.rpartition(":")[0])
    return sorted(sources)


def check_reward_settings(config: Config) -> None:
    """Refuse an unknown reward, or a wrong option of an installed one. A user's own is checked later."""
    installed = installed_rewards()
    for name in [*config.reward, *config.monitor.rewards]:
        is_known = ":" in name or name in installed or "use" in config.rewards.get(name, {})
        if not is_known:
            registry.find(name)  # raises, with the nearest name
    for name, options in config.rewards.items():
        if name in installed and "use" not in options:
            registry.check_options(name, registry.find(name), options)


def refuse_unused_judge(flags: Flags, context: "RewardContext") -> None:
    """Refuse a --judge, a --question or a --rubric that the started rewards would ignore."""
    if flags.values.get("rewards.rubric.criteria") is not None and "rubric" not in context.used_sections:
        raise UserError("--rubric has no effect, since this reward reads none. Drop it, or add --reward rubric.")

    flags_by_option = {"model": "judge"}
    if SECOND_JUDGE not in context.config.rewards:  # a second judge has a use for the question
        flags_by_option["question"] = "question"

    for option, flag in flags_by_option.items():
        if flags.values.get(f"rewards.judge.{option}") is None:
            continue
        if "judge" not in context.used_sections and option not in context.used_judge_options:
            lacks = "asks no question of yours" if context.used_judge_options else "uses no judge"
            raise UserError(f"--{flag} has no effect, since this reward {lacks}. Drop it, or add --reward judge.")
        if option in context.object_options.get("judge", {}):
            raise UserError(f"`{flag}` is given both to rlme.train and to the Judge. Give it once.")
