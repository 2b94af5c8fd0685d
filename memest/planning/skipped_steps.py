"""The room that is lost between blocks in the steps that a cut loop skipped.

A tensor that outlives its step often lands in a larger block that was just freed. The rest of that block may be too
small for anything, and its segment can't go back to the driver. The timeline makes such tensors all at once, and shows
none of that. So the loop's real steps are replayed in many orders, and the worst one counts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, cycle, islice, repeat
from random import Random

from memest.planning.fragmentation import OTHER_SIZES, Condition, Requests
from memest.planning.job import Job
from memest.timeline.caching_allocator import SMALL_SEGMENT
from memest.timeline.events import END_OF_POOL, Buffer, Event, Timeline
from memest.timeline.skipped_steps import CutLoop, RealSteps

_EVENTS = 120_000  # in all the orders of one loop, within the next bounds
_FEWEST_ORDERS, _MOST_ORDERS, _FEWEST_STEPS = 4, 64, 32
_TURNOVERS = 4  # an order lasts until the longest list could have been filled this often, or until the loop ends
_ENOUGH_KEPT = 16  # tensors, for the loss beside them to say something about further ones
_EITHER_ADDRESS = Condition(), Condition(newest_first=False)


def with_room_for_skipped_steps(cap: int, job: Job) -> int:
    """`cap` is what the allocator needs for the timeline as it is."""
    timeline, settings = job.simulation.timeline, job.allocator_settings
    if not job.simulation.cut_loops or settings.maps_pages:
        return cap
    shares: dict[Buffer, float] = {}  # what is lost beside each kept tensor adds to the timeline's own loss
    most_lost = 0
    for loop in job.simulation.cut_loops:
        replays = _Replays(loop, job)
        most_lost = max(most_lost, lost := replays.most_lost())
        if replays.share:
            ordinary = [event for event in loop.events if event[1].stream >= 0]
            bounds, unseen = replays.real.bounds, max(0, lost - replays.lost_in(ordinary))
            shares |= dict.fromkeys(bounds.outliving, min(replays.share, unseen / bounds.of_owner.total()))
        for buffer, sizes in replays.real.stand_ins_for_small_tensors():
            in_small_pool = max(_share_lost_in_small_pool(settings.rounded(size)) for size in sizes)
            shares[buffer] = max(shares.get(buffer, 0), in_small_pool)
    peak = _peak(timeline, {})
    return max(peak + most_lost, cap + _peak(timeline, shares) - peak)


class _Replays:
    def __init__(self, loop: CutLoop, job: Job) -> None:
        self.real = real = RealSteps(loop)
        self._job = job
        self._conditions = cycle(OTHER_SIZES if job.has_batch else _EITHER_ADDRESS)
        requests = sum(len(each.requests) for each in real.recurring)
        affordable = _EVENTS * len(real.recurring) // max(1, requests)
        wanted = min(loop.length, _TURNOVERS * max([*real.steps_to_fill, _FEWEST_STEPS]))
        self._steps = min(wanted, max(affordable // _FEWEST_ORDERS, _FEWEST_STEPS))
        self._orders = min(max(affordable // self._steps, _FEWEST_ORDERS), _MOST_ORDERS)
        self.share = max([0, *self._shares_lost_in_equal_steps()])

    def most_lost(self) -> int:
        """Tensors that an order is too short to keep are taken to lose as much as any that it does keep."""
        real, random = self.real, Random(0)
        if not real.steps_to_fill:
            return 0
        kept = real.bounds.of_owner.total()
        playbacks = (real.played(islice(real.in_some_order(random), self._steps)) for _ in range(self._orders))
        return int(max(self.lost_in(each.events) + self.share * (kept - each.most_kept) for each in playbacks))

    def _shares_lost_in_equal_steps(self) -> Iterator[float]:
        """Of the kept bytes. It depends on how well a kept tensor fits the block that its step frees."""
        for sized in self.real.keeping_at_several_sizes():
            short, long = (self.real.played(repeat(sized, times)) for times in (2, self._steps))
            if (kept := long.most_kept - short.most_kept) >= _ENOUGH_KEPT * sized.largest_kept > 0:
                yield (self.lost_in(long.events) - self.lost_in(short.events)) / kept

    def lost_in(self, events: list[Event]) -> int:
        requests = Requests(Timeline([], [events]), self._job.allocator_settings, self._job.has_batch)
        return requests.least_cap([next(self._conditions)], 0) - requests.peak()


def _share_lost_in_small_pool(size: int) -> float:
    return SMALL_SEGMENT % size / (SMALL_SEGMENT // size * size)


def _peak(timeline: Timeline, shares: Mapping[Buffer, float]) -> int:
    """With each tensor larger by its share. The pool of a CUDA graph counts with the most that it has held."""
    live, held = Counter[int](), Counter[int]()  # in each such pool
    total = peak = 0
    for allocates, buffer, _, _ in chain(*timeline.parts):
        if buffer.optional or buffer.is_trial:
            continue
        change = (1 if allocates else -1) * (buffer.size + int(buffer.size * shares.get(buffer, 0)))
        if (pool := buffer.stream) < 0:
            live[pool] += change
            change = live[pool] - held[pool] if buffer.kind == END_OF_POOL else max(0, live[pool] - held[pool])
            held[pool] += change
        total += change
        peak = max(peak, total)
    return peak
