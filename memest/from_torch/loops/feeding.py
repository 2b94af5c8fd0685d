"""What a loop that is being cut asks of its data: the largest batches, and a last one to end on."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

from memest.from_torch.gpu.record.source_lines import shown_line
from memest.from_torch.loops import doubts
from memest.from_torch.loops.dry.reading import Result
from memest.from_torch.loops.evenness import Evenness
from memest.from_torch.loops.preview.previewing import Preview
from memest.from_torch.loops.sources import Source
from memest.from_torch.loops.syntax import line_of

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop

# Steps whose sizes differ for no known reason run until this many in a row bring no larger one, or for this effort.
_STEPS_WITHOUT_NEW_PEAK, _STEPS_IF_EVEN, _UNEVEN_EFFORT = 40, 12, 50_000
_EPOCHS = 4
_RISES_TO_TELL = 3
_ITERATIONS_AT_AN_END = 3
_MAX_LOADERS = 12  # past these, it is taken to make a new one for each epoch


class Feeding:
    def __init__(self, loop: Loop, source: Source) -> None:
        self._loop, self._streams, self.preview = loop, source.streams, Preview(loop, source)
        self._has_outlived_a_loader = self._was_at_an_end = self._is_fed = False
        self._loaders: set[object] = set()

    @property
    def has_waiting_batches(self) -> bool:
        return any(loader.has_waiting_batches for loader in self._loop.fed_by)

    def has_sizes_to_show(self, evenness: Evenness, read: Result) -> bool:
        loop, progress = self._loop, self._loop.progress
        takes_sizes_from_values = read.sightings.takes_sizes_from_values
        self.preview.make_if_needed(read, takes_sizes_from_values or loop.selects_by_values)
        is_explained = progress.last_varying_batch >= loop.first_tick or any(each.varies for each in self._streams)
        is_explained |= self.preview.explains_sizes
        uneven = evenness.unexplained(progress.tally.peak_bytes, loop.length)
        # Each epoch runs the largest of the same batches, so epochs that get larger and larger have another cause.
        if is_explained and uneven and loop.record.is_outer and not loop.fed_by and _keeps_rising(uneven):
            is_explained = len(uneven) < _RISES_TO_TELL
            if is_explained and len(loop.record.iterations) <= _EPOCHS:
                return True
        uneven = [] if is_explained else uneven
        for loader in loop.fed_by:
            loader.look_ahead(takes_sizes_from_values or bool(uneven), loop.selects_by_values)
            loader.note_steps(evenness.are_alike)
        if self.has_waiting_batches or is_explained or not (uneven or (takes_sizes_from_values and not loop.fed_by)):
            return self.has_waiting_batches
        has_settled = evenness.since_new_peak >= (_STEPS_WITHOUT_NEW_PEAK if uneven else _STEPS_IF_EVEN)
        has_time = loop.effort < _UNEVEN_EFFORT or len(loop.record.iterations) < (
            _EPOCHS if loop.record.is_outer else _STEPS_IF_EVEN
        )
        if has_time and not has_settled and not progress.runs[loop.site]:
            return True
        # A peak that came twice is taken to be the greatest, unless the steps have only risen, and memory still does.
        only_rose = uneven == sorted(uneven) and len(set(uneven)) >= _RISES_TO_TELL and bool(loop.growth.laws)
        if uneven and (episodes := read.sightings.open_ended & progress.observed.of_several_lengths):
            loop.doubt(doubts.episodes_differ(shown_line(line_of(min(episodes)))))
        elif uneven and (uneven.count(max(uneven)) < 2 or only_rose):
            loop.doubt(doubts.uneven_steps(loop.place))
        return False

    def doubt_unread_items(self) -> None:
        for stream in self._streams:
            if stream.varies:
                self._loop.progress.last_varying_batch = self._loop.progress.observed.tick
            if stream.is_unread and (stream.may_get_larger or stream.runs_a_model):
                self._loop.doubt(doubts.unread_items(self._loop.place, stream.items_read))

    def serve_largest(self) -> None:
        for loader in self._loop.fed_by:
            loader.serve_largest()

    @property
    def iterations_at_ends(self) -> int:
        """How many real ones it has taken to go from each loader to the next."""
        return _ITERATIONS_AT_AN_END * min(max(0, len(self._loaders) - 1), _MAX_LOADERS)

    @property
    def horizon(self) -> int | None:
        """How many iterations a loop with no known end has for sure, since it may end with its loader."""
        if self._loop.remaining is not None or self._has_outlived_a_loader:
            return None
        return min(self._iterations_left(), default=None)

    def _iterations_left(self) -> list[int]:
        return [x.remaining // taken for x, taken in self._loop.fed_by.items() if x.remaining is not None]

    def limited(self, count: int | None) -> int | None:
        """The end of a loader may end the loop or start an epoch, so the first time it is reached for real."""
        fed_by, count = self._loop.fed_by, self.preview.limited(count)
        ends = [max(0, each - 1) for each in self._iterations_left()]
        had_loaders, self._is_fed = self._is_fed, bool(fed_by)
        if had_loaders and not fed_by and not self._has_outlived_a_loader:
            return 0  # a loader counts from its second batch on, so this may be the start of a new one
        self._note_loaders()
        self._has_outlived_a_loader |= self._was_at_an_end and min(ends, default=0) > 0
        if self._has_outlived_a_loader or not ends:
            return count
        self._was_at_an_end |= count is None or min(ends) <= count
        return min(ends) if count is None else min(count, *ends)

    def _note_loaders(self) -> None:
        """A generator may go through one loader after another, as the stages of a run. Each one's end is reached."""
        new = {loader.identity for loader in self._loop.fed_by} - self._loaders
        if new and len(self._loaders) < _MAX_LOADERS:
            self._has_outlived_a_loader = self._was_at_an_end = False
        self._loaders |= new

    def drop(self, iterations: int) -> None:
        for loader, taken in () if self._has_outlived_a_loader else self._loop.fed_by.items():
            loader.drop(iterations * taken)


def _keeps_rising(sizes: list[int]) -> bool:
    return all(a < b for a, b in pairwise(sizes))
