"""The allocators against the requests of two steps recorded on an H100 with torch 2.11, and under a cap."""

import csv
import lzma
import random
from pathlib import Path

import pytest

from memest.timeline.caching_allocator import CachingAllocator
from memest.timeline.expandable_allocator import ExpandableAllocator
from tests.models import MIB


@pytest.mark.parametrize(
    ("trace", "allocator"),
    [("vgg16_default", CachingAllocator(newest_first=True)), ("transformer_expandable", ExpandableAllocator())],
)
def test_follows_a_recorded_trace_event_by_event(trace, allocator):
    blocks, reserved = {}, 0
    with lzma.open(Path(__file__).with_name(f"{trace}.csv.xz"), "rt") as file:
        for row in csv.DictReader(file):
            if row["event"] == "reserve":
                reserved += int(row["bytes"])
                continue
            if row["event"] == "alloc":
                blocks[row["block"]] = allocator.allocate(int(row["bytes"]))
            else:
                allocator.free(blocks.pop(row["block"]))
            assert (allocator.allocated, allocator.reserved) == (int(row["allocated"]), reserved)
    assert reserved > 3000 * MIB


@pytest.mark.parametrize(
    ("request_", "allocated", "reserved"),
    [(1, 512, 2 * MIB), (MIB, MIB, 2 * MIB), (MIB + 1, MIB + 512, 20 * MIB), (19 * MIB, 20 * MIB, 20 * MIB)],
)
def test_rounding_and_segments(request_, allocated, reserved):
    allocator = CachingAllocator()
    allocator.allocate(request_)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_tie_goes_to_the_oldest_or_the_newest_segment(newest_first):
    allocator = CachingAllocator(newest_first=newest_first)
    blocks = [allocator.allocate(40 * MIB) for _ in range(2)]
    for block in blocks:
        allocator.free(block)
    assert allocator.allocate(40 * MIB) is blocks[newest_first]


def test_the_cache_is_flushed_before_a_request_is_refused():
    allocator = CachingAllocator(cap=100 * MIB)
    allocator.free(allocator.allocate(60 * MIB))
    assert allocator.allocate(80 * MIB)
    assert allocator.reserved == 80 * MIB


def test_one_live_block_pins_a_segment_but_only_its_own_pages():
    outcomes = []
    for allocator in (CachingAllocator(cap=120 * MIB), ExpandableAllocator(cap=120 * MIB)):
        allocator.free(allocator.allocate(100 * MIB))
        first, _ = allocator.allocate(60 * MIB), allocator.allocate(10 * MIB)
        allocator.free(first)
        outcomes.append(allocator.allocate(90 * MIB) is not None)
    assert outcomes == [False, True]


@pytest.mark.parametrize("make", [CachingAllocator, ExpandableAllocator])
@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_and_all_memory_comes_back(make, seed):
    choose, cap, live = random.Random(seed), 400 * MIB, []
    allocator = make(cap)
    for _ in range(600):
        if live and choose.random() < 0.45:
            allocator.free(live.pop(choose.randrange(len(live))))
        elif block := allocator.allocate(int(2 ** choose.uniform(8, 27))):
            live.append(block)
        assert sum(block.size for block in live) == allocator.allocated <= allocator.reserved <= cap
        spans = sorted((block.pool, block.address, block.address + block.size) for block in live)
        assert all(a[0] != b[0] or a[2] <= b[1] for a, b in zip(spans, spans[1:]))
    for block in live:
        allocator.free(block)
    assert allocator.allocate(cap)
