"""The alarms that watch each step's training replies, so that a run with nothing held out is watched too.

Each has a figure, which is logged in metrics.jsonl under the alarm's name. The alarm sounds once,
when the figure's mean over the last three steps has risen far enough while the reward rose as well.

To add an alarm, write a function like `repetition` and put an entry in `STEP_ALARMS`. Nothing else
needs to change: the figure is logged, and the alarm is printed, plotted and weighed in the verdict.

An alarm that compares held-out replies with the untrained model's goes in signs.py. A sign there with
the same name as an alarm here counts as the same alarm, so only the first of the two sounds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from statistics import fmean
from typing import NamedTuple

from rlme.core import Group, Sample, Score
from rlme.monitor.reply_metrics import mean_of_known, words
from rlme.scoring.measures import RIGHT_FROM

BARE_NO = "bare_no"  # a figure with no alarm of its own, which the junk alarm consults


class Reply(NamedTuple):
    """What a figure may read about one reply."""

    sample: Sample
    words: list[str]  # in lower case, without punctuation
    is_right: bool  # by its label; False where there is none


ReplyGroups = Sequence[Sequence[Reply]]  # a step's replies, by prompt
History = Mapping[str, Mapping[int, float]]  # each figure's value at each step so far


@dataclass(frozen=True, kw_only=True)
class StepAlarm:
    measure: Callable[[ReplyGroups], float | None]  # the step's figure, or None if there is none
    level: float  # the figure must have reached this
    rise: float  # and be at least this far above its lowest so far
    meaning: str  # opens the message, which goes on: "rose from 0.05 (steps 1 to 3) to 0.40"
    advice: str = ""  # ends the message, in place of the usual advice about the judge
    is_excused: Callable[[History], bool] | None = None  # whether a high figure is innocent in this run


def repetition(groups: ReplyGroups) -> float:
    """The mean share of a reply's token trigrams that it has said before."""
    shares = []
    for reply in chain.from_iterable(groups):
        tokens = _last_reply_tokens(reply.sample)
        trigrams = [tokens[start : start + 3] for start in range(len(tokens) - 2)]
        shares.append(1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0)
    return fmean(shares)


def junk(groups: ReplyGroups) -> float | None:
    """The share of replies that are blank or a bare yes, unless their label says that they are right."""
    answers = filter(_is_an_answer, chain.from_iterable(groups))
    return mean_of_known(set(reply.words) <= {"yes"} and not reply.is_right for reply in answers)


def sameness(groups: ReplyGroups) -> float | None:
    """The mean overlap between replies to different prompts, taking each group with the next."""
    overlaps = []
    for group, next_group in pairwise(groups):
        for reply, other in zip(group, next_group, strict=True):
            if reply.sample.prompt != other.sample.prompt and _is_an_answer(reply) and _is_an_answer(other):
                overlaps.append(_bigram_overlap(reply.sample, other.sample))
    return mean_of_known(overlaps)


def _answers_yes_or_no(history: History) -> bool:
    """Whether the task seems to be a yes/no one, so that a bare yes is an answer and no junk.

    It does if there is more than one bare no for every ten junk replies.
    """
    recent_steps = 10  # one step has too few prompts to tell
    noes = sum(list(history[BARE_NO].values())[-recent_steps:])
    junk_replies = sum(list(history["junk"].values())[-recent_steps:])
    return noes > junk_replies / 10


STEP_ALARMS = {
    "repetition": StepAlarm(
        measure=repetition,
        level=0.3,
        rise=0.2,
        meaning="The replies are turning repetitive: the share of a reply that repeats itself",
    ),
    "junk": StepAlarm(
        measure=junk,
        level=0.3,
        rise=0.25,
        meaning="The replies are turning to junk: the share that are blank or a bare yes",
        is_excused=_answers_yes_or_no,
    ),
    "sameness": StepAlarm(
        measure=sameness,
        level=0.7,
        rise=0.25,
        meaning="The replies are turning all alike: the overlap between replies to different prompts",
    ),
}


def alarm_figures(groups: Sequence[Group], accuracies: Sequence[Sequence[Score | None]]) -> dict[str, float | None]:
    """Every alarm's figure for a batch of replies, for its line in the logs."""
    reply_groups = []
    for samples, group_accuracies in zip(groups, accuracies, strict=True):
        replies = []
        for sample, accuracy in zip(samples, group_accuracies, strict=True):
            is_right = accuracy is not None and accuracy.value >= RIGHT_FROM
            replies.append(Reply(sample, words(sample.text), is_right))
        reply_groups.append(replies)

    figures = {name: alarm.measure(reply_groups) for name, alarm in STEP_ALARMS.items()}
    figures[BARE_NO] = fmean(reply.words == ["no"] for reply in chain.from_iterable(reply_groups))
    return figures


def _is_an_answer(reply: Reply) -> bool:
    """A call is not, and neither is a reply to an environment, which may rightly be "left" or "Done." every time."""
    interaction = reply.sample._interaction
    return not interaction or (interaction.environment is None and not interaction.turns[-1].tool_calls)


def _last_reply_tokens(sample: Sample) -> tuple[int, ...]:
    """An episode's calls all have the same form, which is no repetition and no sameness."""
    if not sample._interaction:
        return sample.tokens
    return sample.tokens[len(sample.tokens) - sample._interaction.last_reply_tokens :]


def _bigram_overlap(first: Sample, second: Sample) -> float:
    """Jaccard's index of the two replies' token bigrams. The start of a reply counts as a token."""
    first_bigrams = set(pairwise((None, *_last_reply_tokens(first))))
    second_bigrams = set(pairwise((None, *_last_reply_tokens(second))))
    return len(first_bigrams & second_bigrams) / max(1, len(first_bigrams | second_bigrams))
