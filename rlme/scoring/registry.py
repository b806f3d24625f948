"""Finds a reward by its name: an installed plugin, `module:object` or `file.py:object`."""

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
from rlme.core.names import FROM_PYTHON, PLUGIN_GROUP, plugin_names, short_name


def name_of(reward: Any) -> str:
    """The `short_name` of a reward that was passed as an object."""
    kind = type(reward)
    for entry in entry_points(group=PLUGIN_GROUP):
        if (entry.module, entry.attr) == (kind.__module__, kind.__name__):
            return entry.name
    while isinstance(reward, partial):
        reward = reward.func
    return getattr(reward, "__name__", type(reward).__name__).strip("<>")


def find(name: str) -> Any:
    if name.startswith(FROM_PYTHON):
        raise UserError(
            f"The reward {short_name(name)} was given from Python. Pass it to rlme.train(reward=...) again, "
            "or name it with --reward file.py:object."
        )
    source, colon, attribute = name.rpartition(":")
    if not colon:
        if name in plugin_names():
            return entry_points(group=PLUGIN_GROUP)[name].load()
        raise UserError(
            f"There is no reward called {name}. {suggest(name, plugin_names())} "
            "Name one of your own as file.py:object or module:object."
        )
    module = _import(source)
    if not hasattr(module, attribute):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UserError(f"{source} has nothing called {attribute}. {suggest(attribute, defined)}")
    return getattr(module, attribute)


def check_options(name: str, target: Any, options: Mapping[str, Any], skip: int = 0) -> dict[str, Any]:
    """The options as the types that `target` declares. Its first `skip` parameters are not options."""
    parameters = dict(list(inspect.signature(target).parameters.items())[skip:])
    named = {key: p for key, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    try:
        hints = get_type_hints(target.__init__ if inspect.isclass(target) else target, include_extras=True)
    except (NameError, TypeError):
        hints = {}
    checked = {}
    for key, value in options.items():
        if key not in named and not any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
            raise UserError(f"The reward {name} has no option {key} (rewards.{name}.{key}). {suggest(key, named)}")
        in_a_list: Any = GenericAlias(list, hints.get(key, Any))  # pydantic takes no config for a bare dataclass
        adapter = TypeAdapter(in_a_list, config=ConfigDict(arbitrary_types_allowed=True))
        try:
            checked[key] = adapter.validate_python([value])[0]
        except ValidationError as error:
            # Of a union's complaints, the deepest is about the form that the user meant.
            problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
            inner = problem["loc"][-1]
            where = f"{inner}: " if len(problem["loc"]) > 2 and str(inner) in repr(value) else ""
            raise UserError(f"rewards.{name}.{key} cannot be {value!r}: {where}{problem['msg']}.") from None
    return checked


@cache
def _import(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise UserError(f"There is no file {source}. Name a reward as file.py:object, by a path from here.")
    # As with `python file.py` and `python -m module`, its neighbours can be imported.
    sys.path.append(str(path.parent if is_file else Path.cwd()))
    try:
        if not is_file:
            return importlib.import_module(source)
        spec = importlib.util.spec_from_file_location(f"rlme_reward_{derive_seed(str(path)):x}", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"Importing {source} failed with {first_line(error)}. Mend it, or check the name.") from error
    return module
