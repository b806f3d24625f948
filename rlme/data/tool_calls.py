"""Reads the tool calls in a reply, in the form in which the model's chat template writes them.

Few tokenizers say how their replies are parsed. So `learn_call_syntax` has the template write a dummy
call, and tells from that which of three kinds of syntax the model uses.
"""

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from rlme.core import ToolCall

DUMMY_CALL = ToolCall.of("dummy_tool", {"first_key": "FIRSTVALUE", "second_key": "SECONDVALUE"})

_TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")
_NAME = re.compile(r"\s*([\w.-]+)")
_JSON = json.JSONDecoder(strict=False)  # models put real line breaks into strings


@dataclass(frozen=True, kw_only=True)
class CallSyntax(ABC):
    """How one model writes its calls."""

    lead: str  # the tag that comes before a reply's first call
    opener: str  # what comes right before each call

    def start_of_calls(self, text: str) -> int | None:
        """Where a reply first tries to call a tool."""
        return min((text.index(mark) for mark in (self.lead, self.opener) if mark and mark in text), default=None)

    def read(self, text: str) -> list[ToolCall]:
        """All the calls in a text. It raises `ValueError`, with the reason, if any is malformed."""
        calls: list[ToolCall] = []
        while self.opener in text:
            more_calls, text = self._read_next(text.partition(self.opener)[2])
            calls += more_calls
        if not calls:
            raise ValueError("it names no tool")
        return calls

    @abstractmethod
    def _read_next(self, text: str) -> tuple[list[ToolCall], str]:
        """What stands after one opener, and the rest of the text."""


class JsonObject(CallSyntax):
    """As in Qwen3: `<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>`."""

    def _read_next(self, text: str) -> tuple[list[ToolCall], str]:
        value, rest = _json_at_start(text)
        calls = []
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, dict):
                raise ValueError("it is not a JSON object")
            calls.append(checked_call(entry.get("name"), entry.get("arguments", entry.get("parameters", {}))))
        return calls, rest


class BareJsonObject(JsonObject):
    """As in Llama 3, where the whole reply is `{"name": "add", "parameters": {"a": 1}}`."""

    def start_of_calls(self, text: str) -> int | None:
        is_call = re.match(r'\s*(<\|python_tag\|>)?\s*\{.*"(parameters|arguments)"', text, re.DOTALL)
        return 0 if is_call and '"name"' in text else None

    def read(self, text: str) -> list[ToolCall]:
        calls, _ = self._read_next(text[text.index("{") :])
        return calls


class NameThenJson(CallSyntax):
    """As in Mistral: `[TOOL_CALLS]add[ARGS]{"a": 1}`."""

    def _read_next(self, text: str) -> tuple[list[ToolCall], str]:
        arguments, rest = _json_at_start(text[max(text.find("{"), 0) :])
        return [checked_call(_name_at_start(text), arguments)], rest


@dataclass(frozen=True, kw_only=True)
class TaggedArguments(CallSyntax):
    """As in Qwen3.5: `<function=add><parameter=a>1</parameter></function>`. Every value is read as text."""

    argument: re.Pattern[str]  # its groups are the key and the value
    closer: str

    def _read_next(self, text: str) -> tuple[list[ToolCall], str]:
        call, closer, rest = text.partition(self.closer)
        if not closer:
            raise ValueError(f"it does not end with {self.closer}")
        return [checked_call(_name_at_start(call), dict(self.argument.findall(call)))], rest


def learn_call_syntax(with_call: str, with_words: str) -> CallSyntax | None:
    """The two texts are one conversation, which ends in `DUMMY_CALL` and in a plain reply."""
    turn = with_call.removeprefix(shared_start(with_call, with_words))
    before, name, after = turn.partition(DUMMY_CALL.name)
    if not name or "SECONDVALUE" not in after:
        return None

    if "{" in before:
        tags = _TAG.findall(before)
        return JsonObject(lead=tags[0], opener=tags[-1]) if tags else BareJsonObject(lead="", opener="")

    opener = _from_last_tag(before)
    lead = next(iter(_TAG.findall(before)), opener)
    if not opener:
        return None
    if '"first_key"' in after:
        return NameThenJson(lead=lead, opener=opener)

    before_key, before_value, between, _, ending = re.split("first_key|FIRSTVALUE|second_key|SECONDVALUE", after)
    value_end, *closers = _TAG.findall(ending) or [""]
    if not closers or not between.lstrip().startswith(value_end):
        return None
    key_start = re.escape(_from_last_tag(before_key))
    value_start = r"\s*".join(map(re.escape, before_value.split()))
    argument = re.compile(rf"{key_start}([\w-]+){value_start}\n?(.*?)\n?{re.escape(value_end)}", re.DOTALL)
    return TaggedArguments(lead=lead, opener=opener, argument=argument, closer=closers[0])


def shared_start(first: str, second: str) -> str:
    """What two texts begin with, but for a tag inside which they part."""
    shared = commonprefix([first, second])  # noqa: RUF071 - they are texts
    return re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)


def checked_call(name: Any, arguments: Any) -> ToolCall:
    """Raises `ValueError` unless these are a name and an object, which may be given as JSON text."""
    if isinstance(arguments, str):
        arguments, _ = _json_at_start(arguments.strip() or "{}")
    if not isinstance(name, str) or not name:
        raise ValueError("it names no tool")
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not a JSON object")
    try:
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False, default=str).encode()
    except ValueError:
        raise ValueError("it holds a number or a character that JSON cannot") from None
    return ToolCall.of(name, arguments)


def _from_last_tag(text: str) -> str:
    return text[max(text.rfind("<"), text.rfind("["), 0) :].strip()


def _name_at_start(text: str) -> str:
    match = _NAME.match(text)
    return match[1] if match else ""


def _json_at_start(text: str) -> tuple[Any, str]:
    text = text.lstrip()
    try:
        value, end = _JSON.raw_decode(text)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    return value, text[end:]
