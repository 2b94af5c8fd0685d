"""The allocator under each of its settings, against what calibration.allocator_settings recorded on an H200."""

import json
import lzma
from dataclasses import replace

import pytest

from calibration.records import RECORDED_ON_H200
from memest.errors import OptionError
from memest.timeline.allocator_settings import parsed, settings_in
from memest.timeline.caching_allocator import CachingAllocator
from memest.timeline.driver_pool import MOST_LOST_IN_POOL, DriverPool
from memest.timeline.expandable_allocator import ExpandableAllocator
from tests.models import MIB

with lzma.open(RECORDED_ON_H200 / "allocator_settings.jsonl.xz", "rt") as lines:
    CASES = [json.loads(line) for line in lines]
REQUESTS = [case for case in CASES if "events" in case]
NATIVE = [case for case in REQUESTS if "backend" not in str(case["variables"])]
UNCAPPED_POOL, _, POOL_ON_A_FULL_CARD = (case for case in REQUESTS if case not in NATIVE)


class AtRecordedAddresses(CachingAllocator):
    """torch 2.11 breaks ties by the addresses that the driver hands out."""

    def _grow(self, size, pool):
        if block := super()._grow(size, pool):
            block.address = self.address
        return block


def readings(allocator, events):
    blocks = []
    for request, *_, address in events:
        if request > 0:
            allocator.address = address
            blocks.append(allocator.allocate(request))
        elif request < 0:
            allocator.free(blocks[-request - 1])
        else:
            allocator.empty_cache()
        yield allocator.allocated, allocator.reserved


@pytest.mark.parametrize(
    "case", NATIVE, ids=lambda case: f"{case['variables']['PYTORCH_ALLOC_CONF']}-{case['code'][-6:]}"
)
def test_follows_the_recording_event_by_event(case):
    settings = settings_in(case["variables"])
    if case["code"].endswith("(True)"):
        settings = replace(settings, fraction=case["cap"] / case["total"])
    settings = settings.on_card(case["total"])
    allocator = (
        ExpandableAllocator(None, settings)
        if settings.expandable
        else AtRecordedAddresses(settings.limit, False, settings)
    )
    assert list(readings(allocator, case["events"])) == [tuple(event[2:4]) for event in case["events"]]


def test_the_drivers_pool_reserves_the_recorded_peak():
    events = UNCAPPED_POOL["events"]
    assert max(reserved for _, reserved in readings(DriverPool(), events)) == max(event[3] for event in events)


def test_the_drivers_pool_lost_no_more_than_is_allowed_for():
    refusals = [event for event in POOL_ON_A_FULL_CARD["events"] if not event[1]]
    lost = max(1 - (allocated + request) / reserved for request, _, allocated, reserved, _ in refusals)
    assert 0.8 * MOST_LOST_IN_POOL < lost < MOST_LOST_IN_POOL


@pytest.mark.parametrize(("first", "max_split"), [("max_split_size_mb:64", 64 * MIB), ("", 1 << 63)])
def test_the_cuda_variable_hides_the_other_even_when_it_is_empty(first, max_split):
    settings = settings_in({"PYTORCH_CUDA_ALLOC_CONF": first, "PYTORCH_ALLOC_CONF": "expandable_segments:True"})
    assert (settings.max_split, settings.expandable) == (max_split, False)


def test_spaces_and_the_settings_of_pinned_memory_are_passed_over():
    assert parsed(" max_split_size_mb : 64 , pinned_num_register_threads:8") == parsed("max_split_size_mb:64")


@pytest.mark.parametrize(
    "text", ["max_split_size_mb:8", "max_split_size_mb=64", "expandable_segments:true", "roundup_power2_divisions:3"]
)
def test_what_pytorch_refuses_is_refused(text):
    with pytest.raises(OptionError, match="PYTORCH_ALLOC_CONF"):
        settings_in({"PYTORCH_ALLOC_CONF": text})
