"""The limit of `memest diff`, which is a share or a size."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from memest.notes import Label
from memest.units import MIB, bad_value, format_size, parse_size, quote, to_number


class Growth(NamedTuple):
    percent: Fraction = Fraction(0)  # exact, so that growth of just the limit passes
    size: int = 0

    def allows(self, before: int, after: int) -> bool:
        return after - before <= self.size + before * self.percent / 100

    def __str__(self) -> str:
        return format_size(self.size) if self.size else f"{float(self.percent):g}%"


def parse_growth(given: object, option: Label) -> Growth:
    """Reads `5%`, `150%`, `0.05`, `200MiB`, or a number of bytes from 1 MiB on."""
    text = given.strip().replace(",", ".") if isinstance(given, str) else given
    is_percent = isinstance(text, str) and text.endswith("%")
    number = to_number(str(text)[:-1] if is_percent else text)
    if number is not None and number >= 0 and (is_percent or number < 1):
        return Growth(Fraction(str(number)) * (1 if is_percent else 100))
    if number is not None and 1 <= number < MIB:
        raise bad_value(option, f"{quote(given)} has no unit. Write {number:g}% or {number:g}MiB.")
    if is_percent or (number or 0) < 0 or not str(text)[:1].replace(".", "0").isdigit():
        raise bad_value(option, f"{quote(given)} is neither a percentage nor a size. Write it as 5% or 200MiB.")
    return Growth(size=parse_size(given, option))
