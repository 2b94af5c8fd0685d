"""The shortcuts of a replay give the same readings as the long way."""

import pytest

from memest.timeline.allocator_settings import AllocatorSettings
from memest.timeline.caching_allocator import CachingAllocator
from memest.timeline.events import Buffer, Timeline
from memest.timeline.replay import replay
from memest.timeline.torch_allocator import allocator_for
from tests.models import MIB
from tests.planning.timelines import random_timeline

SETTINGS = {
    "default": AllocatorSettings(),
    "expandable": AllocatorSettings(expandable=True),
    "driver's pool": AllocatorSettings("cudaMallocAsync"),
    "collector": AllocatorSettings(collects_above=0.3, limit=2000 * MIB),
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("seed", range(12))
def test_leaving_out_a_repeated_step_changes_no_reading(seed, settings, monkeypatch):
    timeline = random_timeline(seed)
    reserved = replay(timeline, allocator_for(settings, None, False)).reserved

    def readings():
        return [replay(timeline, allocator_for(settings, cap, False)) for cap in (None, int(0.9 * reserved))]

    quick = readings()
    monkeypatch.setattr(CachingAllocator, "cache_state", lambda _: object())
    assert quick == readings()


def test_a_step_that_starts_as_the_one_before_is_not_run_again(monkeypatch):
    gradient, state = Buffer(30 * MIB, "gradients"), Buffer(60 * MIB, "optimizer")
    step = [(False, gradient, -1, "forward"), (True, gradient, 0, "backward"), (True, state, -1, "optimizer")]
    allocator, requests = CachingAllocator(), []
    allocate = allocator.allocate
    monkeypatch.setattr(allocator, "allocate", lambda size, stream: requests.append(size) or allocate(size, stream))
    usage = replay(Timeline([], [step] * 3), allocator)
    assert requests == [gradient.size, state.size, gradient.size]
    assert (usage.peak_step, usage.allocated) == (2, 90 * MIB)


@pytest.mark.parametrize("seed", range(6))
def test_an_unwatched_replay_finds_the_same_peak(seed):
    watched, unwatched = (replay(random_timeline(seed), CachingAllocator(), each) for each in (True, False))
    assert unwatched.allocated == watched.allocated
