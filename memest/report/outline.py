"""Which sections each kind of result gets, and those that only a fit or a verification has."""

from __future__ import annotations

import math

from memest.report import sections
from memest.report.document import Section, Table
from memest.report.text import counted, display_name, short_name
from memest.report.view import PEAKS, View
from memest.result import Estimate, Fit, LayerMemory, Verification
from memest.units import MIB, format_size

_LAYER_CHECKS = 15  # shown unless --top says otherwise
_LIMITS = {"max-batch": "--max-batch, not memory", "model": "the network, which takes nothing larger"}
_SOURCES = {
    "graph": "The pass was rebuilt from the graph: see the assumptions.",
    "module": "The pass ran your own module.",
    "onnxruntime": "The pass ran in ONNX Runtime.",
}


def outline(view: View, *, warnings: bool = True) -> list[Section]:
    """The heading comes first. A terminal leaves the warnings out, since they go to standard error."""
    result = view.result
    doubts = [sections.incomplete(result), sections.assumptions(result)]
    if warnings:
        doubts.append(sections.warnings(result))
    if isinstance(result, Fit):
        asked = [sections.layers(view)] if view.depth or view.top else []
        body = [*findings(view), *asked, *memory(result), *doubts, sections.advice(result)]
    elif isinstance(result, Verification):
        body = [*findings(view), *doubts, Section("Verdict", lead=[headline(result)])]
    else:
        body = [sections.layers(view), *memory(result), *doubts, sections.verdict(result), sections.advice(result)]
    return [section for section in (sections.heading(result), *body) if section]


def headline(result: Estimate) -> str:
    """The answer in one sentence; empty for an estimate with no verdict."""
    if isinstance(result, Fit):
        return _pick_text(result)
    if isinstance(result, Verification):
        return _agreement_text(result)
    return sections.verdict_text(result.verdict) if result.verdict else ""


def findings(view: View) -> list[Section]:
    """What a fit or a verification adds to its estimate."""
    result = view.result
    if isinstance(result, Fit):
        return [_pick(result), _preallocation(result)]
    if isinstance(result, Verification):
        return [_comparison(result), _layer_checks(result, view.top or _LAYER_CHECKS)]
    return []


def memory(result: Estimate) -> list[Section]:
    title = "Alive at the peak" if result.batch else "What takes the room"
    return [sections.peak(result), sections.breakdown(result, title)]


def _pick_text(fit: Fit) -> str:
    if not fit.batch:
        smallest = "batch 1" if fit.solved == "batch" else "the smallest size"
        short = f"is {format_size(-fit.verdict.headroom)} short" if fit.verdict else "is too large"
        return f"Nothing fits: {smallest} {short}."
    if fit.solved == "size":
        return f"The largest size that fits at batch {fit.batch} is {fit.size}."
    return f"The largest batch that fits is {fit.batch}."


def _pick(fit: Fit) -> Section:
    rows = []
    if fit.batch and fit.verdict:
        rows.append(("headroom", f"{format_size(fit.verdict.headroom)} past the margin"))
    if fit.batch and fit.solved == "batch":
        rows.append(("multiple of 8", str(fit.batch_multiple_of_8 or "none: the batch is below 8")))
    if fit.batch and fit.limited_by in _LIMITS:
        rows.append(("limited by", _LIMITS[fit.limited_by]))
    if fit.gpu_mem_limit is not None:
        rows.append(("gpu_mem_limit", f"{fit.gpu_mem_limit} ({format_size(fit.gpu_mem_limit)})"))
    if fit.confirmed is not None:
        rows.append(("on the GPU", "confirmed: it ran" if fit.confirmed else "REFUTED: it did not run in this memory"))
    notes = [sections.budget_text(fit.verdict)] if fit.verdict else []
    return Section(lead=[_pick_text(fit)], table=Table((), rows, "ll") if rows else None, notes=notes)


def _preallocation(fit: Fit) -> Section:
    if (pool := fit.preallocation) is None:
        return Section()
    lead = []
    if pool.asked is not None:
        lead.append(f"A fraction of {pool.asked:g} {'works' if pool.works else 'fails'}: {pool.reason}")
    step = "batch 1" if fit.solved == "batch" else "this size"
    total = f"the card's total of {format_size(pool.total)}"
    if pool.lowest > pool.highest:
        needs = "more than" if pool.lowest > 1 else f"{pool.lowest:g} of"
        lead.append(f"No fraction works: {step} needs {needs} {total}, and at most {pool.highest:g} can be taken.")
    elif pool.lowest == pool.highest:
        lead.append(f"Only a fraction of {pool.lowest:g} of {total} works for {step}.")
    else:
        lead.append(
            f"Fractions from {pool.lowest:g} to {pool.highest:g} of {total} work; the lowest just holds {step}."
        )
    return Section("Preallocation", lead=lead, items=[f"{name}: {line}" for name, line in pool.settings.items()])


def _agreement_text(check: Verification) -> str:
    if failure := check.out_of_memory:
        place = f" at {failure.layer}" if failure.layer else ""
        asked = f", asking for {format_size(failure.requested)}" if failure.requested else ""
        return f"Out of memory in {failure.phase}{place}{asked}. The measured figures end there."
    side = "Within" if check.passed else "Outside"
    error = _percent(check.errors.get("allocated"))
    return f"{side} the tolerance of {check.tolerance * 100:.3g}%: the error of allocated is {error}."


def _percent(error: float | None) -> str:
    return f"{error:+.1%}" if error is not None and math.isfinite(error) else "unknown"


def _comparison(check: Verification) -> Section:
    rows = []
    for name in PEAKS:
        estimated, measured = getattr(check.peak, name), getattr(check.measured, name)
        found = (format_size(measured), _percent(check.errors.get(name))) if measured else ("not read", "")
        rows.append((name, format_size(estimated), *found))
    places = f"The estimate peaks {sections.place_text(check, check.peak)}"
    if check.measured.phase:
        places += f"; the real pass {sections.place_text(check, check.measured)}"
    table = Table(("peak", "estimated", "measured", "error"), rows, "lrrr")
    return Section(f"Measured on {check.measured_on}", table=table, notes=[f"{places}.", _SOURCES[check.source]])


def _layer_checks(check: Verification, count: int) -> Section:
    if not (shown := check.layer_checks[:count]):
        return Section()
    mib = sections.mib_writer(max(max(row.estimated, row.measured) for row in shown))
    layers = {layer.name: layer for layer in check.layers}
    named = [layers.get(row.name) or LayerMemory(row.name, "", ()) for row in shown]
    rows = [
        (display_name(layer), row.phase, mib(row.estimated), mib(row.measured), _signed(row.estimated - row.measured))
        for layer, row in zip(named, shown)
    ]
    headers = ("layer", "phase", "estimated", "measured", "difference")
    table = Table(headers, rows, "llrrr", short_names=[short_name(layer) for layer in named])
    rest = len(check.layer_checks) - len(shown)
    notes = [f"--top shows more of the other {counted(rest, 'row')}."] if rest else []
    return Section("Allocated while each layer runs, in MiB, largest differences first", table=table, notes=notes)


def _signed(size: int) -> str:
    return f"{size / MIB:+.2f}" if size else "0"
