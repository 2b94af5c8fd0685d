"""A diff as sentences and tables, for a terminal or a pull request, or as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from memest.diffing.findings import Change, Findings, SettingChange, weight
from memest.diffing.reports import Report
from memest.report import PAGE_WIDTH, as_json, as_markdown, as_table
from memest.report.document import Section, Table
from memest.report.text import counted, elide, elide_path
from memest.units import format_size
from memest.version import VERSION

_ROWS = 6  # of layers, and of lines
_NEGLIGIBLE = 0.01  # of the largest change in its table
_LONGEST_NAME, _LONGEST_CODE = 40, 90
_SIZES = ("before", "after", "change")


def answer(before: Report, after: Report, found: Findings, check: str) -> Iterator[str]:
    if check:
        yield check
    if before.solved and before.solved == after.solved:
        yield f"The largest {after.solved} that fits {_pick_text(before.pick, after.pick)}."
    yield f"The peak {_growth_text(found.peak)}."
    yield _need_text(before, after, found.need)
    if before.verdict and after.verdict and before.verdict != after.verdict:
        yield f'The verdict changed from "{before.verdict}" to "{after.verdict}".'
    elif after.verdict == "does not fit":
        yield f"It {'still ' * bool(before.verdict)}does not fit."
    if (before.peak_step, before.phase) != (after.peak_step, after.phase):
        yield f"The peak moved from {_place(before, after)} to {_place(after, before)}."
    if after.doubts:
        more = f" The report has {counted(len(after.doubts) - 1, 'more doubt')}." if after.doubts[1:] else ""
        yield f"Not sure: the later job may take more than its report shows. {after.doubts[0]}{more}"
    if before.doubts:
        yield "The earlier job may have taken more than its report shows."
    if after.leak and not after.leak.is_serious and not before.leak:
        yield f"Memory now grows by {format_size(after.leak.per_step)} a step."


def _pick_text(before: int, after: int) -> str:
    was, now = (f"{pick:,}" if pick else "none" for pick in (before, after))
    return f"is still {now}" if before == after else f"{'fell' if after < before else 'rose'} from {was} to {now}"


def _growth_text(change: Change) -> str:
    was, now = change.before or 0, change.after or 0
    if was == now:
        return f"is unchanged, at {format_size(now)}"
    share = f" ({abs(now / was - 1):.1%})".replace("(0.0%", "(under 0.1%") if was else ""
    span = f"from {format_size(was)} to {format_size(now)}"
    return f"{'grew' if now > was else 'fell'} by {format_size(abs(now - was))}{share}, {span}"


def _need_text(before: Report, after: Report, need: Change) -> str:
    if need.growth is not None:
        return f"The need {_growth_text(need)}."
    if (before.verdict and before.need is None) or (after.verdict and after.need is None):
        return "The need is not compared, because a job that fails whatever the memory has none."
    which = "the earlier report names no" if after.verdict else "the later report names no"
    return f"The need is not compared, because {which if before.verdict or after.verdict else 'neither names a'} card."


def _place(report: Report, other: Report) -> str:
    return report.phase + (f" ({report.peak_step})" if report.peak_step not in ("", other.peak_step) else "")


def write(found: Findings, format: str, width: int = PAGE_WIDTH, top: int | None = None) -> str:
    """`format` is "table", "markdown" or "json". `top` is the number of layers and of lines, of which JSON has all."""
    if format == "json":
        return as_json.dump({"version": VERSION, **asdict(found)})
    sections = [*filter(None, _sections(found, top))]
    return as_table.write_sections(sections, width) if format == "table" else as_markdown.write_sections(sections, 4)


def _sections(found: Findings, top: int | None) -> Iterator[Section]:
    yield Section(f"GPU memory of {found.model}", lead=found.answer)
    yield _texts("Settings that differ", "setting", found.settings)
    yield _texts("Cards with another verdict", "card", found.cards)
    yield _sizes("Parts of the peak", "part", _notable(found.parts))
    steps = _notable([step for step in found.steps if step.name != "first step"])
    if any(step.growth != found.peak.growth for step in steps):  # else it would only repeat the peak
        yield _sizes("The peak of each kind of step", "step", steps)
    title = "Layers: weights and saved tensors (in inference, weights and the largest output)"
    yield _largest(title, ("layer", "type"), found.layers, top)
    what = "the tensors that they made" if found.lines_are_whole else "the largest tensor that each made"
    yield _largest(f"Lines: {what}, at the peak", ("made at", "code"), found.lines, top, found.lines_are_whole)
    yield Section(notes=found.notes)


def _texts(title: str, header: str, changes: Sequence[SettingChange]) -> Section:
    rows = [(each.name, each.before, each.after) for each in changes]
    return Section(title, table=Table((header, "before", "after"), rows, "lll") if rows else None)


def _notable(changes: Sequence[Change]) -> list[Change]:
    return [each for each in changes if weight(each) >= _NEGLIGIBLE * weight(changes[0])]


def _sizes(title: str, header: str, changes: Sequence[Change]) -> Section:
    rows = [(each.name, *_figures(each)) for each in changes]
    return Section(title, table=Table((header, *_SIZES), rows, "lrrr") if rows else None)


def _largest(
    title: str, headers: tuple[str, str], changes: Sequence[Change], top: int | None, adds_up: bool = True
) -> Section:
    shown = changes[:top] if top else _notable(changes)[:_ROWS]
    rows = [(elide_path(x.name, _LONGEST_NAME), *_figures(x), elide(x.detail, _LONGEST_CODE)) for x in shown]
    if not rows:
        return Section()
    rest = changes[len(shown) :]
    total = f", {_signed(sum(each.growth or 0 for each in rest))} together" * adds_up
    notes = [f"{counted(len(rest), 'smaller change')}{total}."] if rest else []
    return Section(title, table=Table((headers[0], *_SIZES, headers[1]), rows, "lrrrl"), notes=notes)


def _figures(change: Change) -> tuple[str, str, str]:
    was, now = ("?" if size is None else format_size(size) if size else "-" for size in (change.before, change.after))
    return was, now, "?" if change.growth is None else _signed(change.growth)


def _signed(size: int) -> str:
    return f"{'+' * (size > 0)}{format_size(size)}"
