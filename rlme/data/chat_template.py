"""Writes a conversation in a model's chat template, and learns the template's habits from dummy conversations."""

from collections import deque
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from rlme.answers.reasoning import CHANNEL_TAG, final_opening_tag
from rlme.core import Message, ToolSchema

_DUMMY_DATE = "2026-01-31"
_DUMMY_QUESTION = "DUMMYQUESTION"
_DUMMY_REASONING = "DUMMYREASONING"
_DUMMY_REPLY = "DUMMYREPLY"
_ASKED = {"role": "user", "content": _DUMMY_QUESTION}
_ANSWERED = {"role": "assistant", "content": _DUMMY_REPLY}
_SYSTEM = {"role": "system", "content": "-"}

_Turns = Sequence[dict[str, Any]]


class ChatTemplate:
    """The template of a Hugging Face tokenizer. Use it through `Tokenizer`, which escapes the users' text."""

    def __init__(self, hf_tokenizer: Any, source: str | None = None) -> None:
        """With a `source`, that is used in place of the tokenizer's own template."""
        self._hf_tokenizer = hf_tokenizer
        self.source = source

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[ToolSchema] = (),
        default_system: bool = True,
        thinking: bool = False,
        date: str = _DUMMY_DATE,
        finished: bool = False,
    ) -> str:
        """See `Tokenizer.chat`. It raises `TemplateError` where the template refuses the conversation."""
        turns = _as_turns(messages)
        options: dict[str, Any] = {
            "date": date,
            "add_generation_prompt": not finished,
            **(self.thinking_options if thinking else {}),
        }
        text = self._apply(turns, tools=list(tools) or None, **options)
        if not self._after_question:
            raise TemplateError("it leaves out a turn that is plain text")
        if default_system or tools or messages[0].role == "system":  # the tools are listed in that turn
            return text
        return self._without_default_system(text, turns, options)

    def render_exchange(self, prompt: str, reply: str, date: str) -> str:
        """A finished conversation of two turns, as a reward model reads it."""
        turns = [_ASKED | {"content": prompt}, _ANSWERED | {"content": reply}]
        return self._apply(turns, date or _DUMMY_DATE, add_generation_prompt=False)

    def render_with(
        self, template: str, messages: Sequence[Message], date: str, tools: Sequence[ToolSchema] = ()
    ) -> str:
        """The prompt that a server would make with another template, or with "" the model's own."""
        return self._hf_tokenizer.apply_chat_template(
            _as_turns(messages),
            tools=list(tools) or None,
            chat_template=template or None,
            tokenize=False,
            add_generation_prompt=True,
            strftime_now=datetime.fromisoformat(date).strftime,
        )

    def after_reply(self) -> tuple[str, str]:
        """What follows the assistant's words where they come last, and where a user's words come next."""
        exchange = [{"role": "user", "content": "Hello"}, _ANSWERED]
        try:
            alone = self._apply(exchange, add_generation_prompt=False)
            followed = self._apply([*exchange, _ASKED])
        except TemplateError:
            return "", ""
        return alone.partition(_DUMMY_REPLY)[2], followed.partition(_DUMMY_REPLY)[2].partition(_DUMMY_QUESTION)[0]

    @cached_property
    def takes_system_turn(self) -> bool:
        try:
            return _DUMMY_REPLY in self._apply([_SYSTEM | {"content": _DUMMY_REPLY}, _ASKED])
        except TemplateError:
            return False

    @cached_property
    def can_think(self) -> bool:
        """Whether `prompt.thinking` changes a prompt."""
        return (
            self._has_channels or self.render([Message("user", _DUMMY_QUESTION)], thinking=True) != self._dummy_prompt
        )

    @cached_property
    def skip_to_reply(self) -> str:
        """What to add to a prompt so that the reply comes next, where the template always begins with reasoning."""
        tag = final_opening_tag(self._after_question)
        if not tag:
            return ""
        # Some templates drop the block from a finished turn, and so never show how it closes.
        return self._lead_in(_ANSWERED, _DUMMY_REPLY) or f"\n{tag[0]}/{tag[1:]}\n\n"

    def channel_heading(self, thinking: bool, opening: str) -> str:
        """What goes between a prompt and its opening, where the template leaves the model to choose a channel.

        Such a model, as gpt-oss is, has no other switch for its thinking.
        """
        if not self._has_channels or CHANNEL_TAG.match(opening):
            return ""
        if not thinking:
            return self.skip_to_reply
        return self._skip_to_reasoning if opening else ""

    @cached_property
    def _skip_to_reasoning(self) -> str:
        turn = _ANSWERED | {"thinking": _DUMMY_REASONING, "reasoning_content": _DUMMY_REASONING}
        return self._lead_in(turn, _DUMMY_REASONING)

    @cached_property
    def _after_question(self) -> str:
        """How a prompt ends, from the user's last words on. It is empty if the template loses them."""
        _, question, rest = self._dummy_prompt.partition(_DUMMY_QUESTION)
        return question + rest

    @cached_property
    def _dummy_prompt(self) -> str:
        try:
            return self._apply([_ASKED])
        except TemplateError:  # it insists on a system turn
            return self._apply([_SYSTEM, _ASKED])

    @cached_property
    def _has_channels(self) -> bool:
        return bool(CHANNEL_TAG.fullmatch(final_opening_tag(self._after_question)))

    def _lead_in(self, turn: dict[str, str], words: str) -> str:
        """What stands between the end of a prompt and these words of the assistant's turn."""
        conversation = self._apply([_ASKED, turn], add_generation_prompt=False)
        lead_in, found, _ = conversation.partition(self._after_question)[2].partition(words)
        return lead_in if found else ""

    @cached_property
    def thinking_options(self) -> dict[str, Any]:
        """Most templates read `enable_thinking`. Mistral's have a `reasoning_effort`, which is "none" unless set."""
        options: dict[str, Any] = {"enable_thinking": True}
        if '"reasoning_effort": "none"' in self._dummy_prompt:
            options["reasoning_effort"] = "high"
        return options

    def _without_default_system(self, text: str, turns: _Turns, options: dict[str, Any]) -> str:
        """Cut off the template's own system turn. Rendering a dummy one shows where it would end."""
        finished: dict[str, Any] = options | {"add_generation_prompt": False}
        try:
            dummy_alone = self._apply([_SYSTEM], **finished)
            with_dummy = self._apply([_SYSTEM, *turns], **options)
            without_thinking = self._apply([_SYSTEM], options["date"], add_generation_prompt=False)
        except TemplateError:  # the template takes no system turn
            return text

        after_system = with_dummy.removeprefix(dummy_alone)
        if after_system == with_dummy or not text.endswith(after_system):
            return text  # its system turn is no simple prefix
        if self._has_channels and dummy_alone.startswith(text.removesuffix(after_system)):
            return text  # gpt-oss's list of channels is no default, but is in every conversation
        if dummy_alone != without_thinking and not final_opening_tag(text):
            # Only that turn tells the model to think, as in Gemma 4. So it stays, with no words in it.
            return self._apply([_SYSTEM | {"content": ""}, *turns], **options)
        bos = self._hf_tokenizer.bos_token or ""
        lost_its_bos = text.startswith(bos) and not after_system.startswith(bos)
        return bos + after_system if lost_its_bos else after_system

    def _apply(self, turns: _Turns, date: str = _DUMMY_DATE, **options: Any) -> str:
        return self._hf_tokenizer.apply_chat_template(
            list(turns),
            chat_template=self.source,
            tokenize=False,
            strftime_now=datetime.fromisoformat(date).strftime,  # the template's clock, stopped at midnight
            **{"add_generation_prompt": True, "enable_thinking": False} | options,
        )


def _as_turns(messages: Sequence[Message]) -> _Turns:
    """Some templates match each result to its call by an id, which Mistral's want to have nine characters."""
    turns = [message.to_dict() for message in messages]
    unanswered: deque[dict[str, Any]] = deque()
    call_count = 0
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            call_count += 1
            call["id"] = f"call{call_count:05}"
            unanswered.append(call)
        if turn["role"] == "tool":
            call = unanswered.popleft() if unanswered else {"id": "call00000", "function": {"name": "tool"}}
            turn["tool_call_id"] = call["id"]
            turn.setdefault("name", call["function"]["name"])
    return turns
