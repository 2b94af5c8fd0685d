"""Chooses the form of PyTorch's allocator that the options describe."""

from __future__ import annotations

from memest.options import Options
from memest.timeline.caching_allocator import CachingAllocator
from memest.timeline.expandable_allocator import ExpandableAllocator

# Before this release the allocator compared raw addresses, and the driver hands those out in falling order.
_TIES_TO_OLDEST_FROM = (2, 13)


def torch_allocator(options: Options, cap: int | None) -> CachingAllocator:
    if options.allocator == "expandable-segments":
        return ExpandableAllocator(cap)
    return CachingAllocator(cap, newest_first=options.torch_version < _TIES_TO_OLDEST_FROM)
