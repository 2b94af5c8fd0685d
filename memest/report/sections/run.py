"""What only a run of the user's code can tell: its kinds of step, its lines, and how far it ran."""

from __future__ import annotations

from memest.report.document import Section, Table
from memest.report.sections.memory import place_text
from memest.report.text import elide, shape_text
from memest.report.view import View
from memest.result import BenchmarkSearch, Estimate, LiveTensor, StepPeak
from memest.units import format_size

_NEGLIGIBLE = 0.001  # tensors that together take less than this share of the peak are left out
_LONGEST_CODE = 120
_SEARCH = "cudnn.benchmark search"


def peak_step(result: Estimate) -> str:
    """The kind of step that holds the peak, where a script has several. Or the stage of a pipeline."""
    if not (result.runs_own_loop or result.has_stage_peaks) or not result.step_peaks:
        return ""
    return max(result.step_peaks, key=lambda step: step.allocated).kind


def step_peaks(view: View, with_code: bool = True) -> Section:
    result, search = view.result, view.result.benchmark_search
    if result.has_stage_peaks:
        return _stage_peaks(result)
    if not search and (len(result.step_peaks) < 2 or not result.runs_own_loop):
        return Section()
    steps = [*result.step_peaks, *([StepPeak(_SEARCH, search.allocated, search.source)] if search else [])]
    rows = [(step.kind, format_size(step.allocated), *_line(result, step.source, with_code)) for step in steps]
    table = Table(("step", "allocated", "line", "code"), rows, "lrll").without_empty_columns()
    return Section("The peak of each kind of step", table=table, notes=[_search_text(view, search)] if search else [])


def _stage_peaks(result: Estimate) -> Section:
    rows = [(each.kind, format_size(each.allocated)) for each in result.step_peaks]
    note = "Each figure includes the weights that are on the GPU at that time."
    return Section("The peak of each stage", table=Table(("stage", "allocated"), rows, "lr"), notes=[note])


def _search_text(view: View, search: BenchmarkSearch) -> str:
    times = "once" if search.searches == 1 else f"{search.searches:,} times"
    return (
        f"The {_SEARCH} is outside the peak and the need. It runs when a convolution has a new shape, {times} in the "
        f"steps that memest ran. It is highest {place_text(view, search)}, with a workspace of "
        f"{format_size(search.workspace)}."
    )


def largest_tensors(result: Estimate, with_code: bool = True) -> Section:
    """Tensors that are alike and come from one line, as in the blocks of a network, share a row."""
    rows = [
        (
            _sizes_text(tensor),
            tensor.kind,
            f"{shape_text(tensor.shape) if _are_alike(tensor) else 'various'} {tensor.dtype}" if tensor.dtype else "",
            tensor.operator,
            *_line(result, tensor.source, with_code),
        )
        for tensor in result.largest_tensors
        if tensor.total >= _NEGLIGIBLE * result.peak.allocated
    ]
    table = Table(("size", "kind", "shape", "made by", "line", "code"), rows, "rlllll")
    return Section("The largest tensors alive at the peak", table=table.without_empty_columns() if rows else None)


def _are_alike(tensor: LiveTensor) -> bool:
    """What skipped steps keep is an average, which needn't be a whole number of tensors."""
    return abs(tensor.total - tensor.count * tensor.size) <= tensor.size / 2


def _sizes_text(tensor: LiveTensor) -> str:
    if not _are_alike(tensor):
        return f"{format_size(tensor.total)} in {tensor.count:,}"
    return f"{tensor.count:,} x " * (tensor.count > 1) + format_size(tensor.size)


def code_at(result: Estimate, source: str) -> str:
    return elide(result.source_lines.get(source, ""), _LONGEST_CODE)


def _line(result: Estimate, source: str, with_code: bool) -> tuple[str, str]:
    return source, code_at(result, source) if with_code else ""


def coverage(view: View) -> Section:
    summary = view.worded(view.result.coverage.summary) if view.result.coverage else ""
    return Section("How far it ran", lead=[summary] if summary else [])


def error(result: Estimate) -> Section:
    if not (run := result.coverage):
        return Section()
    return Section("Where memest failed" if run.memest_failed else "The script's error", code=run.error, alert=True)
