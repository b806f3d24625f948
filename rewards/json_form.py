"""A reward for replies that a program will read: they must be JSON that fits a schema."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from rlme import Context, Group, Reward, Sample, Score, UserError

from .cells import cell_under

_USUAL_COLUMNS = ("schema", "json_schema")


@dataclass(eq=False)
class JsonSchema(Reward):
    """Gives 1 to a reply that is one JSON value and fits the schema, and 0 to any other.

        rlme.train(reward=JsonSchema("person.json"), data="my.jsonl")

    Args:
        schema: A JSON Schema, or its file. It applies to the rows that have none of their own.
        column: The column with a row's own schema. By default `schema` or `json_schema`, unless `schema` is given.
        allow_fence: Whether the JSON may stand in a Markdown code block, with nothing around that.
    """

    schema: str | Path | dict[str, Any] = ""
    column: str = ""
    allow_fence: bool = False

    def start(self, context: Context) -> None:
        self._shared = _validator(self._read_schema(), "rewards.json_schema.schema") if self.schema != "" else None
        for source, problem in context.problems:
            self._validator_for(problem, source)

    def describe(self) -> str:
        if self.column or self.schema == "":
            return "each row's own schema"
        return "one schema" if isinstance(self.schema, dict) else Path(self.schema).name

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return [[self._score(sample) for sample in group] for group in groups]

    def _score(self, sample: Sample) -> Score:
        validator = self._validator_for(sample, "A row")
        # An opening such as `{"name":` is a part of the value. Words before that are not the model's doing.
        begun = re.search(r"```.*|[{\[].*", sample.opening, re.DOTALL) if not sample.reasoning else None
        text = (begun[0] if begun else "") + sample.reply
        text = _without_fence(text) if self.allow_fence or begun else text
        try:
            value = json.loads(text, parse_float=_finite, parse_constant=_finite, object_pairs_hook=_without_repeats)
            fits = validator.is_valid(value)
        except (ValueError, OverflowError, RecursionError):
            return Score(0.0, parts={"parses": 0.0})
        return Score(float(fits and not sample.truncated), parts={"parses": 1.0})

    def _read_schema(self) -> str | bytes:
        if isinstance(self.schema, dict):
            return json.dumps(self.schema)
        if str(self.schema).lstrip().startswith("{"):
            return str(self.schema)
        try:
            return Path(self.schema).expanduser().read_bytes()
        except OSError as error:
            raise UserError(
                f"Cannot read the schema {self.schema}: {error.strerror}. Give a JSON Schema's file."
            ) from None

    def _validator_for(self, sample: Sample, source: str) -> Any:
        columns = [self.column] if self.column else [] if self._shared else _USUAL_COLUMNS
        cell = cell_under(sample.row, columns)
        if cell is not None:
            return _validator(cell if isinstance(cell, str) else json.dumps(_without_padding(cell)), source)
        if self._shared:
            return self._shared
        raise UserError(
            f"{source} has no schema under `{columns[0]}`. Put one there, name its column with --set "
            "rewards.json_schema.column=NAME, or give a file with --set rewards.json_schema.schema=FILE."
        )


def _validator(text: str | bytes, source: str) -> Any:
    try:
        return _compile(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} has no valid JSON Schema ({error}). Mend it.") from None


@lru_cache(maxsize=4096)
def _compile(text: str | bytes) -> Any:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    schema = json.loads(text)
    if not isinstance(schema, dict):
        raise ValueError("it is not an object")
    validator_class = validator_for(schema, default=Draft202012Validator)
    try:
        validator_class.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"at {error.json_path}, {error.message:.200}") from None
    if schema and not schema.keys() & validator_class.VALIDATORS.keys():
        raise ValueError("it has no keyword such as `type`, so any JSON would fit; it may be an example instead")

    registry: Any = Registry()  # an empty one, so that no `$ref` is fetched from the network
    resource = Resource.from_contents(schema, default_specification=DRAFT202012)
    for reference in _broken_references(resource, registry.resolver_with_root(resource)):
        raise ValueError(f"the $ref {reference} is not in the schema itself, and rlme fetches no other")
    return validator_class(schema, registry=registry)


def _broken_references(resource: Any, resolver: Any) -> Iterator[str]:
    from referencing.exceptions import Unresolvable

    if isinstance(resource.contents, dict) and (reference := resource.contents.get("$ref")):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            yield reference
    for inner in resource.subresources():
        yield from _broken_references(inner, resolver.in_subresource(inner))


def _without_padding(cell: Any) -> Any:
    """Parquet and `datasets` give every row the fields of all the rows, with null for those that it lacks."""
    if isinstance(cell, Mapping):
        is_null_alone = cell == {"const": None}  # there it is a value
        return {key: _without_padding(value) for key, value in cell.items() if value is not None or is_null_alone}
    return list(map(_without_padding, cell)) if isinstance(cell, list) else cell


def _without_fence(reply: str) -> str:
    first_line, _, rest = reply.strip().partition("\n")
    is_fenced = first_line.strip().lower() in ("```", "```json") and rest.endswith("```")
    return rest.removesuffix("```") if is_fenced else reply


def _finite(text: str) -> float:
    """Python's parser takes NaN and Infinity, which are not JSON."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Only the last of a repeated key would be checked, and other parsers take the first."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)
