"""The four types that carry a training step, in the order in which they are made.

Problem --rollout--> Episode --scoring--> ScoredGroup --algorithms--> TrainSequence --> learner
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, Literal

from rlme.answers import final_answer
from rlme.answers.reasoning import split_reasoning
from rlme.core.messages import Interaction, Message, ToolSchema, write_transcript
from rlme.core.rewards import Sample, Score
from rlme.core.rows import protected
from rlme.core.tokens import Tokens


@dataclass(frozen=True, kw_only=True, slots=True)
class Problem:
    """One row of the user's data, with its columns recognised."""

    question: str
    context: str = ""  # a text that the question is about
    history: tuple[Message, ...] = ()  # the turns before the question, a system turn included
    tool_turns: tuple[Message, ...] = ()  # the calls and results that the row has after its question
    ends_in_reference: bool = False  # the row goes on from those to a last reply
    tools: tuple[ToolSchema, ...] = ()  # that the row lists
    opening: str = ""  # words that the row begins the reply with
    answers: tuple[str, ...] = ()  # every accepted reference answer
    row: Mapping[str, Any] = field(default_factory=dict)  # the columns as they were read
    label_columns: tuple[str, ...] = ()  # the columns of `row` that give the answer away
    column_uses: Mapping[str, str] = field(default_factory=dict)  # each column's role; empty if it is unused
    is_whole_turn: bool = False  # `prompt.template` made the question, so it is not applied again
    dataset: str = ""  # the name of the dataset that it is from, where a run has several
    source: str = ""  # its file and line, for error messages


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One attempt by the policy at one problem: what was said, as text and as tokens.

    A single reply is an episode of one turn. With a prompt of three tokens and a reply of two:

        tokens   = (12,    85,    7,     40,   2)
        mask     = (False, False, False, True, True)
        logprobs =                      (-0.9, -0.1)
    """

    problem: Problem
    prompt: str  # the exact text that the policy was given, with its chat template
    opening: str = ""  # the words at the end of that, with which the reply was begun
    messages: tuple[Message, ...]  # the whole conversation, ending with the policy's reply
    tokens: Tokens  # as they were drawn; encoding the text again could give other ids
    mask: tuple[bool, ...]  # for each token, whether the policy wrote it
    logprobs: tuple[float, ...]  # the engine's, for each token that the policy wrote
    truncated: bool  # a limit on tokens or turns was reached before it ended
    interaction: Interaction | None = None  # in a run with tools or an environment
    starts_in_reasoning: bool = False  # the prompt ends inside a <think> block
    staleness: int = 0  # by how many updates the weights that drew it lag behind the learner's

    @cached_property
    def sample(self) -> Sample:
        """The read-only view of this episode that a reward is given."""
        return make_sample(
            self.problem,
            self.messages[-1].content,
            prompt=self.prompt,
            opening=self.opening,
            messages=self.messages,
            interaction=self.interaction,
            tokens=tuple(compress(self.tokens, self.mask)),
            truncated=self.truncated,
            starts_in_reasoning=self.starts_in_reasoning,
        )


@dataclass(frozen=True, kw_only=True)
class EpisodeScore:
    """What one episode earned from all of a run's rewards together."""

    # The weighted sum of the rewards, as it is logged. None if one failed, or if none applied.
    reward: float | None
    # What advantages are computed from. It equals `reward` unless `standardise_rewards` is set.
    training_reward: float | None
    # Each reward's own value and its details, by name. They are only logged.
    parts: Mapping[str, float]
    # How right the reply is by its label. It is never trained on, and None where there is no label.
    accuracy: Score | None = None


@dataclass(frozen=True)
class ScoredGroup:
    """The episodes that were drawn for one problem, with a score for each.

    This is GRPO's group: an episode's advantage compares it with the others here.
    """

    episodes: Sequence[Episode]
    scores: Sequence[EpisodeScore]

    @property
    def training_rewards(self) -> list[float | None]:
        return [score.training_reward for score in self.scores]

    @property
    def is_flat(self) -> bool:
        """Whether no episode earned more than another, so that the group teaches nothing."""
        return len(set(self.training_rewards) - {None}) < 2


@dataclass(frozen=True, kw_only=True)
class TrainSequence:
    """All that the learner is told about one sequence. It holds no text and no reward."""

    tokens: Tokens
    mask: tuple[bool, ...]  # for each token, whether it is trained on; never the first
    weight: float  # an advantage for the policy gradient, or a coefficient for the supervised loss
    loss: Literal["policy_gradient", "supervised"] = "policy_gradient"
    engine_logprobs: tuple[float, ...] = ()  # of the trained tokens; the policy gradient needs them
    loss_metric: str = ""  # if given, this sequence's loss is also logged under this name

    @cached_property
    def prompt(self) -> Tokens:
        """The tokens before the first trained one. A group's sequences have them in common."""
        return self.tokens[: self.mask.index(True)]

    @cached_property
    def continuation(self) -> Tokens:
        """The tokens from the first trained one on."""
        return self.tokens[len(self.prompt) :]

    @cached_property
    def trained_positions(self) -> list[int]:
        """The indices in `continuation` of the tokens that are trained on."""
        continuation_mask = self.mask[len(self.prompt) :]
        return [index for index, is_trained in enumerate(continuation_mask) if is_trained]


def make_sample(
    problem: Problem,
    text: str,
    *,
    messages: Sequence[Message] = (),
    interaction: Interaction | None = None,
    starts_in_reasoning: bool = False,
    **fields: Any,
) -> Sample:
    """What a reward sees of the reply `text` to `problem`. `fields` are further fields of `Sample`."""
    if not messages:
        question = Message("user", "\n".join(filter(None, (problem.context, problem.question))))
        turns = interaction.turns if interaction else (*problem.tool_turns, Message("assistant", text))
        messages = (*problem.history, question, *turns)
    reply = split_reasoning(text, starts_inside=starts_in_reasoning).reply
    return Sample(
        text=text,
        messages=[message.to_dict() for message in messages],
        question=problem.question,
        context=_context_with_history(problem),
        answer=problem.answers[0] if problem.answers else None,
        answers=problem.answers,
        row=protected(problem.row),
        dataset=problem.dataset,
        extracted=final_answer(reply),
        _label_columns=problem.label_columns,
        _starts_in_reasoning=starts_in_reasoning,
        _interaction=interaction,
        **fields,
    )


def with_reply(sample: Sample, text: str, turns: Sequence[Message] | None = None) -> Sample:
    """Another reply to the same prompt. In an episode it keeps the earlier turns, unless all its `turns` are given."""
    interaction = sample._interaction
    old_turns = interaction.turns if interaction else (Message("assistant", sample.text),)
    turns = turns or (*old_turns[:-1], Message("assistant", text))
    return replace(
        sample,
        text=text,
        messages=[*sample.messages[: -len(old_turns)], *(turn.to_dict() for turn in turns)],
        extracted=final_answer(text),
        tokens=(),
        truncated=False,
        _interaction=interaction and Interaction.of(turns),
    )


def _context_with_history(problem: Problem) -> str:
    """A reward reads a conversation's earlier turns as part of the context."""
    earlier_turns = []
    for turn in (*problem.history, *problem.tool_turns):
        if turn.is_about_tools:
            earlier_turns.append(write_transcript([turn.to_dict()]))
        elif turn.role != "system":
            earlier_turns.append(f"{turn.role}: {turn.content}")
    if not earlier_turns:
        return problem.context
    return "\n".join([*earlier_turns, problem.context]).strip("\n")
