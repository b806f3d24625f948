"""Builds a run's `Config` from layers: the defaults, a setup, a recipe and the flags, in that order.

A setup is a model, data and sizes. A recipe is a way to train. Each may also hold sections that
apply only in one case:

    [setups.NAME]         in a recipe: when it runs on that setup
    [with_reward.NAME]    in a setup: when the run trains on that reward
    [with_own_job]        in a setup: when the user brings their own data and question, or tools or an environment
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlme.config import question, rubric
from rlme.config.files import DEFAULT_SETUP, built_in, normalise_name, read_settings_file
from rlme.config.flags import Flags
from rlme.config.paths import with_absolute_paths
from rlme.config.schema import Config
from rlme.config.tables import Table, lookup, merge, table_of, with_value
from rlme.config.validation import validate
from rlme.core import UserError, suggest
from rlme.core.names import BARE_EPISODES, BUILTIN, ENV_REWARD, installed_rewards, short_name


def resolve(flags: Flags, saved: Table | None = None, *, protect: bool = True) -> Config:
    """The settings that `flags` ask for. A run's `saved` settings, if given, replace the setup.

    With `protect`, a new run whose question or rubric is a flag gets the protections of question.py.
    """
    from_flags = rubric.with_rubrics_read(flags.to_table())
    recipe = read_settings_file("recipe", flags.recipe) if flags.recipe else {}
    recipe_by_setup = _pop_cases(recipe, "setups", owner="recipe", case="setup", example=DEFAULT_SETUP)

    setup_name = _choose_setup(flags, [recipe, from_flags]) if saved is None else ""
    base = read_settings_file("setup", setup_name) if setup_name else dict(saved or {})
    base = merge(table_of(flags.defaults.items()), base)
    setup_by_reward = _pop_reward_cases(base)
    setup_stem = normalise_name(Path(setup_name).stem)
    for_own_job = _pop_own_job_case(base, setup_stem)

    recipe_on_setup = recipe_by_setup.get(setup_stem, {})
    layers = [recipe, recipe_on_setup, from_flags]
    if any(_is_own_job(layer) for layer in layers):
        base = merge(base, for_own_job)
    if saved is None and any(lookup(layer, "rollout.env") for layer in (base, *layers)):
        base = _with_defaults_of_environment(base, layers, is_demonstration=not flags.setup)
    config = _stack(base, layers, on_setup=bool(setup_name))

    # The last rules depend on the rewards, which are known only now. So each stacks again.
    if lookup(from_flags, rubric.CRITERIA) and "reward" not in from_flags and saved is None:
        layers.append(rubric.rubric_for_judge(config, keeps_judge=bool(lookup(from_flags, question.QUESTION))))
        config = _stack(base, layers, on_setup=bool(setup_name))

    reward_names = [short_name(name) for name in config.reward]
    reward_cases = [setup_by_reward[name] for name in reward_names if name in setup_by_reward]
    if reward_cases:
        layers = [*reward_cases, *layers]
        config = _stack(base, layers, on_setup=True)

    may_protect = protect and saved is None
    is_new = partial(_is_new, from_flags=from_flags, files=[base, recipe])
    asks_judge = is_new(question.QUESTION) and question.trains_on(config, ("judge", "pairwise"))
    asks_rubric = is_new(rubric.CRITERIA) and question.trains_on(config, (rubric.RUBRIC,))
    if may_protect and (asks_judge or asks_rubric):
        base = merge(question.protective_defaults(config), base)
        config = _stack(base, layers, on_setup=bool(setup_name))
        if "reward" not in from_flags and not config.rollout.env:  # a move in a game need not fit its prompt
            config = question.with_on_task(config)

    if config.is_supervised and saved is None and flags.values.get("reward") != {}:
        raise UserError("These settings have no reward, as those of `rlme sft` have none. Pass --reward or --recipe.")
    _check_model(config, from_flags)
    return config


def general_config(values: Mapping[str, Any]) -> Config:
    """The defaults and these values, by dotted key: no setup, and no model unless they name one."""
    return _validate(table_of(values.items()))


def _stack(settings: Table, layers: Sequence[Table], *, on_setup: bool) -> Config:
    """Merge the layers in order. Each first undoes what was chosen for anything that it replaces."""
    for layer in layers:
        settings = question.forget_old_question(settings, layer)
        if lookup(layer, "model.name") and lookup(settings, "model.gpu_needed"):
            settings = with_value(settings, "model.gpu_needed", "")
        # Where a setup uses two splits of one dataset, its test split goes with its training split.
        is_one_dataset = lookup(settings, "data.train") == lookup(settings, "data.eval")
        if on_setup and is_one_dataset and lookup(layer, "data.train"):
            settings = with_value(settings, "data.eval", "")
        settings = merge(settings, layer)
    return _validate(settings)


def _validate(settings: Table) -> Config:
    return validate(rubric.with_rubrics_read(with_absolute_paths(settings)))


def _choose_setup(flags: Flags, layers: Sequence[Table]) -> str:
    """A user who names a model gets no setup unasked, so that no demonstration's trick reaches it."""
    if flags.setup:
        return str(flags.setup)
    for layer in layers:
        model = lookup(layer, "model.name")
        if model not in (None, "") and not str(model).startswith(BUILTIN):
            return ""
    return DEFAULT_SETUP


def _is_own_job(layer: Table) -> bool:
    has_own_goal = lookup(layer, question.QUESTION) or lookup(layer, rubric.CRITERIA) or layer.get("reward") == {}
    is_interactive = lookup(layer, "rollout.tools") or lookup(layer, "rollout.env")
    return bool(is_interactive or (lookup(layer, "data.train") and has_own_goal))


def _with_defaults_of_environment(base: Table, layers: Sequence[Table], *, is_demonstration: bool) -> Table:
    """Unless the user says otherwise, an environment makes its own prompts and gives the reward."""
    if is_demonstration or not lookup(base, "data.train"):
        base = with_value(base, "data.train", BARE_EPISODES)
    goals = (question.QUESTION, rubric.CRITERIA, "rewards.judge.model")
    if "reward" not in base and not any(lookup(layer, key) for layer in layers for key in goals):
        base = with_value(base, "reward", ENV_REWARD)
    return base


def _is_new(key: str, from_flags: Table, files: Sequence[Table]) -> bool:
    """Whether a flag gives this setting a value that the files do not."""
    asked = lookup(from_flags, key)
    return asked is not None and all(asked != lookup(file, key) for file in files)


def _pop_cases(file: Table, key: str, *, owner: str, case: str, example: str) -> dict[str, Table]:
    """Take the sections `[key.NAME]` out of a file. The other arguments word the error."""
    cases = file.pop(key, {})
    if not isinstance(cases, dict) or not all(isinstance(section, dict) for section in cases.values()):
        raise UserError(
            f"A {owner}'s `{key}` holds a section for each {case}, such as [{key}.{example}.rollout]. Mend it."
        )
    return cases


def _pop_reward_cases(setup: Table) -> dict[str, Table]:
    """Every case is checked, whichever reward this run uses."""
    cases = _pop_cases(setup, "with_reward", owner="setup", case="reward", example="concise")
    if not cases:
        return {}  # listing the installed rewards takes a while
    rewards = installed_rewards()
    for name, settings in cases.items():
        if name not in rewards:
            raise UserError(f"The setup's [with_reward.{name}] names no installed reward. {suggest(name, rewards)}")
        validate(settings)
    return cases


def _pop_own_job_case(setup: Table, setup_stem: str) -> Table:
    """A user's copy of a built-in setup may be older than this section, and then gets the built-in's."""
    if "with_own_job" not in setup and setup_stem in built_in("setup"):
        setup = read_settings_file("setup", setup_stem)
    settings = setup.pop("with_own_job", {})
    if not isinstance(settings, dict):
        raise UserError("A setup's `with_own_job` is a section, such as [with_own_job.prompt]. Mend it.")
    if settings:
        validate(settings)
    return settings


def _check_model(config: Config, from_flags: Table) -> None:
    if config.model.trust_remote_code and not lookup(from_flags, "model.trust_remote_code"):
        raise UserError(
            f"These settings would run code that comes with the model {config.model.name}. "
            "If you trust it, pass --set model.trust_remote_code=true yourself."
        )
    if not config.model.name:
        raise UserError("No model is named. Pass --model, or set model.name in the setup.")
