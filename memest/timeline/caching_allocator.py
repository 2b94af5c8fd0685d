"""PyTorch's CUDA caching allocator, after c10/cuda/CUDACachingAllocator.cpp, with its default settings."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

from memest.units import MIB, round_up

SMALLEST_BLOCK = 512
SMALL_REQUEST = MIB
SMALL_SEGMENT = 2 * MIB
LARGE_SEGMENT = 20 * MIB
OWN_SEGMENT_FROM = 10 * MIB


@dataclass(slots=True, eq=False)
class MemoryBlock:
    size: int
    address: int
    pool: int  # twice the stream's number, and one more for the small pool
    free: bool = False
    mapped: bool = True
    previous: MemoryBlock | None = None
    next: MemoryBlock | None = None

    def split(self, size: int) -> MemoryBlock:
        """Keeps the first `size` bytes and returns the rest."""
        rest = MemoryBlock(self.size - size, self.address + size, self.pool, self.free, self.mapped, self, self.next)
        if self.next:
            self.next.previous = rest
        self.size, self.next = size, rest
        return rest

    def absorb(self, following: MemoryBlock) -> None:
        self.size += following.size
        self.next = following.next
        if self.next:
            self.next.previous = self


class CachingAllocator:
    """`cap` bounds the reserved bytes. Of two equal free blocks it takes the older, or the newer if `newest_first`."""

    def __init__(self, cap: int | None = None, newest_first: bool = False) -> None:
        self.allocated = self.reserved = 0
        self.cap, self._newest_first = cap, newest_first
        self._next_address = 0
        self._pools: dict[int, list[tuple[int, int, MemoryBlock]]] = defaultdict(list)  # the free blocks of each

    def allocate(self, size: int, stream: int = 0) -> MemoryBlock | None:
        size = round_up(size, SMALLEST_BLOCK)
        small = size <= SMALL_REQUEST
        pool = 2 * stream + small
        block = self._take_cached(size, pool) or self._grow(size, pool)
        if block is None:
            self.empty_cache()
            if (block := self._grow(size, pool)) is None:
                return None
        if self._worth_splitting(block.size - size, small):
            self._cache(block.split(size))
        block.free = False
        self.allocated += block.size
        return block

    def free(self, block: MemoryBlock) -> None:
        self.allocated -= block.size
        self._cache(self._merged(block))

    def end_step(self) -> None:
        """The cache outlives a step."""

    def _worth_splitting(self, leftover: int, small: bool) -> bool:
        return leftover >= SMALLEST_BLOCK if small else leftover > SMALL_REQUEST

    def _take_cached(self, size: int, pool: int) -> MemoryBlock | None:
        cached = self._pools[pool]
        index = bisect_left(cached, (size,))
        return cached.pop(index)[2] if index < len(cached) else None

    def _grow(self, size: int, pool: int) -> MemoryBlock | None:
        size = SMALL_SEGMENT if pool % 2 else LARGE_SEGMENT if size < OWN_SEGMENT_FROM else round_up(size, 2 * MIB)
        if not self._reserve(size):
            return None
        self._next_address += size
        return MemoryBlock(size, -self._next_address if self._newest_first else self._next_address - size, pool)

    def _reserve(self, size: int) -> bool:
        fits = self.cap is None or self.reserved + size <= self.cap
        self.reserved += size if fits else 0
        return fits

    def empty_cache(self) -> None:
        """Only a wholly free segment can go back to the driver."""
        for pool in self._pools.values():
            self.reserved -= sum(size for size, _, block in pool if not block.previous and not block.next)
            pool[:] = [entry for entry in pool if entry[2].previous or entry[2].next]

    def _merged(self, block: MemoryBlock) -> MemoryBlock:
        if (after := block.next) and after.free:
            self._uncache(after)
            block.absorb(after)
        if (before := block.previous) and before.free:
            self._uncache(before)
            before.absorb(block)
            return before
        return block

    def _cache(self, block: MemoryBlock) -> None:
        block.free = True
        insort(self._pools[block.pool], (block.size, block.address, block))

    def _uncache(self, block: MemoryBlock) -> None:
        pool = self._pools[block.pool]
        del pool[bisect_left(pool, (block.size, block.address))]
        block.free = False
