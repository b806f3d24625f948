"""Rewards that are logged and never trained on: accuracy, and the user's monitors."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlme.answers import is_checkable
from rlme.core import Group, Problem, Sample, Score, UserError
from rlme.core.names import unique_names
from rlme.scoring.checked import CheckedReward, Scores
from rlme.scoring.context import RewardContext
from rlme.scoring.options import find_reward

ACCURACY = "accuracy"
RIGHT_FROM = 0.5  # a measure may give partial credit, as f1 does; this much counts as a right reply

_WORD = re.compile(r"(?<![\\\w])[^\W\d]{3,}")  # three letters or more, and no LaTeX command
_DIGIT_OR_LATEX = re.compile(r"[\d\\]")
_CHOICE = re.compile(r"\(?[A-Z]\)?|(?i:yes|no|true|false)\.?")


@dataclass(frozen=True)
class Measure:
    """A reward used as a measurement. It skips what it cannot measure, where training would refuse."""

    reward: CheckedReward | None  # None measures nothing
    needs_labels: bool = True
    others: Sequence[CheckedReward] = ()  # each measures the datasets of a mix that `reward` does not suit

    @property
    def rewards(self) -> list[CheckedReward]:
        return [self.reward, *self.others] if self.reward else []

    def score(self, groups: Sequence[Group]) -> Scores:
        """A score for each sample. It is None if the row lacks a needed label, or the reward failed."""
        scores: Scores = [[None] * len(group) for group in groups]
        measurable = [index for index, group in enumerate(groups) if not self.needs_labels or group[0].answers]
        for reward in self.rewards:
            if indices := [index for index in measurable if reward.applies_to(groups[index][0].dataset)]:
                for index, group_scores in zip(
                    indices, reward.score([groups[index] for index in indices]), strict=True
                ):
                    scores[index] = [_unless_failed(score) for score in group_scores]
        return scores

    def score_held_out(self, replies: Sequence[Sample], untrained: Sequence[Sample]) -> list[Score | None]:
        """Score each reply alone, or against the `untrained` model's if the reward compares replies."""
        if self.reward and self.reward.compares_replies:
            groups = [list(pair) for pair in zip(replies, untrained, strict=True)]
        else:
            groups = [[reply] for reply in replies]
        return [scores[0] for scores in self.score(groups)]

    def readings(self, replies: Sequence[Sample], untrained: Sequence[Sample]) -> list[float | None]:
        """One number for each held-out reply.

        A judge gives its probability and not its log, so that a few low scores cannot swamp a mean.
        """
        readings: list[float | None] = []
        for score in self.score_held_out(replies, untrained):
            if score is None:
                readings.append(None)
            else:
                readings.append(score.value if score.confidence is None else score.confidence)
        return readings


def start_accuracy(context: RewardContext, problems: Sequence[Problem]) -> Measure:
    """The measure that `eval.measure` names. With `auto`, the look of each dataset's references chooses it."""
    setting = context.config.eval.measure
    if setting == "none":
        return Measure(None)
    if setting != "auto":
        find_reward(setting, context.config)  # a wrong name is refused even where nothing can be measured

    references = defaultdict(list)  # by dataset
    for problem in problems:
        if problem.answers:
            references[problem.dataset].append(problem.answers[0])
    datasets_by_measure = defaultdict(list)
    for dataset, texts in references.items():
        name = _choose_measure(texts, context.config.data.rules) if setting == "auto" else setting
        datasets_by_measure[name].append(dataset)

    rewards = []
    for name, datasets in datasets_by_measure.items():
        reward = context.reward(name)
        reward.only_on = list(filter(None, datasets))  # whichever the trained reward of that name is for
        context.link_twin(reward)
        rewards.append(reward)
    return Measure(rewards[0], others=rewards[1:]) if rewards else Measure(None)


def start_monitors(context: RewardContext, rewards: Sequence[Any], held_out: Sequence[Problem]) -> dict[str, Measure]:
    """The monitors, by the names that they are logged under."""
    started = [context.reward(reward) for reward in rewards]
    # Accuracy takes its name first, so that a monitor of that name becomes accuracy_2.
    _, *names = unique_names([ACCURACY, *(reward.name for reward in started)])

    monitors = {}
    for name, reward in zip(names, started, strict=True):
        needs_labels = reward.labels == "required"
        if not any(problem.answers or not needs_labels for problem in held_out):
            rows = "held-out rows with answers" if needs_labels else "held-out rows"
            raise UserError(f"The monitor {reward.name} needs {rows}. Pass --eval-data, or raise eval.size.")
        monitors[name] = Measure(reward, needs_labels)
    return monitors


def _choose_measure(references: Sequence[str], rules: int) -> str:
    """`verifiable` where at least half of the references are maths, an option's letter, or yes or no."""
    if rules == 1:
        verifiable_count = sum(map(_looks_like_maths, references))
    else:
        references = [text for text in references if not _is_placeholder(text)] or references
        verifiable_count = sum(_looks_like_maths(text) or bool(_CHOICE.fullmatch(text)) for text in references)
    return "verifiable" if verifiable_count >= len(references) / 2 else "exact_match"


def _is_placeholder(reference: str) -> bool:
    """True of "proof" and "notfound", which say nothing about the kind of the other references."""
    return reference.isalpha() and not is_checkable(reference)


def _unless_failed(score: Score | None) -> Score | None:
    return score if score and math.isfinite(score.value) else None


def _looks_like_maths(reference: str) -> bool:
    """True of "18", "3 apples" and "\\frac{1}{2}", and false of "Paris" and "in the year 1066"."""
    return bool(_DIGIT_OR_LATEX.search(reference)) and len(_WORD.findall(reference)) <= 1
