"""Names, shapes and numbers as text that is safe and short enough to print."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from memest.result import TensorInfo
from memest.units import MIB

WARNING_PREFIX = "memest: warning: "

_NUMBER = re.compile(r"\{[^{}]*\}|\d+")  # of a block, or of several that are folded, as in {0-31}


def printable(text: str) -> str:
    """Spells out control, bidirectional and other invisible characters as escapes, so that none takes effect."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def elide(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def elide_path(path: str, width: int) -> str:
    """Keeps the end, and the numbers before it, which tell one block from the next: 11…attention.query."""
    if len(path) <= width:
        return path
    found = list(_NUMBER.finditer(path))
    for start in range(len(path) - width + 1, len(path) - width // 2):
        numbers = ".".join(number[0] for number in found if number.start() < start)
        is_in_a_number = any(number.start() <= start < number.end() for number in found)
        if not is_in_a_number and len(short := f"{numbers}…{path[start:]}") <= width:
            return short
    return "…" + path[1 - width :]


def share_text(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if part * 200 > whole else "<1%"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def output_text(outputs: Sequence[TensorInfo]) -> str:
    """The first output's shape, and how many more there are."""
    if not outputs:
        return ""
    return shape_text(outputs[0].shape) + (f" +{len(outputs) - 1}" if len(outputs) > 1 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def mib_writer(largest: int) -> Callable[[int], str]:
    """Writes the cells of a table in MiB, with more decimals for a small model."""
    decimals = 1 if largest >= 20 * MIB else 2 if largest >= MIB else 3
    least = 10**-decimals

    def write(size: int) -> str:
        if not size:
            return "-"
        return f"{size / MIB:.{decimals}f}" if abs(size) >= MIB * least / 2 else f"<{least}"

    return write
