"""How a model is told of tools, and how its calls are read: in its own format, or else in a plain one of ours."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from rlme.core import Message, ToolCall, ToolSchema
from rlme.data.chat_template import ChatTemplate
from rlme.data.tool_calls import DUMMY_CALL, CallSyntax, checked_call, learn_call_syntax, shared_start

_QUESTION = Message("user", "DUMMYQUESTION")
_DESCRIPTION = "DUMMYDESCRIPTION"
_RESULT = Message("tool", "DUMMYRESULT", name=DUMMY_CALL.name)
_PARAMETERS = {key: {"type": "string", "description": "Text."} for key in json.loads(DUMMY_CALL.arguments)}
DUMMY_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": DUMMY_CALL.name,
        "description": _DESCRIPTION,
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": list(_PARAMETERS)},
    },
}

# The plain format. It goes before the model's own template, and turns the tools, the calls and the results
# into ordinary turns. Calls are written as Hermes has them, which servers can parse.
_PLAIN_FORMAT = """\
{%- set plain = namespace(messages=[], listing='') %}
{%- for tool in tools or [] %}
    {%- set plain.listing = plain.listing + '\\n' + tool['function'] | tojson %}
{%- endfor %}
{%- for message in messages %}
    {%- set turn = namespace(role=message['role'], text=message['content'] or '') %}
    {%- for call in message['tool_calls'] or [] %}
        {%- set turn.text = turn.text + ('\\n' if turn.text else '') + '<tool_call>{"name": '
            + call['function']['name'] | tojson + ', "arguments": ' + call['function']['arguments'] | tojson
            + '}</tool_call>' %}
    {%- endfor %}
    {%- if turn.role == 'tool' %}
        {%- set turn.role = 'user' %}
        {%- set turn.text = '<tool_response>' + turn.text + '</tool_response>' %}
    {%- endif %}
    {%- if not loop.first and loop.previtem['role'] == 'tool' and turn.role == 'user' %}
        {%- set turn.text = plain.messages[-1]['content'] + '\\n' + turn.text %}
        {%- set plain.messages = plain.messages[:-1] %}
    {%- endif %}
    {%- if loop.first and plain.listing %}
        {%- set listing = 'You can call these tools:' + plain.listing
            + '\\nTo call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>' %}
        {%- if turn.role == 'system' %}
            {%- set turn.text = turn.text + '\\n\\n' + listing %}
        {%- elif TAKES_SYSTEM_TURN %}
            {%- set plain.messages = [{'role': 'system', 'content': listing}] %}
        {%- else %}
            {%- set turn.text = listing + '\\n\\n' + turn.text %}
        {%- endif %}
    {%- endif %}
    {%- set plain.messages = plain.messages + [{'role': turn.role, 'content': turn.text}] %}
{%- endfor %}
{%- set messages = plain.messages %}
{%- set tools = none %}"""


class ToolFormat:
    """Making one tries the model's template on a dummy call, and takes the plain format where anything is lost.

    Attributes:
        template: The chat template to use for any conversation that has tools.
        plain_reason: Why that is in the plain format, or "" where it is the model's own.
    """

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer
        own_source = hf_tokenizer.get_chat_template(tools=[DUMMY_TOOL])
        self._has_parser = bool(getattr(hf_tokenizer, "response_template", None))
        self.plain_reason = self._try(own_source)
        if self.plain_reason:
            self._has_parser = False
            takes_system_turn = ChatTemplate(hf_tokenizer, own_source).takes_system_turn
            self._try(_PLAIN_FORMAT.replace("TAKES_SYSTEM_TURN", str(takes_system_turn)) + own_source)

    def read(self, reply: str, prompt: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
        """What a reply says before its calls, and the calls. Both texts have their control tokens.

        It raises `ValueError`, with the reason, for a malformed call.
        """
        start = self._syntax.start_of_calls(reply) if self._syntax else None
        if self._has_parser:
            parsed = self._parse_response(reply, prompt, tools)
            functions = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
            if calls := [checked_call(call.get("name"), call.get("arguments", {})) for call in functions]:
                return (parsed.get("content") or "") if start is None else reply[:start], calls
        if start is None or not self._syntax:
            return reply, []
        return reply[:start], self._syntax.read(reply[start:])

    def _parse_response(self, reply: str, prompt: str, tools: Sequence[ToolSchema]) -> Any:
        try:
            return self._hf_tokenizer.parse_response(reply, prefix=prompt, tools=list(tools))
        except (KeyError, RecursionError, TypeError, ValueError):
            raise ValueError("it is not in the form that was asked for") from None

    def _try(self, source: str) -> str:
        """Take this template. Returns what is wrong with it, if anything."""
        self.template = ChatTemplate(self._hf_tokenizer, source)
        self._syntax: CallSyntax | None = None
        call = Message("assistant", "", (DUMMY_CALL,))
        try:
            prompt = self._render([_QUESTION], finished=False)
            if _DESCRIPTION not in prompt:
                return "drops tools"
            with_words = self._render([_QUESTION, Message("assistant", "DUMMYREPLY")], finished=True)
            with_call = self._render([_QUESTION, call], finished=True)
            with_result = self._render([_QUESTION, call, _RESULT], finished=False)
        except (TemplateError, TypeError):
            return "refuses tools"
        if "SECONDVALUE" not in with_call or _RESULT.content not in with_result:
            return "drops tools"

        self._syntax = learn_call_syntax(*(text.partition(_QUESTION.content)[2] for text in (with_call, with_words)))
        prompt = shared_start(prompt, with_call)
        with suppress(ValueError):
            if self.read(with_call.removeprefix(prompt), prompt, [DUMMY_TOOL])[1] == [DUMMY_CALL]:
                return ""
        return "writes calls in a form that rlme cannot read"

    def _render(self, messages: Sequence[Message], *, finished: bool) -> str:
        return self.template.render(messages, tools=[DUMMY_TOOL], finished=finished)
