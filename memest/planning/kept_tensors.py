"""The room that is lost beside the tensors which skipped iterations keep. See docs/loops.md.

In a real run, each lands in a block that its step has just freed. The rest of that block may be too small for anything,
so the next step needs a new segment. In the timeline they are made all at once, and show none of that.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from memest.planning.fragmentation import OTHER_SIZES, Condition, Requests
from memest.planning.job import Job
from memest.timeline.caching_allocator import SMALL_REQUEST, SMALL_SEGMENT
from memest.timeline.events import Buffer, Event, Timeline
from memest.timeline.keeping_steps import KeepingStep, Scale, maker_of

_EVENTS = 60_000  # in one replay; the loss of any further iterations is taken to be in proportion
_FEWEST_REPEATS = 32
_SCALES = 8  # that are tried where steps differ in size, since the loss depends on how well the kept tensors fit
_EITHER_ADDRESS = Condition(), Condition(newest_first=False)
_REAL_STEPS = 2  # a timeline has these before it skips any
_SHARE_THAT_MATTERS = 0.005  # of the peak


class _Kind(NamedTuple):
    """Steps that run the same code, at any sizes."""

    step: KeepingStep  # one that keeps the usual amount
    least: int  # the bounds on a step's largest tensor
    most: int
    keeps_in_proportion: bool  # a larger step keeps more

    def orders(self, times: int) -> list[list[Scale]]:
        """The sizes of so many steps, in each of the orders that are tried."""
        if self.least >= self.most:
            return [[Scale()] * times]
        least, most = self.least / self.step.largest_passing, self.most / self.step.largest_passing
        if not self.keeps_in_proportion:
            return [[Scale(most * (least / most) ** (at / _SCALES))] * times for at in range(_SCALES)]
        rising = [Scale(x, x) for x in (least + (most - least) * (at + 0.5) / times for at in range(times))]
        return [[Scale()] * times, rising, random.Random(0).sample(rising, times)]


def with_room_beside_kept_tensors(cap: int, job: Job) -> int:
    """`cap` is what the allocator needs for the timeline as it is."""
    timeline, cut_loops, settings = job.simulation.timeline, job.simulation.cut_loops, job.allocator_settings
    stand_ins = defaultdict[Hashable, list[Buffer]](list)
    for allocates, buffer, _, _ in chain(*timeline.parts) if cut_loops and not settings.maps_pages else ():
        if allocates and buffer.is_stand_in:
            stand_ins[maker_of(buffer)].append(buffer)
    if not stand_ins:
        return cap
    peak, most = _peak(timeline, {}), {maker: _most_alive(timeline, set(each)) for maker, each in stand_ins.items()}
    if sum(most.values()) < _SHARE_THAT_MATTERS * peak:
        return cap
    loops = [[KeepingStep(events, stand_ins) for events in iterations] for iterations in cut_loops]
    kinds = {(x.step.sizes, x.least, x.most): x for steps in loops for x in _kinds(steps)}
    shares = defaultdict[Hashable, float](float)
    for kind in kinds.values():
        makers = {maker_of(each): None for each in kind.step.kept if each.size > SMALL_REQUEST}
        at_once, alive = [each for maker in makers for each in stand_ins[maker]], sum(most[x] for x in makers)
        share = _share_lost(kind, at_once, alive, job) if makers else 0
        for each in kind.step.kept:
            lost = share if each.size > SMALL_REQUEST else _share_lost_in_small_pool(settings.rounded(each.size))
            shares[maker_of(each)] = max(shares[maker_of(each)], lost)
    return max(peak + max(map(_pinned, loops)), cap + _peak(timeline, shares) - peak)


def _pinned(steps: Sequence[KeepingStep]) -> int:
    """A kept tensor may land in a segment that a large step has freed, so that the next such step needs a new one."""
    not_only_last = {step.kind for step in steps[:-1]}
    sizes = {step.largest_freed for step in steps[1:] if step.kind in not_only_last}  # the first replaces nothing
    return max(sizes) if len(sizes) > 1 and any(step.kept_bytes for step in steps) else 0


def _kinds(all_steps: Sequence[KeepingStep]) -> Iterator[_Kind]:
    by_kind = defaultdict[Hashable, list[KeepingStep]](list)
    for step in all_steps:
        by_kind[step.kind].append(step)
    for steps in by_kind.values():
        if keeping := sorted((step for step in steps if step.kept), key=lambda step: sum(x.size for x in step.kept)):
            usual, sizes = keeping[(len(keeping) - 1) // 2], [step.largest_passing for step in steps]
            least = max(min(sizes), min(each.size for each in usual.kept))  # a smaller block takes no kept tensor
            bounds = (least, max(sizes)) if usual.largest_passing and min(sizes) < max(sizes) else (0, 0)
            yield _Kind(usual, *bounds, _are_proportional(keeping[0], keeping[-1]))


def _are_proportional(small: KeepingStep, large: KeepingStep) -> bool:
    has_larger_tensors = len(small.kept) == len(large.kept) and small.kept_bytes < large.kept_bytes
    return has_larger_tensors and small.largest_passing < large.largest_passing


def _share_lost(kind: _Kind, at_once: Sequence[Buffer], most_alive: int, job: Job) -> float:
    """Of the kept bytes: what the repeated step loses, beyond what the timeline's way of making them does."""
    step, most = kind.step, 0.0
    times = max(1, min(most_alive // step.kept_bytes, max(_EVENTS // len(step.events), _FEWEST_REPEATS)))
    for scales in kind.orders(_REAL_STEPS + times):
        repeats, kept = list(step.repeated(scales)), sum(x.kept for x in scales[_REAL_STEPS:]) * step.kept_bytes
        count = sum(total <= kept for total in accumulate(each.size for each in at_once))
        made_at_once: list[Event] = [(True, each, -1, "") for each in at_once[:count]]
        most = max(most, (_lost(repeats, job) - _lost([*repeats[:_REAL_STEPS], made_at_once], job)) / kept)
    return most


def _lost(steps: list[list[Event]], job: Job) -> int:
    requests = Requests(Timeline([], steps), job.allocator_settings, job.has_batch)
    return requests.least_cap(OTHER_SIZES if job.has_batch else _EITHER_ADDRESS, 0) - requests.peak()


def _share_lost_in_small_pool(size: int) -> float:
    return SMALL_SEGMENT % size / (SMALL_SEGMENT // size * size)


def _most_alive(timeline: Timeline, buffers: set[Buffer]) -> int:
    changes = (x.size if allocates else -x.size for allocates, x, _, _ in chain(*timeline.parts) if x in buffers)
    return max(accumulate(changes))


def _peak(timeline: Timeline, shares: Mapping[Hashable, float]) -> int:
    """With each stand-in larger by its share."""
    changes = (
        (1 if allocates else -1) * (x.size + int(x.is_stand_in and x.size * shares.get(maker_of(x), 0)))
        for allocates, x, _, _ in chain(*timeline.parts)
        if not (x.optional or x.is_trial)
    )
    return max(accumulate(changes))
