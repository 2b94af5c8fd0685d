"""Memory over one step, by what it holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import ceil

from memest.report.markup import panel
from memest.report.page.axes import Axes, Limit, Strip
from memest.report.sections.memory import phase_text
from memest.report.view import View
from memest.result import KINDS, Moment
from memest.units import format_size

_MOST_COLUMNS = 900  # about one for each pixel
_CHARACTER = 7  # pixels
_WIDTHS = {"phone": 270, "wide": 600}  # the least width of the chart in each of the page's two layouts


def step_chart(view: View, limit: Limit) -> str:
    result = view.result
    if not result.moments:
        return ""
    moments = _columns(result.moments)
    axes = Axes(320, len(moments), max(moment.allocated for moment in moments), limit)
    runs = list(_runs(moments))
    strips = [Strip(start, end, _describe(view, moments[start])) for start, end in runs]

    def rank(index: int) -> tuple[int, bool]:
        moment = moments[runs[index][0]]
        return moment.allocated, (moment.layer, moment.phase) == (result.peak.layer_index, result.peak.phase)

    peak = max(range(len(runs)), key=rank)
    middle, size = sum(runs[peak]) / 2, rank(peak)[0]
    text = axes.label(middle, axes.y(size) - 11, f"peak {format_size(result.peak.allocated)}")
    bands = axes.shapes(_band(axes, moments, level) for level in reversed(range(len(KINDS))))
    kinds = [(kind, kind) for index, kind in enumerate(KINDS) if any(moment.by_kind[index] for moment in moments)]
    title = "Memory over the step that holds the peak" if result.runs_own_loop else "Memory over the step"
    chart = axes.chart(title, bands, [*_phases(axes, moments), axes.dot(middle, size, "peak"), text], strips, peak)
    return panel("step", title, axes.legend(kinds, "free after the CUDA context") + chart)


def _columns(moments: Sequence[Moment]) -> list[Moment]:
    """The fullest of each run of layers, so that no spike is lost.

    The loss and the optimizer are one moment each, and often the peak. They are drawn wide enough to see.
    """
    run = ceil(len(moments) / _MOST_COLUMNS)
    columns: list[Moment] = []
    for (phase, outside), group in groupby(moments, key=lambda moment: (moment.phase, moment.layer < 0)):
        alike, widened = list(group), outside and phase in ("loss", "optimizer")
        for start in range(0, len(alike), run):
            fullest = max(alike[start : start + run], key=lambda moment: moment.allocated)
            columns += [fullest] * (ceil(len(moments) / run / 70) if widened else 1)
    return columns


def _runs(values: Sequence[object]) -> Iterator[tuple[int, int]]:
    """Where each run of equal values starts and ends."""
    end = 0
    for _, run in groupby(values):
        start, end = end, end + len(list(run))
        yield start, end


def _band(axes: Axes, moments: Sequence[Moment], level: int) -> str:
    """Everything up to one kind. Lower bands are painted over it, which leaves no seams."""
    heights = [axes.y(sum(moment.by_kind[: level + 1])) for moment in moments]
    outline = "".join(f"V{heights[start]}H{axes.x(end)}" for start, end in _runs(heights))
    return f'<path class="band {KINDS[level]}" d="M0 {axes.bottom}{outline}V{axes.bottom}Z"/>'


def _phases(axes: Axes, moments: Sequence[Moment]) -> Iterator[str]:
    """A line under each phase, and its name where there is room. The longest phases are named first."""
    taken: dict[str, list[tuple[float, float]]] = {layout: [] for layout in _WIDTHS}
    for start, end in sorted(_runs([moment.phase for moment in moments]), key=lambda run: run[0] - run[1]):
        phase, y = moments[start].phase, axes.bottom + 6
        yield f'<line class="phase" x1="{axes.x(start) + 0.1:.2f}%" x2="{axes.x(end) - 0.1:.2f}%" y1="{y}" y2="{y}"/>'
        for layout, width in _WIDTHS.items():
            half = 100 * _CHARACTER * len(phase) / width / 2
            middle = min(max(axes.x((start + end) / 2), half), 100 - half)
            if all(abs(middle - other) > half + reach for other, reach in taken[layout]):
                taken[layout].append((middle, half))
                yield axes.text(middle, y + 16, phase, f"tick {layout}")


def _describe(view: View, moment: Moment) -> list[str]:
    layers, phase = view.result.layers, phase_text(moment.phase)
    place = phase[:1].upper() + phase[1:]
    if 0 <= moment.layer < len(layers):
        place = f"{view.layer_names[moment.layer].full} ({layers[moment.layer].type}), in {phase}"
    parts = [f"{kind} {format_size(size)}" for kind, size in zip(KINDS, moment.by_kind) if size]
    return [f"{place}: {format_size(moment.allocated)}", *parts]
