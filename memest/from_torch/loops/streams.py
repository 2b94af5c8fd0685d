"""An iterator that can't be copied, such as a generator. It is read ahead, and only its largest items are kept."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import Any

from memest.from_torch.loops.dry.values import Pattern
from memest.from_torch.loops.one_shape import Shaping
from memest.from_torch.loops.outlines import (
    leaves,
    moved_on,
    only_counts,
    outline_of,
    pattern_of,
    sizes_of,
    with_numbers,
    without_sizes,
)
from memest.from_torch.loops.progress import Progress
from memest.from_torch.loops.recurrence import Recurrence
from memest.from_torch.loops.sizes import MAX_FORMS, Largest, form_of, sizes_in
from memest.from_torch.loops.stretching import ITEMS_TRIED
from memest.from_torch.loops.survey import SHARE_IF_ALIKE, WORK_OF_AN_ALLOCATION, work_of

_DROPPED = object()
_MAX_LARGEST = 3
_WORK_OF_A_NUMBER = 0.25
_READS_WATCHED = 3


@dataclass(slots=True, eq=False)
class _Entry:
    outline: Any
    item: Any


class Stream:
    """One that hands on the batches of a DataLoader is not read ahead, since the loader itself is."""

    def __init__(
        self, items: Iterator[Any], outlines: Sequence[Any], remaining: int | None, progress: Progress
    ) -> None:
        self.is_over_loader = False
        self.varies = self.runs_a_model = self.is_unread = False
        self.items_read = self.last_size = 0  # the second has the elements of the item that was served last
        self._items, self._remaining, self._progress = items, remaining, progress
        self._first, self._last = outlines, deque(outlines, maxlen=3)  # of the iterator
        self._entries = deque[_Entry]()
        self._largest, self._holding = Largest[_Entry](), set[_Entry]()
        self._ending: BaseException | None = None
        self._work, self._shaping, self._recurrence = 0.0, Shaping(progress.forks), Recurrence(items)
        self._largest_part = 0  # of an item, in elements
        self._wanted_reads, self._forms = set[int](), set[str]()
        self._behind = 0  # how many items have been skipped without taking them

    @property
    def streams(self) -> Sequence[Stream]:
        return [self]  # as an attribute it would be a cycle, and keep the tensors of an unfinished generator alive

    @property
    def may_get_larger(self) -> bool:
        """Whether an item past those that were read may be larger than they are."""
        if self.varies or not sizes_of(self._last[-1]):
            return self.varies
        return not (self._recurrence.has_come_round or self._shaping.holds(self._largest_part, self._keeps_its_sizes))

    @property
    def pattern(self) -> Pattern:
        """Only the counts among a loader's batches are known ahead, and not such things as the name of a task."""
        return pattern_of([*map(only_counts, self._first)] if self.is_over_loader else self._first)

    def ahead(self) -> Iterator[Any]:
        for at in count():
            if at == len(self._entries) and not self._read():
                break
            yield self._entries[at].outline
        if self._ending is None:
            rest = None if self._remaining is None else self._remaining - len(self._entries)
            unread = islice(self._unread(), rest)
            yield from map(without_sizes, unread) if self.is_over_loader else unread

    def keep(self, offsets: Iterable[int]) -> None:
        """These items, counted from the next one, stay whole when they are read ahead."""
        self._wanted_reads = {self.items_read - len(self._entries) + each for each in offsets}

    def skip(self, number: int) -> None:
        taken = min(number, len(self._entries))
        for _ in range(taken):
            self._holding.discard(self._entries.popleft())
        self._behind += number - taken
        self._remaining = self._remaining and self._remaining - number

    def next_sizes(self, count: int) -> Sequence[int]:
        """As far as they were read ahead."""
        return [sum(sizes_of(each.outline)) for each in islice(self._entries, count)] if self.varies else ()

    def __next__(self) -> Any:
        item = self._next()
        self.last_size = sum(sizes_of(outline_of(item, self._progress.number_in)))
        return item

    def _next(self) -> Any:
        if self._remaining == 0 and self._behind:
            raise StopIteration
        self._remaining = self._remaining and self._remaining - 1
        if self._entries:
            self._holding.discard(entry := self._entries.popleft())
            if entry.item is not _DROPPED:
                item, entry.item = entry.item, _DROPPED
                return item
            return with_numbers(next(each.item for each in self._entries if each.item is not _DROPPED), entry.outline)
        if isinstance(self._ending, StopIteration):
            raise StopIteration
        if self._ending:
            ending, self._ending = self._ending, StopIteration()
            raise ending
        self._last.append(outline_of(item := next(self._items), self._progress.number_in))
        self._progress.note_sizes(self._last)
        return with_numbers(item, self._counted(0)) if self._behind and self._counts else item

    @property
    def _counts(self) -> bool:
        """Whether the numbers in its items, if any, rise at a steady rate."""
        if len(self._last) < 3:
            return len(self._last) == 2
        first, second, third = self._last
        return all(a == b for a, b in zip(leaves(moved_on(second, first, 1)), leaves(third)) if type(a) is int)

    def _counted(self, steps: int) -> Any:
        return moved_on(self._last[-1], self._last[-2], self._behind + steps)

    def _unread(self) -> Iterator[Any]:
        """The items past those that were read are taken to be like them."""
        if self._counts:
            has_numbers = self._counted(1) != self._counted(0)
            return map(self._counted, count(1)) if has_numbers else cycle([self._last[-1]])
        return cycle([each.outline for each in self._entries] or self._last)

    def _keeps_its_sizes(self) -> bool:
        outlines = (outline_of(each, self._progress.number_in) for each in islice(self._items, ITEMS_TRIED))
        return all(sizes_of(each) == sizes_of(self._last[-1]) for each in outlines)

    def _read(self) -> bool:
        progress = self._progress
        if self.is_over_loader or self._ending or self._behind:
            return False
        left = float("inf") if self._remaining is None else self._work / max(1, self.items_read) * self._remaining
        has_read_enough = left > progress.data_work and self._work > progress.data_work * SHARE_IF_ALIKE
        is_settled = has_read_enough and sizes_of(self._last[-1]) and not self.may_get_larger
        if is_settled or self._work > progress.data_work:
            self.is_unread = True
            return False
        thread, before = progress.activity.thread, (progress.effort, progress.activity.thread.clock)
        try:
            with self._shaping.watch() if self.items_read < _READS_WATCHED else nullcontext():
                item = next(self._items)
        except StopIteration:
            self._ending = StopIteration()  # the one that was raised holds the script's frames, with their tensors
            return False
        except Exception as error:  # the script gets it when the loop gets there
            self._ending = error
            return False
        self.runs_a_model |= thread.clock != before[1]
        sizes = sizes_of(outline := outline_of(item, progress.number_in))
        self.varies |= sizes != sizes_of(self._last[-1])
        if self.items_read < _READS_WATCHED:
            self._largest_part = max(sizes_in(item), default=0)
        if sizes and not self.varies:
            self._recurrence.note_read()
        self._work += work_of(sizes, 1) if sizes else _WORK_OF_A_NUMBER
        self._work += (progress.effort - before[0]) * WORK_OF_AN_ALLOCATION
        is_wanted, self.items_read = self.items_read in self._wanted_reads, self.items_read + 1
        self._last.append(outline)
        self._entries.append(entry := _Entry(outline, item))
        if len(self._forms) < MAX_FORMS and (form := form_of(item)) not in self._forms:
            self._forms.add(form)
            is_wanted |= len(self._forms) > 1
        if sizes and not is_wanted:
            self._largest.note(sizes, entry)
            wanted = {*self._largest.batches(_MAX_LARGEST if self.varies else 0), self._entries[0], entry}
            for other in self._holding - wanted:
                other.item = _DROPPED
            self._holding = wanted
        return True
