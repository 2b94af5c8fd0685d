"""Has a dry loop take the place of the iterations that would show nothing new, and checks it against the real ones."""

from __future__ import annotations

import math
from collections.abc import Hashable
from itertools import islice
from typing import TYPE_CHECKING

from memest.from_torch.gpu.record.source_lines import shown_line
from memest.from_torch.loops import doubts
from memest.from_torch.loops.ahead import Ahead
from memest.from_torch.loops.buildups import Buildups
from memest.from_torch.loops.containers import Containers
from memest.from_torch.loops.cpu_results import CpuResults
from memest.from_torch.loops.decoding import decodes_for_real
from memest.from_torch.loops.dry.dry_loop import DryLoop, Length, State
from memest.from_torch.loops.dry.program import Ending, Pass
from memest.from_torch.loops.evenness import least_that_matters
from memest.from_torch.loops.feeding import Feeding
from memest.from_torch.loops.growth import SMALL_GROWTH
from memest.from_torch.loops.hidden_state import learn_rates, needs_checking, with_uneven_growth
from memest.from_torch.loops.item_sizes import ItemSizes
from memest.from_torch.loops.joint_peaks import JointPeaks
from memest.from_torch.loops.kinds import KindsRun, Prediction, counts_of
from memest.from_torch.loops.laws import ITERATIONS
from memest.from_torch.loops.measures import Measures
from memest.from_torch.loops.named_results import NamedResults
from memest.from_torch.loops.records import Iteration
from memest.from_torch.loops.sources import Source
from memest.from_torch.loops.syntax import line_of
from memest.from_torch.loops.unforeseen import (
    doubt_if_never_entered,
    force_if_missed,
    freeing_own_garbage,
    never_entered,
    never_found,
    order_forks,
    read_loop,
)

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop

# Limits on the work of one pass of the dry loop, in simple statements. Each takes some 30 ns.
_WORK, _WORK_IF_ENDLESS, _WORK_IF_UNIFORM = 100_000_000, 20_000_000, 2_000_000
_WORK_IN_ALL = 6 * _WORK
_WORK_PER_EFFORT = 2_000
_COSTLY_READING = 1_000  # nodes of syntax
# Limits on real iterations. Effort is about the number of allocations.
_MAX_REAL, _MAX_EFFORT = 40, 300_000  # it gives up once it is past both
_GROWTH_EFFORT = 12_000  # a buffer out of sight may be full by then
_BUFFER_EFFORT = 120_000
_MAX_ACCUMULATION_STEPS = 130
_MAX_FAILURES = 2  # of the dry loop in iterations that the script gets through
_KEEPS_NOW_AND_THEN = "it keeps a tensor in some of them, for no reason that shows"
_GETS_LONGER = "a tensor gets longer with each"


class Skipper:
    def __init__(self, loop: Loop, source: Source) -> None:
        self.lengths: dict[Hashable, int] = {}  # of the containers that the loop fills
        self.kept_in_skip = 0  # in the last one
        self.only_replaces_items = False  # its containers are full, so a small rise in memory is no leak
        self.growth_for_ever = 0  # in each iteration, for a loop with no end
        self._loop, self._source, self._progress = loop, source, loop.progress
        self._run, self._feeding = KindsRun(loop.progress.numberings[loop.site]), Feeding(loop, source)
        self._containers = Containers(loop.progress.tally, loop.record.iterations[0].start)
        self._cpu_results, self._named_results = CpuResults(), NamedResults(loop)
        self._measures = Measures(loop, source, self._feeding.preview)
        self._dry: DryLoop | None = None
        self._first_lengths: dict[Hashable, int] = {}
        self._read_with: tuple[Hashable, object] = None, None
        self._failed_with: object = None
        self._prediction: Prediction | None = None
        self._fills_in_an_open_ended_loop = False
        self._buildups, self._joint_peaks = Buildups(loop.growth), JointPeaks(loop, source, self._run.evenness)
        self._real = self._failures = self._work = self._must_run = self._most_items = self._last_skip = 0
        self._forks = loop.progress.forcing.count

    def advance(self, last: Iteration) -> int | None:
        """How many iterations were skipped before the next real one, or None to end the loop."""
        loop = self._loop
        self._doubt_missed_graphs()
        if loop.remaining == 0 and not self._keeps_memory:
            return 0
        self._real += 1
        self._doubt_a_lost_tensor()
        self._must_run = max(0, self._must_run - 1)
        with freeing_own_garbage():
            # After a few more times, torch.compile would give up and run the code eagerly.
            if self._review(last) or self._progress.activity.meter.recompiled_at() >= last.start:
                self._must_run = max(1, self._must_run)
            count = self._choose()
            if self._dry and count != 0:
                doubt_if_never_entered(loop, self._dry)
            if self._dry and count:
                self._skip(self._dry, count)
            self._last_skip = count or 0
            self._feeding.preview.skip(self._last_skip)
            items = sum(self.lengths.get(key, 0) for key in self._containers.with_tensors)
            self.only_replaces_items = 0 < items <= self._most_items and not loop.growth.laws
            self._most_items = max(items, self._most_items)
            if self._dry and count is not None and loop.remaining != count:
                self._predict(self._dry)
            # It refers to the script's objects, which the next iteration may free, so only a costly one is kept.
            if self._dry and self._dry.read.nodes_read < _COSTLY_READING:
                self._dry = None
        return count

    def finish(self) -> None:
        self._doubt_missed_graphs()
        self._doubt_a_lost_tensor()
        if (followed := self._run.followed_in_part) is not None:
            self._loop.doubt(doubts.size_may_change(self._loop.place, followed))
        self._feeding.preview.finish()
        self._named_results.finish()
        is_open = self._fills_in_an_open_ended_loop and not self.only_replaces_items
        if is_open and self._progress.tally.held_bytes > least_that_matters(self._progress.tally.peak_bytes):
            self._loop.doubt(doubts.unknown_number_kept(self._loop.place))

    @property
    def _measured(self) -> dict[Hashable, float]:
        """The containers whose lengths decide memory, with the bytes of an item."""
        growth, held = self._loop.growth, self._containers.with_tensors
        return {key: held.get(key, 0) + growth.bytes_for({}, {key: 1}) for key in (*growth.containers, *held)}

    @property
    def _keeps_memory(self) -> bool:
        return bool(self._loop.growth.laws or self._containers.with_tensors)

    @property
    def _item_sizes(self) -> list[ItemSizes]:
        return [*self._containers.item_sizes, *self._loop.growth.item_sizes.values()]

    def _keeps_more(self, dry: DryLoop, ahead: Pass) -> bool:
        """A container that was full from the start, as a cache of filters is, lifts no later step."""
        first, later = self._first_lengths, (self.lengths, dry.lengths_after(ahead))
        changes = any(each.get(key) != first.get(key) for each in later for key in self._containers.with_tensors)
        return changes or bool(self._loop.growth.laws)

    def _read(self) -> DryLoop | None:
        observed = self._progress.observed
        known = observed.version, self._measured.keys()
        if known == self._failed_with:
            return None
        if not (self._dry and self._read_with == known and self._dry.read.holds_with(observed.lengths)):
            self._read_with, self._dry = known, None
            self._dry = read_loop(self._loop, self._source.pattern, self._measured)
            self._failed_with = None if self._dry else known
        return self._dry

    def _review(self, last: Iteration) -> bool:
        """Compares the iteration that has ended with its prediction. Returns whether the next has to be real."""
        loop, prediction, self._prediction = self._loop, self._prediction, None
        dry, observed = self._read(), self._progress.observed
        state = dry.state() if dry else {}
        if prediction and not self._run.ranges and prediction.may_have_missed_calls(observed):
            prediction = prediction._replace(state=None)  # as when only the epochs after the first reset a loader
        had_other_lengths = prediction is not None and not prediction.holds_with(observed.lengths)
        expected = with_uneven_growth((prediction and prediction.state) or {}, state, self.lengths, had_other_lengths)
        lengths = self.lengths
        self._review_memory(dry, state, prediction)
        if prediction and self._last_skip and not had_other_lengths:
            self._doubt_an_unforeseen_item(prediction, lengths)
        new_marks = self._run.new_marks(prediction) if prediction else 0
        if last.has_short_batch and not loop.record.is_outer:
            expected = {}  # a count of samples rises by less, which says nothing of the steps of the next epoch
        learned = learn_rates(observed, loop.site, expected, state, is_usual=not new_marks)
        has_forked, self._forks = self._forks != self._progress.forcing.count, self._progress.forcing.count
        if learned or self._read_with[1] != self._measured.keys():
            dry = self._read()
        self._buildups.note(loop.index, prediction.marks if prediction else 0)
        decodes = loop.decodes_to_an_unknown_end or loop.decodes_in_a_full_window
        if loop.growth.has_lengthened or decodes or self._buildups.explains_sizes:
            self._run.evenness.outdate()
        if dry is None:
            return True
        self._cpu_results.review(dry.cpu_arrays())
        self._named_results.review(dry)
        if prediction is None:
            return True
        # A longer inner loop may have reached a branch ahead of time, so the iteration was not of the predicted kind.
        is_off = has_forked or (had_other_lengths and prediction.sides_taken != observed.sides_taken)
        is_off |= self._progress.forcing.awaited.taken_in == loop.site
        self._run.note_marks(prediction, None if is_off else last)
        self._joint_peaks.note_real_iteration(is_as_predicted=not is_off)
        if loop.growth.has_risen:
            self._run.forget(prediction)
        elif loop.growth.is_unexplained:
            self._run.run_again(prediction)
        is_unexplained = loop.growth.is_unexplained or any(isinstance(state[key].value, Length) for key in learned)
        if not (force_if_missed(loop, prediction.sides) or is_unexplained or self._may_stop_growing(last)):
            self._run.add(prediction, None if learned or is_off else last)
        is_unchecked = prediction.state is None or dry.read.is_provisional or self._cpu_results.is_undecided
        is_unchecked |= any(key in dry.changes and needs_checking(expected[key], state[key]) for key in learned)
        return is_unchecked or bool(new_marks & ~dry.program.light)  # a branch may change the next iteration

    def _review_memory(self, dry: DryLoop | None, state: State, prediction: Prediction | None) -> None:
        loop, measured, self.lengths = self._loop, self._measured.keys(), _lengths(state)
        self._first_lengths = self.lengths | self._first_lengths
        measures = self._measures.of_the_last(prediction)
        loop.growth.graphs.note_iteration(loop.effort)
        self._containers.review(dry.containers() if dry else {}, measures)
        if self._measured.keys() - measured:
            loop.growth.start_again()
        loop.growth.observe(
            prediction.counts if prediction else {ITERATIONS: 1}, self.lengths, loop.remaining, loop.may_decode
        )
        loop.growth.note_measures(measures)
        if loop.growth.has_lengthened or loop.growth.lengthens_a_tensor:
            self._progress.decisive_loops.add(loop.site)
        if loop.growth.has_grown_again and self._last_skip:
            self._give_up(_KEEPS_NOW_AND_THEN)
        shortfall = 0 if loop.fed_by else sum(each.shortfall for each in self._item_sizes)
        if shortfall > least_that_matters(self._progress.tally.peak_bytes):
            self._give_up("the tensors that it keeps get larger as it goes")

    def _may_stop_growing(self, last: Iteration) -> bool:
        """Growth that no container explains is watched for a while, and for good if it may be what ends the loop."""
        loop, activity = self._loop, self._progress.activity
        laws = [law for law in loop.growth.laws.values() if law.rates and law.most == math.inf]
        if any(law.shape_steps for law in laws):
            return decodes_for_real(loop, self._dry.read.sightings.bounds if self._dry else (), last)
        if all(law.size <= SMALL_GROWTH for law in laws) or any(law.example.is_saved for law in laws):
            return False
        is_filling_state = "update" in last.calls and activity.updates < activity.updates_to_fill_state + 3
        return is_filling_state or (loop.effort < _GROWTH_EFFORT and not self._progress.runs[loop.site])

    def _choose(self) -> int | None:
        loop, dry = self._loop, self._dry
        if loop.remaining == 0:
            return 0
        if self._real > _MAX_REAL + self._feeding.iterations_at_ends and loop.effort > _MAX_EFFORT:
            self._give_up("each was unlike those before it" if dry else "its code is too tangled")
            return None
        if dry is None:
            return 0
        order_forks(loop, dry)
        if self._must_run or self._awaits_an_update(dry) or self._may_allocate_more_each_time():
            return 0
        is_waiting = bool(never_entered(loop, dry) or never_found(loop, dry))
        is_waiting |= self._progress.forcing.awaited.is_any_open(loop.first_tick)
        is_waiting |= self._may_pass_its_end(dry) or loop.growth.graphs.needs_the_next_iteration
        if is_waiting and loop.effort < _BUFFER_EFFORT:
            return 0
        if self._feeding.has_sizes_to_show(self._run.evenness, dry.read):
            # A wrapper around the loader may hold one batch in advance.
            self._must_run = 2 * (self._feeding.has_waiting_batches and 1 in loop.fed_by.values())
            return 0
        count = self._feeding.limited(self._next_real(dry))
        rest = 2 * loop.earlier_length - loop.index if count is None else 0
        if rest > 0 and loop.effort * (1 + rest / loop.index) < _BUFFER_EFFORT:
            self._must_run = rest  # it may come to its end by itself again, as an evaluation over episodes does
            return 0
        return count

    def _may_pass_its_end(self, dry: DryLoop) -> bool:
        """A skip would then leave a decoder's list of results longer than the script expects."""
        loop = self._loop
        fills_a_list = bool(self._containers.with_tensors) and not loop.record.has_gradients_on
        return fills_a_list and dry.read.sightings.ends_at_a_hidden_count and loop.remaining is None

    def _doubt_a_lost_tensor(self) -> None:
        if self._loop.growth.has_lost_a_tensor():
            self._give_up(_GETS_LONGER)

    def _doubt_an_unforeseen_item(self, prediction: Prediction, before: dict[Hashable, int]) -> None:
        """As when `cache.get(key)` fails now and then. The skipped iterations may have stored items too."""
        expected = {key: x.value.filled for key, x in (prediction.state or {}).items() if isinstance(x.value, Length)}
        sizes = [
            size
            for key, size in self._containers.with_tensors.items()
            if key in expected and self.lengths.get(key, 0) > expected[key] == before.get(key, expected[key])
        ]
        matters = sum(sizes) * self._last_skip > least_that_matters(self._progress.tally.peak_bytes)
        if matters and sum(sizes) > SMALL_GROWTH and prediction.kinds.keys() <= self._run.ranges.keys():
            self._give_up(_KEEPS_NOW_AND_THEN)

    def _doubt_missed_graphs(self) -> None:
        growth, kinds = self._loop.growth, self._prediction.kinds if self._prediction else ()
        if sign := growth.graphs.sign_of_missed_captures(kinds, growth.counts_graphs):
            self._give_up(sign)

    def _give_up(self, why: str) -> None:
        self._loop.doubt(doubts.not_followed(self._loop.place, self._loop.index, why))

    def _awaits_an_update(self, dry: DryLoop) -> bool:
        """Code out of sight may accumulate gradients over many batches."""
        activity, record = self._progress.activity, self._loop.record
        waits = "backward" in record.iterations[-1].calls and activity.has_optimizer and not activity.updates
        may_wait = record.is_over_loader or len(self._progress.thread.running) == 1
        return waits and may_wait and dry.is_uniform and self._real < _MAX_ACCUMULATION_STEPS

    def _may_allocate_more_each_time(self) -> bool:
        """One more iteration tells a sequence that gets longer from a first step that differs."""
        before, last = [self._loop.record.iterations[0], *self._loop.record.iterations][-2:]
        is_larger = before.allocations == last.allocations and before.allocated_bytes < last.allocated_bytes
        return is_larger and self._real == 2 and not (self._loop.record.is_outer or self._loop.fed_by)

    def _budget(self, dry: DryLoop) -> int:
        if dry.is_uniform and not self.lengths:
            return _WORK_IF_UNIFORM
        is_endless = self._loop.remaining is None and not dry.may_end_itself
        return _WORK_IF_ENDLESS if is_endless or self._work > _WORK_IN_ALL else _WORK

    def _next_real(self, dry: DryLoop) -> int | None:
        self._progress.numberings[self._loop.site].ending_marks = self._buildups.freeing_marks
        items_ahead = islice(self._source.ahead(), self._feeding.horizon)
        result = dry.look_ahead(items_ahead, self._budget(dry), self._run.ranges)
        self._work += result.work
        self._progress.other_effort += result.work // _WORK_PER_EFFORT
        self._feeding.doubt_unread_items()
        ahead = Ahead(self._loop, dry, result, self._run, self.lengths)
        count = ahead.next_real(self._keeps_more(dry, result))
        if count and self._keeps_memory:
            count = min([count, *self._joint_peaks.wanted(dry, result, self._measured)])
        count = count and self._before_an_unknown_item(dry, result, count)
        is_irregular = self._loop.growth.is_irregular  # a cache by shape would seem full if one batch came again
        if count is None:
            items = ahead.items_added_for_ever()
            kept = self._loop.growth.bytes_for(counts_of(dry.program, result.kinds), items)
            self.growth_for_ever = (kept + self._containers.bytes_for(items)) // max(1, result.iterations)
        elif result.ending is Ending.MUST_RUN and count == result.iterations and (count or not is_irregular):
            self._feeding.serve_largest()
        count = self._buildups.limited(self._loop.index, count, result.longest)
        until = self._loop.growth.iterations_until(dry.read.sightings.bounds, counts_of(dry.program, result.kinds))
        if until is None or (count is not None and count <= until):
            return count
        self._run.ranges.clear()  # each kind of iteration runs again, and shows whether the tensor still grows
        return until

    def _before_an_unknown_item(self, dry: DryLoop, ahead: Pass, count: int) -> int:
        """A skip ends where the size of what an iteration keeps can't be told from the real ones."""
        items = {key: max(count, n - self.lengths.get(key, 0)) for key, n in dry.lengths_after(ahead).items()}
        kept = self._loop.growth.bytes_for(counts_of(dry.program, ahead.kinds), items)
        kept += self._containers.bytes_for(items)
        matters = kept > least_that_matters(self._progress.tally.peak_bytes)
        no_sizes = self._run.evenness.inert | {dry.size_of_length(key) for key in dry.lengths()}
        upcoming = self._measures.look_ahead(dry, ahead, count * matters, no_sizes)
        return min([count, *(at for each in self._item_sizes if (at := each.first_unknown(upcoming)) is not None)])

    def _skip(self, dry: DryLoop, count: int) -> None:
        growth, kept, items = self._loop.growth, self._loop.kept_bytes, sum(map(len, dry.containers().values()))
        result, scale = dry.skip(self._source.ahead(), count, self._budget(dry), growth.follows_branches)
        self._containers.fill(dry.containers(), scale, upcoming := self._measures.of_a_skip(count))
        self._fills_in_an_open_ended_loop |= dry.read.sightings.fills_in_an_open_ended_loop
        growth.graphs.note_skip(self._run.ranges)
        self._named_results.note_skip(count)
        self._source.skip(count)
        self._feeding.drop(count)
        are_explained = self._loop.fed_by or self._feeding.preview.explains_sizes
        for site in () if are_explained else dry.read.sightings.unforeseen_sizes:
            self._progress.doubts[site] = doubts.unforeseen_size(shown_line(line_of(site)))
        before, self.lengths = self.lengths, _lengths(dry.state())
        counts = {counter: times * scale for counter, times in counts_of(dry.program, result.kinds).items()}
        lengths = {key: round(n + (n - before.get(key, n)) * (scale - 1)) for key, n in self.lengths.items()}
        growth.extrapolate({**counts, ITERATIONS: count}, lengths, upcoming)
        if any(law.shape_steps and ITERATIONS not in law.rates for law in growth.laws.values()):
            self._run.evenness.outdate()
        if not self._cpu_results.lengthen(dry.cpu_arrays(), count):
            self._give_up(_GETS_LONGER)
        is_ring = not growth.laws and items == sum(map(len, dry.containers().values()))  # it only fills its slots
        self.kept_in_skip = 0 if is_ring else self._loop.kept_bytes - kept
        if self.kept_in_skip > least_that_matters(self._progress.tally.peak_bytes):
            self._progress.decisive_loops.add(self._loop.site)
        order_forks(self._loop, dry)

    def _predict(self, dry: DryLoop) -> None:
        points = self._joint_peaks.expect(dry, self._measured) if self._keeps_memory else None
        result, state = dry.predict(self._source.ahead(), _WORK, points)
        observed, site = self._progress.observed, self._loop.site
        self._failures += result.ending is Ending.MUST_RUN
        if result.iterations:
            self._prediction = Prediction.of(dry, result.kinds, state, observed)
        elif result.ending is Ending.TOO_LONG or self._failures > _MAX_FAILURES:
            remedy = observed.too_costly if result.ending is Ending.TOO_LONG else observed.misread_checks
            if site not in remedy:
                remedy.add(site)
                if simpler := self._read():
                    self._predict(simpler)


def _lengths(state: State) -> dict[Hashable, int]:
    lengths = {key: each.value for key, each in state.items() if isinstance(each.value, Length)}
    return {key: length.filled for key, length in lengths.items() if length.is_filled}
