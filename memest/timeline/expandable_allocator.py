"""The caching allocator under `expandable_segments:True`: one address range a pool, mapped page by page."""

from __future__ import annotations

from bisect import bisect_left

from memest.timeline.allocator_settings import DEFAULT_SETTINGS, SMALLEST_BLOCK, AllocatorSettings
from memest.timeline.caching_allocator import SMALL_SEGMENT, CachingAllocator, MemoryBlock
from memest.units import round_up

_ENDLESS = 1 << 200


class ExpandableAllocator(CachingAllocator):
    def __init__(self, cap: int | None = None, settings: AllocatorSettings = DEFAULT_SETTINGS) -> None:
        super().__init__(cap, settings=settings)
        self._pages = settings.large_segment, SMALL_SEGMENT
        self._holes: dict[int, list[MemoryBlock]] = {}  # the unmapped ranges of each pool

    def _worth_splitting(self, size: int, leftover: int) -> bool:
        return leftover >= SMALLEST_BLOCK

    def _best_fit(self, size: int, cached: list[tuple[int, int, MemoryBlock]]) -> int:
        """A block that borders on unmapped space ranks by the size that it could grow to."""
        index = bisect_left(cached, (size,))
        while index + 1 < len(cached) and _potential(cached[index + 1][2]) < _potential(cached[index][2]):
            index += 1
        return index

    def _grow(self, size: int, pool: int) -> MemoryBlock | None:
        """PyTorch holds a whole new segment against its memory fraction, though it maps only the missing pages."""
        if self.settings.limit and self.reserved + self._segment_for(size, pool) > self.settings.limit:
            return None
        holes = self._holes.setdefault(pool, [MemoryBlock(_ENDLESS, 0, pool, mapped=False)])
        starts = (hole.previous if hole.previous and hole.previous.free else hole for hole in holes)
        block = next(start for start in starts if _room(start) >= size)
        while not (block.mapped and block.size >= size):
            hole = block.next if block.mapped and block.next else block
            missing = min(hole.size, round_up(size - block.size * block.mapped, self._pages[pool % 2]))
            if not self._reserve(missing):
                return None
            index = holes.index(hole)
            holes[index : index + 1] = [hole.split(missing)] if missing < hole.size else []
            hole.mapped = True
            self._tell("segment_map", hole)
            self._cache(block := self._merged(hole))
        self._uncache(block)
        return block

    def _give_back(self, pools: list[int]) -> None:
        """Every wholly free page is unmapped."""
        for pool in pools:
            page, holes = self._pages[pool % 2], self._holes.get(pool, [])
            for size, address, block in list(self._pools[pool]):
                start, end = round_up(address, page), (address + size) // page * page
                if start >= end:
                    continue
                self._uncache(block)
                if address < start:
                    head, block = block, block.split(start - address)
                    self._cache(head)
                if end < address + size:
                    self._cache(block.split(end - start))
                self.reserved -= block.size
                block.mapped = False
                self._tell("segment_unmap", block)
                if (after := block.next) and not after.mapped:
                    holes.remove(after)
                    block.absorb(after)
                if (before := block.previous) and not before.mapped:
                    before.absorb(block)
                else:
                    holes.append(block)
            holes.sort(key=lambda hole: hole.address)


def _potential(block: MemoryBlock) -> int:
    return block.size + (block.next.size if block.next and not block.next.mapped else 0)


def _room(block: MemoryBlock | None) -> int:
    room = 0
    while block and (block.free or not block.mapped):
        room, block = room + block.size, block.next
    return room
