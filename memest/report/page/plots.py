"""Memory over the step, and the peak against the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import ceil

from memest.report.page.axes import Axes, label, round_step
from memest.report.sections import place_text
from memest.report.text import display_name, elide, printable, short_name
from memest.result import KINDS, Estimate, Moment
from memest.units import format_size

_MOST_STRIPS = 900  # about one for each pixel
_CHARACTER = 7  # pixels


def step_plot(result: Estimate, limit: int | None) -> str:
    moments = _strips(result.moments)
    axes = Axes(1080, 340, len(moments), max(moment.allocated for moment in moments), limit)
    bands = [_band(axes, moments, level) for level in reversed(range(len(KINDS)))]
    hovers = [axes.hover(place, place + 1, _describe(result, moment)) for place, moment in enumerate(moments)]
    marks = [*_phases(axes, moments), axes.limit_line("limit, less the context"), _peak_mark(axes, result, moments)]
    return axes.svg("Memory over the step", [*bands, *hovers, *marks])


def _strips(moments: Sequence[Moment]) -> list[Moment]:
    """The fullest of each run of layers, so that no spike is lost.

    The loss and the optimizer are one moment each, and often the peak. They are drawn wide enough to see.
    """
    run = ceil(len(moments) / _MOST_STRIPS)
    strips: list[Moment] = []
    for (_, outside), group in groupby(moments, key=lambda moment: (moment.phase, moment.layer < 0)):
        alike = list(group)
        for start in range(0, len(alike), run):
            fullest = max(alike[start : start + run], key=lambda moment: moment.allocated)
            strips += [fullest] * (ceil(len(moments) / run / 70) if outside else 1)
    return strips


def _band(axes: Axes, moments: Sequence[Moment], level: int) -> str:
    """Everything up to one kind. Lower bands are painted over it, which leaves no seams."""
    path, place = f"M{axes.left} {axes.bottom}", 0
    for height, run in groupby(axes.y(sum(moment.by_kind[: level + 1])) for moment in moments):
        place += len(list(run))
        path += f"V{height}H{axes.x(place)}"
    return f'<path class="band {KINDS[level]}" d="{path}V{axes.bottom}Z"/>'


def _phases(axes: Axes, moments: Sequence[Moment]) -> Iterator[str]:
    place = 0
    for phase, run in groupby(moment.phase for moment in moments):
        start, place = axes.x(place), place + len(list(run))
        end = axes.x(place)
        yield f'<line class="phase" x1="{start + 1}" x2="{end - 1}" y1="{axes.bottom + 7}" y2="{axes.bottom + 7}"/>'
        if end - start > _CHARACTER * len(phase):
            yield label((start + end) / 2, axes.bottom + 23, phase)
        elif place == len(moments):
            yield label(end, axes.bottom + 23, phase, "end")


def _peak_mark(axes: Axes, result: Estimate, moments: Sequence[Moment]) -> str:
    def rank(place: int) -> tuple[int, bool]:
        moment = moments[place]
        return moment.allocated, (moment.layer, moment.phase) == (result.peak.layer_index, result.peak.phase)

    place = max(range(len(moments)), key=rank)
    middle = place + moments.count(moments[place]) / 2
    x, y = axes.x(middle), axes.y(moments[place].allocated)
    index = result.peak.layer_index
    where = short_name(result.layers[index]) if index >= 0 else place_text(result, result.peak)
    text = f"peak {format_size(result.peak.allocated)} · {elide(printable(where), 48, keep_end=True)}"
    half = _CHARACTER * len(text) / 2
    centre = min(max(x, axes.left + half), axes.right - half)
    reach = len(moments) / 250  # as wide as the dot, where a strip is thinner
    hover = axes.hover(middle - reach, middle + reach, _describe(result, moments[place]))
    return f'<circle class="peak" cx="{x}" cy="{y}" r="4.5"/>' + label(centre, y - 10, text, kind="peak") + hover


def _describe(result: Estimate, moment: Moment) -> list[str]:
    layer = result.layers[moment.layer] if 0 <= moment.layer < len(result.layers) else None
    parts = [f"{kind}: {format_size(size)}" for kind, size in zip(KINDS, moment.by_kind) if size]
    name = f"{display_name(layer)} ({layer.type})" if layer else moment.phase
    return [name, f"{moment.phase}: {format_size(moment.allocated)}", *reversed(parts)]


def batch_plot(result: Estimate, limit: int | None) -> str:
    points = sorted(result.peak_by_batch)
    batches = [batch for batch, _, _ in points]
    span = max(batches[-1], result.batch)
    axes = Axes(600, 290, span, max(process for _, _, process in points), limit)
    step = max(1, round(round_step(span, 6)))
    parts = [label(axes.x(batch), axes.bottom + 18, f"{batch:,}") for batch in range(0, span + 1, step)]
    for column, name in ((1, "allocated"), (2, "process")):
        line = " ".join(f"{axes.x(point[0])},{axes.y(point[column])}" for point in points)
        parts.append(f'<polyline class="curve {name}" points="{line}"/>')
    parts.append(axes.limit_line("limit"))
    if result.batch:
        x, y = axes.x(result.batch), axes.y(result.peak.allocated)
        parts.append(f'<circle class="peak" cx="{x}" cy="{y}" r="4.5"/>')
        side = "start" if result.batch < span * 0.85 else "end"
        parts.append(label(x, y + 18, f"batch {result.batch}", side, "peak"))
    edges = [0, *((low + high) / 2 for low, high in zip(batches, batches[1:])), span]
    for start, end, (batch, allocated, process) in zip(edges, edges[1:], points):
        lines = [f"batch {batch}", f"process: {format_size(process)}", f"allocated: {format_size(allocated)}"]
        parts.append(axes.hover(start, end, lines))
    return axes.svg("Peak against batch size", parts)
