"""The replays behind a verdict."""

import pytest

from memest.planning.fragmentation import AS_PREDICTED, Requests
from memest.timeline.allocator_settings import AllocatorSettings
from memest.timeline.caching_allocator import CachingAllocator
from memest.timeline.events import Buffer, Timeline, demand
from memest.timeline.rising_cap import final_cap, final_cap_of_large_pool
from tests.models import MIB
from tests.planning.timelines import random_timeline


@pytest.mark.parametrize("newest_first", [False, True])
def test_the_fast_loop_is_the_caching_allocator(newest_first):
    raised = 0
    for seed in range(60):
        timeline = random_timeline(seed)
        requests = Requests(timeline)
        order, buffers = requests._order, requests._buffers
        for share in (0.5, 1, 1.1, 1.3):
            cap = int(share * demand(timeline).without_workspaces)
            slow = final_cap(order, buffers, [b.size for b in buffers], CachingAllocator(cap, newest_first))
            assert final_cap_of_large_pool(order, buffers, [b.size for b in buffers], cap, newest_first) == slow
            raised += slow > cap
    assert 100 < raised < 240


def test_a_small_tensor_keeps_a_large_segment_reserved():
    """The 20 MiB land in the freed 100, so the next 100 need a segment of their own: 200 MiB for 120 of tensors."""
    first, small, second = (Buffer(size * MIB, "activations") for size in (100, 20, 100))
    step = [(True, first), (False, first), (True, small), (True, second)]
    timeline = Timeline([], [[(*event, -1, "forward") for event in step]])
    assert demand(timeline).without_workspaces == 120 * MIB
    assert Requests(timeline).least_cap(AS_PREDICTED, 100 * MIB) == (200 + 2) * MIB  # and one segment of the small pool
    assert Requests(timeline, AllocatorSettings(expandable=True)).least_cap(AS_PREDICTED, 100 * MIB) == (120 + 2) * MIB
