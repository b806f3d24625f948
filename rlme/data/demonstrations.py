"""The rows of `rlme sft`: finds each problem's reply, and lays the conversation out as tokens to train on.

A reply follows the very prompt that RL would sample from, and ends with the token that would stop
it there. So a model that is trained here goes on to RL with nothing changed.
"""

from collections.abc import Sequence
from typing import Any

from rlme.answers.reasoning import split_reasoning
from rlme.core import Message, Problem, Tokens, ToolSchema, TrainSequence, UserError
from rlme.data import names as usual
from rlme.data.cells import cell_at, cell_text, parse_structure
from rlme.data.conversations import is_conversation, read_conversation, read_transcript
from rlme.data.prompts import Prompts, bytes_beside_question
from rlme.data.rows import Warn, plain_name
from rlme.data.tool_calls import shared_start

_WHOLE_REPLIES = ("completion", "response", "output", "reply", "chosen", "completions", "responses", "outputs")
_MEASURED_ROWS = 64  # the largest in bytes. The others are tokenized at the start only if they may not fit
_TEMPLATE_BYTES = 256  # around each turn, to be safe
_RATED_BAD = ("false", "0")


class Demonstrations(Sequence[list[TrainSequence]]):
    """For each prompt, the sequences that teach its reply. Only the assistant's tokens are trained on.

    A conversation is one sequence, unless the chat template rewrites earlier turns. Then each turn has its own.
    """

    def __init__(self, prompts: Prompts, warn: Warn) -> None:
        self.prompts = prompts
        self._tokenizer = prompts.tokenizer
        self._settings = prompts.config.prompt
        is_named = prompts.config.data.answer_column.lower() not in ("", "none")
        found = [_find_reply(problem, is_named) for problem in prompts.problems]
        self.columns = [column for column, _ in found]
        self.replies = [reply for _, reply in found]  # each is one turn, or several that end with the assistant's
        self._ending = self._find_ending()
        self._warn_of_unwanted_reasoning(warn)
        _warn_of_unread_fields(prompts.problems, self.columns, warn)
        # The most tokens in a sequence, and in a reply, among the rows that were measured.
        self.longest, self.longest_reply = self._check_lengths()

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: Any) -> Any:
        sequences: list[TrainSequence] = []
        for messages, reply in self._exchanges(index):
            prompt, tokens = self._tokenize(messages, reply, self.prompts.problems[index].tools)
            mask = (False,) * len(prompt) + (True,) * (len(tokens) - len(prompt))
            if sequences and prompt[: len(sequences[-1].tokens)] == sequences[-1].tokens:
                earlier_mask = sequences.pop().mask
                mask = earlier_mask + mask[len(earlier_mask) :]
            sequences.append(TrainSequence(tokens=tokens, mask=mask, weight=1.0, loss="supervised"))
        return sequences

    def _exchanges(self, index: int) -> list[tuple[Sequence[Message], Message]]:
        """Each reply that is trained on, with the turns before it."""
        problem = self.prompts.problems[index]
        prompt = self.prompts.messages(problem, self.prompts.user_turns[index])
        messages = [*prompt, *self.replies[index]]
        # Where the reply has a column of its own, the turns before it are only its prompt, as in TRL.
        first = 1 if problem.column_uses.get(self.columns[index]) == "question" else len(prompt)
        positions = [position for position in range(first, len(messages)) if _is_reply(messages[position])]
        return [(messages[:position], messages[position]) for position in positions]

    def _tokenize(
        self, messages: Sequence[Message], reply: Message, tools: Sequence[ToolSchema]
    ) -> tuple[Tokens, Tokens]:
        """The prompt's tokens, and the same with the reply's and its ending."""
        opening = self._settings.opening
        if not reply.content.startswith(opening):
            needs_space = reply.content and not (opening[-1].isspace() or reply.content[0].isspace())
            reply = reply._replace(content=opening + " " * bool(needs_space) + reply.content)
        prompt_text = self.prompts.render(messages, opening, tools) + opening
        if reply.tool_calls:
            reply_text, ending = self._call_as_the_template_writes(messages, reply, tools, prompt_text)
        else:
            reply_text, ending = self._as_the_template_writes(messages, reply, tools, prompt_text), self._ending

        prompt = self._tokenizer.encode_prompt(prompt_text)
        tokens = self._tokenizer.encode_prompt(prompt_text + reply_text)
        if tokens[: len(prompt)] != prompt:  # a token spans the two, which no sampling could give
            tokens = prompt + self._tokenizer.encode(reply_text)
        return prompt, tokens + ending

    def _as_the_template_writes(
        self, messages: Sequence[Message], reply: Message, tools: Sequence[ToolSchema], prompt_text: str
    ) -> str:
        """A template may trim a reply, or put a space or an empty <think> block before it."""
        if self._uses_chat_template:
            whole = self.prompts.render_finished([*messages, reply], tools)
            closing, _ = self._tokenizer.template.after_reply()
            if whole.startswith(prompt_text) and whole.endswith(closing):
                return whole.removeprefix(prompt_text).removesuffix(closing)
        return self._tokenizer.escape_control_tokens(reply.content.removeprefix(self._settings.opening))

    def _call_as_the_template_writes(
        self, messages: Sequence[Message], reply: Message, tools: Sequence[ToolSchema], prompt_text: str
    ) -> tuple[str, Tokens]:
        """Its text and its ending. Some models end a call with a token of its own."""
        if not self._uses_chat_template:
            raise UserError("The data has tool calls, which need a chat template. Choose a model that has one.")
        whole = self.prompts.render_finished([*messages, reply], tools)
        start = prompt_text
        if not whole.startswith(start):  # the template writes a turn otherwise than it begins one
            with_words = self.prompts.render_finished([*messages, Message("assistant", "\0")], tools)
            start = shared_start(whole, with_words)
        text = whole.removeprefix(start).rstrip()
        for token in self._tokenizer.stop_tokens:
            if (ending := self._tokenizer.decode_raw([token])) and text.endswith(ending):
                return text.removesuffix(ending), (token,)
        return text.removesuffix(self._tokenizer.template.after_reply()[0].rstrip()), self._ending

    @property
    def _uses_chat_template(self) -> bool:
        return self._settings.chat and self._tokenizer.has_chat_template and not self._settings.verbatim

    def _find_ending(self) -> Tokens:
        """What the policy must write to end its reply: the close of a turn, or else the model's end token."""
        tokenizer = self._tokenizer
        if tokenizer.has_chat_template and (self._settings.chat or self._settings.verbatim):
            closing = tokenizer.encode(tokenizer.template.after_reply()[0])
            for index, token in enumerate(closing):
                if token in tokenizer.stop_tokens:
                    return closing[: index + 1]
            if tokenizer.end_of_turn:
                return tokenizer.encode(tokenizer.end_of_turn)
        end_token = tokenizer.hf_tokenizer.eos_token_id
        return tokenizer.stop_tokens[:1] if end_token is None else (end_token,)

    def _warn_of_unwanted_reasoning(self, warn: Warn) -> None:
        if self._settings.thinking or not self._uses_chat_template or not self._tokenizer.template.can_think:
            return
        for problem, reply in zip(self.prompts.problems, self.replies, strict=True):
            if split_reasoning(reply[-1].content).reasoning:
                warn(
                    f"{problem.source} has a reply with reasoning, which this prompt turns off. "
                    "Pass --set prompt.thinking=true."
                )
                return

    def _check_lengths(self) -> tuple[int, int]:
        """Refuse a row that the model cannot read whole. A token takes at least a byte."""
        context_length = self._tokenizer.context_length
        sizes = []
        for problem, user_turn, reply in zip(self.prompts.problems, self.prompts.user_turns, self.replies, strict=True):
            text = f"{self._settings.system}{self.prompts.tools}{user_turn}{reply}"
            turn_count = 2 + len(problem.history) + len(problem.tool_turns) + len(reply)
            sizes.append(len(text.encode()) + bytes_beside_question(problem) + _TEMPLATE_BYTES * turn_count)

        longest = longest_reply = 0
        for rank, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)):
            if rank >= _MEASURED_ROWS and sizes[index] <= context_length:
                break
            last_sequence = self[index][-1]
            if len(last_sequence.tokens) > context_length:
                raise UserError(
                    f"{self.prompts.problems[index].source} has {len(last_sequence.tokens)} tokens with its reply, but "
                    f"{self._tokenizer.name} reads only {context_length}. Shorten or remove the row."
                )
            longest = max(longest, len(last_sequence.tokens))
            longest_reply = max(longest_reply, len(last_sequence.trained_positions))
        return longest, longest_reply


def _find_reply(problem: Problem, is_column_named: bool) -> tuple[str, list[Message]]:
    """The column that holds the reply, and the reply as it is written there.

    That is not always the reference answer: GSM8K's is the number at the end of a worked solution.
    """
    for column in _reply_columns(problem, is_column_named):
        reply = _reply_in(problem, column)
        if reply and _is_reply(reply[-1]):
            return column, reply
    raise UserError(
        f"{problem.source} has no reply to train on. Put one under `completion`, end its `messages` with the "
        "assistant's turn, or name the column with --set data.answer_column=NAME."
    )


def _reply_columns(problem: Problem, is_column_named: bool) -> list[str]:
    """The columns that may hold this row's reply, the likeliest first."""
    uses = problem.column_uses
    answers = [column for column, use in uses.items() if use == "answer"]
    if is_column_named:
        return answers
    replies = [column for name in _WHOLE_REPLIES for column in problem.row if plain_name(column) == name]
    ratings = [cell for column, cell in problem.row.items() if plain_name(column) == "label" and not uses.get(column)]
    if replies and any(str(rating).lower() in _RATED_BAD for rating in ratings):
        raise UserError(f"{problem.source} has a reply that its `label` rates as bad. Keep only the rows to imitate.")
    questions = [column for column, use in uses.items() if use == "question" and column not in replies]
    return [*(column for column in replies if uses.get(column) != "context"), *questions, *answers]


def _reply_in(problem: Problem, column: str) -> list[Message]:
    cell = cell_at(problem.row, column)
    use = problem.column_uses.get(column)
    is_preferred = plain_name(column) in usual.PREFERENCES
    if turns := read_conversation(problem.source, cell) or (is_preferred and read_transcript(cell)):
        repeats_prompt = turns[0].role != "assistant" or use == "question"
        return turns[-1:] if repeats_prompt else turns
    if use == "question":
        return []
    is_coded = isinstance(cell, list | dict) or "choices" in problem.column_uses.values()
    if use == "answer" and is_coded:  # such as an option's index, or SQuAD's spans
        return [Message("assistant", answer) for answer in problem.answers[:1]]
    return [Message("assistant", cell_text(problem.source, column, cell))]


def _is_reply(message: Message) -> bool:
    return message.role == "assistant" and bool(message.content.strip() or message.tool_calls)


def _warn_of_unread_fields(problems: Sequence[Problem], columns: Sequence[str], warn: Warn) -> None:
    for problem, column in zip(problems, columns, strict=True):
        cell = parse_structure(cell_at(problem.row, column), openings=("[{",))
        for turn in cell if is_conversation(cell) else ():
            if turn.get("reasoning_content") or turn.get("thinking"):
                warn(f"{problem.source} has reasoning in a field, which is not read. Put it in `content`, in <think>.")
                return
            if turn.get("weight") == 0:
                warn(f"{problem.source} has a turn of weight 0, which is trained on all the same. Move it to `prompt`.")
                return
