"""A script's whole run: the peak of each step, coloured by its kind."""

from __future__ import annotations

from math import ceil

from memest.report.markup import panel
from memest.report.page.axes import Axes, Limit, Strip
from memest.report.sections.run import code_at
from memest.result import Estimate, StepPeak
from memest.units import format_size

_TITLE = "The whole run, step by step"
_MOST_BARS = 200
_COLOURS = 7  # the classes kind0 to kind6 of page.css
_NOTE = '<p class="note">Each bar is the most that is allocated in one of the steps that memest ran.</p>'


def run_chart(result: Estimate, limit: Limit) -> str:
    run = result.run
    if not result.runs_own_loop or len(run) < 2:
        return ""
    each = ceil(len(run) / _MOST_BARS)
    groups = [range(start, min(start + each, len(run))) for start in range(0, len(run), each)]
    fullest = [max(group, key=lambda index: run[index].allocated) for group in groups]
    peak = max(range(len(groups)), key=lambda place: run[fullest[place]].allocated)
    highest = run[fullest[peak]].allocated
    axes = Axes(260, len(run), highest, limit)
    kinds = {kind: f"kind{index % _COLOURS}" for index, kind in enumerate(dict.fromkeys(step.kind for step in run))}
    bars = [_bar(axes, group, run[index], kinds[run[index].kind]) for group, index in zip(groups, fullest)]
    strips = [Strip(group.start, group.stop, _describe(result, index)) for group, index in zip(groups, fullest)]
    middle = (groups[peak].start + groups[peak].stop) / 2
    marks = [*axes.ticks(0.5), axes.label(middle, axes.y(highest) - 11, f"peak {format_size(highest)}")]
    marks.append(axes.dot(middle, highest, "peak"))
    legend = axes.legend([(colour, kind) for kind, colour in kinds.items()], "free after the CUDA context")
    return panel("run", _TITLE, legend + axes.chart(_TITLE, axes.shapes(bars), marks, strips, peak) + _NOTE)


def _bar(axes: Axes, steps: range, step: StepPeak, colour: str) -> str:
    gap, y = 0.08 * len(steps), axes.y(step.allocated)
    across = f'x="{axes.x(steps.start + gap)}" width="{axes.x(len(steps) - 2 * gap)}"'
    return f'<rect class="band {colour}" {across} y="{y}" height="{axes.bottom - y:.1f}"/>'


def _describe(result: Estimate, index: int) -> list[str]:
    step = result.run[index]
    line = [f"at {step.source}", code_at(result, step.source)] if step.source else []
    return [f"Step {index} ({step.kind}): {format_size(step.allocated)}", *filter(None, line)]
