"""Finds a text's final answer: the box, else what follows a marker, else the last number.

Where a reply offers several answers, all are returned, joined by commas, so that hedging cannot match one of them.
"""

import re
from dataclasses import dataclass

_DIGITS = (
    r"(?:\d{1,3}(?:(?:[,_' \u00a0\u2009\u202f]|\{,\}|,\\!|\\,)\d{3}(?!/))+(?!\d)"
    r"|\d{1,2}(?:,\d\d)+,\d{3}(?!\d)|\d+)"  # the second is the Indian grouping
)
_NUMBER = (
    rf"(?:(?<![\w)}}%])[-−–](?:\\?[$€£¥])?|±\s?)?(?:{_DIGITS}(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+−]?\d+| ?[×x*] ?10\^\(?[-−]?\d+\)?|(?: \d+)?/\d+)?(?: ?\\?%| (?:thousand|million|billion|trillion)\b)?"
)
_OR = r"[\s$*,(]*\bor\b[\s,]*(?:(?:maybe|perhaps|possibly|else|even|it (?:is|\w+ be))[\s,]+)?[\s$*]*"
_NUMBERS = re.compile(_NUMBER)
_OR_NUMBER_AFTER = re.compile(rf"(?:\\\))?(?: [a-z]+)??{_OR}({_NUMBER})", re.IGNORECASE)
_NUMBER_OR_BEFORE = re.compile(
    rf"(?<![\w^{{}}/\\])({_NUMBER})(?: [a-z]+)??{_OR}$|(?:^|\b(?:is|be|somewhere) )between \$?({_NUMBER}) and \$?$",
    re.IGNORECASE,
)

_THINKING = "think|thinking|reasoning|thought|scratchpad"
_THINKING_START = re.compile(rf"<(?:{_THINKING})>", re.IGNORECASE)
_THINKING_END = re.compile(rf"</(?:{_THINKING})>", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_MARKER = re.compile(
    r"(?<!#)####(?!#)(?![ \t*]*(?:[A-Za-z]{2}|\d+\.\s+\**[A-Za-z]))"  # not a Markdown heading
    r"|<answer>|\banswer\**(?: is\b\**:?|\s*[:=])|\bfinal answer\**[ \t]*(?=\n)",
    re.IGNORECASE,
)
_RESTATEMENT = r"(?:it|that|the (?:\w+ )?answer)(?:'s|’s| is| should be| must be)"
_RETRACTION = re.compile(
    r"\b(?:(?:that|this|which|it)(?: answer| result)?(?:'s|’s| is| was) "
    r"(?:wrong|incorrect|not (?:right|correct)|a mistake)"
    r"|I (?:made (?:a|an) (?:\w+ )?(?:mistake|error)|was wrong|mis(?:calculated|counted|read)"
    r"|retract|take (?:that|it) back)"
    r"|scratch that|my mistake|oops|correction:|wait[,.!]* no\b|no[,.!]* wait"
    # These also begin a mere check, so they count only before another answer.
    rf"|(?:actually|on second thoughts?|wait|sorry|(?<=[.!] )no)[,.!]* (?={_RESTATEMENT}\W*(?:\d|boxed)))",
    re.IGNORECASE,
)
_CORRECTION = re.compile(rf"\A\W*{_RESTATEMENT}", re.IGNORECASE)
_STRONG_MARKERS = ("####", "<answer>")
_UNFINISHED = re.compile(r"[\d)] ?[=+×÷/^] *$|[\d)] [-*x] *$")
_DENIAL_BEFORE = re.compile(r"\b(?:is not|isn't|cannot be|can't be)[\s$*]*$", re.IGNORECASE)
_LABEL = re.compile(
    r"\b(?:step|case|part) \d+(?=\**[:.)])|^[ \t#*]*\d+[.)](?=[ \t]+\**[A-Za-z])", re.IGNORECASE | re.MULTILINE
)
_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$(?!\s)([^$\n]+)(?<![\s\\])\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]", re.DOTALL
)
_PROSE = re.compile(
    r"(?<![\\A-Za-z{])(?!sqrt|pi\b|sin\b|cos\b|tan\b|log\b|ln\b)[A-Za-z]{2,}(?![A-Za-z]*\})|[^\W\d_a-zA-Zπ²³½¼¾]"
)
_NOTATION = re.compile(r"\\[a-zA-Z{]|[\^√π²³½¼¾]|sqrt|\d!\S|[(\[{][^()]*,[^()]*[)\]}]")
_SENTENCE_END = re.compile(r"[.?](?:\s|$)|\n|</answer>")

# Answers are found at a text's end; looking no further keeps the time flat on runaway replies.
_WINDOW = 2000


@dataclass(frozen=True)
class _Box:
    start: int
    end: int
    content: str | None  # None where the box never closes


def final_answer(text: str, *, require_box: bool = False) -> str | None:
    """The answer that a reply commits to, or None where it commits to none."""
    text = _THINKING_START.split(_THINKING_END.split(text)[-1])[0]
    has_box = bool(_BOX.search(text))
    # An answer that the reply takes back does not count, and what follows may replace it.
    *retracted, text = _RETRACTION.split(text)
    if boxes := _boxes(text):
        return _from_boxes(text, boxes)
    if require_box:
        return None
    text = _CORRECTION.sub("The answer is", text) if retracted else text
    text = re.sub(r"\b[Nn]egative (?=\d)", "-", text[-_WINDOW:])
    if markers := list(_MARKER.finditer(text)):
        # "The answer is" also marks steps on the way, but two of the strong markers are two answers.
        counted = [marker for marker in markers[:-1] if marker[0] == markers[-1][0] in _STRONG_MARKERS] + markers[-1:]
        clauses = [_SENTENCE_END.split(text[marker.end() :].lstrip(" \t\n*:"))[0] for marker in counted]
        if _from_clause(clauses[-1]):
            return _join([answer for clause in clauses if (answer := _from_clause(clause))])
        if not clauses[-1].strip():
            return None
    return None if has_box else _last_value(_LABEL.sub("", text))


def reference_answer(reference: str) -> str:
    """The answer in a reference, which may be a worked solution that ends in `#### 18` or a box."""
    if "####" in reference and not _BOX.search(reference):
        return reference.rpartition("####")[2].strip()
    return _join([box.content for box in _boxes(reference) if box.content]) or reference.strip()


def _boxes(text: str) -> list[_Box]:
    boxes, position = [], 0
    while found := _BOX.search(text, position):
        if text.startswith("{", found.end()):
            close = _closing_brace(text, found.end())
            position = len(text) if close is None else close + 1
            content = None if close is None else text[found.end() + 1 : close].strip()
            while (
                content and (inner := _BOX.match(content)) and _closing_brace(content, inner.end()) == len(content) - 1
            ):
                content = content[inner.end() + 1 : -1].strip()
        else:
            content = re.split(r"[\s$]", text[found.end() : found.end() + 100])[0].rstrip(".,")
            position = found.end() + len(content)
        boxes.append(_Box(found.start(), position, content))
    return boxes


def _closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for found in re.compile(r"\\.|[{}]").finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if depth == 0:
            return found.start()
    return None


def _from_boxes(text: str, boxes: list[_Box]) -> str | None:
    if boxes[-1].content is None:
        return None
    return _join([answer for box in boxes if box.content for answer in _offered(text, box.start, box.end, box.content)])


def _offered(text: str, start: int, end: int, answer: str) -> list[str]:
    """The answer at this place with any that an "or" beside it adds, or none where the text denies it."""
    before = text[max(0, start - 80) : start].removesuffix("\\(")
    if _DENIAL_BEFORE.search(before):
        return []
    earlier, later = _NUMBER_OR_BEFORE.search(before), _OR_NUMBER_AFTER.match(text, end)
    return [*([earlier[1] or earlier[2]] if earlier else []), answer, *([later[1]] if later else [])]


def _from_clause(clause: str) -> str | None:
    if _UNFINISHED.search(clause):
        return None
    clause = clause.strip(" \t*")
    if _is_formula(clause):
        return _result_of(clause)
    opening = re.match(rf"(?:\\?[$€£¥])?({_NUMBER})(?=[\s*,]|$)", clause)
    if opening and "=" not in clause and not _NOTATION.search(clause):
        if listed := re.match(rf"{_NUMBER}(?:(?:,| and|, and) {_NUMBER})+(?!\d| [a-z])", clause):
            return listed[0]
        return _join(_offered(clause, *opening.span(1), opening[1]))
    return _last_value(clause)


def _last_value(text: str) -> str | None:
    if _UNFINISHED.search(text):
        return None
    if _is_formula(whole := text.strip(" \t\n*.")) and "\n" not in whole and _NOTATION.search(whole):
        return _result_of(whole)
    numbers = list(_NUMBERS.finditer(text))
    spans = [span for span in _MATH_SPAN.finditer(text) if _is_formula(span[span.lastindex or 0])]
    if spans and (not numbers or spans[-1].end() >= numbers[-1].end()):
        span = spans[-1]
        content = span[span.lastindex or 0]
        if not numbers or span.start() < numbers[-1].end() or _NOTATION.search(content):
            return _join(_offered(text, *span.span(), _result_of(content)))
    if not numbers:
        return None
    last = numbers[-1]
    formula = _PROSE.split(text[: last.start()].rpartition("\n")[2])[-1]
    formula = (formula + _PROSE.split(_SENTENCE_END.split(text[last.start() :])[0])[0]).strip(" \t*:,")
    if _NOTATION.search(formula):
        return _result_of(formula) if formula.count("{") == formula.count("}") else None
    return _join(_offered(text, *last.span(), last[0]))


def _is_formula(text: str) -> bool:
    return bool(re.search(r"[\w\\]", text)) and not _PROSE.search(text)


def _result_of(formula: str) -> str:
    """`3 + 4 = 7` gives 7. An equation in unknowns is kept whole."""
    if span := _MATH_SPAN.fullmatch(formula):
        formula = span[span.lastindex or 0]
    left, _, right = formula.rpartition("=")
    has_unknown = re.search("[a-zA-Z]", re.sub(r"\\text\{[^}]*\}|\\[a-zA-Z]+| x ", "", left))
    return (formula if has_unknown and formula.count("=") == 1 else right).strip()


def _join(answers: list[str]) -> str | None:
    return ", ".join(dict.fromkeys(answers)) or None
