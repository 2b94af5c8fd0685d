"""One run of one loop, and the rule that says which of its iterations need to run."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from memest.from_torch.script.activity import Activity, Memory
from memest.from_torch.script.loops.counters import Counter, Paces
from memest.from_torch.script.loops.history import Growth, History, Iteration
from memest.from_torch.script.loops.sources import Source, largest_positions

_LEAST_TRAINING_STEPS = 3  # the third is the first whose blocks lie where later ones will
_SHORT_LIST = 8  # such a list names phases or configurations, and each may differ
_SAME_WITHOUT_A_MODEL = 200  # a loop that calls no model is only cut after this many iterations
_MOST_BEFORE_AN_UPDATE = 130
# Limits on effort, which is about the number of allocations.
_CHEAP = 1_500
_EFFORT_FOR_A_BRANCH = 5_000
_EFFORT_FOR_GROWTH = 12_000
_EFFORT_FOR_CHANGING_WORK = 60_000
_EFFORT_WHEN_PATIENT = 200_000


class Loader(Protocol):
    has_waiting_batches: bool

    def look_ahead(self) -> None: ...


class Extrapolation(NamedTuple):
    """Memory that the skipped iterations would have kept."""

    growth: Growth
    size: int


@dataclass(eq=False)
class Progress:
    """What the loops of one run share."""

    activity: Activity
    least_steps: int = 0
    is_patient: bool = False  # run every loop to its end unless that takes long
    loops: list[Loop] = field(default_factory=list)  # those that ran a model, in the order of their first iterations
    last_use: dict[Counter, int] = field(default_factory=dict)  # counters, with the value of `uses` at their last use
    last_fetch: dict[Loader, int] = field(default_factory=dict)
    uses: int = 0
    steps_run: int = 0
    steps_covered: int = 0  # with those that were skipped


class Loop:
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
        self.lengthens = False  # it trains nothing and works harder each time, as generation does
        self.has_gradients_on = False
        self.end = 0
        self._progress, self._activity = progress, progress.activity
        self._paces = Paces()
        self._loaders: dict[Loader, None] = {}
        self._to_visit: list[int] | None = None
        self._resting_until = 0
        self._start: tuple[int, int, int, int, int, Memory] | None = None
        self._idle_iterations = 0

    @property
    def is_of_steps(self) -> bool:
        """False for a loop that walks through the parts of one model."""
        calls = [each.calls for each in self.history.iterations]
        trains = any("backward" in each or "generate" in each for each in calls)
        return trains or self.is_over_loader or len(set(calls)) < len(calls)

    @property
    def remaining(self) -> int | None:
        return None if self.source.length is None else self.source.length - self.index

    def advance(self) -> int | None:
        """Call it before each iteration. Returns how many iterations to skip first, or None to end the loop."""
        skip = self._choose() if self.close_iteration() else 0
        if skip is None:
            self.was_cut = True
            self._skip(self.remaining or 0)
            return None
        if skip:
            self._skip(skip)
        progress, meter = self._progress, self._activity.meter
        counts = progress.steps_run, progress.steps_covered
        self._start = self._activity.clock, progress.uses, meter.position(), *counts, meter.read()
        self.index += 1
        return skip

    def close_iteration(self) -> bool:
        """Returns whether the iteration that has just ended did work that counts."""
        if self._start is None:
            return False
        progress, activity = self._progress, self._activity
        (clock, uses, position, run, covered, before), self._start = self._start, None
        self.end = activity.meter.position()
        if activity.clock == clock and not self._is_long_without_a_model(position):
            return False
        now = activity.meter.read()
        calls: frozenset[Hashable] = activity.calls_since(clock)
        work = now.allocations - before.allocations, now.allocated_bytes - before.allocated_bytes
        if not self.history.iterations:
            progress.loops.append(self)
        self.history.add(Iteration(self.index - 1, position, self.end, calls, *work, now))
        self._loaders.update((loader, None) for loader, at in progress.last_fetch.items() if at > uses)
        for counter in (counter for counter, at in progress.last_use.items() if at > uses):
            self._paces.note(counter, self.index - 1)
            if "update" in calls and len(self.history.updates) < len(self.history.iterations):
                counter.note_update()
        if progress.steps_run > run:
            self.is_outer = True
            self.steps_each = progress.steps_covered - covered
            # Growth that comes from the inner loop was only seen for the steps that ran.
            grows_inside = any(loop.growth and loop.end > position for loop in progress.loops if loop is not self)
            self.growth_steps = progress.steps_run - run if grows_inside else self.steps_each
        elif self.is_of_steps:
            progress.steps_run += 1
            progress.steps_covered += 1
        self.last_step = progress.steps_covered
        self.lengthens |= self.history.works_harder_each_time and "backward" not in calls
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
        return self._idle_iterations > _SAME_WITHOUT_A_MODEL and is_counted

    def _choose(self) -> int | None:
        remaining = self.remaining
        if remaining == 0 or self._must_run_all() or not self._has_settled():
            return 0
        for loader in self._loaders:
            loader.look_ahead()
        if any(loader.has_waiting_batches for loader in self._loaders):
            self._resting_until = self.index + 2  # a wrapper around the loader may hold one batch in advance
        if self.index < self._resting_until or self._paces.is_undecided(self.index - 1):
            return 0
        return self._skip_to_the_next_visit()

    def _must_run_all(self) -> bool:
        progress, remaining, last = self._progress, self.remaining, self.history.iterations[-1]
        if self.source.sequences and len(self.source.sequences[0]) <= _SHORT_LIST:
            return True
        if self.history.updates or not self.is_outer:
            done = self._activity.updates if self.history.updates else len(self.history.iterations)
            if done < progress.least_steps:
                return True
        effort = _EFFORT_WHEN_PATIENT if progress.is_patient else _CHEAP
        if remaining is None:
            return progress.is_patient and last.allocations > 0 and self.history.effort < effort // 4
        return (remaining + self.index) * last.effort <= effort and last.allocations > 0

    def _has_settled(self) -> bool:
        history, count = self.history, len(self.history.iterations)
        earlier = [loop for loop in self._progress.loops if loop.place == self.place and loop.skipped]
        if history.grows_much():
            is_known = any(loop.extrapolations for loop in earlier)
            effort = _EFFORT_FOR_CHANGING_WORK if history.works_harder_each_time else _EFFORT_FOR_GROWTH
            return self.is_of_steps and (is_known or self.is_outer or (count >= 6 and history.effort >= effort))
        if self.is_outer and history.ends_as_it_began:
            return not history.updates or self._activity.updates >= _LEAST_TRAINING_STEPS
        if not (history.repeats or history.is_quiet(bool(earlier)) or history.effort > _EFFORT_FOR_CHANGING_WORK):
            return False
        return self.is_of_steps and (count >= _LEAST_TRAINING_STEPS or "backward" not in history.iterations[-1].calls)

    def _skip_to_the_next_visit(self) -> int | None:
        length, visits = self.source.length, []
        if (branch := self._paces.next_branch(self.index, self._awaits_an_update())) and (
            length is None or branch[0] < length
        ):
            iteration, counter = branch
            # The branch may wait for something real, such as a replay buffer that fills.
            if not self.source.can_skip and self.history.effort < _EFFORT_FOR_A_BRANCH and self._is_cheap():
                return 0
            visits.append(iteration)
        elif self._awaits_an_update():
            return 0
        if self.source.can_skip and length is not None:
            if self._to_visit is None:
                self._to_visit = largest_positions(self.source.sequences, self.index)
            visits += [each for each in (*self._to_visit, length - 1) if each >= self.index]
        if not visits:
            return None
        if branch and min(visits) == iteration:
            counter.visits += 1
            self._resting_until = iteration + 2  # the step after a change is the first to run with its effects
        return min(visits) - self.index

    def _is_cheap(self) -> bool:
        return 0 < self.history.iterations[-1].allocations < 100

    def _awaits_an_update(self) -> bool:
        """A library may accumulate gradients over many batches."""
        history = self.history
        accumulates = "backward" in history.iterations[-1].calls and self._activity.has_optimizer
        waits = accumulates and len(history.updates) < 2 and not self.source.can_skip
        return waits and len(history.iterations) < _MOST_BEFORE_AN_UPDATE

    def _skip(self, count: int) -> None:
        self.index += count
        self.skipped += count
        self._progress.steps_covered += count * self.steps_each
        self.last_step = self._progress.steps_covered
        self._paces.skip_to(self.index)
        if count and (growth := self.history.growth()):
            size = count * growth.per_iteration * self.steps_each // self.growth_steps
            self.extrapolations.append(Extrapolation(growth, size))
