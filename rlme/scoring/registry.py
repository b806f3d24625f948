"""Finds a reward by its name, and checks the options that the settings give it.

`RewardContext` builds each reward from what is found here. Callbacks are found in the same way.

    find("judge")                 # an installed plugin
    find("my_package:short")      # an object in a module
    find("my_rewards.py:short")   # an object in a file
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from types import GenericAlias, ModuleType
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rlme.core import UserError, derive_seed, first_line, suggest
from rlme.core.names import FROM_PYTHON, REWARD_GROUP, installed_rewards, short_name


def name_of(reward: Any) -> str:
    """Return the `short_name` of a reward that was passed as an object.

    That is its plugin's name, as "judge" is for `Judge()`, or else its function's or its class's.
    """
    reward_class = type(reward)
    for plugin in entry_points(group=REWARD_GROUP):
        if plugin.module == reward_class.__module__ and plugin.attr == reward_class.__name__:
            return plugin.name
    while isinstance(reward, partial):
        reward = reward.func
    name = getattr(reward, "__name__", type(reward).__name__)
    return name.strip("<>")  # a lambda is called "<lambda>"


def find(name: str) -> Any:
    """Return the class, function or object that a name stands for."""
    if name.startswith(FROM_PYTHON):
        raise UserError(
            f"The reward {short_name(name)} was given from Python. Pass it to "
            "rlme.train(reward=...) again, or name it with --reward file.py:object."
        )
    if ":" not in name:
        return _load_plugin(name)
    source, _, attribute = name.rpartition(":")
    module = _import_source(source)
    if not hasattr(module, attribute):
        suggestion = suggest(attribute, _public_callables(module))
        raise UserError(f"{source} has nothing called {attribute}. {suggestion}")
    return getattr(module, attribute)


def source_file(source: str) -> Path | None:
    """The file behind the `file.py` or the `module` of a name. It runs no code."""
    if source.endswith(".py"):
        return Path(source).expanduser()
    file = getattr(sys.modules.get(source), "__file__", None)
    return Path(file) if file else None


def check_options(name: str, target: Any, options: Mapping[str, Any], skip: int = 0) -> dict[str, Any]:
    """Convert a reward's options to the types that `target`, its class or function, declares.

    The first `skip` parameters of `target` are not options. For `def short(sample, limit: int)`:

        check_options("short", short, {"limit": "80"}, skip=1)  # {"limit": 80}
    """
    option_names = []
    takes_any_keyword = False
    parameters = list(inspect.signature(target).parameters.values())
    for parameter in parameters[skip:]:
        if parameter.kind == parameter.VAR_KEYWORD:
            takes_any_keyword = True
        elif parameter.kind != parameter.VAR_POSITIONAL:
            option_names.append(parameter.name)

    types = _declared_types(target)
    checked_options = {}
    for key, value in options.items():
        setting = f"rewards.{name}.{key}"
        if key not in option_names and not takes_any_keyword:
            suggestion = suggest(key, option_names)
            raise UserError(f"The reward {name} has no option {key} ({setting}). {suggestion}")
        checked_options[key] = _convert(setting, value, types.get(key, Any))
    return checked_options


def _declared_types(target: Any) -> dict[str, Any]:
    """Return the types of a function's or a constructor's parameters, if they can be resolved."""
    function = target.__init__ if inspect.isclass(target) else target
    try:
        return get_type_hints(function, include_extras=True)
    except (NameError, TypeError):
        return {}


def _convert(setting: str, value: Any, declared_type: Any) -> Any:
    # The value is checked inside a list, since pydantic takes no config for a bare dataclass.
    list_type: Any = GenericAlias(list, declared_type)
    adapter = TypeAdapter(list_type, config=ConfigDict(arbitrary_types_allowed=True))
    try:
        return adapter.validate_python([value])[0]
    except ValidationError as error:
        raise UserError(f"{setting} cannot be {value!r}: {_explain(error, value)}.") from None


def _explain(error: ValidationError, value: Any) -> str:
    """Say what is wrong with a value, and under which of its keys, if it is inside one."""
    # Of a union's complaints, the deepest is about the form that the user meant.
    complaint = max(error.errors(), key=lambda complaint: len(complaint["loc"]))
    location = complaint["loc"]
    # A location begins with the index in `_convert`'s list, and then a member of the union. Its
    # last part is named only if the user wrote it, since it may be pydantic's name for a type.
    is_nested = len(location) > 2
    if is_nested and str(location[-1]) in repr(value):
        return f"{location[-1]}: {complaint['msg']}"
    return complaint["msg"]


def _load_plugin(name: str) -> Any:
    if name not in installed_rewards():
        raise UserError(
            f"There is no reward called {name}. {suggest(name, installed_rewards())} "
            "Name one of your own as file.py:object or module:object."
        )
    return entry_points(group=REWARD_GROUP)[name].load()


def _public_callables(module: ModuleType) -> list[str]:
    names = []
    for name, value in vars(module).items():
        if callable(value) and not name.startswith("_"):
            names.append(name)
    return names


@cache
def _import_source(source: str) -> ModuleType:
    """Import a module by its name, or a .py file by its path. Each is run only once."""
    path = Path(source).expanduser().resolve()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise UserError(f"There is no file {source}. Name it as file.py:object, by a path from here.")
    # As with `python file.py` and `python -m module`, its neighbours can be imported.
    sys.path.append(str(path.parent if is_file else Path.cwd()))
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"Importing {source} failed with {first_line(error)}. Mend it, or check the name.") from error


def _import_file(path: Path) -> ModuleType:
    # The name comes from the whole path, so that two files called rewards.py do not collide.
    module_name = f"rlme_reward_{derive_seed(str(path)):x}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    spec.loader.exec_module(module)
    return module
