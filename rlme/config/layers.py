"""Builds the settings from defaults, a setup, a recipe and flags, in that order."""

import os
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from rlme.config.protections import protective_defaults, trains_on_judge, with_on_task
from rlme.config.schema import Config, setting_fields
from rlme.core import UserError, suggest
from rlme.core.names import plugin_names, short_name
from rlme.core.text import read_text

Table = dict[str, Any]
STARTER = "builtin:looped"  # a model that is made for the `small` setup
_WORDS = {"True": True, "False": False}
_PACKAGES = {"recipe": "rlme.recipes", "setup": "rlme.recipes.setups"}
_QUESTION = "rewards.judge.question"
# A layer that gives the first key undoes what earlier layers chose, for theirs, as the second.
_CHOSEN_FOR = ((_QUESTION, "rewards.judge.sees", "reply"), ("model.name", "model.gpu_needed", ""))
# With both, replies need not be answers, and after `small`'s "Answer:" an open prompt draws a blank or a bare yes.
_OWN_JOB = ("data.train", _QUESTION)


@dataclass(frozen=True, kw_only=True)
class Flags:
    """What the user asked for, on the command line or from Python."""

    recipe: str | Path | None = None
    setup: str | Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict)  # by dotted key; None is "not given"
    assignments: Sequence[str] = ()  # `section.key=value`, as typed
    is_shared: bool = False  # by several recipes, of which some may have no use for a flag

    @property
    def recipe_name(self) -> str | None:
        if not self.recipe:
            return None
        path = Path(self.recipe)
        stem = path.absolute().parent.name if path.name == "config.toml" else path.stem  # a run's own settings
        return _usual_name(stem) if _usual_name(stem) in built_in("recipe") else stem


def resolve(flags: Flags, base: Table | None = None, *, protect: bool = True) -> Config:
    """The settings that `flags` ask for, on top of a saved run's where `base` is given.

    With `protect`, a new run whose question is a flag gets the defaults in `protections.py`.
    """
    protect = protect and base is None
    given = [(key, value) for key, value in flags.values.items() if value is not None]
    from_flags = _from_keys([*given, *map(_parse_assignment, flags.assignments)])
    recipe = _read("recipe", flags.recipe) if flags.recipe else {}
    on_setups, setup = _take_cases(recipe, "recipe", "setups", "setup", "small"), ""
    if base is None:
        names_model = any(_lookup(own, "model.name") not in (None, "", STARTER) for own in (recipe, from_flags))
        setup = str(flags.setup or ("" if names_model else "small"))
        base = _read("setup", setup) if setup else {}
    with_reward = _take_reward_cases(base)
    setup_name = _usual_name(Path(setup).stem)
    layers = [recipe, on_setups.get(setup_name, {}), from_flags]
    if setup_name == "small" and any(all(_lookup(layer, key) for key in _OWN_JOB) for layer in layers):
        base = _merge(base, _nest("prompt.opening", ""))

    config = _stack(base, layers, on_setup=bool(setup))
    names = map(short_name, config.reward)
    if cases := [with_reward[name] for name in names if name in with_reward]:
        layers = [*cases, *layers]
        config = _stack(base, layers, on_setup=True)
    is_new_question = _lookup(from_flags, _QUESTION) not in (None, _lookup(base, _QUESTION), _lookup(recipe, _QUESTION))
    if protect and is_new_question and trains_on_judge(config):
        config = _stack(_merge(protective_defaults(config), base), layers, on_setup=bool(setup))
        config = config if "reward" in from_flags else with_on_task(config)
    if config.model.trust_remote_code and not _lookup(from_flags, "model.trust_remote_code"):
        raise UserError(
            f"These settings would run code that comes with the model {config.model.name}. If you trust it, pass "
            "--set model.trust_remote_code=true yourself."
        )
    if not config.model.name:
        raise UserError("No model is named. Pass --model, or set model.name in the setup.")
    return config


def _take_cases(file: Table, kind: str, key: str, each: str, example: str) -> dict[str, Table]:
    """Removes and returns the sections of a file that apply only in one case."""
    cases = file.pop(key, {})
    if not isinstance(cases, dict) or not all(isinstance(own, dict) for own in cases.values()):
        raise UserError(
            f"A {kind}'s `{key}` holds a section for each {each}, such as [{key}.{example}.rollout]. Mend it."
        )
    return cases


def _take_reward_cases(setup: Table) -> dict[str, Table]:
    """All are checked, whichever reward this run uses."""
    cases = _take_cases(setup, "setup", "with_reward", "reward", "concise")
    plugins = plugin_names() if cases else set()  # it reads every installed package's metadata
    for name, case in cases.items():
        if name not in plugins:
            raise UserError(f"The setup's [with_reward.{name}] names no installed reward. {suggest(name, plugins)}")
        _validate(case)
    return cases


def _stack(settings: Table, layers: Sequence[Table], *, on_setup: bool) -> Config:
    for layer in layers:
        settings = _measured_anew(settings, layer)
        for cause, key, general in _CHOSEN_FOR:
            if _lookup(layer, cause) and _lookup(settings, key):
                settings = _merge(settings, _nest(key, general))
        is_one_dataset = _lookup(settings, "data.train") == _lookup(settings, "data.eval")
        if on_setup and is_one_dataset and _lookup(layer, "data.train"):  # its test split goes with its training split
            settings = _merge(settings, _nest("data.eval", ""))
        settings = _merge(settings, layer)
    return _validate(_with_absolute_paths_in(settings))


def _measured_anew(settings: Table, layer: Table) -> Table:
    """What suited one judge and question, as in a run's config.toml, is left to the audit again for another."""
    keys = (_QUESTION, "rewards.judge.model")
    is_replaced = any(_lookup(layer, key) not in (None, _lookup(settings, key)) for key in keys)
    if not is_replaced or not _lookup(settings, _QUESTION):
        return settings
    judge, reopened = settings["rewards"]["judge"], {}
    if judge.get("shows_problem") in ("always", "never"):
        reopened["shows_problem"] = "auto"
    if judge.get("enough", 1) != 1:
        reopened |= {"enough": "auto", "floor": "auto"}
    return _merge(settings, {"rewards": {"judge": reopened}})


def general_config(values: Mapping[str, Any]) -> Config:
    """The defaults and these values, by dotted key: no setup, and no model unless they name one."""
    return _validate(_with_absolute_paths_in(_from_keys(values.items())))


def _with_absolute_paths_in(settings: Table) -> Table:
    """So that the saved settings mean the same from any working directory."""
    sections = settings["rewards"] if isinstance(settings.get("rewards"), dict) else {}
    paths = ("model.name", "data.train", "data.eval", "audit.pairs", "rewards.judge.model", "monitor.judge")
    inner = [f"rewards.{own}.{key}" for own in sections for key in ("use", "reward")]
    rewards = ("reward", "monitor.rewards", "eval.measure", "log.to", *inner)
    for keys, mend in ((paths, _absolute_path), (rewards, _absolute_reward)):
        for key in keys:
            if value := _lookup(settings, key):
                settings = _merge(settings, _nest(key, _each_name(value, mend)))
    return settings


def _each_name(value: Any, mend: Callable[[str], str]) -> Any:
    """Of one name, a list of names, or a table of names and weights."""
    if isinstance(value, list):
        return [_each_name(entry, mend) for entry in value]
    if isinstance(value, dict):
        return {_each_name(name, mend): weight for name, weight in value.items()}
    return mend(os.fspath(value)) if isinstance(value, str | Path) else value


def _absolute_path(name: str) -> str:
    # Path.exists() would raise on a name that is too long for a file.
    is_path = name and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111
    return str(Path(name).expanduser().resolve()) if is_path else name


def _absolute_reward(name: str) -> str:
    file, marker, rest = name.rpartition(".py:")
    return f"{_absolute_path(f'{file}.py')}:{rest}" if marker else name


def _validate(settings: Table) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise UserError(_explain(error)) from None


def to_toml(config: Config) -> str:
    settings = config.model_dump(mode="json")
    settings["learner"]["learning_rate"] = config.learning_rate
    settings["rollout"]["max_logprob_gap"] = config.max_logprob_gap
    return tomli_w.dumps(settings)


def built_in(kind: str) -> list[str]:
    files = resources.files(_PACKAGES[kind]).iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def _usual_name(name: str | Path) -> str:
    return str(name).strip().lower().replace("-", "_")


def _read(kind: str, name: str | Path) -> Table:
    usual_name = _usual_name(name)
    if usual_name in built_in(kind):
        return tomllib.loads(resources.files(_PACKAGES[kind]).joinpath(f"{usual_name}.toml").read_text("utf-8"))
    path = Path(name).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113
        if usual_name.removesuffix(".toml") in built_in(kind):
            return _read(kind, usual_name.removesuffix(".toml"))
        raise UserError(f"There is no {kind} or file called {name}. {suggest(usual_name, built_in(kind))}")
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"The {kind} {path} is not valid TOML: {error}. Mend it; text needs straight quotes.") from None


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    key = key.strip()
    key = key if key.startswith("reward") else key.replace("-", "_")
    if not equals or not key:
        raise UserError(f"--set takes section.key=value, such as rollout.samples=8, but got {assignment!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return key, _WORDS.get(text, text) if key.startswith("rewards.") else text
    is_text_setting = getattr(setting_fields().get(key), "annotation", None) is str
    return key, text if is_text_setting and not isinstance(value, str) else value


def _from_keys(values: Iterable[tuple[str, Any]]) -> Table:
    table: Table = {}
    for key, value in values:
        table = _merge(table, _nest(key, os.fspath(value) if isinstance(value, Path) else value))
    return table


def _nest(key: str, value: Any) -> Table:
    head, dot, rest = key.partition(".")
    return {head: _nest(rest, value) if dot else value}


def _lookup(table: Any, key: str) -> Any:
    for part in key.split("."):
        table = table.get(part) if isinstance(table, dict) else None
    return table


def _merge(lower: Table, upper: Table, path: tuple[str, ...] = ()) -> Table:
    """Sections merge key by key. A value replaces the one below it, even a table of weights."""
    merged = dict(lower)
    for key, value in upper.items():
        is_section = (not path and key != "reward") or path == ("rewards",)
        if is_section and isinstance(value, dict) and isinstance(lower.get(key), dict):
            value = _merge(lower[key], value, (*path, key))
        merged[key] = value
    return merged


def _explain(error: ValidationError) -> str:
    problems = error.errors()
    first = problems[0]
    location = [str(part) for part in first["loc"]]
    if first["type"] == "extra_forbidden":
        if len(location) == 1 and isinstance(first["input"], dict) and first["input"]:
            location.append(next(iter(first["input"])))
        return f"There is no setting {'.'.join(location)}. {_nearest_setting(location)}"
    if not location:
        return f"{first['msg'].removeprefix('Value error, ')}."
    key = ".".join(location[:2])
    if location[0] == "reward" and len(location) > 1:
        return (
            f"The weight of the reward {location[1]} must be a number, but is {first['input']!r}. "
            "A reward's options go under rewards.NAME.OPTION."
        )
    if first["type"] == "model_type":
        return f"{key} is a section, not a setting. Set one of its keys: {', '.join(_keys_of(key))}."
    demands = [problem["msg"] for problem in problems if problem["loc"][:2] == first["loc"][:2]]
    wanted = " or ".join(demand.removeprefix("Input should be ").removeprefix("Value error, ") for demand in demands)
    verb = "it should be " if demands[0].startswith("Input should be") else ""
    return f"{key} cannot be {first['input']!r}: {verb}{wanted}."


def _keys_of(section: str) -> list[str]:
    return [key for key in setting_fields() if key.startswith(f"{section}.")]


def _nearest_setting(location: list[str]) -> str:
    if location[0] == "with_reward":
        return "A [with_reward] section belongs in a setup."
    if location[0] in plugin_names():
        return f"Did you mean rewards.{'.'.join(location)}?"
    keys = list(setting_fields())
    if same_name := [key for key in keys if key.rpartition(".")[2] == location[-1]]:
        return f"Did you mean {' or '.join(same_name)}?"
    return suggest(".".join(location), _keys_of(location[0]) or keys)
