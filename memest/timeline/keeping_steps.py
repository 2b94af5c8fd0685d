"""Repeats an iteration that keeps tensors, in place of those that were skipped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from memest.timeline.caching_allocator import SMALL_REQUEST
from memest.timeline.events import EMPTY_CACHE, SAME_AT_EVERY_BATCH, Buffer, Event


class Scale(NamedTuple):
    passing: float = 1  # for the tensors that are freed within the step
    kept: float = 1


def maker_of(buffer: Buffer) -> Hashable:
    return buffer.origin and buffer.origin[:2]


class KeepingStep:
    def __init__(self, events: Sequence[Event], keepers: Collection[Hashable]) -> None:
        """`keepers` are the lines and operators whose tensors the loop keeps."""
        made = {buffer: None for allocates, buffer, _, _ in events if allocates}
        freed = {buffer: None for allocates, buffer, _, _ in events if not allocates}
        left = defaultdict[Hashable, list[Buffer]](list)
        for buffer in (each for each in made if each not in freed and each.kind not in SAME_AT_EVERY_BATCH):
            left[maker_of(buffer)].append(buffer)
        # Each of these takes the place of one that an earlier iteration left, as the next batch does.
        older = (each for each in freed if each not in made)
        self._successors = {old: _take_nearest(alike, old.size) for old in older if (alike := left[maker_of(old)])}
        self.kept = [buffer for maker in keepers for buffer in left[maker] if buffer.size]
        self._passing = [each for each in made if each in freed and each.size > SMALL_REQUEST]
        names = {*self.kept, *self._passing, *self._successors, *self._successors.values()}
        large = {each for each in names if each.size > SMALL_REQUEST}
        self.events = [event for event in events if event[1] in large or event[1].kind == EMPTY_CACHE]

    @property
    def kind(self) -> Hashable:
        """The lines that make its passing tensors, and how many tensors of earlier steps it replaces."""
        makers = frozenset(maker_of(each) for each in self._passing if not each.optional)
        return makers, sum(each.size > SMALL_REQUEST for each in self._successors)

    @property
    def kept_bytes(self) -> int:
        return sum(each.size for each in self.kept if each.size > SMALL_REQUEST)

    @property
    def largest_passing(self) -> int:
        return max((each.size for each in self._passing if not each.optional), default=0)

    @property
    def largest_freed(self) -> int:
        return max([self.largest_passing, *(each.size for each in self._successors)])

    @property
    def sizes(self) -> tuple[int, ...]:
        """Steps that are equal in this are the same to the allocator."""
        return tuple(buffer.size if allocates else -buffer.size for allocates, buffer, _, _ in self.events)

    def repeated(self, scales: Iterable[Scale]) -> Iterator[list[Event]]:
        before: dict[Buffer, Buffer] = {}
        for scale in scales:
            now = {x: replace(x, size=int(x.size * scale.kept)) for x in (*self.kept, *self._successors.values())}
            now |= {x: replace(x, size=int(x.size * scale.passing)) for x in self._passing}
            names = now | {old: before[new] for old, new in self._successors.items() if before}
            yield [(allocates, names.get(buffer, buffer), row, phase) for allocates, buffer, row, phase in self.events]
            before = now


def _take_nearest(buffers: list[Buffer], size: int) -> Buffer:
    nearest = min(reversed(buffers), key=lambda each: abs(each.size - size))
    buffers.remove(nearest)
    return nearest
