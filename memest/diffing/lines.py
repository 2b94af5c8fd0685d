"""Which lines of code have more or less alive at the peak. A line is known by its code, since its number moves."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from memest.diffing.findings import Change, ranked
from memest.diffing.reports import Report

_LINE_NUMBER = re.compile(r":(\d+)")
_LEAST_LIKENESS = 0.7  # of an edited line and its earlier form


class _Line(NamedTuple):
    source: str
    code: str
    size: int

    @property
    def file(self) -> str:
        return _LINE_NUMBER.sub("", self.source)


Pair = tuple[Sequence[_Line], Sequence[_Line]]


def line_changes(before: Report, after: Report) -> tuple[tuple[Change, ...], str]:
    """Returns the changes, or else why there are none to give."""
    if bool(before.largest_tensors) != bool(after.largest_tensors):
        return (), "The lines are not compared, because only one report is of code."
    if before.by_line is not None and after.by_line is not None:
        pairs = _pairs(_lines(before, before.by_line), _lines(after, after.by_line), before, after)
        return ranked(_change(old, new, sum(x.size for x in old), sum(x.size for x in new)) for old, new in pairs), ""
    return ranked(_by_largest_tensors(before, after)), ""


def _by_largest_tensors(before: Report, after: Report) -> Iterator[Change]:
    """An early report lists only its largest tensors. A line that it leaves out has a row only if it surely changed."""
    (old_lines, old_bound), (new_lines, new_bound) = _largest_of_each(before), _largest_of_each(after)
    for old, new in _pairs(old_lines, new_lines, before, after):
        was, now = (max((line.size for line in lines), default=0) for lines in (old, new))
        if (was and now) or (not old and now > old_bound) or (not new and was > new_bound):
            yield _change(old, new, was or (None if old_bound else 0), now or (None if new_bound else 0))


def _largest_of_each(report: Report) -> tuple[list[_Line], int]:
    """The lines, with a size of 0 where their largest tensor is unknown, and the most that any other line can have."""
    groups = report.largest_tensors
    listed = {group.source: group.size for group in sorted(groups, key=lambda group: group.size)}
    least_listed = min((group.total for group in groups), default=0)
    if report.by_line is None:
        return _lines(report, listed), least_listed
    # Groups are listed by their total, so one large tensor may be missing where many small ones are not.
    unlisted = Counter(report.by_line)
    for group in groups:
        unlisted[group.source] -= group.total
    known = {line: size for line, size in listed.items() if size >= min(unlisted[line], least_listed)}
    return _lines(report, dict.fromkeys(report.by_line, 0) | known), 0


def _lines(report: Report, sizes: Mapping[str, int]) -> list[_Line]:
    lines = [_Line(source, report.code.get(source, ""), size) for source, size in sizes.items() if source]
    return sorted(lines, key=lambda line: (line.file, [int(n[:9]) for n in _LINE_NUMBER.findall(line.source)]))


def _pairs(old: list[_Line], new: list[_Line], before: Report, after: Report) -> Iterator[Pair]:
    """Each line is in one pair. It takes the lines out of both lists as it finds their partners."""
    yield from _with_equal(lambda line: (line.file, line.code or line.source), old, new)
    yield from _with_equal(lambda line: line.code or line.source, old, new)  # the file has another name
    if before.peak_step == after.peak_step:  # else, lines come and go because another part of the code holds the peak
        yield from _edited(old, new)
    yield from (([line], []) for line in old)
    yield from (([], [line]) for line in new)


def _with_equal(key: Callable[[_Line], Hashable], old: list[_Line], new: list[_Line]) -> Iterator[Pair]:
    """Lines that repeat one piece of code pair in their order. If their count has changed, they share a row."""
    groups: dict[Hashable, tuple[list[_Line], list[_Line]]] = defaultdict(lambda: ([], []))
    for side, lines in enumerate((old, new)):
        for line in lines:
            groups[key(line)][side].append(line)
    for lines in (old, new):
        lines[:] = [line for line in lines if not all(groups[key(line)])]
    for was, now in filter(all, groups.values()):
        yield from (([a], [b]) for a, b in zip(was, now)) if len(was) == len(now) else [(was, now)]


def _edited(old: list[_Line], new: list[_Line]) -> Iterator[Pair]:
    likeness = {
        (was, now): matcher.ratio()
        for was in old
        for now in new
        if was.code and (matcher := SequenceMatcher(None, was.code, now.code)).quick_ratio() >= _LEAST_LIKENESS
    }
    for was, now in sorted(likeness, key=likeness.__getitem__, reverse=True):
        if likeness[was, now] >= _LEAST_LIKENESS and was in old and now in new:
            old.remove(was)
            new.remove(now)
            yield [was], [now]


def _change(old: Sequence[_Line], new: Sequence[_Line], before: int | None, after: int | None) -> Change:
    first, *others = new or old
    name = first.source + (f" and {len(others)} like it" if others else "")
    return Change(name if new else f"{name} (before)", before, after, first.code)
