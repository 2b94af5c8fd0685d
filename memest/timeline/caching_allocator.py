"""PyTorch's CUDA caching allocator, after c10/cuda/CUDACachingAllocator.cpp."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, replace

from memest.timeline.allocator import OnSegment
from memest.timeline.allocator_settings import (
    DEFAULT_SETTINGS,
    OWN_SEGMENT_FROM,
    SMALLEST_BLOCK,
    UNLIMITED,
    AllocatorSettings,
)
from memest.units import MIB, round_up

SMALL_REQUEST = MIB
SMALL_SEGMENT = 2 * MIB


@dataclass(slots=True, eq=False)
class MemoryBlock:
    size: int
    address: int
    pool: int  # twice the stream's number, and one more for the small pool
    free: bool = False
    mapped: bool = True
    previous: MemoryBlock | None = None
    next: MemoryBlock | None = None
    cached_at: int = 0  # how many requests the large pools had seen when it was last freed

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

    def __init__(
        self, cap: int | None = None, newest_first: bool = False, settings: AllocatorSettings = DEFAULT_SETTINGS
    ) -> None:
        self.allocated = self.reserved = 0
        self.on_segment: OnSegment | None = None
        self.cap, self.settings, self._newest_first = cap, settings, newest_first
        self._next_address = self._large_requests = 0
        self._pools: dict[int, list[tuple[int, int, MemoryBlock]]] = defaultdict(list)  # the free blocks of each
        self._releasable = {0}  # the ordinary pools, and the private ones whose CUDA graphs are gone

    def allocate(self, size: int, stream: int = 0) -> MemoryBlock | None:
        size = self.settings.rounded(size)
        small = size <= SMALL_REQUEST
        pool = 2 * stream + small
        self._large_requests += not small
        block = self._take_cached(size, pool) or self._take_new(size, pool)
        return block and self._hand_out(block, size)

    def allocate_past_the_cap(self, size: int, stream: int = 0) -> MemoryBlock | None:
        """For a request that was just refused. The cap rises to what is then reserved."""
        settings, self.settings, self.cap = self.settings, replace(self.settings, limit=None), None
        block = self.allocate(size, stream)
        self.settings, self.cap = settings, self.reserved
        return block

    def _hand_out(self, block: MemoryBlock, size: int) -> MemoryBlock:
        if self._worth_splitting(size, block.size - size):
            self._cache(block.split(size))
        block.free = False
        self.allocated += block.size
        return block

    def free(self, block: MemoryBlock) -> None:
        self.allocated -= block.size
        self._cache(self._merged(block))

    def end_step(self) -> None:
        """The cache outlives a step."""

    def cache_state(self) -> object:
        """With the live blocks, this decides where all later requests land."""
        age = self._large_requests if self.settings.collects_above else 0  # only the collector asks how old a block is
        return self._next_address, age, {number: [entry[:2] for entry in pool] for number, pool in self._pools.items()}

    def _worth_splitting(self, size: int, leftover: int) -> bool:
        if size <= SMALL_REQUEST:
            return leftover >= SMALLEST_BLOCK
        return leftover > SMALL_REQUEST and size < self.settings.max_split

    def _best_fit(self, size: int, cached: list[tuple[int, int, MemoryBlock]]) -> int:
        return bisect_left(cached, (size,))

    def _take_cached(self, size: int, pool: int) -> MemoryBlock | None:
        cached, max_split = self._pools[pool], self.settings.max_split
        if (index := self._best_fit(size, cached)) == len(cached):
            return None
        too_large = max_split if size < max_split else size + self.settings.max_rounding
        return cached.pop(index)[2] if cached[index][0] < too_large else None

    def _take_new(self, size: int, pool: int) -> MemoryBlock | None:
        """Where there is no room, it gives back some of the oversize blocks, and then the whole cache."""
        if pool < 0:  # nothing may be given back while a CUDA graph is captured
            return self._grow(size, pool)
        self._releasable.add(pool)
        if self.settings.collects_above and self.settings.limit:
            self._collect_garbage(int(self.settings.collects_above * self.settings.limit))
        block = self._grow(size, pool)
        if block is None and self._release_oversize(size, pool):
            block = self._grow(size, pool)
        if block is None:
            self.empty_cache()
            block = self._grow(size, pool)
        return block

    def _collect_garbage(self, threshold: int) -> None:
        """Each round gives back the free large segments that have been idle for at least the average time."""
        if self.reserved <= threshold:
            return
        idle = [block for pool, cached in self._pools.items() if pool >= 0 and not pool % 2 for _, _, block in cached]
        idle = [block for block in idle if not block.previous and not block.next]
        while idle and self.reserved > threshold:
            average = sum(block.cached_at for block in idle) / len(idle)
            for block in idle:
                if block.cached_at <= average:
                    self._release(block)
            idle = [block for block in idle if block.cached_at > average]

    def _release_oversize(self, size: int, pool: int) -> bool:
        """One block that is large enough, or else the largest ones until they add up to the request."""
        if (max_split := self.settings.max_split) == UNLIMITED:
            return False
        missing = max(size, max_split)
        oversize = [x for _, _, x in self._pools[pool] if x.size >= max_split and not x.previous and not x.next]
        for block in [block for block in oversize if block.size >= missing][:1] or oversize[::-1]:
            self._release(block)
            if (missing := missing - block.size) <= 0:
                return True
        return False

    def _release(self, block: MemoryBlock) -> None:
        self._uncache(block)
        self.reserved -= block.size
        self._tell("segment_free", block)

    def _tell(self, action: str, block: MemoryBlock) -> None:
        if self.on_segment:
            self.on_segment(action, block.pool, block.address, block.size)

    def _segment_for(self, size: int, pool: int) -> int:
        shared = self.settings.large_segment
        return SMALL_SEGMENT if pool % 2 else shared if size < OWN_SEGMENT_FROM else round_up(size, 2 * MIB)

    def _grow(self, size: int, pool: int) -> MemoryBlock | None:
        if not self._reserve(size := self._segment_for(size, pool)):
            return None
        self._next_address += size
        block = MemoryBlock(size, -self._next_address if self._newest_first else self._next_address - size, pool)
        self._tell("segment_alloc", block)
        return block

    def _reserve(self, size: int) -> bool:
        fits = self.cap is None or self.reserved + size <= self.cap
        self.reserved += size if fits else 0
        return fits

    def end_private_pool(self, stream: int) -> None:
        self._releasable |= {2 * stream, 2 * stream + 1}

    def empty_cache(self) -> None:
        """Each capture calls it, so it visits neither the pools of live graphs nor those that it has emptied."""
        self._give_back(pools := [*self._pools.keys() & self._releasable])
        for pool in pools:
            if pool < 0 and not self._pools[pool]:
                del self._pools[pool]

    def _give_back(self, pools: list[int]) -> None:
        """Only a wholly free segment can go back to the driver."""
        for pool in map(self._pools.__getitem__, pools):
            for block in [block for _, _, block in pool if not block.previous and not block.next]:
                self.reserved -= block.size
                self._tell("segment_free", block)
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
        block.free, block.cached_at = True, self._large_requests
        pool, entry = self._pools[block.pool], (block.size, block.address, block)
        index = bisect_left(pool, entry)
        pool[index:index] = (entry,)  # in a long list, several times quicker than `insort`

    def _uncache(self, block: MemoryBlock) -> None:
        pool = self._pools[block.pool]
        del pool[bisect_left(pool, (block.size, block.address))]
        block.free = False
