"""Exact match and F1 for answers in words, by SQuAD's conventions."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

from rlme import Group, Reward, Sample, Score, final_answer


def words(text: str) -> list[str]:
    """In lower case, without punctuation or articles. A number keeps its sign and its point."""
    text = re.sub(r"\bA\b(?=\W+(?:(?:or|and) )?[B-E]\b)", "choice a", text)  # "A or B" is not B
    parts = re.split(r"((?<!\w)-(?=\d)|(?<=\d)\.(?=\d))", text.casefold())
    found = "".join(part if index % 2 else "".join(filter(_is_kept, part)) for index, part in enumerate(parts)).split()
    # The choice "A" is not an article.
    return [word for word in found if word not in ("a", "an", "the")] or found


def _is_kept(character: str) -> bool:
    return character not in string.punctuation and not unicodedata.category(character).startswith("P")


def stated_answer(text: str) -> str:
    return re.sub(r"\\text\w*", "", final_answer(text, in_words=True) or "")


class ExactMatch(Reward):
    """1 where the reply is one of the references, word for word."""

    labels = "required"
    _measure = "exact"

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return [[self._score(sample) for sample in group] for group in groups]

    def _score(self, sample: Sample) -> Score:
        reply = words(stated_answer(sample.text))
        references = [words(reference) for reference in sample.answers or [sample.answer or ""]]
        best = {name: max(measure(reply, reference) for reference in references) for name, measure in _MEASURES.items()}
        return Score(best.pop(self._measure), best)


class F1(ExactMatch):
    """The harmonic mean of the precision and the recall of the reply's words, against the best reference."""

    _measure = "f1"


def _exact(reply: list[str], reference: list[str]) -> float:
    return float(bool(reply) and reply == reference)


def _f1(reply: list[str], reference: list[str]) -> float:
    shared = (Counter(reply) & Counter(reference)).total()
    return 2 * shared / (len(reply) + len(reference)) if shared else 0.0


def _contains(reply: list[str], reference: list[str]) -> float:
    return float(bool(reference) and f" {' '.join(reference)} " in f" {' '.join(reply)} ")


_MEASURES = {"exact": _exact, "f1": _f1, "contains": _contains}
