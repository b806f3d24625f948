"""Checks on the settings that several commands share. It imports nothing slow, so refusals are quick."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from rlme.config import Config, Flags
from rlme.core import UserError, suggest
from rlme.core.names import BUILTIN, FROM_PYTHON, installed_rewards
from rlme.scoring import registry
from rlme.scoring.options import COMMON_OPTIONS, datasets_of

if TYPE_CHECKING:
    from rlme.scoring.context import RewardContext

SECOND_JUDGE = "second_judge"  # the name of the monitor that `monitor.judge` adds


def announce_code(config: Config, say: Callable[[str], None]) -> None:
    """Say which files and modules the settings are about to run, since they may be someone else's."""
    announce_sources([*code_names(config), *config.log.to], say)


def announce_sources(names: Iterable[Any], say: Callable[[str], None]) -> None:
    for source in code_sources(names):
        say(f"Running the code in {source}, which the settings name.")


def code_names(config: Config) -> list[Any]:
    """Every value in the settings that may name a reward, a tool or an environment."""
    names = [*config.reward, *config.monitor.rewards, config.eval.measure, *config.rollout.tools, config.rollout.env]
    for options in config.rewards.values():
        names += [options.get("use", ""), options.get("reward", "")]
    return names


def code_sources(names: Iterable[Any]) -> list[str]:
    """The `file.py` or `module` of each name that has the form `source:object`."""
    sources = set()
    for name in names:
        if isinstance(name, str) and ":" in name and not name.startswith((FROM_PYTHON, BUILTIN)):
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
            own_options = {key: value for key, value in options.items() if key not in COMMON_OPTIONS}
            registry.check_options(name, registry.find(name), own_options)


def check_datasets_of_rewards(config: Config) -> None:
    """Refuse an `only_on` that names none of the run's datasets."""
    names = {dataset.name for dataset in (*config.data.training_sets, *config.data.held_out_sets)}
    for reward in config.rewards:
        for dataset in datasets_of(reward, config):
            if dataset not in names:
                raise UserError(
                    f"rewards.{reward}.only_on names {dataset}, which is no dataset here. {suggest(dataset, names)}"
                )


def refuse_unused_judge(flags: Flags, *contexts: "RewardContext") -> None:
    """Refuse a --judge, a --question or a --rubric that the started rewards of every context would ignore."""
    sections = {name for context in contexts for name in context.used_sections}
    borrowed_options = {name for context in contexts for name in context.used_judge_options}
    if flags.values.get("rewards.rubric.criteria") is not None and "rubric" not in sections:
        raise UserError("--rubric has no effect, since this reward reads none. Drop it, or add --reward rubric.")

    for option, flag in (("model", "judge"), ("question", "question")):
        if flags.values.get(f"rewards.judge.{option}") is None:
            continue
        # A second judge has a model of its own, but may have a use for the question.
        is_for_monitor = option == "question" and any(SECOND_JUDGE in context.config.rewards for context in contexts)
        if "judge" not in sections and option not in borrowed_options and not is_for_monitor:
            lacks = "asks no question of yours" if borrowed_options else "uses no judge"
            raise UserError(f"--{flag} has no effect, since this reward {lacks}. Drop it, or add --reward judge.")
        if any(option in context.object_options.get("judge", {}) for context in contexts) and not is_for_monitor:
            raise UserError(f"`{flag}` is given both to rlme.train and to the Judge. Give it once.")
