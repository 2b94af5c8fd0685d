"""Finds the iteration in which a step's own memory and what the loop keeps add up to most.

Neither need be at its greatest there, as when a list fills and is cleared while a length follows a schedule.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from memest.from_torch.loops.dry.dry_loop import DryLoop
from memest.from_torch.loops.dry.points import Point, Points
from memest.from_torch.loops.dry.program import Pass
from memest.from_torch.loops.evenness import Evenness, least_that_matters
from memest.from_torch.loops.kinds import counts_of
from memest.from_torch.loops.sources import Source

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop


class _Peak(NamedTuple):
    likely: float
    at_most: float
    iteration: int


class JointPeaks:
    def __init__(self, loop: Loop, source: Source, evenness: Evenness) -> None:
        self._loop, self._source, self._evenness = loop, source, evenness
        self._highest = 0
        self._expected: Points | None = None
        self._differs_within_an_iteration = False
        # For each size that has run, the most that its step can take beside what is kept.
        self._own_bytes = defaultdict[Hashable, dict[float, float]](dict)

    def expect(self, dry: DryLoop, per_item: Mapping[Hashable, float]) -> Points:
        """For the dry loop to fill, with what the next real iteration will do."""
        self._expected = self._new_points(dry, per_item, 0)
        return self._expected

    def note_real_iteration(self, is_as_predicted: bool) -> None:
        """An epoch has many points, and none of them was above its peak."""
        points, self._expected, peak = self._expected, None, self._loop.peak_bytes
        self._highest = max(self._highest, peak)
        if self._loop.growth.has_risen:  # something else stays alive now
            self._own_bytes.clear()
        elif points and is_as_predicted:
            self._differs_within_an_iteration |= points.differ_in_kept
            for key, front in points.pareto_fronts().items():
                own = self._own_bytes[key]
                own |= {each.size: min(own.get(each.size, math.inf), peak - each.kept) for each in front}

    def wanted(self, dry: DryLoop, ahead: Pass, per_item: Mapping[Hashable, float]) -> list[int]:
        """The iteration with the highest likely peak, and any that may be above it, unless they add too little."""
        growth = self._loop.growth.bytes_for(counts_of(dry.program, ahead.kinds), {})
        most_held = sum(size * _longest(ahead, dry.size_of_length(key)) for key, size in per_item.items())
        if growth + most_held <= _tolerance(self._highest) and not self._differs_within_an_iteration:
            return []
        points = self._new_points(dry, per_item, growth / max(1, ahead.iterations))
        dry.look_ahead(islice(self._source.ahead(), ahead.iterations), ahead.work, None, points)
        by_kind = [[*_peaks(front, self._own_bytes[key])] for key, front in points.pareto_fronts().items()]
        peaks = [*chain(*by_kind)]
        highest, at = max(((each.likely, each.iteration) for each in peaks), default=(0, 0))
        is_new = highest > self._highest + _tolerance(self._highest)
        top = max(highest, self._highest)
        # An epoch's peak may be that of any kind of step in it, so each kind runs where it would be highest.
        bests = (max(each) for each in by_kind if self._differs_within_an_iteration)
        of_kinds = [each.iteration for each in bests if each.likely > self._highest + _tolerance(self._highest)]
        return [at] * is_new + of_kinds + [each.iteration for each in peaks if each.at_most > top + _tolerance(top)]

    def _new_points(self, dry: DryLoop, per_item: Mapping[Hashable, float], per_iteration: float) -> Points:
        lengths = dry.lengths()
        outside = self._loop.kept_bytes - sum(per_item.get(key, 0) * length for key, length in lengths.items())
        no_sizes = self._evenness.inert | {dry.size_of_length(key) for key in lengths}
        return Points(outside, per_iteration, per_item, no_sizes, _tolerance(self._loop.progress.tally.peak_bytes))


def _tolerance(peak: float) -> float:
    """It is lost twice, in the points' resolution and in the choice among them."""
    return least_that_matters(round(peak)) / 2


def _longest(ahead: Pass, number: int) -> float:
    return max([0, *(each.ranges[number].most for each in ahead.kinds.values() if number in each.ranges)])


def _peaks(front: Sequence[Point], own_bytes: Mapping[float, float]) -> Iterator[_Peak]:
    """A step's memory is taken to rise with its size at one rate or ever more steeply, as a tensor's bytes do."""
    sizes = sorted(own_bytes)
    own = list(accumulate((own_bytes[each] for each in reversed(sizes)), min))[::-1]
    slope = (own[-1] - own[0]) / (sizes[-1] - sizes[0]) if len(sizes) > 1 else None
    for size, kept, iteration in front:
        if not sizes or size > sizes[-1]:
            yield _Peak(0, math.inf, iteration)
        elif size < sizes[0]:
            likely = 0 if slope is None else kept + max(0, own[0] - slope * (sizes[0] - size))
            yield _Peak(likely, kept + own[0], iteration)
        else:
            peak = kept + float(np.interp(size, sizes, own))
            yield _Peak(peak, peak, iteration)
