"""Reads a number or a formula out of prose.

Where a text offers several, all are returned, joined by commas, so that hedging cannot match one of them.
"""

import re

_DIGITS = (
    r"(?:\d{1,3}(?:(?:[,_' \u00a0\u2009\u202f]|\{,\}|,\\!|\\,)\d{3}(?!/))+(?!\d)"
    r"|\d{1,2}(?:,\d\d)+,\d{3}(?!\d)|\d+)"  # the second is the Indian grouping
)
NUMBER = (
    rf"(?:(?<![\w)}}%])[-−–](?:\\?[$€£¥])?|±\s?)?(?:{_DIGITS}(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+−]?\d+| ?[×x*] ?10(?:\^\(?[-−]?\d+\)?(?!\.\d)|\^\{[-−]?\d+\}|⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+)|(?: \d+)?/\d+|:\d\d\b)?"
    r"(?: ?\\?%| (?:thousand|lakh|million|crore|billion|trillion|and a half)\b)?"
)
_CURRENCY = r"(?:\\?[$€£¥₹])?"
_VALUE = rf"(?:{NUMBER}|\\[dt]?frac(?:\d\d|\{{[^{{}}]*\}}\{{[^{{}}]*\}})|\d*\\sqrt\{{[^{{}}]*\}})"
_DOUBT = r"(?:maybe|perhaps|possibly|(?:it|that|the answer) (?:could|might|may) (?:also |equally |instead )?be)"
_ALTERNATIVE = rf"(?:(?:and/)?or\b(?:[\s,]+(?:{_DOUBT}|else|even|it is|is it))?|(?:(?:but|though|although) )?{_DOUBT})"
_OR = rf"(?:\\\))?(?: [a-z]+)??[\s$*,.;?(]*\b{_ALTERNATIVE}[\s$€£¥*,]*(?:\\\( ?)?(?:[a-z] ?= ?)?"
_OR_VALUE_AFTER = re.compile(rf"(?:{_OR}| to \$?(?={NUMBER}\W*$))({_VALUE})", re.IGNORECASE)
_VALUE_OR_BEFORE = re.compile(
    rf"(?<![\w^{{}}/\\])({_VALUE}){_OR}$|(?:^|\b(?:is|be|somewhere) )between \$?({NUMBER}) and \$?$"
    rf"|(?:^|\b(?:is|are|be|about|around) )\$?({NUMBER}) to \$?$",
    re.IGNORECASE,
)
_NUMBERS = re.compile(NUMBER)
_DENIAL_BEFORE = re.compile(r"\b(?:is not|isn't|cannot be|can't be)[\s$*]*$", re.IGNORECASE)
_CONTRAST = re.compile(rf"(?:(?:[,(;]|\band) ?not|\brather than|\binstead of) {_CURRENCY}{NUMBER}(?![^.,\n]*=)")
_UNFINISHED = re.compile(r"(?:[\d)] ?[=+×÷/^]|[\d)] [-*x]) *(?:\$|\\[(\[])? *$")
_LABEL = re.compile(
    r"\b(?:step|case|part) \d+(?=\**[:.)])|^[ \t#*]*\d+[.)](?=[ \t]+\**[A-Za-z])", re.IGNORECASE | re.MULTILINE
)
_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$(?!\s)([^$\n]+)(?<![\s\\])\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]", re.DOTALL
)
_PROSE = re.compile(
    r"(?<![\\A-Za-z{])(?!sqrt|(?:pi|sin|cos|tan|log|ln|inf|infinity)\b)[A-Za-z]{2,}(?![A-Za-z]*\})"
    r"|[^\W\d_a-zA-Zπ⁰¹²³⁴⁵⁶⁷⁸⁹½¼¾]"
)
_NOTATION = re.compile(r"\\[a-zA-Z{]|[\^√π²³½¼¾]|sqrt|\d!\S|[(\[{][^()]*,[^()]*[)\]}]")
_ALGEBRA = re.compile(r"(?<![\w</])[a-z] ?(?:[<>]=?|[≤≥]) ?-?\d|\d[a-z] ?[-+] ?\d|\b[b-z] [-+] \d")
_BARE_VALUES = re.compile(r"-?\d+(?:\.\d+)?(?:(?:[,;] |:)-?\d+(?:\.\d+)?)+")
SENTENCE_END = re.compile(rf"[.?](?:\s|$)(?!\s*{_ALTERNATIVE})|\n|</answer>", re.IGNORECASE)


def tidy(text: str) -> str:
    """With the spellings that would be misread put plainly."""
    text = re.sub(r"(?:\b[Nn]egative|(?:^|(?<=is )|(?<=: ))[Mm]inus) (?=\d)", "-", text)
    text = re.sub(r"(?<=[a-z]{2})\^\{?([23])\}?(?!\d)", lambda power: "²³"[int(power[1]) - 2], text)  # cm^2
    return _MATH_SPAN.sub(lambda span: " ".join(span[0].split()), text)


def offered(text: str, start: int, end: int, answer: str) -> list[str]:
    """The answer at this place with any that an "or" beside it adds, or none where the text denies it."""
    before = text[max(0, start - 80) : start].removesuffix("\\(")
    if _DENIAL_BEFORE.search(before):
        return []
    earlier, later = _VALUE_OR_BEFORE.search(before), _OR_VALUE_AFTER.match(text, end)
    return [*([earlier[earlier.lastindex or 0]] if earlier else []), answer, *([later[1]] if later else [])]


def stated_value(clause: str) -> str | None:
    """Of a clause that follows "the answer is": the value that it opens with, else its last."""
    if _UNFINISHED.search(clause):
        return None
    clause = re.sub(r"^(?:about|approximately|roughly|exactly) |(?<=\d)!+$", "", clause.strip(" \t*"))
    if _is_formula(clause):
        return _result_of(clause)
    if (span := _MATH_SPAN.match(clause)) and re.match(r"[,;]? (?:as|because|since|which)\b", clause[span.end() :]):
        return _result_of(span[0])
    if re.match(r"\(?[A-E]\) ", clause):
        return clause
    opening = re.match(rf"{_CURRENCY}({NUMBER})(?=[\s*,;]|\.\s|$)", clause)
    has_reason = opening and re.match(r"[^\d=]*(?:\bbecause|\bsince|, as)\b", clause[opening.end() :])
    if opening and (has_reason or ("=" not in clause and not _NOTATION.search(clause))):
        if listed := re.match(rf"{NUMBER}(?:(?:,| and|, and) {NUMBER})+(?!\d| [a-z])", clause):
            return listed[0]
        return join(offered(clause, *opening.span(1), opening[1]))
    return last_value(clause)


def last_value(text: str) -> str | None:
    text = _CONTRAST.sub("", _LABEL.sub("", text))
    if _UNFINISHED.search(text):
        return None
    whole = text.strip(" \t\n*").removesuffix(".")
    if _is_formula(whole) and "\n" not in whole and (_NOTATION.search(whole) or _BARE_VALUES.fullmatch(whole)):
        return _result_of(whole)
    numbers = list(_NUMBERS.finditer(text))
    spans = [span for span in _MATH_SPAN.finditer(text) if _is_formula(span[span.lastindex or 0])]
    if spans and (not numbers or spans[-1].end() >= numbers[-1].end()):
        span = spans[-1]
        content = span[span.lastindex or 0]
        if not numbers or span.start() < numbers[-1].end() or _NOTATION.search(content):
            return join(offered(text, *span.span(), _result_of(content)))
    if not numbers:
        return None
    last = numbers[-1]
    formula = _PROSE.split(text[: last.start()].rpartition("\n")[2])[-1]
    formula = (formula + _PROSE.split(SENTENCE_END.split(text[last.start() :])[0])[0]).strip(" \t*:,")
    if _NOTATION.search(formula) or (_ALGEBRA.search(formula) and not re.search(r"(?<![<>])=", formula)):
        return _result_of(formula) if formula.count("{") == formula.count("}") else None
    return join(offered(text, *last.span(), last[0]))


def join(answers: list[str]) -> str | None:
    return ", ".join(dict.fromkeys(answers)) or None


def _is_formula(text: str) -> bool:
    return bool(re.search(r"[\w\\]", text)) and not _PROSE.search(text)


def _result_of(formula: str) -> str:
    """`3 + 4 = 7` gives 7. An equation in unknowns is kept whole."""
    if span := _MATH_SPAN.fullmatch(formula):
        formula = span[span.lastindex or 0]
    left, _, right = formula.rpartition("=")
    has_unknown = re.search("[a-zA-Z]", re.sub(r"\\text\{[^}]*\}|\\[a-zA-Z]+| x ", "", left))
    return (formula if has_unknown and formula.count("=") == 1 else right).strip()
