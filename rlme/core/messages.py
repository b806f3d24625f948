"""The turns of a conversation: as a chat template takes them, and as a judge or a person reads them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# What can go wrong with a tool call. The model is told of each, and goes on.
Fault = Literal["malformed_call", "unknown_tool", "bad_arguments", "tool_error", "tool_timeout"]
ToolSchema = Mapping[str, Any]  # in OpenAI's form: {"type": "function", "function": {"name": ...}}

_MARKS = {"system": "[System]", "user": "[User]", "assistant": "[Assistant]", "tool": "[Tool result]"}
_CALL_MARK = "[Tool call]"
_ANY_MARK = re.compile(r"\[\s*(system|user|assistant|tool[\s_-]*(?:call|result))\s*:?\s*\]", re.IGNORECASE)
_RESULT_MARK = re.compile(r"\[\s*tool[\s_-]*result|<\|?tool_response", re.IGNORECASE)


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object, kept as text so that a message can be hashed

    @classmethod
    def of(cls, name: str, arguments: Mapping[str, Any]) -> "ToolCall":
        return cls(name, json.dumps(dict(arguments), default=str))


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str  # system, user, assistant or tool
    content: str
    tool_calls: tuple[ToolCall, ...] = ()  # of the assistant
    name: str = ""  # of the tool whose result this is

    @property
    def is_about_tools(self) -> bool:
        return bool(self.tool_calls) or self.role == "tool"

    def to_dict(self) -> dict[str, Any]:
        """The form that transformers and TRL use."""
        fields: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.name:
            fields["name"] = self.name
        for name, arguments in self.tool_calls:
            call = {"type": "function", "function": {"name": name, "arguments": json.loads(arguments)}}
            fields.setdefault("tool_calls", []).append(call)
        return fields


@dataclass(frozen=True, kw_only=True)
class Interaction:
    """What an episode with tools or an environment has beyond a single reply."""

    turns: tuple[Message, ...]  # all that followed the prompt, ending with the policy's last reply
    written: str  # the policy's own text in all of them, with its calls
    last_reply_tokens: int = 0
    faults: tuple[Fault, ...] = ()
    failure: str = ""  # how the environment crashed. Such an episode is neither scored nor trained on
    environment: Any = None  # the user's own object, which has been closed
    env_reward: Any = None

    @classmethod
    def of(cls, turns: Sequence[Message]) -> "Interaction":
        """For an episode that is read from a file, and was not played here."""
        replies = [turn for turn in turns if turn.role == "assistant"]
        texts = [turn.content + "".join(map("".join, turn.tool_calls)) for turn in replies]
        return cls(turns=tuple(turns), written="\n".join(texts))

    @property
    def reply_count(self) -> int:
        return sum(turn.role == "assistant" for turn in self.turns)

    @property
    def call_count(self) -> int:
        """Malformed calls count too."""
        return sum(len(turn.tool_calls) for turn in self.turns) + self.faults.count("malformed_call")


def write_transcript(messages: Iterable[Mapping[str, Any]]) -> str:
    """Turns as plain text. Nobody's words can pass for a mark, so a policy cannot forge a tool's result.

    [Tool call] look_up(person="Ben")
    [Tool result] Ben lost 7 coins.
    [Assistant] 7
    """
    lines = []
    for message in messages:
        calls = message.get("tool_calls") or ()
        words = message["content"].strip()
        if words or not calls:
            lines.append((_MARKS.get(message["role"], _MARKS["user"]), words))
        for call in calls:
            lines.append((_CALL_MARK, _as_python_call(**call["function"])))
    return "\n".join(f"{mark} {_without_marks(text)}".rstrip() for mark, text in lines)


def forges_a_result(reply: str) -> bool:
    """Whether the policy's own words hold what looks like a tool's result."""
    return bool(_RESULT_MARK.search(reply))


def _as_python_call(name: str, arguments: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{name}({listed})"


def _without_marks(text: str) -> str:
    return _ANY_MARK.sub(r'(a fake "\1" mark)', text)
