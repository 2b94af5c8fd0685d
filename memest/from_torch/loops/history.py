"""Decides, from the iterations that a loop has run, whether the next one would show anything new."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from memest.from_torch.loops.activity import Memory

_NEGLIGIBLE_GROWTH = 4096  # a few scalars for each step, as in a list of losses
_GROWING_ITERATIONS = 3


class Iteration(NamedTuple):
    number: int
    start: int  # its first event's position
    end: int
    calls: frozenset[Hashable]
    allocations: int
    allocated_bytes: int
    after: Memory
    effort: int  # stands for the time that it took, and is the same on any machine


class Growth(NamedTuple):
    per_iteration: int
    earlier: Iteration  # what it allocated and `latest` left alive is what the loop keeps
    latest: Iteration


class History:
    def __init__(self) -> None:
        self.iterations: list[Iteration] = []
        self.updates: list[Iteration] = []
        self.effort = 0
        self.repeats = False  # the last iteration did what an earlier one did, and left as much alive
        self._live_after: dict[Hashable, int] = {}
        self._max_bytes: dict[Hashable, int] = {}
        self._since_new_max = 0
        self._new_maxes_in_a_row = 0

    def add(self, iteration: Iteration) -> None:
        # Training is the same whichever model object does it, as when each fold builds a new one.
        calls = iteration.calls & {"backward", "update"} or iteration.calls
        kind, live = (calls, len(iteration.calls)), iteration.after.live_bytes
        work = kind, iteration.allocations, iteration.allocated_bytes
        self.repeats = work in self._live_after and live - self._live_after[work] <= _NEGLIGIBLE_GROWTH
        self._live_after[work] = live
        is_new_max = (
            kind not in self._max_bytes or iteration.allocated_bytes > self._max_bytes[kind] + _NEGLIGIBLE_GROWTH
        )
        self._max_bytes[kind] = max(iteration.allocated_bytes, self._max_bytes.get(kind, 0))
        self._since_new_max = 0 if is_new_max else self._since_new_max + 1
        self._new_maxes_in_a_row = self._new_maxes_in_a_row + 1 if is_new_max else 0
        self.effort += iteration.effort
        self.iterations.append(iteration)
        if "update" in calls:
            self.updates.append(iteration)

    def is_stable_for(self, count: int) -> bool:
        """Whether this many iterations in a row were no larger than an earlier one."""
        return self._since_new_max >= count

    @property
    def is_uneven(self) -> bool:
        """Its iterations do the same work on tensors of different sizes."""
        sizes = defaultdict(list)
        for each in self.iterations:
            sizes[each.calls, each.allocations].append(each.allocated_bytes)
        return any(max(alike) > 1.01 * min(alike) for alike in sizes.values())

    @property
    def ends_as_it_began(self) -> bool:
        """The next iteration starts from the same memory as the last one did."""
        if len(self.iterations) < 2:
            return False
        before, last = self.iterations[-2:]
        is_level = last.after.live_bytes - before.after.live_bytes <= _NEGLIGIBLE_GROWTH
        # The last batch stays alive, and its size may differ from one epoch to the next.
        holds_the_same = last.after.live_buffers <= before.after.live_buffers and len(self.iterations) > 2
        return len(before.calls) == len(last.calls) and not self._new_maxes_in_a_row and (is_level or holds_the_same)

    @property
    def allocates_more_each_time(self) -> bool:
        """As when a sequence gets one token longer in each iteration."""
        last = self.iterations[-_GROWING_ITERATIONS - 1 :]
        return self._new_maxes_in_a_row > _GROWING_ITERATIONS and len({each.calls for each in last}) == 1

    def growth(self) -> Growth | None:
        """How live memory grows, if it did so in each of the last iterations, or between the last optimizer steps."""
        if len(self.updates) in (0, len(self.iterations)):
            return _growth_over(self.iterations[-_GROWING_ITERATIONS - 1 :], 1)
        updates = self.updates[-_GROWING_ITERATIONS - 1 :]
        period = min((b.number - a.number for a, b in pairwise(updates)), default=1)
        return _growth_over(self.iterations[-_GROWING_ITERATIONS - 1 :], 1) or _growth_over(updates, period)

    def grows_much(self) -> bool:
        growth = self.growth()
        return growth is not None and growth.per_iteration > _NEGLIGIBLE_GROWTH


def _growth_over(last: Sequence[Iteration], period: int) -> Growth | None:
    """`period` is the number of iterations that each of these stands for."""
    if len(last) <= _GROWING_ITERATIONS:
        return None
    changes = [b.after.live_bytes - a.after.live_bytes for a, b in pairwise(last)]
    # When the batches differ in size the bytes go up and down, but the number of buffers still rises.
    keeps_buffers = all(b.after.live_buffers > a.after.live_buffers for a, b in pairwise(last))
    same_work = len({each.allocations for each in last[1:]}) == 1
    is_even = min(changes) > 0 and same_work and max(changes) <= 1.01 * min(changes)
    # The first steps also make gradients and optimizer state, which the median leaves out.
    per_iteration = int(median(changes)) // period
    return Growth(per_iteration, last[-3], last[-1]) if (keeps_buffers or is_even) and per_iteration > 0 else None
