"""Separates an answer's value from its unit, and rewrites notation that math-verify misreads."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

# The typographic minus sign, and full-width characters.
TYPOGRAPHY = {0x2212: "-", **{0xFEE0 + ord(each): each for each in "0123456789.,-+%"}}

_SPACE = r"(?:\s|~|\\[,;:! ])"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^\$(.+)\$$", r"\1"),
        (r"[€£¥₹°]|\\!", ""),
        (r"\\mathrm\{([ei])\}", r"\1"),
        *(("½", r"\\frac{1}{2}"), ("¼", r"\\frac{1}{4}"), ("¾", r"\\frac{3}{4}")),
        (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
        (rf"(?<=\d){_SPACE}(?=\d{{3}}(?![\d/]))", ""),
        (r"^(\d+) +(\d+)$", r"\1, \2"),  # It would add the two numbers.
    )
]
_PERCENT = re.compile(r"(?:\\text\{\s*(?:\\?%|percent)\s*\}|\\?%|percent)(?=\s*(?:[,)\]]|$))")
_POWER = r"(?:\^\{?\d\}?)?"
_MARKED_UNIT = rf"(?:\\(?:text|mbox|mathrm)\{{[^{{}}\d]*\}}{_POWER}{_SPACE}*)+"
_PLAIN_UNIT = rf"[a-zA-Z][a-zA-Z./ ]*{_POWER}"
_WITH_UNIT = re.compile(
    rf"(.*?(?:[\d}})]|\\pi|\\circ))\^?{_SPACE}*({_MARKED_UNIT}|{_PLAIN_UNIT})|(\d+)_\{{?(\d+)\}}?"
)
_NUMBER = re.compile(r"(?:\\?\$)?-?[\d.,:]+")
_NOT_A_UNIT = re.compile(r"\b(?:or|not|alpha|beta|gamma|theta|sqrt|sin|cos|tan|log)\b")
# Two answers differ if both name a unit, and the units are in different entries of this list.
_UNITS = {
    name: names.split()[0]
    for names in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre"),
        *("km kilometer kilometre", "in inch inche", "ft foot feet", "yd yard", "mi mile"),
        *("mg milligram", "g gram", "kg kilogram", "ml milliliter millilitre", "l liter litre"),
        *("s sec second", "min minute", "h hr hour", "day", "week", "month", "year"),
        *("am", "pm", "cent", "dollar", "degree", "rad radian", "th st nd rd"),
    )
    for name in names.split()
}
_SCALES = {"%": r"\frac{1}{100}", "thousand": "10^{3}", "million": "10^{6}", "billion": "10^{9}"}
_EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d{1,3}")


@dataclass(frozen=True)
class Quantity:
    """Holds an answer as a value and a unit, which may also be `%`, `million` or a number base."""

    text: str
    """All of the answer, after the rewrites."""
    value: str
    unit: str = ""

    @classmethod
    def of(cls, answer: str) -> Self:
        """Reads an answer or a reference."""
        text = answer.translate(TYPOGRAPHY).strip()
        for pattern, replacement in _REWRITES:
            text = pattern.sub(replacement, text).strip()
        value, percent_signs = _PERCENT.subn("", text)
        if percent_signs:
            return cls(text, value.strip().removesuffix(r"\,"), "%")
        if not (found := _WITH_UNIT.fullmatch(text)):
            return cls(text, text)
        value, written = filter(None, found.groups())
        words = re.sub(r"\\[a-z]+|\^\{?\d|[.~{}]", "", written).lower().strip()
        name = words if words in _UNITS else words.removesuffix("s")
        is_apart = text.startswith(f"{value} ") and _NUMBER.fullmatch(value)
        # Without markup, letters may be variables, as in 2m or 3 xy.
        is_unit = (
            written.startswith("\\")
            or name.isdigit()
            or (name in _UNITS and (len(name) > 1 or is_apart))
            or (is_apart and len(words) > 2)
        )
        if not is_unit or _NOT_A_UNIT.search(words):
            return cls(text, text)
        return cls(text, value, _UNITS.get(name, name))

    def conflicts_with(self, other: Self) -> bool:
        """Says whether the two have different units, as 5 m and 5 cm do."""
        units = {self.unit, other.unit}
        is_known = (unit in _UNITS or unit.isdigit() or unit in _SCALES for unit in units)
        is_scaled = bool(units & _SCALES.keys()) and not units <= _SCALES.keys()
        return len(units) > 1 and all(is_known) and not is_scaled

    def readings(self, other: Self) -> list[str]:
        """Returns the LaTeX that this may mean when it is compared with `other`.

        A question may ask for a percentage or for millions, so 35% may mean 35 as well as 0.35.
        """
        # What looks like a unit may be a factor, as in 2 m against 2m.
        found = [self.value] if other.unit or self.unit == "%" else [self.value, self.text]
        if _EXPONENT.fullmatch(self.value):  # 2e-1 may also mean twice Euler's number, less one.
            found.append(f"{Decimal(self.value):f}")
        if self.unit in _SCALES and other.unit != self.unit:
            found.append(rf"({self.value}) \cdot {_SCALES[self.unit]}")
        return list(dict.fromkeys(found))
