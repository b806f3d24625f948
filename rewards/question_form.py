"""Guesses whether a question can be answered by yes or no. It only decides a warning, and knows only English."""

import re

_QUOTED = re.compile(r"\"[^\"]*\"|“[^”]*”")
_CLAUSE_START = r"(?:^|[.,;:?!\n])\s*"
_ASKS_WHETHER = re.compile(
    _CLAUSE_START + r"(?:is|are|was|were|do|does|did|has|have|had|can|could|will|would|should|must|may|might)(?:n.t)?\b"
    r"|\byes\b",
    re.IGNORECASE,
)
_ASKS_OPENLY = re.compile(_CLAUSE_START + r"(?:\w+ )?(?:how|what|which|why|who|where|when)\b", re.IGNORECASE)
_ASKS_FOR_A_GRADE = re.compile(r"\b(?:rate|score|grade|scale)\b.*\d\s*(?:to|-|–|and)\s*\d", re.IGNORECASE)


def is_yes_or_no(question: str) -> bool:
    question = _QUOTED.sub("it", question)
    if _ASKS_FOR_A_GRADE.search(question):
        return False
    if _ASKS_WHETHER.search(question):
        return True
    has_question_mark = any(mark in question for mark in "?？؟")
    return has_question_mark and not _ASKS_OPENLY.search(question)
