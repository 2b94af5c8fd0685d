"""The sections that the reports of an estimate, a fit and a verification share."""

from __future__ import annotations

from collections.abc import Callable

from memest.report.document import Section, Table
from memest.report.text import counted, display_name, output_text, shape_text, share_text, short_name
from memest.report.view import COLUMNS, View
from memest.result import Estimate, Peak, Verdict
from memest.units import MIB, format_size

_MOST_INPUTS = 4  # a decoder has two for each of its layers
_MEANINGS = {
    "torch": ("tensors, as PyTorch's max_memory_allocated", "with the allocator's cache, as max_memory_reserved"),
    "onnxruntime": ("in use in the arena", "held by the arena"),
    "keep-all": ("tensors", "held by the framework"),
}


def step_text(result: Estimate) -> str:
    step = result.step
    words = ["training" if step.mode == "train" else "inference", step.runtime, step.precision]
    if step.mode == "train":
        words += ["no optimizer" if step.optimizer == "none" else step.optimizer, f"{step.loss or 'no'} loss"]
    return f"{', '.join(words)}, on {step.gpu}"


def inputs_text(result: Estimate) -> str:
    shown = [f"{tensor.name} {shape_text(tensor.shape)} {tensor.dtype}" for tensor in result.inputs[:_MOST_INPUTS]]
    more = len(result.inputs) - len(shown)
    return (", ".join(shown) or "none") + (f", and {more} more" if more else "")


def place_text(result: Estimate, peak: Peak) -> str:
    phase = {"setup": "set-up", "loss": "the loss", "optimizer": "the optimizer step"}.get(peak.phase, peak.phase)
    if peak.layer not in ("", peak.phase):
        names = (display_name(layer) for layer in result.layers if layer.name == peak.layer)
        return f"in {phase}, at {next(names, peak.layer)}"
    return "in backward, at the loss" if phase == "backward" else f"in {phase}"


def heading(result: Estimate) -> Section:
    return Section(result.model, lead=[f"Step: {step_text(result)}", f"Inputs: {inputs_text(result)}"])


def incomplete(result: Estimate) -> Section:
    text = "INCOMPLETE: part of the model is unknown to memest, so the true figures may be higher. See the warnings."
    return Section(lead=[text] if result.incomplete else [])


def mib_writer(largest: int) -> Callable[[int], str]:
    """Writes the cells of a table in MiB, with more decimals for a small model."""
    decimals = 1 if largest >= 20 * MIB else 2 if largest >= MIB else 3
    least = 10**-decimals

    def write(size: int) -> str:
        if not size:
            return "-"
        return f"{size / MIB:.{decimals}f}" if abs(size) >= MIB * least / 2 else f"<{least}"

    return write


def layers(view: View) -> Section:
    totals = [getattr(view.result.totals, column) for column in COLUMNS]
    mib = mib_writer(max(totals))
    rows = [
        [display_name(row), row.type, output_text(row.outputs), *(mib(getattr(row, column)) for column in COLUMNS)]
        for row in view.rows
    ]
    total = ["total", "", "", *map(mib, totals)]
    names = [short_name(row) for row in view.rows]
    headers = ("layer", "type", "output", *COLUMNS)
    table = Table(headers, rows, "lllrrrrr", total=total, marked=view.peak_row, short_names=names)
    left_out = f" Totals count the {counted(view.hidden, 'smaller row')} left out." if view.hidden else ""
    notes = [f"The total of workspace is the largest.{left_out}"]
    if view.peak_row < 0:
        notes.append(f"No row is marked: the peak comes {place_text(view.result, view.result.peak)}.")
    return Section("Layers, in MiB", table=table, notes=notes)


def figures(result: Estimate) -> list[tuple[str, int, str]]:
    """The main figures, each with its name and meaning."""
    allocated, reserved = _MEANINGS[result.step.runtime]
    rows = [
        ("allocated", result.peak.allocated, allocated),
        ("reserved", result.peak.reserved, reserved),
        ("process", result.peak.process, "with the CUDA context, as nvidia-smi shows it"),
        ("per batch element", result.per_sample, "what one more adds to allocated"),
    ]
    if result.totals.optimizer:
        rows.append(("optimizer state", result.totals.optimizer, "part of allocated"))
    if result.totals.kv_cache:
        rows.append(("key/value cache", result.totals.kv_cache, "past and present, part of allocated"))
    return rows


def peak(result: Estimate) -> Section:
    table = Table((), [(name, format_size(size), meaning) for name, size, meaning in figures(result)], "lrl")
    return Section(f"Peak, {place_text(result, result.peak)}", table=table)


def alive(result: Estimate) -> list[tuple[str, int]]:
    return sorted(((kind, size) for kind, size in result.peak.breakdown.items() if size), key=lambda item: -item[1])


def breakdown(result: Estimate, title: str) -> Section:
    rows = [(kind, format_size(size), share_text(size, result.peak.allocated)) for kind, size in alive(result)]
    return Section(title, table=Table((), rows, "lrr") if rows else None)


def budget_text(verdict: Verdict) -> str:
    return (
        f"{format_size(verdict.memory)} is free; the CUDA context takes {format_size(verdict.context)}, "
        f"and {verdict.margin * 100:.3g}% of the rest is held back as a margin."
    )


def verdict_text(verdict: Verdict) -> str:
    if verdict.tight:
        if verdict.headroom > -MIB:
            return "Too tight to count on: it runs as predicted, but a small difference in the real run would break it."
        return f"Too tight to count on: it fits only by using the margin, {format_size(-verdict.headroom)} into it."
    if verdict.fits:
        return f"It fits, with {format_size(verdict.headroom)} to spare."
    return f"It does not fit: it is {format_size(-verdict.headroom)} short."


def verdict(result: Estimate) -> Section:
    if result.verdict is None:
        return Section()
    lead = [budget_text(result.verdict), verdict_text(result.verdict)]
    if not result.verdict.fits and not result.advice:
        lead.append("`memest fit` finds the largest batch that does, and --advise says what else to change.")
    return Section("Verdict", lead=lead)


def advice(result: Estimate) -> Section:
    rows = [
        (tip.change + (f" ({tip.note})" if tip.note else ""), tip.flags, format_size(tip.allocated), f"{tip.batch:,}")
        for tip in result.advice
    ]
    table = Table(("change", "options", "allocated", "batch"), rows, "llrr")
    return Section("Advice: the peak and the largest batch after each change", table=table if rows else None)


def assumptions(result: Estimate) -> Section:
    return Section("Assumptions", items=result.assumptions)


def warnings(result: Estimate) -> Section:
    return Section("Warnings", items=result.warnings)
