"""Decides whether two written answers are the same: by rules for lists, tuples and numbers, else symbolically."""

import re
import unicodedata
from collections.abc import Callable

from .quantities import read_quantity, same_quantity

_REWRITES = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in [
        (r"[−–]", "-"),
        (r"^\$+([^$]+)\$+$|^\\\((.*)\\\)$|^\\\[(.*)\\\]$|^\*\*(.*)\*\*$", r"\1\2\3\4"),
        (r"(?<=\d)(?:\{,\}|,\\!\s*|\\[,; ]|[_'\u2009\u202f\u00a0])(?=\d{3}(?!\d))", ""),
        (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])|(?<!\\)\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\\(?:text)?color\{\w+\}\s*(?:\{((?:[^{}]|\{[^{}]*\})*)\})?", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
        (r"\\(?:textbf|textit|textrm|textnormal|mathrm|mbox|operatorname)\s*\{", r"\\text{"),
        (r"\\(?:mathbf|boldsymbol|bm|underline)\{([^{}]*)\}", r"\1"),
        (r"\\text\{\s*(,?\s*(?:and|or)|,)\s*\}", r" \1 "),
        (r"^\\text\{([^{}]*)\}$", r"\1"),
        (r"\^\s*\{?\\circ\}?|\\degree", "°"),
        (r"\\([$%])", r"\1"),
        (r"\\text\{\s*([$€£¥₹])\s*\}", r"\1"),
        (r"^(?:\\text\{\s*(?:Rs\.?|INR)\s*\}|Rs\.?|INR)", "₹"),
        (r"^(?:\\text\{\s*(?:USD|US\$)\s*\}|USD|US\$)", "$"),
        (r"\\text\{\s*\(([a-z ]{2,})\)\s*\}$", r"\\text{ \1}"),
        (r"\\(?:euro|texteuro)\b", "€"),
        (r"\\pounds\b", "£"),
        (r"^(?:\\approx|≈)\s*|\.$", ""),
        (r"×", r" \\times "),
        (r"±", r"\\pm "),
        (r"π|(?<![\\a-zA-Z])pi(?![a-zA-Z])", r"\\pi "),
        (r"∞|(?<![\\a-zA-Z])(?:inf|infinity|oo)\b", r"\\infty "),
        (r"∅|\\varnothing|^\\?\{\s*\\?\}$", r"\\emptyset"),
        (r"∪", r"\\cup "),
        (r"(?:√|(?<!\\)sqrt)\s*(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}"),
        (r"(\d) and a half\b", r"\1½"),
        (r"(\d*)½", r"\1\\frac{1}{2}"),
        (r"(\d*)¼", r"\1\\frac{1}{4}"),
        (r"(\d*)¾", r"\1\\frac{3}{4}"),
    ]
]
_RAISED = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_CHOICE = re.compile(r"(?:\\text\{)?\(?([A-E])\)\s*\}?\s*(\S.*)", re.DOTALL)
_GROUPED_DIGITS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3}|(?: \d{3})+(?!/))(?!,?\d)")
_LIST_SEPARATOR = re.compile(r",?\s*\b(?:and|or)\b|[,;]")
_UNION = re.compile(r"\\cup\b|(?<=[)\]])\s*U\s*(?=[(\[])")
_ASSIGNMENT = re.compile(r"^(?:[a-zA-Z]|\\[a-zA-Z]+)(?:_\{?\w+\}?)?\s*(?:=|\\in\b)\s*")
_MOST_ITEMS = 64

Symbolic = Callable[[str, str], bool]


def same_answer(answer: str, reference: str, symbolic: Symbolic) -> bool:
    """`symbolic` decides what the rules cannot. Order and repeats do not matter in a list, a set or a union."""
    answer, reference = normalise(answer), normalise(reference)
    if _bare(answer) == _bare(reference):
        return bool(answer)
    if choice := _CHOICE.fullmatch(answer):  # "(C) 12" is both
        return any(same_answer(part, reference, symbolic) for part in choice.groups())
    return _same_members(_members(answer), _members(reference), symbolic)


def normalise(text: str) -> str:
    text = _RAISED.sub(lambda power: f"^{{{unicodedata.normalize('NFKC', power[0])}}}", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text.strip())
    return text.strip()


def _same_members(given: list[str], wanted: list[str], symbolic: Symbolic) -> bool:
    if not 0 < len(given) <= _MOST_ITEMS:
        return False
    # `x = 1, y = 2` is not `x = 2, y = 1`, but which letter a single unknown has does not matter.
    names = [
        {found[0].replace(" ", "") for item in side if (found := _ASSIGNMENT.match(item))} for side in (given, wanted)
    ]
    if not all(names) or all(len(side) == 1 for side in names):
        equations = [any("=" in _ASSIGNMENT.sub("", item) for item in side) for side in (given, wanted)]
        if not any(equations):
            given, wanted = ([_ASSIGNMENT.sub("", item) for item in side] for side in (given, wanted))
    return all(any(_same(item, other, symbolic) for other in wanted) for item in given) and all(
        any(_same(item, other, symbolic) for item in given) for other in wanted
    )


def _same(answer: str, reference: str, symbolic: Symbolic) -> bool:
    if _bare(answer) == _bare(reference):
        return True
    first, second = read_quantity(answer), read_quantity(reference)
    if first and second:
        return same_quantity(first, second)
    unions = _split(answer, _UNION), _split(reference, _UNION)
    if min(map(len, unions)) > 1:
        return _same_members(*unions, symbolic)
    given, wanted = _tuple_items(answer), _tuple_items(reference)
    if given and wanted:
        same_shape = (answer[0], answer[-1], len(given)) == (reference[0], reference[-1], len(wanted))
        return same_shape and all(_same(*pair, symbolic) for pair in zip(given, wanted, strict=True))
    # Sympy would read a word as a product of letters, equal to its anagrams.
    if any(re.fullmatch(r"[^\W\d_]{3,}[^\d\\+^=]*|\(?[A-Z]\)?", side) for side in (answer, reference)):
        return _bare(answer).strip("()").casefold() == _bare(reference).strip("()").casefold()
    # math-verify drops the words after a number, and these are no unit: "5 or more", "5 apples and 3 pears".
    if (first or second) and re.match(r"[-\d.]+\s*\\text\{", reference if first else answer):
        return False
    return symbolic(answer, reference)


def _members(text: str) -> list[str]:
    if found := re.fullmatch(r"\\?\{(.*?)\\?\}", _ASSIGNMENT.sub("", text), re.DOTALL):
        text = found[1] if _is_balanced(found[1]) else text
    elif not re.search(r"[(\[]", text):
        text = _GROUPED_DIGITS.sub(lambda digits: re.sub("[, ]", "", digits[0]), text)
    members = []
    for item in map(normalise, _split(text, _LIST_SEPARATOR)):
        signs = ("+", "-") if item.count("\\pm") == 1 else ("\\pm",)
        members += [item.replace("\\pm", sign) for sign in signs]
    return members


def _tuple_items(text: str) -> list[str] | None:
    if text[:1] not in ("(", "[") or text[-1:] not in (")", "]") or not _is_balanced(text[1:-1]):
        return None
    items = _split(text[1:-1], re.compile(","))
    return items if len(items) > 1 else None


def _depths(text: str) -> list[int]:
    depths = [0]
    for character in text:
        depths.append(depths[-1] + (character in "([{") - (character in ")]}"))
    return depths


def _is_balanced(text: str) -> bool:
    depths = _depths(text)
    return min(depths) == depths[-1] == 0


def _split(text: str, separator: re.Pattern[str]) -> list[str]:
    """At separators outside all brackets."""
    depths, parts, start = _depths(text), [], 0
    for found in separator.finditer(text):
        if depths[found.start()] == 0:
            parts.append(text[start : found.start()])
            start = found.end()
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]


def _bare(text: str) -> str:
    """Without the spaces that carry no meaning. Those between digits do: 1 1/2 is not 11/2."""
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", text)
