"""Builds the exact text and tokens that the policy sees for each problem, and checks that they fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlme.answers.reasoning import opens_reasoning
from rlme.config import Config
from rlme.core import Message, Problem, Tokens, ToolSchema, UserError, derive_seed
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
    messages: tuple[Message, ...]  # ending with the user's turn, or with a tool's
    text: str  # the messages in the chat template, then any opening words of the reply
    tokens: Tokens
    ends_in_reasoning: bool  # the template or the opening has begun the reasoning
    opening: str = ""
    start_seed: int = 0  # for an environment


class Prompts(Sequence[Prompt]):
    """The prompts of a list of problems.

    A prompt is tokenized only when it is asked for, since a run may meet few of a million rows.
    Yet every row is checked at the start, so that a bad one cannot stop the run halfway.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        config: Config,
        tokenizer: Tokenizer,
        *,
        tools: Sequence[ToolSchema] = (),
        held_out: bool = False,
    ) -> None:
        """`tools` are those that the policy can really call. They take the place of any that a row lists."""
        if tokenizer.is_encoder_decoder:
            raise UserError(
                f"{tokenizer.name} is an encoder-decoder model. It can be the --judge; --model needs a causal one."
            )
        if not (tokenizer.has_chat_template and config.prompt.chat):
            _refuse_tools(problems, config, tokenizer)
        self.problems = problems
        self.tools = tools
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
        prompt = self.build(self.problems[index], self.user_turns[index])
        return replace(prompt, start_seed=derive_seed("start", self.config.data.seed, index))

    def build(self, problem: Problem, user_turn: str, *, with_opening: bool = True) -> Prompt:
        """The problem's prompt, with `user_turn` as the last thing that the user says."""
        if self.tools and problem.ends_in_reference:  # the policy is to make such calls itself
            problem = replace(problem, tool_turns=())
        messages = self.messages(problem, user_turn)
        opening = self._opening(problem) if with_opening else ""
        text = self.render(messages, opening, problem.tools)
        tokens = self.tokenizer.encode_prompt(text + opening)
        return Prompt(problem, messages, text + opening, tokens, opens_reasoning(text, opening), opening)

    def with_user_turn(self, prompt: Prompt, user_turn: str) -> Prompt:
        """The prompt with an environment's first turn, which is also the question that rewards then see."""
        problem = prompt.problem
        context = "" if problem.context in user_turn else problem.context
        problem = replace(problem, question=user_turn, context=context, tool_turns=(), is_whole_turn=True)
        return self.build(problem, user_turn)

    @property
    def max_episode_tokens(self) -> int:
        """An upper bound on the tokens of any of these prompts together with its reply."""
        return 2 * self.longest + _LENGTH_MARGIN + self.config.episode_tokens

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
        messages = (*problem.history, Message("user", user_turn), *problem.tool_turns)
        system = self.config.prompt.system
        if system not in ("", "default") and messages[0].role != "system":
            return (Message("system", system), *messages)
        return messages

    def render(self, messages: Sequence[Message], opening: str, rows_tools: Sequence[ToolSchema] = ()) -> str:
        """The prompt's text, up to where the opening goes."""
        settings = self.config.prompt
        if settings.verbatim:
            return messages[-1].content
        if self._uses_chat_template:
            text = self._chat(messages, rows_tools, finished=False)
            if (self.tools or rows_tools) and not opening:
                return text  # a call needs a channel of its own
            return text + self.tokenizer.template.channel_heading(settings.thinking, opening)
        plain_text = "\n\n".join(message.content for message in messages)
        return self.tokenizer.escape_control_tokens(plain_text) + "\n"

    def render_finished(self, messages: Sequence[Message], rows_tools: Sequence[ToolSchema] = ()) -> str:
        """A conversation that ends with the assistant's turn, in the chat template."""
        return self._chat(messages, rows_tools, finished=True)

    def _chat(self, messages: Sequence[Message], rows_tools: Sequence[ToolSchema], *, finished: bool) -> str:
        settings = self.config.prompt
        return self.tokenizer.chat(
            messages,
            tools=self.tools or rows_tools,
            default_system=settings.system == "default",
            thinking=settings.thinking,
            date=settings.date,
            finished=finished,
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
        if room < 1 and self.problems:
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
        overheads: dict[Any, int] = {}
        sizes = []
        for problem, user_turn in zip(self.problems, self.user_turns, strict=True):
            content_bytes = len((user_turn + problem.opening).encode()) + bytes_beside_question(problem)
            turns = (*problem.history, *problem.tool_turns)
            roles = tuple((turn.role, len(turn.tool_calls)) for turn in turns), len(problem.tools)
            if roles not in overheads:
                opening = self._opening(problem)
                text = self.render(self.messages(problem, user_turn), opening, problem.tools) + opening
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


def bytes_beside_question(problem: Problem) -> int:
    """The size of the other turns and of the tools that a row has."""
    texts = [str(tool) for tool in problem.tools]
    for turn in (*problem.history, *problem.tool_turns):
        texts += [turn.content, *map("".join, turn.tool_calls)]
    return len("".join(texts).encode())


def _refuse_tools(problems: Sequence[Problem], config: Config, tokenizer: Tokenizer) -> None:
    """Plain text has no place for a call, and no way to tell whose turn it is."""
    advice = (
        "Leave prompt.chat on." if tokenizer.has_chat_template else f"{tokenizer.name} has none. Choose another model."
    )
    if config.is_interactive:
        raise UserError(f"Tools and environments need a chat template. {advice}")
    for problem in problems:
        if any(turn.tool_calls for turn in (*problem.history, *problem.tool_turns)):
            raise UserError(f"{problem.source} has tool calls, which need a chat template. {advice}")


def _refuse_other_turns(problems: Sequence[Problem], system: str) -> None:
    """A verbatim prompt is one whole text, so any other turn would be dropped."""
    if system not in ("", "default"):
        raise UserError("prompt.verbatim takes each prompt as it is, so prompt.system has no place. Drop one.")
    for problem in problems:
        if problem.history or problem.tool_turns:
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
