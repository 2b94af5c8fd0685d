"""What only a run of the user's code can tell: its kinds of step, its lines, and how far it ran."""

from __future__ import annotations

from collections import Counter

from memest.report.document import Section, Table
from memest.report.text import elide, shape_text
from memest.report.view import View
from memest.result import Estimate
from memest.units import format_size

_NEGLIGIBLE = 0.001  # a tensor below this share of the peak is left out
_LONGEST_CODE = 120


def peak_step(result: Estimate) -> str:
    """The kind of step that holds the peak, where a script has several."""
    if not result.runs_own_loop or not result.step_peaks:
        return ""
    return max(result.step_peaks, key=lambda step: step.allocated).kind


def step_peaks(result: Estimate) -> Section:
    if len(result.step_peaks) < 2 or not result.runs_own_loop:
        return Section()
    rows = [(step.kind, format_size(step.allocated), *_line(result, step.source)) for step in result.step_peaks]
    table = Table(("step", "allocated", "line", "code"), rows, "lrll").without_empty_columns()
    return Section("The peak of each kind of step", table=table)


def largest_tensors(result: Estimate) -> Section:
    """Tensors that are alike and come from one line, as in the blocks of a network, share a row."""
    counts = Counter(tensor for tensor in result.largest_tensors if tensor.size >= _NEGLIGIBLE * result.peak.allocated)
    rows = [
        (
            format_size(tensor.size) if count == 1 else f"{count} x {format_size(tensor.size)}",
            tensor.kind,
            f"{shape_text(tensor.shape)} {tensor.dtype}" if tensor.dtype else "",
            tensor.operator,
            *_line(result, tensor.source),
        )
        for tensor, count in counts.items()
    ]
    table = Table(("size", "kind", "shape", "made by", "line", "code"), rows, "rlllll")
    return Section("The largest tensors alive at the peak", table=table.without_empty_columns() if rows else None)


def code_at(result: Estimate, source: str) -> str:
    return elide(result.source_lines.get(source, ""), _LONGEST_CODE)


def _line(result: Estimate, source: str) -> tuple[str, str]:
    return source, code_at(result, source)


def coverage(view: View) -> Section:
    summary = view.worded(view.result.coverage.summary) if view.result.coverage else ""
    return Section("How far it ran", lead=[summary] if summary else [])


def error(result: Estimate) -> Section:
    if not (run := result.coverage):
        return Section()
    return Section("Where memest failed" if run.memest_failed else "The script's error", code=run.error, alert=True)
