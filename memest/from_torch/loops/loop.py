"""One run of one loop. It measures each real iteration, and has the others skipped once that is worth it."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator
from itertools import pairwise
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from memest.from_torch.gpu.record.source_lines import shown_line
from memest.from_torch.loops import doubts
from memest.from_torch.loops.activity import Memory
from memest.from_torch.loops.dry.variables import Scope
from memest.from_torch.loops.evenness import least_that_matters
from memest.from_torch.loops.growth import SMALL_GROWTH, Growth
from memest.from_torch.loops.laws import ITERATIONS
from memest.from_torch.loops.outlines import outline_of, pattern_of, sizes_of
from memest.from_torch.loops.progress import Batches, Progress
from memest.from_torch.loops.records import Iteration, Kept, KeptOverTime, LoopRecord
from memest.from_torch.loops.skipping import Skipper
from memest.from_torch.loops.sources import Source, endless, holds_layers, source_of
from memest.from_torch.loops.syntax import line_of
from memest.from_torch.loops.unforeseen import freeing_own_garbage, look_for_branches
from memest.notes import Text

# Limits on effort, which is about the number of allocations. A loop that takes less is run whole.
_WHOLE, _WHOLE_ON_RERUN, _WHOLE_WITHOUT_MODEL, _WHOLE_IF_ONLY_LONG_ARE_CUT = 8_000, 1_500, 50_000, 200_000
_WHOLE_IF_DECISIVE = 1_000_000  # on a real GPU, which takes a few minutes for it
_EFFORT_OF_AN_ITERATION = 30
_STEPS_OF_A_LONG_LOOP = 64
_SHORT = 3  # iterations; skipping needs as many real ones
_MIN_ITERATIONS_WITHOUT_MODEL = _STEPS_OF_DECODING = 8


class _Start(NamedTuple):
    position: int
    clock: int
    memory: Memory
    effort: int
    live_bytes: int
    steps_run: int
    steps_covered: int
    fetches: int
    selections: int
    short_batches: int


class Loop:
    # These exist once it has used the GPU.
    record: LoopRecord
    growth: Growth
    _last: Iteration

    def __init__(self, progress: Progress, site: str, variables: FunctionType) -> None:
        self.site, self.index = site, 0  # of the next iteration
        self.first_tick = progress.observed.tick + 1
        self.length: int | None = None
        self.may_be_cut = True
        self.has_used_gpu = False
        self.uses_a_loader = False  # in its own iterations, or in those of a loop inside
        self.selects_by_values = False
        self.fed_by: dict[Batches, int] = {}  # how many batches the last iteration took, from loaders that go on
        self.peak_bytes = self.effort = 0
        self.skips: list[tuple[int, int]] = []  # where each was, and how long
        self.progress, self._variables = progress, variables
        self._items: Iterator[Any] | Source | None = None
        self._outlines: list[Any] = []
        self._is_fed_through_items = False
        self._start: _Start | None = None
        self._served = WeakKeyDictionary[Batches, int]()
        self._skipper: Skipper | None = None
        self._earlier_peak = self._steps_each = 0
        self._stopped_the_collector = self._was_read = False
        self._kept = KeptOverTime()
        self._before_a_blind_skip: int | None = None  # the last real iteration before one that may have passed the end

    @property
    def remaining(self) -> int | None:
        return None if self.length is None else self.length - self.index

    @property
    def is_long(self) -> bool:
        return self.may_be_cut and (self.remaining or 0) > _STEPS_OF_A_LONG_LOOP

    @property
    def earlier_length(self) -> int:
        """That of the longest earlier run which was not cut."""
        earlier = (x for x in self.progress.loops if x.place == self.record.place and x is not self.record)
        return max((len(each.iterations) for each in earlier if not each.was_cut), default=0)

    @property
    def elements_in_an_item(self) -> int:
        return sum(sizes_of(self._outlines[-1])) if self._outlines else 0

    @property
    def is_being_cut(self) -> bool:
        return self._skipper is not None

    @property
    def scope(self) -> Scope:
        return Scope.of(self._variables)

    @property
    def place(self) -> str:
        return shown_line(line_of(self.site))

    @property
    def may_decode(self) -> bool:
        """Whether a small tensor that gets longer may be the input of the next step, and not the last batch."""
        return not (self.record.is_outer or self.record.is_over_loader)

    @property
    def decodes_to_an_unknown_end(self) -> bool:
        """Whether a tensor gets longer, and accounts for all that the last iterations differ in."""
        if self.remaining is not None or not self.growth.lengthens_a_tensor:
            return False
        last = self.record.iterations[-_STEPS_OF_DECODING:]
        only_rises = all(a.allocated_bytes <= b.allocated_bytes for a, b in pairwise(last))
        return only_rises and len(last) == _STEPS_OF_DECODING

    @property
    def decodes_in_a_full_window(self) -> bool:
        """Whether the steps grew with a tensor that gets longer, and have stopped, as on `tokens[:, -window:]`."""
        if self.remaining is None or not self.growth.lengthens_a_tensor:
            return False
        more = [b.allocated_bytes - a.allocated_bytes for a, b in pairwise(self.record.iterations[1:])]
        negligible = least_that_matters(self.progress.tally.peak_bytes)
        return len(more) > _SHORT and min(more) > 0 and max(more[-_SHORT:]) * self.remaining < negligible

    def doubt(self, text: Text) -> None:
        self.progress.doubts[self.site] = text

    def over(self, items: Iterator[Any], length: int | None) -> Loop:
        self._items, self.length = items, length
        return self

    def __iter__(self) -> Loop:
        return self

    def __next__(self) -> Any:
        """This is no generator, which would keep each item alive until the next one is made."""
        if not self.advance():
            raise StopIteration
        fetches = self.progress.thread.fetches
        self.progress.items_taken += self.length is not None
        try:
            item = next(self._items)  # type: ignore[arg-type]
        except StopIteration:
            self.index -= 1
            raise
        if self._skipper is None and (self.has_used_gpu or self.index == 1):
            self.may_be_cut &= not holds_layers(item)
            self._is_fed_through_items = self.progress.thread.fetches != fetches
            if self.may_be_cut:
                self._outlines = [*self._outlines[-1:], outline_of(item, self.progress.number_in)]
                self.progress.note_sizes(self._outlines)
        return item

    def advance(self) -> bool:
        """Call it before each iteration. Returns whether the loop goes on."""
        progress, start = self.progress, self._start
        if start and not self.has_used_gpu and start.position == progress.activity.meter.position():
            self.index += 1
            return True
        with progress.busy(), progress.tally.without_refusals():
            if self._close_iteration() and not self._skip():
                return False
            self._open_iteration()
        return True

    def finish(self, error: BaseException | None = None) -> None:
        progress = self.progress
        progress.observed.note_length(self.site, self.index)
        with progress.busy():
            self._close_iteration()
            if self.has_used_gpu:
                progress.runs[self.site] += 1
                self._note_kept(self.record)
                self._doubt_a_missed_end()
            if self._skipper:
                self._skipper.finish()
            progress.forcing.end_loop(self, error)
            progress.forcing.withdraw(self)
        if self._stopped_the_collector:
            gc.enable()
        if self.has_used_gpu and self.record.garbage:
            gc.collect()
            progress.tally.free_garbage()
        self._items = self._skipper = None
        self._outlines, self.fed_by = [], {}

    def _open_iteration(self) -> None:
        progress, activity = self.progress, self.progress.activity
        progress.observed.tick += 1
        self._note_peak()
        self.peak_bytes = progress.tally.live_bytes
        if self.has_used_gpu:
            self.growth.begin(self._skipper.lengths if self._skipper else {})
            self._served = WeakKeyDictionary(progress.thread.fetched)
        now = activity.meter.position(), activity.thread.clock, activity.meter.read()
        counts = progress.effort, progress.tally.live_bytes, progress.steps_run, progress.steps_covered
        self._start = _Start(*now, *counts, progress.thread.fetches, progress.selections, progress.short_batches)
        self.index += 1

    def _note_peak(self) -> None:
        peak = self.progress.tally.advance()
        for loop in self.progress.thread.running:
            loop.peak_bytes = max(loop.peak_bytes, peak)

    def _close_iteration(self) -> bool:
        """Returns whether there was one."""
        progress, activity, start = self.progress, self.progress.activity, self._start
        self._start, position = None, activity.meter.position()
        if start is None or (start.position == position and not self.has_used_gpu):
            return False
        self._note_peak()
        record = self.record if self.has_used_gpu else self._begin_record(start)
        now, calls = activity.meter.read(), activity.calls_since(start.clock)
        progress.other_effort += _EFFORT_OF_AN_ITERATION
        self.effort += progress.effort - start.effort
        work = now.allocations - start.memory.allocations, now.allocated_bytes - start.memory.allocated_bytes
        has_steps, is_short = progress.steps_run > start.steps_run, progress.short_batches > start.short_batches
        rise = self.peak_bytes - start.live_bytes
        iteration = Iteration(start.position, position, calls, *work, rise, has_steps, is_short)
        if start.position != position:
            record.iterations.append(iteration)
        fetched = progress.thread.fetched.items()
        self.fed_by = {x: n - self._served[x] for x, n in fetched if x in self._served and n > self._served[x]}
        record.is_over_loader |= bool(self.fed_by) or self._is_fed_through_items
        self.uses_a_loader |= record.is_over_loader or progress.thread.fetches != start.fetches
        self.selects_by_values |= progress.selections != start.selections
        record.end, record.has_gradients_on = position, activity.had_gradients_on
        if has_steps:
            record.is_outer, self._steps_each = True, progress.steps_covered - start.steps_covered
        elif start.position != position and record.is_step_loop:
            progress.steps_run += 1
            progress.steps_covered += 1
        record.last_step = progress.steps_covered
        progress.forcing.end_iteration(self, self.peak_bytes, self._earlier_peak, self.remaining)
        self._earlier_peak, self._last = self.peak_bytes, iteration
        return True

    def _begin_record(self, start: _Start) -> LoopRecord:
        progress = self.progress
        self.record = LoopRecord(line_of(self.site), self.length, start.steps_covered)
        self.growth, self.has_used_gpu = Growth(progress.tally, progress.makers_in_use[self.site]), True
        if not any(each.has_used_gpu for each in progress.thread.running if each is not self):
            progress.tally.first_loop_position = start.position
        progress.loops.append(self.record)
        progress.observed.on_the_gpu.add(self.site)
        # memest makes so many objects that Python would free tensors in cycles far sooner than it does in a real run.
        self._stopped_the_collector = gc.isenabled()
        gc.disable()
        return self.record

    def _skip(self) -> bool:
        record, growth = self.record, self.growth
        if self._skipper is None and self._is_worth_cutting(record):
            self._skipper = Skipper(self, self._source())
        elif self._skipper is None and self._is_worth_reading(record):
            with freeing_own_garbage():
                self._was_read = look_for_branches(self, pattern_of(self._outlines))
        skipper = None if self.progress.forcing.counts_iterations_of(self) else self._skipper
        effort, may_pass_the_end = self.progress.effort, self.decodes_to_an_unknown_end
        count = skipper.advance(self._last) if skipper else 0
        self.effort += self.progress.effort - effort
        if skipper is None and self.may_be_cut:
            growth.observe({ITERATIONS: 1}, {}, self.remaining, self.may_decode)
        record.is_decoding |= growth.lengthens_a_tensor and self.may_decode and "backward" not in self._last.calls
        in_skip = skipper.kept_in_skip if skipper and count else 0
        note = self._kept.note_no_rise if skipper and skipper.only_replaces_items else self._kept.note
        note(record.last_step - record.first_step, self.kept_bytes - in_skip, self._earlier_peak, 0)
        if count:
            self._before_a_blind_skip = len(record.iterations) - 1 if may_pass_the_end else None
            self.skips.append((self.index, count))
            self.index += count
            record.skipped += count
            record.skipped_at.append(record.end)
            self.progress.steps_covered += (steps := count * (self._steps_each or 1))
            record.last_step = self.progress.steps_covered
            note(record.last_step - record.first_step, self.kept_bytes, self._earlier_peak, steps)
        record.was_ended = count is None
        return count is not None

    def _doubt_a_missed_end(self) -> None:
        """A loop that ends right after such a skip would have ended within it, at a length that didn't run."""
        if self._before_a_blind_skip is not None:
            before, *after = self.record.iterations[self._before_a_blind_skip :]
            if all(each.allocated_bytes < before.allocated_bytes for each in after):
                why = "a tensor gets longer with each, and memest can't tell which length ends it"
                self.doubt(doubts.not_followed(self.place, self.skips[-1][0], why))

    def _is_worth_reading(self, record: LoopRecord) -> bool:
        is_new = not (self._was_read or self.progress.runs[self.site]) and self.remaining != 0
        return is_new and self.may_be_cut and (record.is_step_loop or record.is_outer)

    def _is_worth_cutting(self, record: LoopRecord) -> bool:
        progress, done, remaining = self.progress, len(record.iterations), self.remaining
        if not self.may_be_cut or (remaining is not None and remaining < _SHORT):
            return False
        trains = "update" in self._last.calls
        if (progress.activity.updates if trains else done) < progress.min_steps and (trains or not record.is_outer):
            return False
        limit = _WHOLE_ON_RERUN if progress.runs[self.site] else _WHOLE
        if not any(each.calls for each in record.iterations):
            # A thread that calls no model feeds one that does, which would wait for what is skipped.
            if done < _MIN_ITERATIONS_WITHOUT_MODEL or not progress.is_models_thread:
                return False
            limit = _WHOLE_WITHOUT_MODEL
        elif not record.is_step_loop and not record.is_outer:
            return False
        limit = _WHOLE_IF_ONLY_LONG_ARE_CUT if progress.cut_only_long_loops else limit
        limit = _WHOLE_IF_DECISIVE if self.site in progress.loops_to_run_whole and remaining is not None else limit
        if remaining is None:
            return self.effort > limit // 2
        return self.effort + remaining * self.effort // self.index > limit

    def _source(self) -> Source:
        if self._items is None:
            return endless()
        self._items = source = source_of(self._items, self._outlines, self.remaining, self.progress)  # type: ignore[arg-type]
        for stream in source.streams:
            stream.is_over_loader = self._is_fed_through_items
        return source

    @property
    def kept_bytes(self) -> int:
        self._note_peak()
        return self.growth.kept_bytes + self.progress.tally.held_bytes

    def _note_kept(self, record: LoopRecord) -> None:
        laws, tally = self.growth.laws.values(), self.progress.tally
        record.garbage = next((law.garbage for law in laws if law.garbage), None)
        examples = [law.example for law in laws if law.most == math.inf] + [*filter(None, [tally.largest_held()])]
        if record.was_ended:
            per_step = (self._skipper.growth_for_ever if self._skipper else 0) // (self._steps_each or 1)
        else:
            per_step = self._kept.rate_at_the_end()
        if per_step > SMALL_GROWTH and examples and not record.garbage:
            record.kept = Kept(per_step, max(examples, key=lambda each: each.size), *self._kept.first_rise)
