"""Reads a written number exactly, with its unit, and compares two."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

_DECIMAL = r"(?:\d{1,2000}\.?\d{0,2000}|\.\d{1,2000})"
_QUANTITY = re.compile(
    rf"""(?P<sign>[-+]?)\s*(?P<currency>[$€£¥₹]?)\s*(?P<inner_sign>-?)
    (?:(?:(?P<whole>\d{{1,50}})(?:\s+|(?=\\frac)))?
        (?:\\frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>-?{_DECIMAL})\}}|(?P<over>{_DECIMAL})\s*/\s*(?P<under>-?{_DECIMAL}))
      |(?P<decimal>{_DECIMAL})
        (?:[eE](?P<e>[-+]?\d{{1,4}})|\s*(?:\\times|\\cdot|[x*])\s*10\^[{{(]?(?P<power>[-+]?\d{{1,4}})[}})]?)?)
    (?P<rest>.*)""",
    re.VERBOSE | re.DOTALL,
)
_SCALES = {"hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7, "billion": 10**9}
_SCALES["trillion"] = 10**12
_UNIT_SPELLINGS = {
    "%": "percent pct",
    "$": "dollar usd",
    "€": "euro eur",
    "£": "gbp",
    "¥": "yen",
    "₹": "rupee",
    "cent": "",
    "°": "degree deg",
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inche",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram kilo",
    "lb": "pound",
    "oz": "ounce",
    "l": "liter litre",
    "ml": "milliliter millilitre",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "day": "",
    "week": "",
    "month": "",
    "year": "",
    "/": "per",
    "mi/h": "mph",
    "km/h": "kph",
    "c": "celsius",
    "f": "fahrenheit",
    "^2": "squared",
    "^3": "cubed",
}
_UNITS = {spelling: unit for unit, spellings in _UNIT_SPELLINGS.items() for spelling in (unit, *spellings.split())}
_NO_UNIT_ALONE = {"in", "per", "/", "^2", "^3", "squared", "cubed"}
_UNIT_NAME = rf"(?:{'|'.join(map(re.escape, sorted(_UNITS.keys() - _NO_UNIT_ALONE, key=len, reverse=True)))})s?"
_UNIT = rf"(?:square |cubic )?{_UNIT_NAME}(?:\^\{{?[23]\}}?|[²³]| squared| cubed)?(?!\w)"
_UNIT_AFTER = re.compile(rf"(?:[}}$*]|\\\))* ?({_UNIT}(?:(?:/| per | an? ){_UNIT})?)", re.IGNORECASE)
# After a number these change its meaning, so they are never taken for a unit.
_NOT_UNITS = re.compile(
    r"\b(?:pi|sqrt|sin|cos|tan|log|ln|i|not|no|maybe|plus|minus|less|more|factorial|wrong|incorrect"
    r"|half|halves|thirds|fourths|fifths|tenths)\b"
)
_DIGITS_FOR_ROUNDING = 6


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    unit: str = ""
    written: Decimal | None = None  # where it was a decimal, which may have been rounded


def read_quantity(text: str) -> Quantity | None:
    found = _QUANTITY.fullmatch(text.strip())
    if not found or (unit := _read_unit(found["rest"])) is None:
        return None
    written = None
    if found["decimal"]:
        written = Decimal(f"{found['decimal']}e{found['e'] or found['power'] or 0}")
        value = Fraction(written)
    elif bottom := Fraction(Decimal(found["bottom"] or found["under"])):
        value = int(found["whole"] or 0) + Fraction(Decimal(found["top"] or found["over"])) / bottom
    else:
        return None
    sign = -1 if (found["sign"] + found["inner_sign"]).count("-") == 1 else 1
    return Quantity(sign * value * unit[0], found["currency"] or unit[1], written)


def with_its_unit(answer: str, text: str) -> str:
    """A bare number, with the currency or the known unit that stands beside its last mention in the text."""
    start = max((found.start() for found in re.finditer(rf"(?<![\d.]){re.escape(answer)}(?!\.?\d)", text)), default=-1)
    if start < 0 or not (quantity := read_quantity(answer)) or quantity.unit:
        return answer
    before, after = text[:start], text[start + len(answer) :][:100]
    if unit := _UNIT_AFTER.match(after):
        return f"{answer} {re.sub(r' an? ', '/', unit[1])}"
    is_money = before.endswith(tuple("€£¥₹")) or (before.endswith("$") and "$" not in after)
    return before[-1] + answer if is_money else answer


def same_quantity(first: Quantity, second: Quantity) -> bool:
    """A unit on one side only is ignored, as is the rest of km/h or °C, and a percentage also equals its fraction."""
    units = (re.split("/|(?<=°)", side.unit) for side in (first, second))
    if any(
        ours and theirs and ours != theirs and {ours, theirs} != {"£", "lb"}
        for ours, theirs in zip(*units, strict=False)
    ):
        return False
    if _same_number(first, second):
        return True
    percent, other = (first, second) if first.unit == "%" else (second, first)
    return percent.unit == "%" and not other.unit and _same_number(percent, Quantity(other.value * 100))


def _same_number(first: Quantity, second: Quantity) -> bool:
    rounded, exact = (first, second) if first.written is not None else (second, first)
    if rounded.written is not None and exact.written is None:
        _, digits, exponent = rounded.written.as_tuple()
        if len(digits) >= _DIGITS_FOR_ROUNDING and int(exponent) < 0:
            return 2 * abs(rounded.value - exact.value) <= Fraction(10) ** int(exponent)
    return first.value == second.value


def _read_unit(rest: str) -> tuple[int, str] | None:
    """The scale and the unit that the text after a number names, or None where it is something else."""
    is_worded = "\\text{" in rest
    plain = unicodedata.normalize(
        "NFKC", re.sub(r"\\text\{([^{}]*)\}", r" \1 ", rest).replace("²", "^2").replace("³", "^3")
    )
    plain = re.sub(r"\s*\^\{?([23])\}?", r"^\1", plain).lower().strip(" .")
    if not re.fullmatch(r"(?:[^\W\d_]|[\s%°$€£¥/.'-]|\^[23])*", plain) or _NOT_UNITS.search(plain):
        return None
    scale, parts = 1, []
    for word in re.findall(r"[^\W\d_]+|\^\d|[%°$€£¥/]", plain):
        singular = word.removesuffix("s") if len(word) > 2 else word
        if singular in _SCALES:
            scale *= _SCALES[singular]
        else:
            parts.append(_UNITS.get(singular, singular))
    if parts and parts[0] in ("square", "sq", "cubic"):
        parts = [*parts[1:], "^3" if parts[0] == "cubic" else "^2"]
    # `2x`, `3 n`, `2ab` and `2^3` are algebra.
    letters = re.match(r"(\s*)([a-zA-Z]+)", rest)
    is_algebra = letters and not is_worded and len(letters[2]) <= 2
    if is_algebra and letters and (letters[2].lower() not in _UNITS or (len(letters[2]) == 1 and not letters[1])):
        return None
    return None if plain.startswith(("^", "/", "-", "squared", "cubed")) else (scale, "".join(parts))
