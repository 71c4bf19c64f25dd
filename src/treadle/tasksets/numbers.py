"""Numbers in text."""

import re
from fractions import Fraction

_GROUPED = r"\d{1,3}(?:,\d{3})+(?!\d)"
_NUMBER = re.compile(
    rf"(?:(?<![\w)])-\$?)?(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|(?<!\.)\.\d+)(?:[eE][-+]?\d{{1,3}})?(?:/\d+)?"
)


def last_number(text: str) -> Fraction | None:
    """The last number of a reply written in English: `-3`, `1,250.5`, `2e3` or `3/4`."""
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    try:
        return _value(found[-1]) if found else None
    except (ValueError, ZeroDivisionError):
        return None


def parse_number(cell: str) -> Fraction:
    """A cell that holds one number. Raises ValueError, also where its meaning depends on who saved it."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"-?\d+,\d+", text):
        raise ValueError(f"the comma in {cell!r} could mark decimals or thousands; write a decimal point, or no comma")
    if not _NUMBER.fullmatch(text.removeprefix("+")) or re.search(r"/0+$", text):
        raise ValueError(f"{cell!r} is not a number")
    return _value(text)


def _value(text: str) -> Fraction:
    numerator, _, denominator = text.replace(",", "").replace("$", "").partition("/")
    return Fraction(numerator) / int(denominator or 1)
