"""The box, else what follows a marker, else the last number; less any reasoning block and all that is taken back."""

import re

from rlme.answers.boxes import BOX, find_boxes
from rlme.answers.values import NUMBER, SENTENCE_END, join, last_value, offered, stated_value, tidy

_THINKING = re.compile(r"<(/?)(?:think|thinking|reasoning|thought|scratchpad)>", re.IGNORECASE)
_MARKER = re.compile(
    r"(?<!#)####(?!#)(?![ \t*]*(?:[A-Za-z]{2}|\d+\.\s+\**[A-Za-z]))"  # not a Markdown heading
    r"|<answer>|^\**(?:final )?answer\**:|(?P<weak>\banswer\**(?: is\b\**:?|\s*[:=])|\bfinal answer\**[ \t]*(?=\n))",
    re.IGNORECASE | re.MULTILINE,
)
_NO_ANSWER = re.compile(
    r"\W*(?:$|(?:not|unknown|unclear|undetermined|impossible|(?:more|less|greater|fewer) than|at (?:least|most))\b)",
    re.IGNORECASE,
)
_RESTATEMENT = r"(?:(?:it|that|the (?:\w+ )?answer)(?:'s|’s| is| should be| must be)|I meant?|make (?:it|that))"
_LONE_NUMBER = rf"\$?{NUMBER}[.!]?\s*$"
_RETRACTION = re.compile(
    r"\b(?<!\bif )(?<!whether )(?<!n't think )(?<!not think )"
    r"(?:(?P<of_that>(?:that|this|which|it)(?: answer| result)?(?:'s|’s| is| was) "
    r"(?:wrong|incorrect|not (?:right|correct)|a mistake)(?! to ))"
    r"|I (?:made (?:a|an) (?:\w+ )?(?:mistake|error)|was wrong|mis(?:calculated|counted|read)"
    r"|retract|take (?:that|it) back)"
    r"|scratch that|my mistake|oops|correction:|wait[,.!]* no\b|no[,.!]* wait"
    # These also begin a mere check, so they count only before another answer.
    rf"|(?:actually|on second thoughts?|wait|sorry|(?<=[.!] )no)[,.!]* "
    rf"(?={_RESTATEMENT}\W*(?:\d|boxed)|{_LONE_NUMBER}))",
    re.IGNORECASE,
)
_CORRECTION = re.compile(rf"\A[\s,.!:;—]*(?:{_RESTATEMENT}|(?={_LONE_NUMBER}))", re.IGNORECASE)

# Answers are found at a text's end; looking no further keeps the time flat on runaway replies.
_WINDOW = 2000


def final_answer(text: str, *, require_box: bool = False, in_words: bool = False) -> str | None:
    """The answer that a reply commits to, or None where it commits to none. Several come joined by commas.

    `in_words` is for answers that are not numbers: the box, else the line after a marker, else the whole reply.
    """
    text = _without_thinking(text)
    if in_words and not require_box and not BOX.search(text):
        markers = list(_MARKER.finditer(text))
        return (re.split(r"\n|</answer>", _after(markers[-1]))[0] if markers else text).strip() or None
    has_box, text = bool(BOX.search(text)), _without_retracted(text)
    if boxes := find_boxes(text):
        full = [] if boxes[-1].content is None else [box for box in boxes if box.content]
        return join([answer for box in full for answer in offered(text, box.start, box.end, box.content or "")])
    if require_box:
        return None
    text = tidy(text[-_WINDOW:])
    if markers := list(_MARKER.finditer(text)):
        last = markers[-1]
        # "The answer is" also marks steps on the way, but two of the other markers are two answers.
        counted = [marker for marker in markers[:-1] if marker[0] == last[0] and not last["weak"]] + [last]
        clauses = [SENTENCE_END.split(_after(marker))[0] for marker in counted]
        if _NO_ANSWER.match(clauses[-1]) or (last[0] == "<answer>" and "</answer>" not in text[last.end() :]):
            return None
        # A bare "Answer:" before a sentence opens the working, and is no mark of its result.
        opens_working = re.fullmatch(r"\W*answer\W*:", last[0], re.IGNORECASE) and re.match(
            r"[A-Za-z]+ [a-z]", clauses[-1]
        )
        if stated_value(clauses[-1]) and not opens_working:
            return join([answer for clause in clauses if (answer := stated_value(clause))])
    return None if has_box else last_value(text)


def reference_answer(reference: str) -> str:
    """The answer in a reference, which may be a worked solution that ends in `#### 18` or a box."""
    if re.search(r"####[^\n]*\Z", reference.rstrip()) and not BOX.search(reference):
        return reference.rpartition("####")[2].strip()
    return join([box.content for box in find_boxes(reference) if box.content]) or reference.strip()


def _after(marker: re.Match[str]) -> str:
    return re.sub(r"\A[ \t*:]*\n\s*- ", "", marker.string[marker.end() :]).lstrip(" \t\n*:")


def _without_thinking(text: str) -> str:
    """A block may have been opened in the prompt, and one that never closes takes all the rest."""
    first, *rest = _THINKING.split(text)
    kept, is_open = [first], False
    for closes, following in zip(rest[::2], rest[1::2], strict=True):
        if closes:
            kept = [*kept, following] if is_open else [following]
        is_open = not closes
    return "\n".join(kept)


def _without_retracted(text: str) -> str:
    """What follows the last retraction, which may give another answer."""
    for found in reversed(list(_RETRACTION.finditer(text))[-3:]):
        if not (found["of_that"] and _rejects_another_value(text[: found.start()][-_WINDOW:])):
            return _CORRECTION.sub("The answer is ", text[found.end() :])
    return text


def _rejects_another_value(before: str) -> bool:
    """As in "The answer is 18. One might say 20, but that is wrong"."""
    sentence = SENTENCE_END.split(before)[-1]
    earlier = before.removesuffix(sentence)
    is_marked = [bool(BOX.search(part) or _MARKER.search(part)) for part in (earlier, sentence)]
    return is_marked == [True, False] and last_value(sentence) not in (None, last_value(earlier))
