"""One run of one loop: what its iterations did, and which of them were skipped."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

from memest.from_torch.loops.activity import Activity, Memory
from memest.from_torch.loops.counters import Counter, Paces
from memest.from_torch.loops.cutting import Cutter
from memest.from_torch.loops.history import Growth, History, Iteration
from memest.from_torch.loops.sources import Source

_EFFORT_OF_AN_ITERATION = 30
_MIN_ITERATIONS_WITHOUT_MODEL = 200  # a loop that calls no model is only cut after this many iterations


class Loader(Protocol):
    @property
    def has_waiting_batches(self) -> bool: ...

    def look_ahead(self) -> None: ...


class Extrapolation(NamedTuple):
    """Memory that the skipped iterations would have kept."""

    growth: Growth
    size: int


@dataclass(eq=False)
class Progress:
    """What the loops of one run share."""

    activity: Activity
    min_steps: int = 0
    cut_only_long_loops: bool = False  # run every loop to its end unless that takes long
    loops: list[Loop] = field(default_factory=list)  # those that ran a model, in the order of their first iterations
    last_use: dict[Counter, int] = field(default_factory=dict)  # counters, with the value of `uses` at their last use
    last_fetch: WeakKeyDictionary[Loader, int] = field(default_factory=WeakKeyDictionary)
    uses: int = 0
    other_effort: int = 0  # spent on iterations and on loading data, in units of one allocation
    steps_run: int = 0
    steps_covered: int = 0  # with those that were skipped


class Loop:
    """It outlives the loop, so it holds nothing of the script's that may be on the GPU."""

    def __init__(self, progress: Progress, place: str, source: Source | None = None) -> None:
        self.place = place
        self.source = source or Source()
        self.index = 0  # of the next iteration
        self.skipped = 0
        self.was_cut = False
        self.is_outer = False  # it holds another loop of steps, as an epoch does
        self.is_over_loader = False
        self.is_while = False
        self.history = History()
        self.extrapolations: list[Extrapolation] = []
        self.growth: Growth | None = None
        self.first_step = self.last_step = progress.steps_covered  # counted over the whole run, skipped ones too
        self.step_of_growth = 0
        self.steps_each = 1  # of the innermost loop, for each iteration of this one
        self.growth_steps = 1  # how many steps made the growth of one iteration
        self.is_decoding = False  # it trains nothing and allocates more each time, as generation does
        self.was_cut_while_decoding = False  # when steps were skipped
        self.has_gradients_on = False
        self.end = 0
        self._progress, self._activity = progress, progress.activity
        self.paces = Paces()
        self.loaders = WeakSet[Loader]()  # those that feed one iteration after another, unlike an epoch's
        self._fetched = WeakSet[Loader]()
        self._cutter: Cutter | None = None
        self._start: tuple[int, int, int, int, int, int, Memory] | None = None
        self._idle_iterations = 0

    @property
    def is_step_loop(self) -> bool:
        """False for a loop that walks through the parts of one model."""
        calls = [each.calls for each in self.history.iterations]
        trains = any("backward" in each or "generate" in each for each in calls)
        return trains or self.is_over_loader or len(set(calls)) < len(calls)

    @property
    def remaining(self) -> int | None:
        return None if self.source.length is None else self.source.length - self.index

    def advance(self, has_more_to_show: Callable[[], bool] = bool) -> int | None:
        """Call it before each iteration. Returns how many iterations to skip first, or None to end the loop."""
        skip = self._cutter.choose() if self.close_iteration() and self._cutter else 0
        if skip is None and has_more_to_show():
            skip = 0
        if skip is None:
            self.was_cut = True
            self._skip(self.remaining or 0)
            return None
        if skip:
            self._skip(skip)
        progress, meter = self._progress, self._activity.meter
        counts = progress.steps_run, progress.steps_covered, progress.other_effort
        self._start = self._activity.clock, progress.uses, meter.position(), *counts, meter.read()
        self.index += 1
        return skip

    def finish(self) -> None:
        self.close_iteration()
        self.source = self.source._replace(sequences=tuple(() for _ in self.source.sequences))

    def close_iteration(self) -> bool:
        """Returns whether the iteration that has just ended did work that counts."""
        if self._start is None:
            return False
        progress, activity = self._progress, self._activity
        (clock, uses, position, run, covered, other_effort, before), self._start = self._start, None
        self.end = activity.meter.position()
        if activity.clock == clock and not self._is_long_without_a_model(position):
            return False
        now = activity.meter.read()
        calls: frozenset[Hashable] = activity.calls_since(clock)
        work = now.allocations - before.allocations, now.allocated_bytes - before.allocated_bytes
        progress.other_effort += _EFFORT_OF_AN_ITERATION
        effort = work[0] + progress.other_effort - other_effort
        if not self.history.iterations:
            progress.loops.append(self)
            self._cutter = Cutter(self, progress)
        self.history.add(Iteration(self.index - 1, position, self.end, calls, *work, now, effort))
        fetched = [loader for loader, at in progress.last_fetch.items() if at > uses]
        self.loaders, self._fetched = WeakSet(each for each in fetched if each in self._fetched), WeakSet(fetched)
        for counter in (counter for counter, at in progress.last_use.items() if at > uses):
            self.paces.note(counter, self.index - 1)
            if "update" in calls and len(self.history.updates) < len(self.history.iterations):
                counter.note_update()
        if progress.steps_run > run:
            self.is_outer = True
            self.steps_each = progress.steps_covered - covered
            # Growth that comes from the inner loop was only seen for the steps that ran.
            grows_inside = any(loop.growth and loop.end > position for loop in progress.loops if loop is not self)
            self.growth_steps = progress.steps_run - run if grows_inside else self.steps_each
        elif self.is_step_loop:
            progress.steps_run += 1
            progress.steps_covered += 1
        self.last_step = progress.steps_covered
        may_generate = "backward" not in calls and not (self.is_outer or self.is_over_loader or self.source.sequences)
        self.is_decoding |= may_generate and self.history.allocates_more_each_time
        self.has_gradients_on = activity.had_gradients_on
        if self.history.grows_much() and not self.extrapolations:
            self.growth, self.step_of_growth = self.history.growth(), progress.steps_covered
        elif self.history.repeats and not self.extrapolations:
            self.growth = None
        return True

    def _is_long_without_a_model(self, position: int) -> bool:
        # A list may hold the parameters, and each of those needs its turn.
        has_called_one = bool(self.history.iterations and self.history.iterations[0].calls)
        if self.end == position or self.source.sequences or has_called_one:
            return False
        self._idle_iterations += 1
        is_counted = self.source.can_skip or self.is_over_loader or self.is_while
        return self._idle_iterations > _MIN_ITERATIONS_WITHOUT_MODEL and is_counted

    def _skip(self, count: int) -> None:
        self.index += count
        self.skipped += count
        self.was_cut_while_decoding |= self.is_decoding and self.history.allocates_more_each_time
        self._progress.steps_covered += count * self.steps_each
        self.last_step = self._progress.steps_covered
        self.paces.skip_to(self.index)
        if count and (growth := self.history.growth()):
            size = count * growth.per_iteration * self.steps_each // self.growth_steps
            self.extrapolations.append(Extrapolation(growth, size))
