"""The rules that say which iterations of a loop need to run."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING

from memest.from_torch.loops.sources import largest_positions

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop, Progress

_MIN_TRAINING_STEPS = 3  # from step 3 on, the allocator reuses its blocks
_SHORT_LIST = 8  # such a list names phases or configurations, and each may differ
_MAX_ACCUMULATION_STEPS = 130
_MAX_STEPS_RUN_TO_BRANCH = 12  # when only long loops are cut
_MIN_STEPS_IF_GROWING = _MIN_STEPS_IF_RNG_USED = _STEPS_BEFORE_LOOKAHEAD = 6
# How many steps in a row must be no larger than an earlier one, when the steps differ in size.
_STABLE_STEPS_ON_RERUN, _STABLE_STEPS, _STABLE_STEPS_IF_UNEVEN = 2, 6, 40
# Limits on effort, which is about the number of allocations.
_SMALL_STEP_EFFORT = 130
_WHOLE_RERUN_EFFORT = 1_500
_WHOLE_LOOP_EFFORT = 8_000
_BRANCH_EFFORT = 5_000
_GROWTH_EFFORT = 12_000
_UNEVEN_STEPS_EFFORT = 50_000
_DECODING_EFFORT = 120_000
_LONG_LOOP_EFFORT = 200_000


class Cutter:
    def __init__(self, loop: Loop, progress: Progress) -> None:
        self._loop, self._history, self._progress = loop, loop.history, progress
        self._earlier = [each for each in progress.loops if each.place == loop.place and each is not loop]
        self._to_visit: list[int] | None = None
        self._no_skip_before = 0
        self._rng_state = random.getstate()

    def choose(self) -> int | None:
        """How many iterations to skip before the next one runs, or None to end the loop."""
        loop = self._loop
        if loop.remaining == 0 or self._must_run_all() or not self._has_settled():
            return 0
        for loader in loop.loaders:
            loader.look_ahead()
        if any(loader.has_waiting_batches for loader in loop.loaders):
            self._no_skip_before = loop.index + 2  # a wrapper around the loader may hold one batch in advance
        if loop.index < self._no_skip_before or loop.paces.is_undecided(loop.index - 1):
            return 0
        return self._skip_to_the_next_visit()

    def _must_run_all(self) -> bool:
        loop, history, progress = self._loop, self._history, self._progress
        if loop.source.sequences and len(loop.source.sequences[0]) <= _SHORT_LIST:
            return True
        done = progress.activity.updates if history.updates else len(history.iterations)
        if done < progress.min_steps and (history.updates or not loop.is_outer):
            return True
        is_filling_state = done < progress.activity.updates_to_fill_state + _MIN_STEPS_IF_GROWING
        if history.updates and is_filling_state and history.grows_much():
            return True
        last = history.iterations[-1]
        if loop.source.length is None:
            return progress.cut_only_long_loops and last.allocations > 0 and history.effort < _LONG_LOOP_EFFORT // 4
        whole = _WHOLE_RERUN_EFFORT if self._earlier else _WHOLE_LOOP_EFFORT
        limit = _LONG_LOOP_EFFORT if progress.cut_only_long_loops else whole
        return last.allocations > 0 and loop.source.length * last.effort <= limit

    def _has_settled(self) -> bool:
        loop, history, count = self._loop, self._history, len(self._history.iterations)
        if not loop.is_step_loop:
            return False
        if loop.is_decoding and history.allocates_more_each_time:
            return history.effort > _DECODING_EFFORT
        if history.grows_much():
            is_known = loop.is_outer or any(each.extrapolations for each in self._earlier)
            return is_known or (count >= _MIN_STEPS_IF_GROWING and history.effort >= _GROWTH_EFFORT)
        if loop.is_outer and history.ends_as_it_began:
            return not history.updates or self._progress.activity.updates >= _MIN_TRAINING_STEPS
        if count < _MIN_TRAINING_STEPS and ("backward" in history.iterations[-1].calls or count == 1):
            return False
        return history.effort > _UNEVEN_STEPS_EFFORT or self._sizes_have_settled()

    def _sizes_have_settled(self) -> bool:
        loop, history = self._loop, self._history
        if (self._earlier or loop.is_outer) and history.is_stable_for(_STABLE_STEPS_ON_RERUN):
            return True
        if loop.loaders or loop.source.sequences:  # the largest batch will be looked for
            return history.repeats or len(history.iterations) >= _STEPS_BEFORE_LOOKAHEAD
        if history.is_uneven and not (self._earlier or loop.is_outer):
            return history.is_stable_for(_STABLE_STEPS_IF_UNEVEN)
        may_draw_sizes = len(history.iterations) < _MIN_STEPS_IF_RNG_USED and random.getstate() != self._rng_state
        return (history.repeats and not may_draw_sizes) or history.is_stable_for(_STABLE_STEPS)

    def _skip_to_the_next_visit(self) -> int | None:
        loop, history = self._loop, self._history
        length, visits = loop.source.length, []
        branch = loop.paces.next_branch(loop.index, self._awaits_an_update())
        if branch and (length is None or branch.iteration < length):
            # The branch may wait for something real, such as a replay buffer that fills.
            is_cheap = history.iterations[-1].effort < _SMALL_STEP_EFFORT and history.effort < _BRANCH_EFFORT
            is_near = self._progress.cut_only_long_loops and branch.iteration - loop.index <= _MAX_STEPS_RUN_TO_BRANCH
            if is_near or (is_cheap and not loop.source.can_skip):
                return 0
            visits.append(branch.iteration)
        elif self._awaits_an_update():
            return 0
        if loop.source.can_skip and length is not None:
            if self._to_visit is None:
                self._to_visit = largest_positions(loop.source.sequences, loop.index)
            visits += [each for each in (*self._to_visit, length - 1) if each >= loop.index]
        if not visits:
            return None
        if branch and min(visits) == branch.iteration:
            branch.counter.visits += 1
            self._no_skip_before = branch.iteration + 2  # the step after a change is the first to run with its effects
        return min(visits) - loop.index

    def _awaits_an_update(self) -> bool:
        """A library may accumulate gradients over many batches."""
        history = self._history
        accumulates = "backward" in history.iterations[-1].calls and self._progress.activity.has_optimizer
        waits = accumulates and len(history.updates) < 2 and not self._loop.source.can_skip
        return waits and len(history.iterations) < _MAX_ACCUMULATION_STEPS
