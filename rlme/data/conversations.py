"""Reads a cell that is a list of messages, as in verl's, TRL's and ShareGPT's datasets.

`columns` tries it on a row's question, and `pairs` on a pair's replies.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from rlme.core import Message, ToolCall, ToolSchema, UserError
from rlme.data.cells import parse_structure
from rlme.data.tool_calls import checked_call

_OTHER_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool", "ipython": "tool"}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # in a transcript, as hh-rlhf has them


class Conversation(NamedTuple):
    """A conversation, divided at the user's last turn."""

    history: list[Message]
    question: str
    tool_turns: list[Message]  # the assistant's calls after that, and their results
    last_reply: Message  # empty where the user or a tool has the last word


def is_conversation(cell: Any) -> bool:
    cell = parse_structure(cell, openings=("[{",))
    return isinstance(cell, list) and bool(cell) and all(map(_is_message, cell))


def read_conversation(location: str, cell: Any) -> list[Message] | None:
    """Read a cell's messages, or give None where the cell is not a conversation."""
    cell = parse_structure(cell, openings=("[{",))
    if not is_conversation(cell):
        return None
    is_padded = "tool_calls" in cell[0]  # see `_without_padding`
    return [_read_message(location, entry, is_padded) for entry in _with_results_in_order(cell)]


def _with_results_in_order(entries: list[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Results may be listed as they arrived. From here on, only their order matches them to their calls."""
    call_ids: list[Any] = []
    for are_results, run in groupby(entries, key=lambda entry: bool(entry.get("tool_call_id"))):
        turns = list(run)
        if are_results and all(turn["tool_call_id"] in call_ids for turn in turns):
            turns.sort(key=lambda turn: call_ids.index(turn["tool_call_id"]))
        calls = turns[-1].get("tool_calls")
        call_ids = [call.get("id") for call in calls if isinstance(call, Mapping)] if isinstance(calls, list) else []
        yield from turns


def read_transcript(cell: Any) -> list[Message] | None:
    """Read a text of "Human: ..." and "Assistant: ..." paragraphs, or give None for any other cell."""
    if not isinstance(cell, str):
        return None
    before, *parts = _SPEAKER.split(cell)
    if before or parts[:1] != ["Human"]:
        return None
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
    return [Message(role, content.strip()) for role, content in zip(roles, parts[1::2], strict=True)]


def shared_prompt(location: str, chosen: Any, rejected: Any) -> list[Message]:
    """The turns that a better and a worse conversation have in common, up to the user's last."""
    sides = [read_conversation(location, cell) or read_transcript(cell) or [] for cell in (chosen, rejected)]
    shared = []
    for turn, other_turn in zip(*sides, strict=False):
        if turn != other_turn:
            break
        shared.append(turn)
    while shared and shared[-1].role != "user":
        shared.pop()
    if not shared:
        raise UserError(
            f"{location} has no question, and its `chosen` and `rejected` do not begin with the same user's turn. "
            "Add a `prompt`, or name its column with --set data.question_column=NAME."
        )
    return shared


def divide_conversation(location: str, turns: list[Message]) -> Conversation:
    last_reply = Message("assistant", "")
    if turns[-1].role == "assistant":
        *turns, last_reply = turns
    end = len(turns)
    while end and turns[end - 1].is_about_tools:
        end -= 1
    if not end or turns[end - 1].role != "user":
        raise UserError(
            f"{location} has a conversation that does not end with the user's turn. Add it, or remove the row."
        )
    return Conversation(turns[: end - 1], turns[end - 1].content, turns[end:], last_reply)


def read_tools(cell: Any) -> tuple[ToolSchema, ...]:
    """The JSON schemas in a row's `tools`. A column that holds anything else gives none."""
    entries = parse_structure(cell, openings=("[",))
    if not isinstance(entries, list):
        return ()
    entries = [parse_structure(entry, openings=("{",)) for entry in entries]
    functions = [entry.get("function") or entry for entry in entries if isinstance(entry, Mapping)]
    if not all(isinstance(function, Mapping) and function.get("name") for function in functions):
        return ()
    return tuple({"type": "function", "function": _without_padding(function)} for function in functions)


def _without_padding(value: Any) -> Any:
    """Parquet and `datasets` give every row the fields of all the rows, with null for those that it lacks."""
    if isinstance(value, Mapping):
        return {key: _without_padding(inner) for key, inner in value.items() if inner is not None}
    return value


def _is_message(entry: Any) -> bool:
    return isinstance(entry, Mapping) and ("role" in entry or "from" in entry)


def _read_message(location: str, entry: Mapping[str, Any], is_padded: bool) -> Message:
    """Read a message with `role` and `content`, or with ShareGPT's `from` and `value`."""
    role = str(entry.get("role") or entry.get("from")).lower()
    content = entry.get("content", entry.get("value"))
    if role == "function_call":  # ShareGPT's
        return Message("assistant", "", _read_calls(location, content, is_padded))
    role = _OTHER_ROLES.get(role, role)
    if role == "tool":
        is_structure = isinstance(content, Mapping) or (isinstance(content, list) and not _has_text_parts(content))
        result = (
            json.dumps(content, ensure_ascii=False, default=str) if is_structure else _content_text(location, content)
        )
        return Message(role, result, name=str(entry.get("name") or ""))
    calls = _read_calls(location, entry.get("tool_calls") or entry.get("function_call") or [], is_padded)
    return Message(role, _content_text(location, content), calls)


def _has_text_parts(content: list[Any]) -> bool:
    return any(isinstance(part, Mapping) and part.get("type") in ("text", "image") for part in content)


def _read_calls(location: str, cell: Any, is_padded: bool) -> tuple[ToolCall, ...]:
    """Calls as transformers has them, or as OpenAI does, with their arguments as JSON text."""
    entries = parse_structure(cell, openings=("[", "{"))
    calls = []
    try:
        for entry in entries if isinstance(entries, list) else [entries]:
            function = (entry.get("function") or entry) if isinstance(entry, Mapping) else {}
            arguments = function.get("arguments") or function.get("parameters") or {}
            calls.append(checked_call(function.get("name"), _without_padding(arguments) if is_padded else arguments))
    except (AttributeError, ValueError) as error:
        raise UserError(
            f"{location} has a tool call that cannot be read: {error}. Give each a `name` and its `arguments`."
        ) from None
    return tuple(calls)


def _content_text(location: str, content: Any) -> str:
    """Turn a message's content, which may be a list of parts, into text."""
    if content is None:
        return ""
    if not isinstance(content, list):
        return str(content)

    texts = []
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            raise UserError(
                f"{location} has a message with a part that is not text. rlme trains on text only; remove it."
            )
        texts.append(part["text"])
    return "".join(texts)
