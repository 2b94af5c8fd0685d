"""The frame of an SVG plot whose height is memory."""

from __future__ import annotations

from collections.abc import Iterable
from math import ceil, floor, log10

from memest.report.markup import escape
from memest.units import GIB, MIB, format_size

_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 14, 30, 34
_FAR = 2.5  # a limit this many times above the data would flatten it, and is only named


def round_step(span: float, count: int) -> float:
    """The least of 1, 2 and 5 times a power of ten that crosses the span in `count` steps."""
    power = 10.0 ** floor(log10(span / count))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * count >= span)


class Axes:
    def __init__(self, width: int, height: int, span: float, highest: int, limit: int | None) -> None:
        self.width, self.height, self.span, self.limit = width, height, span, limit
        self.left, self.right, self.top, self.bottom = _LEFT, width - _RIGHT, _TOP, height - _BOTTOM
        reach = max(highest, limit if limit and limit < _FAR * highest else 0, 1)
        self.unit, self.unit_name = (GIB, "GiB") if reach >= GIB else (MIB, "MiB")
        self.step = round_step(reach / self.unit, 7)
        self.steps = ceil(reach / self.unit / self.step)
        self.ceiling = self.steps * self.step * self.unit

    def x(self, place: float) -> float:
        return round(self.left + (self.right - self.left) * place / self.span, 1)

    def y(self, size: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * size / self.ceiling, 1)

    def level(self, size: float, kind: str) -> str:
        return f'<line class="{kind}" x1="{self.left}" x2="{self.right}" y1="{self.y(size)}" y2="{self.y(size)}"/>'

    def grid(self) -> str:
        marks = [step * self.step for step in range(self.steps + 1)]
        return "".join(
            self.level(mark * self.unit, "grid")
            + label(self.left - 8, self.y(mark * self.unit) + 4, f"{mark:g} {self.unit_name}" if mark else "0", "end")
            for mark in marks
        )

    def limit_line(self, name: str) -> str:
        if self.limit is None or self.limit <= 0:
            return ""
        text = f"{name}: {format_size(self.limit)}"
        if self.limit > self.ceiling:
            return label(self.left, 11, f"↑ {text}", "start", "limit")
        return self.level(self.limit, "limit") + label(self.left + 6, self.y(self.limit) - 6, text, "start", "limit")

    def hover(self, start: float, end: float, lines: Iterable[str]) -> str:
        """A strip that tells `lines` to the pointer. The script turns the title into a faster tip."""
        box = f'x="{self.x(start)}" width="{self.x(end) - self.x(start):.1f}" y="{self.top}"'
        title = "\n".join(map(escape, lines))
        return f'<rect class="hover" {box} height="{self.bottom - self.top}"><title>{title}</title></rect>'

    def svg(self, name: str, parts: Iterable[str]) -> str:
        box = f"0 0 {self.width} {self.height}"
        return f'<svg viewBox="{box}" role="img" aria-label="{name}">{self.grid()}{"".join(parts)}</svg>'


def label(x: float, y: float, text: str, anchor: str = "middle", kind: str = "tick") -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
