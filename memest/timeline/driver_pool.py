"""The driver's memory pool, which PyTorch uses under `backend:cudaMallocAsync`.

A recording shows that it holds just the 32 MiB pages that live tensors touch, and moves free pages to where they are
wanted. How it places a tensor is not published, so best fit stands in for that. With tensors of gigabytes it was seen
to hold up to one of them more.
"""

from __future__ import annotations

from memest.timeline.allocator_settings import SMALLEST_BLOCK, AllocatorSettings
from memest.timeline.caching_allocator import MemoryBlock
from memest.timeline.expandable_allocator import ExpandableAllocator
from memest.units import MIB, round_up

POOL_PAGE = 32 * MIB
# With requests of random sizes and lifetimes, the real pool refused one while 22% of its memory was free. That came to
# under half a page for each live tensor. The need allows for the smaller of these two bounds.
MOST_LOST_IN_POOL = 0.25


class DriverPool(ExpandableAllocator):
    """All streams and all sizes share one pool, and none of the native allocator's settings applies."""

    def __init__(self, cap: int | None = None) -> None:
        super().__init__(cap, AllocatorSettings("cudaMallocAsync", large_segment=POOL_PAGE))

    def allocate(self, size: int, stream: int = 0) -> MemoryBlock | None:
        size = round_up(size, SMALLEST_BLOCK)
        if (block := self._take_cached(size, 0)) is None:
            self.empty_cache()
            block = self._grow(size, 0)
        return block and self._hand_out(block, size)
