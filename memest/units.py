"""Sizes and shares, read as people type them and printed in binary units."""

from __future__ import annotations

import math
import re
from numbers import Real

from memest.errors import OptionError
from memest.notes import Label, Note, Text

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
LARGEST = 2**63 - 1  # ONNX and CUDA count in 64 bits

# Cards are sold in binary gigabytes: a "24 GB" card holds 24 GiB. So G, GB and GiB are one unit here.
_SCALES = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
UNIT = r"(?:([kmgt])i?)?(?:b|bytes?)?"
_SIZE = re.compile(rf"([-+]?[\d.][\d.,_]*(?:e[-+]?\d+)?)\s*({UNIT})", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def parse_size(given: object, option: Label) -> int:
    """A number of bytes, from a number or from text such as `6GiB`, `6 GB`, `6g`, `6144MiB` or `0`."""
    size = _size_of_text(given, option) if isinstance(given, str) else to_number(given)
    if size is None or not 0 <= size <= LARGEST:
        raise bad_value(option, f"{quote(given)} is not a size. Write it as 6GiB, 512MiB or 0.")
    return int(size)


def _size_of_text(text: str, option: Label) -> float | None:
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    digits, unit, prefix = match.groups("")
    scale = _SCALES[prefix.lower()]
    if _THOUSANDS.fullmatch(digits):
        if scale >= GIB and "." not in digits:
            raise bad_value(
                option,
                f"the comma in {quote(text)} can be read two ways. "
                f"Write {digits.replace(',', '.')}{unit} or {digits.replace(',', '')}{unit}.",
            )
        digits = digits.replace(",", "")
    if (number := to_number(digits.replace(",", "."))) is None:
        return None
    if not unit and 0 < number < MIB:
        raise bad_value(option, f"{quote(text)} has no unit. Write {digits}GiB, {digits}MiB or {digits}B.")
    return number * scale


def parse_share(given: object, option: Label, *, whole: bool = False) -> float:
    """A share from 0 to below 1, from `5%` or `0.05`. With `whole`, it lies above 0 and may be 1."""
    text = given.strip().replace(",", ".") if isinstance(given, str) else given
    percent = isinstance(text, str) and text.endswith("%")
    number = to_number(str(text)[:-1] if percent else text)
    if number is None or number < 0:
        raise bad_value(option, f"{quote(given)} is not a share. Write it as 5% or 0.05.")
    share = number / 100 if percent else float(number)
    if (0 < share <= 1) if whole else share < 1:
        return share
    if not percent and 1 <= number < 100:
        raise bad_value(option, f"is {number:g} a percentage or a share? Write {number:g}% or {number / 100:g}.")
    bounds = "above 0 and at most 100%" if whole else "below 100%"
    raise OptionError(Note("{} must be {}, and {} is not.", option, bounds, quote(given)))


def to_number(given: object) -> float | None:
    """A finite number, which stays an exact int where it is written as one; None for anything else."""
    if isinstance(given, bool) or not isinstance(given, str | Real):
        return None
    try:
        number = float(given)
    except (ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    return int(str(given)) if re.fullmatch(r"\s*[-+]?\d{1,30}\s*", str(given)) else number


def bad_value(option: Label, why: Text) -> OptionError:
    return OptionError(Note("{}: {}", option, why))


def quote(given: object) -> str:
    text = repr(given)
    return text if len(text) <= 80 else f"{text[:77]}..."


def format_size(size: int) -> str:
    """`573.5 MiB` or `2.15 GiB`; what would round to nothing in MiB is given in KiB or bytes."""
    if abs(size) >= GIB:
        return f"{size / GIB:,.2f} GiB"
    if abs(size) >= MIB or not size:
        return f"{size / MIB:,.1f} MiB"
    return f"{size / KIB:,.1f} KiB" if abs(size) >= KIB else f"{size} B"
