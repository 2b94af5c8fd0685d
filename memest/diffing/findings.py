"""What a diff finds, as frozen data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Change:
    """A size in both reports. None stands for one that a report doesn't give."""

    name: str
    before: int | None
    after: int | None
    detail: str = ""  # a layer's type, or a line's code

    @property
    def growth(self) -> int | None:
        return None if self.before is None or self.after is None else self.after - self.before


@dataclass(frozen=True, slots=True)
class SettingChange:
    name: str
    before: str
    after: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Findings:
    """What changed between two reports. Every size is in bytes, and each list has the largest change first."""

    model: str  # that of the later report
    answer: tuple[str, ...] = ()
    passed: bool | None = None  # whether the growth is surely within the limit; None if there is no limit
    incomplete: bool  # the later report didn't see the whole job
    peak: Change  # of allocated
    need: Change
    settings: tuple[SettingChange, ...]
    cards: tuple[SettingChange, ...]  # those of `compare` whose verdict has changed
    parts: tuple[Change, ...]  # of the peak
    steps: tuple[Change, ...]  # the peak of each kind of step
    layers: tuple[Change, ...]
    lines: tuple[Change, ...]
    lines_are_whole: bool  # a line's size is all that it has alive at the peak, not just its largest tensor
    notes: tuple[str, ...]  # why the layers or the lines are missing

    def __repr__(self) -> str:
        return f"<Diff: peak.growth={self.peak.growth}, need.growth={self.need.growth}, passed={self.passed}>"


def weight(change: Change) -> int:
    """What changes are ranked by."""
    return abs((change.after or 0) - (change.before or 0))


def ranked(changes: Iterable[Change]) -> tuple[Change, ...]:
    return tuple(sorted(filter(weight, changes), key=weight, reverse=True))
