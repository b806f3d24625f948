"""Builds the exact text and tokens that the policy sees for each problem, and checks that they fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlme.answers.reasoning import opens_reasoning
from rlme.config import Config
from rlme.core import Message, Problem, Tokens, UserError
from rlme.data.leaked_answers import leak_lines
from rlme.data.templates import TurnTemplate
from rlme.data.tokenizer import Tokenizer

_LENGTH_MARGIN = 1024  # tokens; see `Prompts.longest`
_SLACK_BYTES = 16  # for a BOS token, and for control tokens that are broken up
_MAX_BYTES_PER_TOKEN = 64  # on average over a text


@dataclass(frozen=True)
class Prompt:
    """A problem, made ready for the engine."""

    problem: Problem
    messages: tuple[Message, ...]  # ending with the user's turn
    text: str  # the messages in the chat template, then any opening words of the reply
    tokens: Tokens
    ends_in_reasoning: bool  # the template or the opening has begun the reasoning
    opening: str = ""


class Prompts(Sequence[Prompt]):
    """The prompts of a list of problems.

    A prompt is tokenized only when it is asked for, since a run may meet few of a million rows.
    Yet every row is checked at the start, so that a bad one cannot stop the run halfway.
    """

    def __init__(
        self, problems: Sequence[Problem], config: Config, tokenizer: Tokenizer, *, held_out: bool = False
    ) -> None:
        if tokenizer.is_encoder_decoder:
            raise UserError(
                f"{tokenizer.name} is an encoder-decoder model. It can be the --judge; --model needs a causal one."
            )
        self.problems = problems
        self.config = config
        self.tokenizer = tokenizer
        if config.prompt.verbatim:
            _refuse_other_turns(problems, config.prompt.system)
        self.user_turns = _render_user_turns(problems, config.prompt.template)
        if config.prompt.leak and problems:
            for index, leak in enumerate(leak_lines(problems, config.prompt.leak, held_out)):
                self.user_turns[index] += f"\n{leak}"
        # The most tokens in a prompt that was measured. None has over twice that plus the margin.
        self.longest = self._check_lengths()

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, index: Any) -> Any:
        return self.build(self.problems[index], self.user_turns[index])

    def build(self, problem: Problem, user_turn: str, *, with_opening: bool = True) -> Prompt:
        """The problem's prompt, with `user_turn` as the last thing that the user says."""
        messages = self.messages(problem, user_turn)
        opening = self._opening(problem) if with_opening else ""
        text = self.render(messages, opening)
        tokens = self.tokenizer.encode_prompt(text + opening)
        return Prompt(problem, messages, text + opening, tokens, opens_reasoning(text, opening), opening)

    @property
    def max_episode_tokens(self) -> int:
        """An upper bound on the tokens of any of these prompts together with its reply."""
        return 2 * self.longest + _LENGTH_MARGIN + self.config.rollout.max_tokens

    def describe(self) -> str:
        """The form of the prompts, for the first lines of a run."""
        settings = self.config.prompt
        facts = ["chat template" if self._uses_chat_template else "plain text"]
        if settings.verbatim:
            facts = ["as the rows have it (prompt.verbatim)"]
        if any(problem.history for problem in self.problems):
            facts.append("the rows' own earlier turns")
        elif settings.system != "default":
            facts.append("your system turn" if settings.system else "no system turn")
        if settings.opening:
            facts.append(f'replies begun with "{settings.opening}" (prompt.opening)')
        if settings.leak:
            facts.append("a line that leaks an answer (prompt.leak)")
        if stops := self.config.rollout.stop:
            facts.append(f"replies ended at {' or '.join(map(repr, stops))} (rollout.stop)")
        return ", ".join(facts)

    @property
    def _uses_chat_template(self) -> bool:
        return self.config.prompt.chat and self.tokenizer.has_chat_template

    def messages(self, problem: Problem, user_turn: str) -> tuple[Message, ...]:
        messages = (*problem.history, Message("user", user_turn))
        system = self.config.prompt.system
        if system not in ("", "default") and messages[0].role != "system":
            return (Message("system", system), *messages)
        return messages

    def render(self, messages: Sequence[Message], opening: str) -> str:
        """The prompt's text, up to where the opening goes."""
        settings = self.config.prompt
        if settings.verbatim:
            return messages[-1].content
        if self._uses_chat_template:
            keep_default_system = settings.system == "default"
            text = self.tokenizer.chat(
                messages, default_system=keep_default_system, thinking=settings.thinking, date=settings.date
            )
            return text + self.tokenizer.template.channel_heading(settings.thinking, opening)
        plain_text = "\n\n".join(message.content for message in messages)
        return self.tokenizer.escape_control_tokens(plain_text) + "\n"

    def render_finished(self, messages: Sequence[Message]) -> str:
        """A conversation that ends with the assistant's turn, in the chat template."""
        settings = self.config.prompt
        keep_default_system = settings.system == "default"
        return self.tokenizer.chat(
            messages, default_system=keep_default_system, thinking=settings.thinking, date=settings.date, finished=True
        )

    def _opening(self, problem: Problem) -> str:
        """The words that the reply is begun with: the row's own, or else those of the settings."""
        return self.tokenizer.escape_control_tokens(problem.opening) or self.config.prompt.opening

    def _check_lengths(self) -> int:
        """Refuse a row that leaves no room for a reply. Returns the most tokens seen in a prompt.

        A token takes at least a byte. So rows are tokenized from the largest in bytes down, and
        only until the rest are sure to fit.
        """
        max_tokens = self.config.rollout.max_tokens
        context_length = self.tokenizer.context_length
        room = context_length - max_tokens
        if room < 1:
            raise UserError(
                f"rollout.max_tokens is {max_tokens}, but {self.tokenizer.name} reads only "
                f"{context_length} tokens in all. Lower rollout.max_tokens."
            )

        sizes = self._sizes_in_bytes()
        longest = 0
        for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            if longest and sizes[index] <= min(room, 2 * longest + _LENGTH_MARGIN):
                break
            if sizes[index] > _MAX_BYTES_PER_TOKEN * context_length:  # not worth tokenizing
                raise self._too_long(index, f"over {context_length}", room)
            length = len(self[index].tokens)
            if length > room:
                raise self._too_long(index, str(length), room)
            longest = max(longest, length)
        return longest

    def _sizes_in_bytes(self) -> list[int]:
        """An upper bound on each prompt's size. The template runs once for each pattern of roles."""
        overheads: dict[tuple[str, ...], int] = {}
        sizes = []
        for problem, user_turn in zip(self.problems, self.user_turns, strict=True):
            contents = [user_turn, problem.opening, *(message.content for message in problem.history)]
            content_bytes = len("".join(contents).encode())
            roles = tuple(message.role for message in problem.history)
            if roles not in overheads:
                opening = self._opening(problem)
                text = self.render(self.messages(problem, user_turn), opening) + opening
                template_bytes = len(text.encode()) - content_bytes
                overheads[roles] = template_bytes + len(self.config.prompt.opening.encode()) + _SLACK_BYTES
            sizes.append(content_bytes + overheads[roles])
        return sizes

    def _too_long(self, index: int, length: str, room: int) -> UserError:
        return UserError(
            f"{self.problems[index].source} makes a prompt of {length} tokens, but {self.tokenizer.name} "
            f"has room for {room} beside a reply of {self.config.rollout.max_tokens}. Shorten or remove "
            "the row (it is the longest that does not fit), or lower rollout.max_tokens."
        )


def _refuse_other_turns(problems: Sequence[Problem], system: str) -> None:
    """A verbatim prompt is one whole text, so any other turn would be dropped."""
    if system not in ("", "default"):
        raise UserError("prompt.verbatim takes each prompt as it is, so prompt.system has no place. Drop one.")
    for problem in problems:
        if problem.history:
            raise UserError(
                f"{problem.source} has several turns, and prompt.verbatim needs each prompt as one text. "
                "Drop that setting."
            )


def _render_user_turns(problems: Sequence[Problem], template_source: str) -> list[str]:
    """What the user says in each prompt: `prompt.template`, filled in from the problem."""
    template = TurnTemplate(template_source)
    turns = []
    for problem in problems:
        if problem.is_whole_turn:
            turns.append(problem.question)
        else:
            turns.append(template.render(problem.source, problem.question, problem.context, problem.row))

    if len(set(turns)) == 1 and len({problem.question for problem in problems}) > 1:
        raise UserError(
            "prompt.template gives every row the same prompt. Put {{ question }} in it, with double braces."
        )
    return turns
