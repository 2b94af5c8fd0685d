"""Every action of an allocator over a timeline, with its address, and the allocator's state at the end."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from memest.timeline.allocator import Allocation, Allocator
from memest.timeline.events import EMPTY_CACHE, END_OF_POOL, Buffer, Event, Timeline


class Action(NamedTuple):
    name: str  # alloc, free, segment_alloc or segment_free; with expandable segments, segment_map or segment_unmap
    pool: int  # each has addresses of its own
    address: int
    size: int
    step: int  # -1 is the set-up
    event: Event  # the request that led to it


class Segment(NamedTuple):
    pool: int
    address: int
    size: int


class History:
    """It follows the rules of `replay`, which takes shortcuts that leave out actions. A test holds the two equal."""

    def __init__(self, timeline: Timeline, allocator: Allocator) -> None:
        self.actions: list[Action] = []
        self.alive: dict[Buffer, Action] = {}  # the action that allocated each
        self._allocator = allocator
        self._blocks: dict[Buffer, Allocation] = {}
        self._skipped: set[Buffer] = set()
        allocator.on_segment = self._note
        for step, events in enumerate(timeline.parts, -1):
            for event in events:
                self._now = step, event
                (self._allocate if event[0] else self._free)(event[1])
            allocator.end_step()

    def segments(self) -> Iterator[Segment]:
        """What the allocator still holds. Mapped pages that touch make one segment, as in PyTorch's snapshots."""
        whole: dict[tuple[int, int], int] = {}
        edges: dict[int, Counter[int]] = defaultdict(Counter)  # 1 where mapped pages start, and -1 where they end
        for name, pool, address, size, _, _ in self.actions:
            if name == "segment_alloc":
                whole[pool, address] = size
            elif name == "segment_free":
                del whole[pool, address]
            elif sign := {"segment_map": 1, "segment_unmap": -1}.get(name):
                edges[pool].update({address: sign, address + size: -sign})
        yield from (Segment(*place, size) for place, size in whole.items())
        for pool, counts in edges.items():
            places = sorted(address for address, count in counts.items() if count)
            yield from (Segment(pool, start, end - start) for start, end in zip(places[::2], places[1::2]))

    def offsets(self, first: int, gap: int) -> dict[int, int]:
        """What to add to the addresses of each pool, to lay the pools side by side from the address `first` on."""
        spans: dict[int, tuple[int, int]] = {}
        for _, pool, address, size, _, _ in self.actions:
            low, high = spans.get(pool, (address, address))
            spans[pool] = min(low, address), max(high, address + size)
        starts = accumulate((high - low + gap for low, high in spans.values()), initial=first)
        return {pool: start - low for (pool, (low, _)), start in zip(spans.items(), starts)}

    def _note(self, name: str, pool: int, address: int, size: int) -> Action:
        self.actions.append(action := Action(name, pool, address, size, *self._now))
        return action

    def _allocate(self, buffer: Buffer) -> None:
        if buffer in self._blocks or not buffer.size or buffer in self._skipped:
            return
        if block := self._allocator.allocate(buffer.size, buffer.stream):
            self._blocks[buffer] = block
            self.alive[buffer] = self._note("alloc", block.pool, block.address, block.size)
        elif buffer.optional and not buffer.is_trial:
            self._skipped.add(buffer)

    def _free(self, buffer: Buffer) -> None:
        if block := self._blocks.pop(buffer, None):
            del self.alive[buffer]
            self._note("free", block.pool, block.address, block.size)
            self._allocator.free(block)
        elif buffer.kind == EMPTY_CACHE:
            self._allocator.empty_cache()
        elif buffer.kind == END_OF_POOL:
            self._allocator.end_private_pool(buffer.stream)
