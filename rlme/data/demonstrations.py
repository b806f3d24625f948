"""The rows of `rlme sft`: finds each problem's reply, and lays the conversation out as tokens to train on.

A reply follows the very prompt that RL would sample from, and ends with the token that would stop
it there. So a model that is trained here goes on to RL with nothing changed.
"""

from collections.abc import Sequence
from typing import Any

from rlme.answers.reasoning import split_reasoning
from rlme.core import Message, Problem, Tokens, TrainSequence, UserError
from rlme.data import names as usual
from rlme.data.cells import cell_at, cell_text
from rlme.data.conversations import read_conversation, read_transcript
from rlme.data.prompts import Prompts
from rlme.data.rows import Warn, plain_name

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
        self.replies = [reply for _, reply in found]
        self._ending = self._find_ending()
        self._warn_of_unwanted_reasoning(warn)
        # The most tokens in a sequence, and in a reply, among the rows that were measured.
        self.longest, self.longest_reply = self._check_lengths()

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: Any) -> Any:
        sequences: list[TrainSequence] = []
        for messages, reply in self._exchanges(index):
            prompt, tokens = self._tokenize(messages, reply)
            mask = (False,) * len(prompt) + (True,) * (len(tokens) - len(prompt))
            if sequences and prompt[: len(sequences[-1].tokens)] == sequences[-1].tokens:
                earlier_mask = sequences.pop().mask
                mask = earlier_mask + mask[len(earlier_mask) :]
            sequences.append(TrainSequence(tokens=tokens, mask=mask, weight=1.0, loss="supervised"))
        return sequences

    def _exchanges(self, index: int) -> list[tuple[Sequence[Message], str]]:
        """Each reply that is trained on, with the turns before it."""
        problem = self.prompts.problems[index]
        messages = self.prompts.messages(problem, self.prompts.user_turns[index])
        exchanges: list[tuple[Sequence[Message], str]] = []
        # Where the reply has a column of its own, the turns before it are only its prompt, as in TRL.
        if problem.column_uses.get(self.columns[index]) == "question":
            for position, message in enumerate(messages):
                if message.role == "assistant" and position and message.content.strip():
                    exchanges.append((messages[:position], message.content))
        return [*exchanges, (messages, self.replies[index])]

    def _tokenize(self, messages: Sequence[Message], reply: str) -> tuple[Tokens, Tokens]:
        """The prompt's tokens, and the same with the reply's and its ending."""
        opening = self._settings.opening
        if not reply.startswith(opening):
            needs_space = not (opening[-1].isspace() or reply[0].isspace())
            reply = opening + " " * needs_space + reply
        prompt_text = self.prompts.render(messages, opening) + opening
        reply_text = self._as_the_template_writes(messages, reply, prompt_text)
        if reply_text is None:
            reply_text = self._tokenizer.escape_control_tokens(reply.removeprefix(opening))

        prompt = self._tokenizer.encode_prompt(prompt_text)
        tokens = self._tokenizer.encode_prompt(prompt_text + reply_text)
        if tokens[: len(prompt)] != prompt:  # a token spans the two, which no sampling could give
            tokens = prompt + self._tokenizer.encode(reply_text)
        return prompt, tokens + self._ending

    def _as_the_template_writes(self, messages: Sequence[Message], reply: str, prompt_text: str) -> str | None:
        """A template may trim a reply, or put a space or an empty <think> block before it."""
        if not self._uses_chat_template:
            return None
        whole = self.prompts.render_finished([*messages, Message("assistant", reply)])
        closing, _ = self._tokenizer.template.after_reply()
        fits = whole.startswith(prompt_text) and whole.endswith(closing)
        return whole.removeprefix(prompt_text).removesuffix(closing) if fits else None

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
            if split_reasoning(reply).reasoning:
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
            texts = [self._settings.system, user_turn, reply, *(message.content for message in problem.history)]
            sizes.append(len("".join(texts).encode()) + _TEMPLATE_BYTES * len(texts))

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


def _find_reply(problem: Problem, is_column_named: bool) -> tuple[str, str]:
    """The column that holds the reply, and the reply as it is written there.

    That is not always the reference answer: GSM8K's is the number at the end of a worked solution.
    """
    for column in _reply_columns(problem, is_column_named):
        reply = _reply_in(problem, column)
        if reply.strip():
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


def _reply_in(problem: Problem, column: str) -> str:
    cell = cell_at(problem.row, column)
    use = problem.column_uses.get(column)
    is_preferred = plain_name(column) in usual.PREFERENCES
    if turns := read_conversation(problem.source, cell) or (is_preferred and read_transcript(cell)):
        return turns[-1].content if turns[-1].role == "assistant" else ""
    if use == "question":
        return ""
    is_coded = isinstance(cell, list | dict) or "choices" in problem.column_uses.values()
    if use == "answer" and is_coded:  # such as an option's index, or SQuAD's spans
        return problem.answers[0] if problem.answers else ""
    return cell_text(problem.source, column, cell)
