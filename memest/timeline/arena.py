"""ONNX Runtime's arena (framework/bfc_arena.cc): best fit with coalescing, in regions that are never given back."""

from __future__ import annotations

from bisect import bisect_left, insort
from dataclasses import dataclass
from typing import ClassVar

from memest.timeline.allocator import OnSegment
from memest.units import round_up

ALIGNMENT = 256
FIRST_REGION = 1 << 20
MOST_DOUBLING = 1 << 30  # regions stop doubling here; only a larger request gets a larger one
MOST_WASTE = 128 << 20
# A request without a stream can't have a chunk that the run's stream has used, since its kernels may still be running.
NO_STREAM = -1


@dataclass(slots=True, eq=False)
class Chunk:
    address: int
    size: int
    before: Chunk | None = None
    after: Chunk | None = None
    in_use: bool = False
    tagged: bool = False  # the stream of the current run has used it; only chunks with equal tags merge
    pool: ClassVar[int] = 0


class Arena:
    def __init__(self, *, doubling: bool, cap: int | None = None) -> None:
        self.allocated = 0
        self.reserved = 0
        self.on_segment: OnSegment | None = None
        self._doubling = doubling
        self._cap = cap
        self._next_region = FIRST_REGION
        self._regions: list[Chunk] = []  # the first chunk of each
        self._free: list[tuple[int, int, Chunk]] = []  # by size, then address

    def allocate(self, size: int, stream: int = 0) -> Chunk | None:
        size = round_up(size, ALIGNMENT)
        place = bisect_left(self._free, (size,))
        while stream == NO_STREAM and place < len(self._free) and self._free[place][2].tagged:
            place += 1
        chunk = self._free.pop(place)[2] if place < len(self._free) else self._extend(size)
        if chunk is None:
            return None
        if chunk.size >= 2 * size or chunk.size - size >= MOST_WASTE:
            rest = Chunk(chunk.address + size, chunk.size - size, chunk, chunk.after, tagged=chunk.tagged)
            if chunk.after:
                chunk.after.before = rest
            chunk.size, chunk.after = size, rest
            self._list(rest)
        chunk.in_use, chunk.tagged = True, stream != NO_STREAM
        self.allocated += chunk.size
        return chunk

    def free(self, block: Chunk) -> None:
        self.allocated -= block.size
        block.in_use = False
        if (after := block.after) and not after.in_use and after.tagged == block.tagged:
            self._unlist(after)
            _absorb(block, after)
        if (before := block.before) and not before.in_use and before.tagged == block.tagged:
            self._unlist(before)
            _absorb(before, block)
            block = before
        self._list(block)

    def empty_cache(self) -> None:
        """An arena never gives a region back."""

    def end_private_pool(self, stream: int) -> None:
        """It has none."""

    def end_step(self) -> None:
        """The end of a run clears the tags, so that free neighbours can merge."""
        self._free.clear()
        for first in self._regions:
            chunk: Chunk | None = first
            while chunk:
                chunk.tagged = False
                if not chunk.in_use:
                    while chunk.after and not chunk.after.in_use:
                        _absorb(chunk, chunk.after)
                    self._list(chunk)
                chunk = chunk.after

    def _extend(self, size: int) -> Chunk | None:
        room = None if self._cap is None else (self._cap - self.reserved) // ALIGNMENT * ALIGNMENT
        if room is not None and size > room:
            return None
        region = size
        if self._doubling:
            region = self._next_region
            while region < size:
                region *= 2
            self._next_region = region if region > self._next_region else min(2 * region, MOST_DOUBLING)
        region = region if room is None else min(region, room)
        self.reserved += region
        self._regions.append(Chunk(-self.reserved, region))  # the driver hands out falling addresses
        if self.on_segment:
            self.on_segment("segment_alloc", 0, -self.reserved, region)
        return self._regions[-1]

    def _list(self, chunk: Chunk) -> None:
        insort(self._free, (chunk.size, chunk.address, chunk))

    def _unlist(self, chunk: Chunk) -> None:
        del self._free[bisect_left(self._free, (chunk.size, chunk.address))]


def _absorb(chunk: Chunk, after: Chunk) -> None:
    chunk.size += after.size
    chunk.after = after.after
    if after.after:
        after.after.before = chunk
