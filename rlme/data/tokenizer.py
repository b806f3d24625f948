"""Turns messages into a model's prompt and token ids, and ids back into text."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from rlme.answers.reasoning import REASONING_TAG
from rlme.config import dates
from rlme.core import Message, Tokens, ToolCall, ToolSchema, UserError, first_line
from rlme.data.chat_template import ChatTemplate
from rlme.data.tokenizer_files import copy_processors, open_tokenizer, undo_export
from rlme.data.tool_format import ToolFormat
from rlme.models.architectures import Architecture, architecture_of, has_towers, load_model_config, quiet_transformers
from rlme.models.sources import tokenizer_behind, whole_model_behind

# For models with relative positions, whose config states no limit. It is flan-t5's training length.
_DEFAULT_CONTEXT_LENGTH = 2048
_MATCHES_NOTHING = "(?!)"
# gpt-oss ends a turn with either of these. Its `<|end|>` ends only one message, such as the analysis.
_HARMONY_ENDS = {"<|return|>", "<|call|>"}


class Tokenizer:
    """A model's Hugging Face tokenizer, with the facts from its config. It loads no weights."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        quiet_transformers()
        self.name = name
        self.base_name = whole_model_behind(name)  # another, where the name is a run's or an adapter's
        if self.base_name.startswith((".", "/")) and not Path(self.base_name).is_dir():
            raise UserError(
                f"There is no model folder {self.base_name}. Give a folder with config.json, or a hub name."
            )
        try:
            self.model_config = load_model_config(name, trust_remote_code)
            self.hf_tokenizer = open_tokenizer(tokenizer_behind(name), trust_remote_code)
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot open the model {self.base_name} ({first_line(error)}). Give a hub name that you can "
                "reach, or the folder of a whole model, of a run or of a PEFT adapter. A model "
                "that brings its own code needs --set model.trust_remote_code=true."
            ) from None
        # Where the model is an export: the settings that its prompts were made with, by dotted key.
        self.exported_settings = undo_export(self.hf_tokenizer)
        self.template = ChatTemplate(self.hf_tokenizer)

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.model_config)

    @cached_property
    def tool_format(self) -> ToolFormat:
        return ToolFormat(self.hf_tokenizer)

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.model_config.is_encoder_decoder)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.hf_tokenizer.chat_template) and not self.is_encoder_decoder

    @property
    def has_reasoning_tokens(self) -> bool:
        """Whether control tokens mark its reasoning, so that the usual decoding would lose the marks."""
        return bool(self._reasoning_control_ids)

    @cached_property
    def context_length(self) -> int:
        text_config = self.model_config.get_text_config()
        return getattr(text_config, "max_position_embeddings", None) or _DEFAULT_CONTEXT_LENGTH

    @cached_property
    def stop_tokens(self) -> Tokens:
        """Every id that the tokenizer, the config or the generation config calls an end."""
        from transformers import GenerationConfig

        sources = [self.hf_tokenizer, self.model_config, self.model_config.get_text_config()]
        with suppress(OSError):  # a model need not have a generation config
            sources.append(GenerationConfig.from_pretrained(self.base_name))
        stop_tokens: set[Any] = set()
        for source in sources:
            ids = getattr(source, "eos_token_id", None)
            stop_tokens.update(ids if isinstance(ids, list) else [ids])
        if self._control_tokens >= _HARMONY_ENDS:
            stop_tokens.update(self.hf_tokenizer.convert_tokens_to_ids(list(_HARMONY_ENDS)))
            stop_tokens.discard(self.hf_tokenizer.convert_tokens_to_ids("<|end|>"))
        return tuple(sorted(stop_tokens - {None}))

    @cached_property
    def end_of_turn(self) -> str:
        """What the chat template writes after the assistant's words, if that lacks the model's end token."""
        if not self.has_chat_template:
            return ""
        closing, between_turns = self.template.after_reply()
        if not between_turns.strip() or set(self.encode(between_turns)) & set(self.stop_tokens):
            return ""
        if closing.strip():
            return closing.strip()
        # Some templates close no turn, and the next one's heading ends it, as in "\nUser:".
        return ("\n" if between_turns.startswith("\n") else "") + between_turns.strip()

    def save(self, folder: str | Path) -> None:
        """Write the tokenizer beside a model. One with a vision tower also needs its processors, to be served."""
        self.hf_tokenizer.save_pretrained(folder)
        if has_towers(self.model_config):
            copy_processors(self.base_name, folder)

    def make_missing_weights(self, say: Callable[[str], None]) -> None:
        """A built-in model gets its weights only just before it loads."""
        self.architecture.make_missing_weights(self.base_name, say)

    def leading_control_token(self, text: str) -> int | None:
        """The id of the control token that a text begins with, unless `decode` would keep that token."""
        match = self._control_token_pattern.match(text.lstrip())
        if not match or REASONING_TAG.fullmatch(match[0]):
            return None
        return self.hf_tokenizer.convert_tokens_to_ids(match[0])

    def find_control_token(self, text: str) -> str:
        """The first control token in a text, apart from reasoning tags, or "" if it has none."""
        for match in self._control_token_pattern.finditer(text):
            if not REASONING_TAG.fullmatch(match[0]):
                return match[0]
        return ""

    def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[ToolSchema] = (),
        default_system: bool = True,
        thinking: bool = False,
        date: str = "",
        finished: bool = False,
    ) -> str:
        """The conversation in the model's chat template, up to where the reply begins.

        With `default_system=False`, a system turn that the template adds by itself is left out.
        `date` is the day that the template is told, by default today. A `finished` one has its reply already.
        """
        date = date or dates.today()
        messages = list(map(self._escaped, messages))
        has_tools = tools or any(message.is_about_tools for message in messages)
        template = self.tool_format.template if has_tools else self.template
        try:
            return template.render(
                messages, tools=tools, default_system=default_system, thinking=thinking, date=date, finished=finished
            )
        except TemplateError as error:
            raise UserError(
                f"The chat template of {self.name} refuses this conversation ({error}). "
                "Change prompt.system, or set prompt.chat=false."
            ) from None

    def escape_control_tokens(self, text: str) -> str:
        """Put a space into each control token, so that anyone's text stays text: `< |im_end|>`."""
        return self._control_token_pattern.sub(_break_up, text)

    def escape_tags(self, text: str) -> str:
        """The same for a tool's result, in which `</tool_response>` and `<think>` must mean nothing either."""
        return self._tag_pattern.sub(_break_up, self.escape_control_tokens(text))

    def _escaped(self, message: Message) -> Message:
        escape = self.escape_tags if message.role == "tool" else self.escape_control_tokens
        calls = tuple(ToolCall(*map(self.escape_control_tokens, call)) for call in message.tool_calls)
        return Message(message.role, escape(message.content), calls, self.escape_tags(message.name))

    def encode_prompt(self, text: str) -> Tokens:
        """The ids of a whole prompt. If the model uses a BOS token, they begin with exactly one."""
        if self.is_encoder_decoder:
            return tuple(self.hf_tokenizer.encode(text))
        tokens = self.encode(text)
        has_bos = tokens[: len(self._bos)] == self._bos
        return tokens if has_bos else self._bos + tokens

    def encode(self, text: str) -> Tokens:
        """The ids of a piece of text, with no special tokens added."""
        return tuple(self.hf_tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of these ids, without control tokens. Reasoning tags stay, even where they are such."""
        # A model's output layer is often wider than its vocabulary, so it can draw ids with no text.
        known = [token for token in tokens if token < self._vocabulary_size]
        text = ""
        for are_tags, run in groupby(known, key=self._reasoning_control_ids.__contains__):
            text += self.hf_tokenizer.decode(
                list(run), skip_special_tokens=not are_tags, clean_up_tokenization_spaces=False
            )
        return text

    def decode_raw(self, tokens: Sequence[int]) -> str:
        """The text of these ids, with their control tokens."""
        known = [token for token in tokens if token < self._vocabulary_size]
        return self.hf_tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def without_control_tokens(self, text: str) -> str:
        """What `decode` would have given in place of this text from `decode_raw`."""
        return self._control_token_pattern.sub(
            lambda match: match[0] if REASONING_TAG.fullmatch(match[0]) else "", text
        )

    @cached_property
    def _tag_pattern(self) -> re.Pattern[str]:
        added_tokens = (token.content for token in self.hf_tokenizer.added_tokens_decoder.values())
        tags = [re.escape(token) for token in added_tokens if re.fullmatch(r"[<\[]\S+[>\]]", token)]
        return re.compile("|".join([r"</?(?:tool|function)_\w+>", *tags]))

    @cached_property
    def _reasoning_control_ids(self) -> set[int]:
        tags = filter(REASONING_TAG.fullmatch, self._control_tokens)
        return set(map(self.hf_tokenizer.convert_tokens_to_ids, tags))

    @cached_property
    def _vocabulary_size(self) -> int:
        return len(self.hf_tokenizer)

    @cached_property
    def _bos(self) -> Tokens:
        """The BOS token if this tokenizer puts one before a text, and otherwise nothing."""
        first_token = tuple(self.hf_tokenizer.encode("a")[:1])
        return first_token if first_token == (self.hf_tokenizer.bos_token_id,) else ()

    @cached_property
    def _control_tokens(self) -> set[str]:
        tokens = set(self.hf_tokenizer.all_special_tokens)
        for added_token in self.hf_tokenizer.added_tokens_decoder.values():
            if added_token.special:
                tokens.add(added_token.content)
        return tokens

    @cached_property
    def _control_token_pattern(self) -> re.Pattern[str]:
        patterns = [re.escape(token) for token in sorted(self._control_tokens) if len(token) > 1]
        return re.compile("|".join(patterns) or _MATCHES_NOTHING)


def _break_up(token: re.Match[str]) -> str:
    return f"{token[0][0]} {token[0][1:]}"
