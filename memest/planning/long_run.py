"""The room that a long run loses when its batches differ in shape. See calibration/README.md."""

from __future__ import annotations

from random import Random

from memest.planning.fragmentation import Condition, Requests
from memest.timeline.allocator_settings import AllocatorSettings
from memest.timeline.caching_allocator import SMALL_REQUEST
from memest.timeline.events import Timeline
from memest.timeline.varying_steps import Variation, with_more_steps

_EVENTS = 40_000  # the replay is this long, within the next two bounds on its pairs of steps
_FEWEST_PAIRS, _MOST_PAIRS = 12, 100
# A run of many hundred steps loses more than this replay. The two shares cover the runs of calibration.long_runs.
_MORE_OF_THE_LOST, _MORE_OF_THE_BATCH = 0.2, 0.04
_FULL_FROM_SHARE = 0.5  # of the largest step; varying steps below it add those two shares only in proportion


def least_cap_of_long_run(
    timeline: Timeline, variation: Variation, settings: AllocatorSettings, any_batch: bool, at_least: int
) -> tuple[int, int]:
    """The allocator's least cap, and the most that the tensors take.

    A job runs out of memory at its largest batch, in the blocks that smaller ones have left. So the two take turns.
    """
    events = sum(buffer.size > SMALL_REQUEST for _, buffer, _, _ in timeline.steps[variation.template])
    pairs = min(max(_EVENTS // (2 * events), _FEWEST_PAIRS), _MOST_PAIRS)
    random, top = Random(0), variation.top
    scales = [scale for _ in range(pairs) for scale in (random.triangular(variation.least, top, top), top)]
    requests = Requests(with_more_steps(timeline, variation, scales), settings, any_batch)
    tensors, cap = requests.peak(), requests.least_cap([Condition()], 0, at_least, refines=True)
    of_the_batch = 0 if settings.maps_pages else requests.peak_without_state()
    more = _MORE_OF_THE_LOST * (cap - tensors) + _MORE_OF_THE_BATCH * of_the_batch
    return cap + int(min(1, variation.share / _FULL_FROM_SHARE) * more), tensors
