"""The frame of an SVG chart whose height is memory.

Heights are in pixels and horizontal places in percent, so that a chart fills any width and its text keeps its size.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import ceil, floor, log10
from typing import NamedTuple

from memest.report.markup import escape
from memest.units import GIB, MIB, format_size

_TOP, _BOTTOM = 26, 28
_FAR = 2.5  # a limit this many times above the data would flatten it, so only the legend names it


class Strip(NamedTuple):
    """A part of the chart's width that a pointer, a finger or an arrow key can choose, and what it then says."""

    start: float
    end: float
    lines: Sequence[str]


class Limit(NamedTuple):
    """The memory that a chart is measured against, and how much of it the job needs. Either may be unknown."""

    free: int | None
    needed: int | None = None


def round_step(span: float, count: int) -> float:
    """The least of 1, 2 and 5 times a power of ten that crosses the span in `count` steps."""
    power = 10.0 ** floor(log10(span / count))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * count >= span)


class Axes:
    def __init__(self, height: int, span: float, highest: int, limit: Limit) -> None:
        self.height, self.span, self.need = height, span, limit.needed or 0
        self.limit = max(limit.free or 0, 0)
        self.short = max(self.need - (limit.free or 0), 0)
        self.top, self.bottom = _TOP, height - _BOTTOM
        highest = max(highest, self.need)
        reach = max(highest, self.limit if self.limit < _FAR * highest else 0, 1)
        self.unit, self.unit_name = (GIB, "GiB") if reach >= GIB else (MIB, "MiB")
        self.step = round_step(reach / self.unit, 6)
        self.steps = ceil(reach / self.unit / self.step)
        self.ceiling = self.steps * self.step * self.unit

    def x(self, place: float) -> float:
        return round(100 * place / self.span, 2)

    def y(self, size: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * size / self.ceiling, 1)

    def shapes(self, paths: Iterable[str]) -> str:
        """Paths can't be written in percent, so they go in a drawing that is 100 wide and stretched."""
        box = f'viewBox="0 0 100 {self.height}" preserveAspectRatio="none" width="100%" height="{self.height}"'
        return f"<svg {box}>{''.join(paths)}</svg>"

    def dot(self, place: float, size: int, kind: str) -> str:
        return f'<circle class="{kind}" cx="{self.x(place)}%" cy="{self.y(size)}" r="5"/>'

    def label(self, place: float, y: float, text: str, kind: str = "mark") -> str:
        """Near an edge, the text runs inward so that it stays on the page."""
        anchor = "start" if self.x(place) < 15 else "end" if self.x(place) > 85 else "middle"
        return self.text(self.x(place), y, text, kind, anchor)

    def text(self, x: float, y: float, text: str, kind: str, anchor: str = "middle") -> str:
        return f'<text class="{kind}" x="{x:.2f}%" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'

    def ticks(self, shift: float = 0) -> Iterator[str]:
        """Round whole numbers along the bottom."""
        for number in range(0, floor(self.span - shift) + 1, max(1, round(round_step(self.span, 5)))):
            yield self.text(self.x(number + shift), self.bottom + 18, f"{number:,}", "tick")

    def legend(self, series: Iterable[tuple[str, str]], limit_name: str) -> str:
        """`series` has the CSS class and the name of each."""
        keys = [f'<span class="{kind}">{escape(name)}</span>' for kind, name in series]
        if self.limit:
            above = " (above the chart)" if self.limit > self.ceiling else ""
            keys.append(f'<span class="limit">{limit_name}: {format_size(self.limit)}{above}</span>')
        if self.need:
            name = "needed after it, with the allocator's gaps and the margin"
            keys.append(f'<span class="need">{name}: {format_size(self.need)}</span>')
        if self.short:
            keys.append(f'<span class="short">short: {format_size(self.short)}</span>')
        return f'<div class="legend">{"".join(keys)}</div>'

    def chart(self, name: str, shapes: str, marks: Iterable[str], strips: Sequence[Strip], chosen: int) -> str:
        """The drawing, and below it the readout, which starts with the `chosen` strip."""
        levels = {"need": self.need, "limit": self.limit if self.limit <= self.ceiling else 0}
        lines = "".join(self._level(size, "halo") + self._level(size, kind) for kind, size in levels.items() if size)
        behind = self._grid() + self._shortfall()
        drawing = f"{behind}{shapes}{''.join(map(self._strip, strips))}{lines}{''.join(marks)}"
        readout = "".join(f"<span>{escape(line)}</span>" for line in strips[chosen].lines)
        return (
            f'<div class="chart" role="img" aria-label="{name}" data-chosen="{chosen}">'
            f'<svg width="100%" height="{self.height}">{drawing}</svg></div><p class="readout">{readout}</p>'
        )

    def _level(self, size: float, kind: str) -> str:
        return f'<line class="{kind}" x1="0" x2="100%" y1="{self.y(size)}" y2="{self.y(size)}"/>'

    def _shortfall(self) -> str:
        top, bottom = self.y(self.need), self.y(self.limit)
        return f'<rect class="band short" width="100%" y="{top}" height="{bottom - top:.1f}"/>' if self.short else ""

    def _grid(self) -> str:
        marks = [step * self.step for step in range(self.steps + 1)]
        texts = [f"{mark:g} {self.unit_name}" if mark else "0" for mark in marks]
        return "".join(
            self._level(mark * self.unit, "grid")
            + f'<text class="tick" x="-8" y="{self.y(mark * self.unit) + 4:.1f}" text-anchor="end">{text}</text>'
            for mark, text in zip(marks, texts)
        )

    def _strip(self, strip: Strip) -> str:
        """Without the page's script, the browser shows the title as a tooltip."""
        start, end = self.x(strip.start), self.x(strip.end)
        box = f'x="{start}%" width="{end - start:.2f}%" y="{self.top}" height="{self.bottom - self.top}"'
        title = "\n".join(map(escape, strip.lines))
        return f'<rect class="strip" {box}><title>{title}</title></rect>'
