"""TTRL: the group's most common answer stands in for the label."""

from collections.abc import Sequence

from rlme import Group, Reward, Sample, Score

from .math_compare import same_answer
from .text_match import stated_answer, words


class MajorityVote(Reward):
    """1 for the most common answer, and for each that ties with it. An unfinished or empty reply has no vote."""

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return [self._score_group(group) for group in groups]

    def _score_group(self, group: Group) -> list[Score]:
        # Where most replies hold a number, one without is no answer; else the answers are the replies' words.
        in_words = 2 * sum(sample.extracted is not None for sample in group) < len(group)
        answers = [_vote(sample, in_words) for sample in group]
        votes = [sum(_agree(answer, other) for other in answers) for answer in answers]
        return [Score(float(0 < count == max(votes)), {"agreement": count / len(group)}) for count in votes]


def _vote(sample: Sample, in_words: bool) -> str | None:
    if sample.truncated:
        return None
    return " ".join(words(stated_answer(sample.text))) if in_words else sample.extracted


def _agree(first: str | None, second: str | None) -> bool:
    # By rules alone: a symbolic comparison may never end.
    return bool(first and second and same_answer(first, second, lambda *_: False))
