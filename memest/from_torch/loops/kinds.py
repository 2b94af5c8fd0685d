"""The kinds of iteration that have run for real, with the sizes at which they did."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import reduce
from operator import or_
from typing import NamedTuple

from memest.from_torch.loops.dry.dry_loop import DryLoop, State
from memest.from_torch.loops.dry.program import Kind, Numbering, Occurrence, Program, Range
from memest.from_torch.loops.evenness import Evenness
from memest.from_torch.loops.laws import ITERATIONS, Counts
from memest.from_torch.loops.observed import Observed, Side
from memest.from_torch.loops.records import Iteration
from memest.units import MIB


class Prediction(NamedTuple):
    """What the dry loop says of the real iteration that is running."""

    kinds: dict[Kind, Occurrence]
    marks: int
    counts: Counts
    sides: set[Side]
    state: State | None  # None if the dry loop is yet to see some of the code at work
    inner_lengths: Mapping[str, int]  # that it took for granted, by site
    sides_taken: int  # how many had been, before the iteration
    skips_unvisited_calls: bool

    @classmethod
    def of(cls, dry: DryLoop, kinds: dict[Kind, Occurrence], state: State, observed: Observed) -> Prediction:
        program, known = dry.program, None if dry.read.is_provisional else state
        marks = reduce(or_, (kind.marks for kind in kinds), 0)
        sides = {side for bit, side in program.marks.items() if side and marks >> bit & 1}
        taken_for_granted = dry.read.lengths_used, observed.sides_taken, dry.read.sightings.skips_unvisited_calls
        return cls(kinds, marks, counts_of(program, kinds), sides, known, *taken_for_granted)

    def may_have_missed_calls(self, observed: Observed) -> bool:
        return self.skips_unvisited_calls and self.sides_taken < observed.sides_taken

    def holds_with(self, lengths: Mapping[str, int]) -> bool:
        return all(lengths.get(site, 1) == length for site, length in self.inner_lengths.items())


def counts_of(program: Program, kinds: Mapping[Kind, Occurrence]) -> Counts:
    counts = Counter[Hashable](dict.fromkeys(program.marks, 0))
    for kind, occurrence in kinds.items():
        counts[ITERATIONS] += occurrence.times * (kind.loop == program.loop)
        counts.update({bit: occurrence.times for bit in program.marks if kind.marks >> bit & 1})
    return counts


class Unfinished(NamedTuple):
    """A number that may still change after the iterations that the dry loop had time for."""

    followed: int  # how many those were
    rises: bool


class KindsRun:
    def __init__(self, numbering: Numbering) -> None:
        self.ranges: dict[Kind, dict[int, Range]] = {}
        self.evenness = Evenness()
        self.unfinished: dict[int, Unfinished] = {}  # by the size's number
        self.unfinished_passes = 0
        self._numbering, self._marks = numbering, 0

    def new_marks(self, prediction: Prediction) -> int:
        """Those that no earlier iteration passed. The first iterations have nothing to differ from."""
        return prediction.marks & ~self._marks if self.ranges else 0

    def note_marks(self, prediction: Prediction, measured: Iteration | None) -> None:
        numbering = self._numbering
        if self.ranges and measured and measured.rise > self.evenness.usual_rise + MIB:
            numbering.found_heavy |= prediction.marks & ~numbering.light_marks_run
        numbering.light_marks_run |= prediction.marks
        self._marks |= prediction.marks

    @property
    def followed_in_part(self) -> int | None:
        """After how many iterations a size may still change. A count that rose while memory didn't is no size."""
        sizes = {x: each for x, each in self.unfinished.items() if not (each.rises and self.evenness.rose_alone(x))}
        return min((each.followed for x, each in sizes.items() if x not in self.evenness.inert), default=None)

    def forget(self, prediction: Prediction) -> None:
        """Once more memory stays alive, each kind of iteration has a higher peak than when it ran."""
        self.ranges.clear()
        self._numbering.light_marks_run = prediction.marks

    def run_again(self, prediction: Prediction) -> None:
        for kind in prediction.kinds:
            self.ranges.pop(kind, None)

    def add(self, prediction: Prediction, measured: Iteration | None) -> None:
        sizes: dict[int, float] = {}
        for kind, occurrence in prediction.kinds.items():
            known = self.ranges.setdefault(kind, {})
            for number, new in occurrence.ranges.items():
                old = known.get(number, Range())
                known[number] = Range(min(old.least, new.least), -1, max(old.most, new.most), -1)
                sizes |= {number: new.most} if math.isfinite(new.most) else {}
        if measured and measured.allocations and (measured.has_steps or not measured.has_short_batch):
            # How much an epoch allocates depends on how many of its steps ran.
            allocated = 0 if measured.has_steps else measured.allocated_bytes
            self.evenness.add(frozenset(prediction.kinds), sizes, allocated, measured.rise)
