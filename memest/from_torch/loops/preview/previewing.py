"""The script's side of a preview. It has the largest iterations run for real, and says what was not seen."""

from __future__ import annotations

import math
import pickle
from collections import Counter, deque
from collections.abc import Hashable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

from memest.from_torch.loops import doubts
from memest.from_torch.loops.dry.functions import GLOBAL_GENERATORS, set_state
from memest.from_torch.loops.dry.reading import Result
from memest.from_torch.loops.evenness import least_that_matters
from memest.from_torch.loops.forks import abandon
from memest.from_torch.loops.preview.measuring import TOTAL, Extent, Findings, Limit, Measuring, has_most_of
from memest.from_torch.loops.sources import Source, is_counter
from memest.from_torch.loops.survey import SHARE_IF_ALIKE
from memest.from_torch.loops.tally import Maker, largest_by_maker
from memest.running.child import CAN_FORK
from memest.timeline.events import Event

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop

_MAX_LARGEST = 5
_SHARE_OF_EPOCHS = 0.01  # of the limit on samples; the loops inside them have previews of their own
_LARGEST_ELEMENT = 8  # bytes


class Preview:
    def __init__(self, loop: Loop, source: Source) -> None:
        self._loop, self._source = loop, source
        self._found, self._start = Findings(), -1  # the loop's index when the preview was made
        self._largest: dict[int, dict[int, Any]] = {}  # the states of the generators, by the loop's index
        self._sources: dict[int, Any] = {}
        self._is_for_loads = False  # the code shows that it loads data, and doesn't just copy some to the GPU
        self._has_failed = False
        self._limit = Limit()

    @property
    def explains_sizes(self) -> bool:
        """Whether the data differs in size, and its largest iterations have run or are yet to."""
        has_run = (self._found.reached_the_end or self._is_for_loads) and not self._has_missed_the_largest()
        return self._found.varies and (has_run or self._ahead() is not None)

    def make_if_needed(self, read: Result, by_values: bool) -> None:
        """A DataLoader is read ahead without this, so beside one it is needed only for what the loop looks up."""
        loop = self._loop
        if self._start >= 0 or loop.progress.tally.events is None:
            return
        if loop.record.is_outer and not loop.progress.unread_loaders.isdisjoint(loop.progress.doubts):
            return  # the answer is "Not sure" anyway, and chance alone would make some epochs the largest
        if loop.site in loop.progress.even_loops and not self._takes_data_to_the_gpu():
            return  # as one that decodes each batch's results, which would have a preview in every step
        if self._has_only_stand_ins():
            return
        seen = read.sightings
        loads = seen.opens_files or seen.looks_up_samples or (seen.takes_data and not loop.uses_a_loader)
        may_load = not (loop.uses_a_loader or loop.site in loop.progress.even_loops)
        if loads or (may_load and (by_values or self._copies_more_than_its_items())):
            self._start, self._is_for_loads = loop.index, loads
            if (failure := self._make(read, by_values)) is not None:
                self._has_failed = True
                loop.doubt(doubts.unread_data(loop.place, failure))

    def _has_only_stand_ins(self) -> bool:
        """Their largest batches run anyway. Loading the rest would only show what chance makes of them."""
        loop = self._loop
        if not (loop.progress.has_uneven_stand_ins and loop.uses_a_loader):
            return False
        return is_counter(self._source) if loop.record.is_outer else not self._copies_more_than_its_items()

    def _make(self, read: Result, by_values: bool) -> str | None:
        """Returns why data that the loop loads was not seen, if that is so."""
        loop, loads = self._loop, self._is_for_loads
        if not CAN_FORK:
            return "memest can do that only on Linux" if loads else None
        if not loop.progress.is_contained:  # every iteration would reach the user's server or files, with no results
            return "the script may change what memest doesn't protect" if loads else None
        # Epochs go through the same data again, so a part of them shows all of it.
        repeats_its_data = loop.record.is_outer and is_counter(self._source) and not read.sightings.opens_files
        # Sizes that no load explains may well come from a schedule, which the dry loop follows to its end.
        harmless_rise = self._harmless_rise() if loads and not repeats_its_data else math.inf
        reach = read.sightings.samples if loads else 0, read.sightings.opens_files, not loop.uses_a_loader
        self._limit = Limit(harmless_rise, SHARE_IF_ALIKE, *reach)
        if repeats_its_data:
            self._limit = Limit(harmless_rise, _SHARE_OF_EPOCHS)
        if loop.remaining is None and not loads:
            self._limit = self._limit._replace(usual_copies=self._copied_by_the_last_two())
        earlier_start, earlier = loop.progress.whole_previews.get((loop.site, loop.length), (0, Findings()))
        # A later run is often previewed sooner, so its first iterations may be ones that the earlier preview lacks.
        self._limit = self._limit._replace(earlier_totals=dict(enumerate(earlier.totals, earlier_start - self._start)))
        sources = {**read.sightings.sources, **{id(each): each for each in GLOBAL_GENERATORS}}
        self._sources = {key: sources[key] for key in sources.keys() - read.generators.keys()}
        if (answer := loop.progress.forks.fork(abandon)) is None:
            self._measure(by_values)
        if not answer:
            return "it failed, or waited for another thread"
        self._found = pickle.loads(answer)
        if self._found.repeats_an_earlier_run:  # as a validation does in each epoch
            self._start, self._found = earlier_start, earlier
        elif self._found.reached_the_end and not self._found.taken:
            loop.progress.whole_previews[loop.site, loop.length] = self._start, self._found
        self._choose(read)
        if not (self._found.varies or self._largest):
            loop.progress.even_loops.add(loop.site)
        loop.progress.previewed.update(self._found.extents)
        # The inner loops that it didn't come to before its limit have had previews of their own.
        ended_in_an_epoch = loop.record.is_outer and self._found.iterations <= 1 and not self._found.reached_the_end
        if has_most_of(self._copied(), loop.progress.previewed if ended_in_an_epoch else self._found.extents):
            return None
        if self._found.lacks_a_channel:
            return "it comes from another process"
        return "it needs the model's results or another process" if loads else None

    def totals(self, first: int, count: int) -> list[float]:
        """The bytes of the data in these iterations, if it differs and all were previewed."""
        start = first - self._start
        totals = self._found.totals[start : start + count] if self._found.varies and start >= 0 else []
        return totals if len(totals) == count else []

    def limited(self, count: int | None) -> int | None:
        """How many of these iterations may be skipped before one of the largest."""
        return min((each for each in (count, self._ahead()) if each is not None), default=None)

    def skip(self, count: int) -> None:
        """Moves on what the dry loop doesn't, so that a largest iteration loads what it did in the preview."""
        if self._ahead() is None:
            return
        first = self._loop.index - self._start
        for key, taken in self._found.taken.items():
            with suppress(Exception):  # the script gets the error when it takes the next item
                deque(islice(self._sources[key], sum(taken[first : first + count])), maxlen=0)
        if count == self._ahead():
            for key, state in self._largest[self._loop.index + count].items():
                set_state(self._sources[key], state)
            for loader in self._loop.fed_by:
                loader.resume()

    def finish(self) -> None:
        loop, found = self._loop, self._found
        if self._has_failed:  # its doubt says why
            return
        if self._has_missed_the_largest():
            loop.doubt(doubts.largest_not_run(loop.place))
        elif not found.reached_the_end and (
            found.greatest_rise > self._limit.harmless_rise or not found.keeps_its_shape
        ):
            loop.doubt(doubts.unread_items(loop.place, self._start + found.iterations))
        elif not found.is_blind and (found.varies or not found.reached_the_end):
            how_many = "all" if found.reached_the_end else f"{self._start + found.iterations:,}"
            outcome = "ran the largest" if found.varies else "all had one shape"
            remark = f"memest loaded the data of {how_many} iterations at {loop.place}, and {outcome}."
            loop.progress.remarks[loop.site] = remark

    def _measure(self, by_values: bool) -> NoReturn:
        try:
            self._loop.progress.forks.leave_other_processes()
            for loader in self._loop.fed_by:
                loader.resume()
            Measuring(self._loop, self._sources, by_values, self._limit, self._copied()).run(self._source)
        finally:
            abandon(None)

    def _choose(self, read: Result) -> None:
        found, ran = self._found, largest_by_maker(self._events())

        def excess(pair: tuple[Hashable, Extent]) -> float:
            key, extent = pair
            return extent.most / max(1, ran.get(key, extent.least))  # type: ignore[call-overload]

        larger = sorted((each for each in found.extents.items() if excess(each) > 1), key=excess, reverse=True)
        in_order = [x for key, x in larger if key == TOTAL and found.varies] + [x for key, x in larger if key != TOTAL]
        branching = [each for side, each in sorted(found.new_sides.items()) if side in read.sightings.left_to_the_data]
        chosen = ({each.at: each.random_states for each in group}.items() for group in (in_order, branching))
        for at, states in (each for group in chosen for each in islice(group, _MAX_LARGEST)):
            self._largest[self._start + at] = states
            if found.loads_after_a_model:  # it may be the batch of the next iteration
                self._largest.setdefault(self._start + at + 1, {})
        found.varies |= bool(branching)
        if self._largest:
            self._loop.progress.decisive_loops.add(self._loop.site)
        for stream in self._source.streams:
            stream.keep(index - self._loop.index for index in self._largest)

    def _ahead(self) -> int | None:
        return min((at - self._loop.index for at in self._largest if at >= self._loop.index), default=None)

    def _events(self, since: int = 0) -> list[Event]:
        """Those of the loop's real iterations, from this one on."""
        return (self._loop.progress.tally.events or [])[self._loop.record.iterations[since].start :]

    def _takes_data_to_the_gpu(self) -> bool:
        return bool(self._copied()) or any(each.calls for each in self._loop.record.iterations)

    def _copies_more_than_its_items(self) -> bool:
        """Items that are the data are read ahead as they are. Indices and names are not the data."""
        return self._copied(since=-1).total() > _LARGEST_ELEMENT * self._loop.elements_in_an_item

    def _copied(self, since: int = 0) -> Counter[Maker]:
        """The bytes that the real iterations have copied to the GPU, outside any model."""
        copied = Counter[Maker]()
        for allocates, buffer, _, _ in self._events(since):
            if allocates and buffer.kind == "inputs" and buffer.origin and buffer.origin.operator == "_to_copy":
                copied[buffer.origin[:2]] += buffer.size
        return copied

    def _copied_by_the_last_two(self) -> Counter[Maker]:
        last = self._copied(since=-1)
        return last & (self._copied(since=-min(2, len(self._loop.record.iterations))) - last)

    def _has_missed_the_largest(self) -> bool:
        extents = self._found.extents
        ran = largest_by_maker(self._events()) if extents else {}
        return any(extents[x].most > size * self._harmless_rise() for x, size in ran.items() if x in extents)

    def _harmless_rise(self) -> float:
        """How many times as large as the last iterations one may be, and not show in the peak."""
        rise = max(each.rise for each in self._loop.record.iterations[-_MAX_LARGEST:])
        return 1 + least_that_matters(self._loop.progress.tally.peak_bytes) / max(1, rise)
