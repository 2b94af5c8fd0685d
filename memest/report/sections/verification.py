"""The estimate beside a real run on the GPU."""

from __future__ import annotations

import math

from memest.notes import Note, Setting
from memest.report.document import Section, Table
from memest.report.sections.memory import place_text
from memest.report.text import counted, mib_writer
from memest.report.view import PEAKS, View
from memest.result import Verification
from memest.units import MIB, format_size

_LAYER_CHECKS = 15  # shown unless --top says otherwise


def error_text(error: float | None) -> str:
    return f"{error:+.1%}" if error is not None and math.isfinite(error) else "unknown"


def peaks(view: View, check: Verification) -> Section:
    rows = []
    for name in PEAKS:
        estimated, measured = check.highest(name), getattr(check.measured, name)
        found = (format_size(measured), error_text(check.errors.get(name))) if measured else ("not read", "")
        rows.append((name, format_size(estimated), *found))
    notes = [f"The estimate peaks {place_text(view, check.peak)}."]
    if check.benchmark_search:
        notes.append("Both columns include the search of cudnn.benchmark.")
    if check.measured.phase:
        notes.append(f"The real run peaks {place_text(view, check.measured)}.")
    table = Table(("peak", "estimated", "measured", "error"), rows, "lrrr")
    return Section(f"Measured on {check.measured_on}", table=table, notes=notes)


def layer_checks(view: View, check: Verification) -> Section:
    most = view.top or (len(check.layer_checks) if view.full else _LAYER_CHECKS)
    section = first_checks(view, check, most)
    if (rest := len(check.layer_checks) - most) > 0:
        hidden = Note("Not shown: {} with smaller differences. {} shows more.", counted(rest, "row"), Setting("top"))
        section.notes.append(view.worded(hidden))
    return section


def first_checks(view: View, check: Verification, count: int) -> Section:
    if not (shown := check.layer_checks[:count]):
        return Section()
    mib = mib_writer(max(max(row.estimated, row.measured) for row in shown))
    names = [view.name_of(row.name) for row in shown]
    rows = [
        (name.full, row.phase, mib(row.estimated), mib(row.measured), _signed(row.estimated - row.measured))
        for name, row in zip(names, shown)
    ]
    headers = ("layer", "phase", "estimated", "measured", "difference")
    table = Table(headers, rows, "llrrr", short_names=[name.short for name in names])
    return Section("Allocated while each layer runs, in MiB, largest differences first", table=table)


def _signed(size: int) -> str:
    return f"{size / MIB:+.2f}" if size else "0"
