"""The memory that each batch needs, with the pick of `fit`."""

from __future__ import annotations

from memest.report.markup import panel
from memest.report.page.axes import Axes, Limit, Strip
from memest.report.sections.planning import is_in_doubt
from memest.result import BatchCurve, BatchPoint, Estimate
from memest.units import format_size

_TITLE = "Memory against batch size"
_NOTE = (
    '<p class="note">"Needed" is the least free memory in which a batch fits, with the CUDA context and the safety '
    "margin.</p>"
)


def batch_chart(result: Estimate) -> str:
    curve = result.batch_curve
    if curve is None or len(curve.points) < 2:
        return ""
    points = sorted(curve.points, key=lambda point: point.batch)
    batches = [point.batch for point in points]
    axes = Axes(270, batches[-1], max(point.needed for point in points), Limit(curve.memory))
    shapes = [f'<rect class="fitting" width="{axes.x(curve.pick)}" y="{axes.top}" height="{axes.bottom - axes.top}"/>']
    for name in ("allocated", "needed"):
        line = " ".join(f"{axes.x(point.batch)},{axes.y(getattr(point, name))}" for point in points)
        shapes.append(f'<polyline class="curve {name}" points="{line}"/>')
    marks = [*axes.ticks(), axes.label(curve.pick, axes.top - 9, _pick_text(result, curve), "mark pick")]
    marks += [axes.dot(point.batch, point.needed, "asked") for point in points if point.batch == result.batch]
    marks += [axes.dot(point.batch, point.needed, "pick") for point in points if point.batch == curve.pick]
    edges = [0, *((low + high) / 2 for low, high in zip(batches, batches[1:])), batches[-1]]
    strips = [Strip(start, end, _describe(point)) for start, end, point in zip(edges, edges[1:], points)]
    chosen = batches.index(result.batch) if result.batch in batches else 0
    legend = axes.legend([("needed", "needed"), ("allocated", "allocated")], "free")
    return panel("batches", _TITLE, legend + axes.chart(_TITLE, axes.shapes(shapes), marks, strips, chosen) + _NOTE)


def _pick_text(result: Estimate, curve: BatchCurve) -> str:
    if not curve.pick:
        return "no batch fits"
    return f"batch {curve.pick} {'may fit' if is_in_doubt(result) else 'fits'}"


def _describe(point: BatchPoint) -> list[str]:
    verdict = f"Batch {point.batch} is {'within' if point.fits else 'over'} the limit"
    return [verdict, f"needed {format_size(point.needed)}", f"allocated {format_size(point.allocated)}"]
