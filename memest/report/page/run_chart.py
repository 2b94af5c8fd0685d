"""A script's whole run: the peak of each step, coloured by its kind."""

from __future__ import annotations

from collections.abc import Iterable
from math import ceil

from memest.report.markup import panel
from memest.report.page.axes import Axes, Limit, Strip
from memest.report.sections.run import code_at
from memest.result import Estimate, Leak, StepPeak
from memest.units import format_size

_TITLE = "The whole run, step by step"
_MOST_BARS = 200
_MOST_OVER_THE_LIMIT = 2  # a leak's last step could be thousands of times the card, and would flatten the others
_COLOURS = 7  # the classes kind0 to kind6 of page.css
_NOTE = "Each bar is the most that is allocated in one of the steps that memest ran."
_WITH_A_LEAK = " Where it skipped steps, the next bar includes what they would have kept."


def run_chart(result: Estimate, limit: Limit) -> str:
    run = result.run
    if not result.runs_own_loop or len(run) < 2:
        return ""
    each = ceil(len(run) / _MOST_BARS)
    groups = [range(start, min(start + each, len(run))) for start in range(0, len(run), each)]
    fullest = [max(group, key=lambda index: run[index].allocated) for group in groups]
    peak = max(range(len(groups)), key=lambda place: run[fullest[place]].allocated)
    highest = run[fullest[peak]].allocated
    top = highest
    if _named_leak(result) and limit.free and highest > _MOST_OVER_THE_LIMIT * limit.free > 0:
        top, limit = _MOST_OVER_THE_LIMIT * limit.free, Limit(limit.free)
    axes = Axes(260, len(run), top, limit)
    kinds = {kind: f"kind{index % _COLOURS}" for index, kind in enumerate(dict.fromkeys(step.kind for step in run))}
    bars = [_bar(axes, group, run[index], kinds[run[index].kind]) for group, index in zip(groups, fullest)]
    strips = [Strip(group.start, group.stop, _describe(result, index)) for group, index in zip(groups, fullest)]
    middle = (groups[peak].start + groups[peak].stop) / 2
    shown = min(highest, int(axes.ceiling))
    label = f"peak {format_size(highest)}{', above the chart' * (shown < highest)}"
    marks = [*_steps(result, axes), axes.label(middle, axes.y(shown) - 11, label), axes.dot(middle, shown, "peak")]
    legend = axes.legend([(colour, kind) for kind, colour in kinds.items()], "free after the CUDA context")
    note = f'<p class="note">{_NOTE}{_WITH_A_LEAK * bool(_named_leak(result))}</p>'
    return panel("run", _TITLE, legend + axes.chart(_TITLE, axes.shapes(bars), marks, strips, peak) + note)


def _named_leak(result: Estimate) -> Leak | None:
    """One for which the answer names the step that runs out of memory."""
    return leak if (leak := result.leak) and (leak.is_serious or leak.full_at_step) else None


def _steps(result: Estimate, axes: Axes) -> Iterable[str]:
    """A leak's steps are counted as in the real run. The bars leave out the skipped ones, so they get no numbers."""
    if not (leak := _named_leak(result)):
        return axes.ticks(0.5)
    if (step := leak.out_of_memory_step) is None:
        return ()
    over = (index + 0.5 for index, each in enumerate(result.run) if axes.limit and each.allocated > axes.limit)
    return [axes.label(next(over, len(result.run)), axes.bottom + 18, f"out of memory near step {step:,}", "tick")]


def _bar(axes: Axes, steps: range, step: StepPeak, colour: str) -> str:
    gap, y = 0.08 * len(steps), axes.y(min(step.allocated, axes.ceiling))
    across = f'x="{axes.x(steps.start + gap)}" width="{axes.x(len(steps) - 2 * gap)}"'
    return f'<rect class="band {colour}" {across} y="{y}" height="{axes.bottom - y:.1f}"/>'


def _describe(result: Estimate, index: int) -> list[str]:
    step = result.run[index]
    line = [f"at {step.source}", code_at(result, step.source)] if step.source else []
    name = step.kind.capitalize() if _named_leak(result) else f"Step {index} ({step.kind})"
    return [f"{name}: {format_size(step.allocated)}", *filter(None, line)]
