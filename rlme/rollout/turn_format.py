"""Reads each reply of an episode, and makes the tokens that go between it and the next.

An episode's tokens are only ever appended to. The conversation is never rendered again, since a template
may drop earlier reasoning, and encoding a reply's text could give other ids than were drawn. So the
new turns are rendered after a dummy reply, and what follows that dummy is kept.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rlme.answers.reasoning import CHANNEL_TAG, split_reasoning
from rlme.core import Completion, Message, Tokens, ToolCall, ToolSchema, UserError
from rlme.data.prompts import Prompt, Prompts
from rlme.data.tool_calls import DUMMY_CALL, shared_start
from rlme.rollout.stops import find_stops

_DUMMY_QUESTION = Message("user", "DUMMYQUESTION")
_DUMMY_WORDS = "SECONDVALUE"  # a dummy reply ends with these, as the dummy call's arguments do
_DUMMY_ANSWER = "DUMMYANSWER"
_CUT_MARK = "\n[The rest is cut off.]"
_MOST_CHARACTERS_IN_A_TOKEN = 32  # on average


class ReadReply(NamedTuple):
    message: Message
    text: str  # all that the policy wrote, with its calls
    error: str = ""  # why a call in it is malformed


class TurnFormat:
    """Making one tries the model's template, and refuses it if it cannot go on after a reply."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts
        self._tokenizer = prompts.tokenizer
        self._stops = find_stops(prompts.config, self._tokenizer)
        endings = [self._tokenizer.decode_raw([token]) for token in self._stops.tokens]
        self._endings = [ending for ending in (*endings, self._tokenizer.end_of_turn) if ending]

        self._joint([Message("user", _DUMMY_ANSWER)])
        if prompts.tools:
            self._joint([Message("tool", _DUMMY_ANSWER, name=DUMMY_CALL.name)])

    @property
    def rewrites_earlier_turns(self) -> bool:
        """Whether the template gives other text for a conversation than appending does, as Qwen3's does."""
        reply = Message("assistant", f"<think>\nWhy?\n</think>\n\n{_DUMMY_WORDS}")
        first_prompt = self.prompts.render([_DUMMY_QUESTION], "")
        second_prompt = self.prompts.render([_DUMMY_QUESTION, reply, Message("user", _DUMMY_ANSWER)], "")
        return not second_prompt.startswith(first_prompt) or "Why?" not in second_prompt

    def read(self, completion: Completion, prompt: Prompt, tools: Sequence[ToolSchema]) -> ReadReply:
        text = self._stops.text_of(completion, self._tokenizer)
        if not tools:
            return ReadReply(Message("assistant", text), text)

        raw = prompt.opening + self._tokenizer.decode_raw(completion.tokens)
        # A call that the model only thinks about is none. Some models make their calls in a channel, though.
        reasoning = "" if CHANNEL_TAG.search(raw) else split_reasoning(raw, starts_inside=prompt.ends_in_reasoning)[0]
        start = raw.find(reasoning) + len(reasoning) if reasoning and reasoning in raw else 0
        context = prompt.text.removesuffix(prompt.opening) + raw[:start]
        try:
            words, calls = self._tokenizer.tool_format.read(raw[start:], context, tools)
        except ValueError as error:
            return ReadReply(Message("assistant", text), text, str(error))
        if not calls:
            return ReadReply(Message("assistant", text), text)
        content = self._tokenizer.without_control_tokens(raw[:start] + words).removeprefix(prompt.opening)
        return ReadReply(Message("assistant", content.strip(), tuple(calls)), text)

    def between(self, completion: Completion, answers: Sequence[Message]) -> Tokens:
        """What follows a reply: any ending that it lacks, the `answers` to it, and the next reply's heading."""
        ending, rest = self._joint(answers)
        tokens = self._tokenizer.encode(ending + rest)
        ending_tokens = self._tokenizer.encode(ending)
        last_words = self._tokenizer.decode_raw(completion.tokens[-len(ending) - 2 :])
        if completion.tokens[-1] not in self._stops.tokens and not (ending and last_words.rstrip(" ").endswith(ending)):
            return tokens
        # Encoded alone, the rest might get a space before it.
        if tokens[: len(ending_tokens)] == ending_tokens:
            return tokens[len(ending_tokens) :]
        return self._tokenizer.encode(rest)

    def cut(self, text: str, most_tokens: int) -> str:
        """A tool's result or an environment's turn, within a limit."""
        start = text[: most_tokens * _MOST_CHARACTERS_IN_A_TOKEN].encode(errors="replace").decode()
        tokens = self._tokenizer.encode(self._tokenizer.escape_tags(start))
        if len(tokens) <= most_tokens and len(start) == len(text):
            return start
        return self._tokenizer.decode(tokens[:most_tokens]) + _CUT_MARK

    def _joint(self, answers: Sequence[Message]) -> tuple[str, str]:
        """The token or the words that end a reply, and all that comes after them up to the next reply."""
        calls = tuple(ToolCall(answer.name, DUMMY_CALL.arguments) for answer in answers if answer.role == "tool")
        try:
            return self._joint_after(Message("assistant", "" if calls else _DUMMY_WORDS, calls), answers)
        except UserError:
            if len(calls) < 2:
                raise
        return self._joint_after(Message("assistant", "", calls[:1]), answers)  # Llama 3 takes only one call

    def _joint_after(self, reply: Message, answers: Sequence[Message]) -> tuple[str, str]:
        def after_reply(turns: Sequence[Message]) -> str:
            opening = self.prompts.config.prompt.opening
            text = self.prompts.render([_DUMMY_QUESTION, reply, *turns], opening) + opening
            return text.split(_DUMMY_WORDS, max(1, len(reply.tool_calls)))[-1]

        dummy_answers = [answer._replace(content=_DUMMY_ANSWER) for answer in answers]
        before_answers, found, _ = after_reply(dummy_answers).partition(_DUMMY_ANSWER)
        if not found:
            raise UserError(
                f"The chat template of {self._tokenizer.name} loses the {answers[0].role}'s turn after a reply, "
                "so it cannot hold an episode. Choose another model."
            )
        closing, ending = self._find_closing(reply, before_answers)
        return ending, after_reply(answers)[len(closing) :]

    def _find_closing(self, reply: Message, before_answers: str) -> tuple[str, str]:
        """The part of this text that is still the dummy reply's own, and the ending with which that stops."""
        if ending := re.search("|".join(map(re.escape, self._endings)) or "(?!)", before_answers):
            return before_answers[: ending.end()], ending[0]
        # gpt-oss closes an earlier turn with a token that ends no reply.
        is_plain_turn = not reply.tool_calls or self._tokenizer.tool_format.plain_reason
        if is_plain_turn and (token := self._tokenizer.find_control_token(before_answers)):
            return before_answers.partition(token)[0] + token, token
        finished = self.prompts.render_finished([_DUMMY_QUESTION, reply]).rpartition(_DUMMY_WORDS)[2]
        return shared_start(finished.rstrip(), before_answers), ""
