"""Chooses the form of PyTorch's allocator that the options and its own settings describe."""

from __future__ import annotations

from dataclasses import replace

from memest.options import Options
from memest.timeline.allocator_settings import DEFAULT_SETTINGS, AllocatorSettings
from memest.timeline.caching_allocator import CachingAllocator
from memest.timeline.driver_pool import DriverPool
from memest.timeline.expandable_allocator import ExpandableAllocator

# Before this release the allocator compared raw addresses, and the driver hands those out in falling order.
_TIES_TO_OLDEST_FROM = (2, 13)


def with_option(settings: AllocatorSettings, options: Options) -> AllocatorSettings:
    """`--allocator expandable-segments` adds to the other settings. Only the native backend has such segments."""
    return replace(settings, backend="native", expandable=True) if options.allocator != "default" else settings


def torch_allocator(
    options: Options, cap: int | None, settings: AllocatorSettings = DEFAULT_SETTINGS
) -> CachingAllocator:
    return allocator_for(with_option(settings, options), cap, options.torch_version < _TIES_TO_OLDEST_FROM)


def allocator_for(settings: AllocatorSettings, cap: int | None, newest_first: bool) -> CachingAllocator:
    if settings.backend == "cudaMallocAsync":
        return DriverPool(cap)
    return ExpandableAllocator(cap, settings) if settings.expandable else CachingAllocator(cap, newest_first, settings)
