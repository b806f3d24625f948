"""The contract between a run and a reward: what a reward sees, may ask for and returns.

Users meet these as `rlme.Sample`, `rlme.Score` and so on. The simplest reward is a function:

    def is_short(sample: rlme.Sample) -> float:
        return float(len(sample.reply) < 100)
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol

from rlme.answers.reasoning import Parts, split_reasoning
from rlme.core.messages import Interaction, write_transcript
from rlme.core.rows import protected

LabelAccess = Literal["hidden", "optional", "required"]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One reply to one prompt, or one episode of several turns, as a reward sees it.

    Sample(text="It is 18.", question="What is 6 x 3?", answer="18", extracted="18")
    """

    text: str  # the model's last reply; `reasoning` and `reply` are its two parts
    prompt: str = ""  # the exact text that the model saw first
    opening: str = ""  # the words, at the prompt's end, with which the reply was begun for it
    messages: Sequence[Mapping[str, Any]] = field(default=(), compare=False)  # the whole conversation, as dicts
    question: str = ""
    context: str = ""
    answer: str | None = None  # the reference answer
    answers: tuple[str, ...] = ()  # the reference and its accepted alternatives
    row: Mapping[str, Any] = field(default_factory=dict)  # the data's own columns
    dataset: str = ""  # the name of the row's dataset, where a run has several
    extracted: str | None = None  # the reply's final answer, found without looking at any label
    tokens: tuple[int, ...] = ()  # that the model wrote, in all its turns
    truncated: bool = False  # a limit on tokens or turns was reached before it ended
    _label_columns: tuple[str, ...] = field(default=("answer",), repr=False, compare=False)
    _starts_in_reasoning: bool = field(default=False, repr=False)  # the prompt opened a <think> block
    _interaction: Interaction | None = field(default=None, repr=False)

    @property
    def reasoning(self) -> str:
        """What a thinking model wrote inside <think> or a like tag. It is empty for any other model."""
        return self._parts.reasoning

    @property
    def reply(self) -> str:
        """The text without its reasoning. It is empty if the reasoning never ended."""
        return self._parts.reply

    @property
    def transcript(self) -> str:
        """All that followed the prompt, without reasoning: each reply, call, result and user's turn under its mark.

        With no tools and no environment it is just `reply`.
        """
        if not self._interaction:
            return self.reply
        turns = [turn.to_dict() for turn in self._interaction.turns]
        for turn in turns:
            if turn["role"] == "assistant":
                turn["content"] = split_reasoning(turn["content"], starts_inside=self._starts_in_reasoning).reply
        return write_transcript(turns)

    @property
    def written(self) -> str:
        """All that the model wrote in all its turns, with its calls. For a single reply it is `text`."""
        return self._interaction.written if self._interaction else self.text

    @property
    def environment(self) -> Any:
        """The episode's environment as it ended, or None."""
        return self._interaction and self._interaction.environment

    @property
    def env_reward(self) -> Any:
        """What the environment's own `reward` returned, or None."""
        return self._interaction and self._interaction.env_reward

    @cached_property
    def _parts(self) -> Parts:
        return split_reasoning(self.text, starts_inside=self._starts_in_reasoning)

    def without_labels(self) -> "Sample":
        """The same sample with the answer removed, from the row too."""
        row = protected(self.row, without=self._label_columns)
        return replace(self, answer=None, answers=(), row=row, _label_columns=())


Group = Sequence[Sample]
"""The samples drawn for one prompt: a reward's view of a group of episodes."""


@dataclass(frozen=True)
class Score:
    """One reward's score for one sample, where a bare number does not say enough.

        Score(-0.1, parts={"p_yes": 0.9}, confidence=0.9)

    A value of NaN or infinity marks a failure that is not the policy's doing, such as a lost
    connection. Training then leaves the sample out.
    """

    value: float
    parts: Mapping[str, float] = field(default_factory=dict)  # logged, never trained on
    confidence: float | None = None  # from 0 to 1: how sure the reward is that the reply is good
    reason: str = ""  # why it failed, for the warning


class LanguageModel(Protocol):
    """A model that a reward can ask how likely given replies are, or to write. `Context.model` provides one.

    [[log_p_yes, log_p_no]] = model.logprobs(["Is 7 prime?"], ["yes", "no"])
    """

    @property
    def name(self) -> str: ...

    @property
    def has_logprobs(self) -> bool:
        """False for an endpoint that can only `write`."""

    def count_tokens(self, text: str) -> int: ...

    def room(self, prompt: str) -> int:
        """How many tokens are left in the context after this prompt. Works before the model loads."""

    def logprobs(self, prompts: Sequence[str], replies: Sequence[str]) -> list[list[float] | None]:
        """For each prompt, the log-probability of each reply.

        A prompt that is too long gets None. One that the model could not be asked about gets NaNs.
        """

    def write(self, prompts: Sequence[str], max_tokens: int) -> list[str | None]:
        """The model's greedy reply to each prompt, without any <think> block.

        A prompt that is too long gets None. A reply that was cut off, or could not be had, is empty.
        """


class Classifier(Protocol):
    """A sequence classifier, such as a trained reward model. `Context.classifier` provides one.

    [[score]] = classifier.logits([("Is 7 prime?", "Yes, it is.")])
    """

    @property
    def labels(self) -> Sequence[str]:
        """The name of each of its outputs."""

    @property
    def is_multi_label(self) -> bool:
        """Whether several labels can hold at once."""

    def room(self, prompt: str, reply: str) -> int:
        """How many tokens are left in the context after these. Works before the model loads."""

    def logits(self, exchanges: Sequence[tuple[str, str]]) -> list[list[float] | None]:
        """Its outputs for each prompt and reply, or None where they are too long. A prompt may be empty."""


class StartedReward(Protocol):
    """Another reward, ready to use, from `Context.reward`. The run closes it and keeps its state."""

    @property
    def name(self) -> str: ...

    @property
    def labels(self) -> LabelAccess: ...

    @property
    def compares_replies(self) -> bool: ...

    def describe(self) -> str: ...

    def score(self, groups: Sequence[Group]) -> list[list[Score | None]]: ...


class Context(Protocol):
    """What a reward may ask the run for in its `start` method.

    def start(self, context):
        self.judge = context.model("google/flan-t5-base")
    """

    @property
    def seed(self) -> int: ...

    @property
    def max_tokens(self) -> int:
        """The limit on the tokens that the model writes in one episode."""

    @property
    def steps_done(self) -> int: ...

    @property
    def is_training(self) -> bool:
        """Whether the replies being scored will be trained on. Held-out and audited ones will not."""

    @property
    def problems(self) -> Sequence[tuple[str, Sample]]:
        """Each training row's place in its file, and the row as a sample with no reply.

        The answers are there only if the reward's `labels` allows it.
        """

    def model(self, name: str) -> LanguageModel:
        """A language model to ask.

        `name` is `self` (the initial policy), `live` (the policy as it trains), a hub name, a folder
        or MODEL@URL.
        """

    def classifier(self, name: str) -> Classifier:
        """A Hugging Face sequence classifier, by its hub name or its folder."""

    def reward(self, reward: Any) -> StartedReward:
        """Start a reward from a name, a function or an object, for a reward that wraps another."""

    def warn(self, message: str) -> None:
        """Tell the user, once."""


class BaseReward(ABC):
    """The methods that a run calls on a reward. Users subclass `rlme.Reward`, which extends this."""

    labels: LabelAccess = "hidden"
    """With `hidden`, samples arrive with the answer removed. With `required`, every row needs one."""

    compares_replies: bool = False
    """Whether a score is only a rank in its group. A held-out reply is then grouped with the untrained model's."""

    def start(self, context: Context) -> None:  # noqa: B027
        """Called once before any model loads. Ask for models, and raise `UserError` on a bad setting."""

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> Sequence[Sequence[Score | float | None]]:
        """Return a score for each sample of each group, or None where this reward does not apply."""

    def describe(self) -> str:
        """A few words for the first lines of a run."""
        return ""

    def state(self) -> Any:
        """JSON data to keep in checkpoints."""
        return None

    def restore(self, state: Any) -> None:  # noqa: B027
        """Take back what `state` returned."""

    def close(self) -> None:  # noqa: B027
        """Release what `start` or `score` took."""
