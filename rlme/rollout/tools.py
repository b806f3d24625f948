"""Turns a user's typed function into a tool: its schema for the prompt, and the checking of a model's arguments."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import GenericAlias
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from rlme.core import ToolSchema, UserError, first_line

_LENIENT = ConfigDict(coerce_numbers_to_str=True)


class Tool:
    """Making one refuses a function that a model could not be told how to call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", "")
        if not inspect.isroutine(function) or not self.name.isidentifier():
            raise UserError(f"The tool {function!r:.80} is not a named function. Write it with `def`.")
        if not inspect.getdoc(function):
            raise UserError(f"The tool {self.name} has no docstring, which tells the model what it is for. Write one.")
        self._parameters = {
            name: parameter
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        try:
            self._types = self._read_types()
            self.schema = self._describe()
        except (NameError, PydanticUserError) as error:
            raise UserError(
                f"The tool {self.name} has a type that a model cannot write ({first_line(error):.120}). "
                "Use str, int, float, bool, list, dict or Literal."
            ) from None

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments in their declared types. It raises `ValueError`, with words for the model."""
        for name in arguments:
            if name not in self._parameters:
                raise ValueError(f"it has no argument {name}, and takes {', '.join(self._parameters) or 'none'}")
        for name, parameter in self._parameters.items():
            if name not in arguments and parameter.default is parameter.empty:
                raise ValueError(f"{name} is missing")
        converted = {name: self._convert(name, value) for name, value in arguments.items()}
        for name, value in converted.items():
            choices = self.schema["function"]["parameters"]["properties"][name].get("enum")
            if choices and value is not None and value not in choices and arguments[name] not in choices:
                raise ValueError(f"{name} must be one of {json.dumps(choices)}")
        return converted

    def bound(self, arguments: Mapping[str, Any], owner: Any = None) -> Callable[[], Any]:
        """The call, ready to run. A method is taken from its `owner`, which is the episode's own environment."""
        return partial(self.function if owner is None else getattr(owner, self.name), **arguments)

    def _convert(self, name: str, value: Any) -> Any:
        try:
            return self._types[name].validate_python([value])[0]
        except ValidationError as error:
            with suppress(ValueError, TypeError, RecursionError):  # some formats give every value as text
                return self._types[name].validate_python([json.loads(value)])[0]
            raise ValueError(f"{name}: {error.errors()[0]['msg']}") from None

    def _read_types(self) -> dict[str, TypeAdapter[Any]]:
        """Each is checked inside a list, since pydantic takes no config for a bare dataclass."""
        hints = get_type_hints(self.function, include_extras=True)
        for name, parameter in self._parameters.items():
            if name not in hints or parameter.kind == parameter.POSITIONAL_ONLY:
                raise UserError(f"The tool {self.name} needs a name and a type for `{name}`, as in `{name}: str`.")
        list_types: dict[str, Any] = {name: GenericAlias(list, hints[name]) for name in self._parameters}
        return {name: TypeAdapter(list_type, config=_LENIENT) for name, list_type in list_types.items()}

    def _describe(self) -> ToolSchema:
        """As transformers and TRL do. Unlike them, it also takes a docstring that lists no arguments."""
        from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

        try:
            schema = get_json_schema(self.function)
        except (DocstringParsingException, TypeHintParsingException, ValueError):
            required = [name for name, parameter in self._parameters.items() if parameter.default is parameter.empty]
            parameters = {"type": "object", "properties": {}, "required": required}
            function = {"name": self.name, "description": inspect.getdoc(self.function), "parameters": parameters}
            schema = {"type": "function", "function": function}

        parameters = schema["function"]["parameters"]
        for name, adapter in self._types.items():
            found = parameters["properties"].get(name, {"type": "object"})
            if found.get("type") == "object":  # transformers calls all that it does not know so, an Enum too
                described = adapter.json_schema()
                definitions = described.get("$defs", {})
                own = definitions.pop(described["items"].get("$ref", "").rpartition("/")[2], described["items"])
                parameters["properties"][name] = own | {"description": found.get("description", "")}
                if definitions:
                    parameters.setdefault("$defs", {}).update(definitions)
        return schema


def result_text(result: Any) -> str:
    if isinstance(result, dict | list):
        with suppress(TypeError, ValueError):
            return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)
