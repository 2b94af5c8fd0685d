"""The least memory in which an allocator serves a timeline, with the room that it loses between blocks.

PyTorch can return a segment to the driver only when all of it is free, so one small tensor can keep a large segment
reserved. Where the tensors land depends on the cap and on near ties between sizes. One replay that runs therefore
proves little, and the timeline is replayed under a fixed list of conditions. The worst result counts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from memest.timeline.caching_allocator import SMALL_REQUEST, SMALL_SEGMENT, SMALLEST_BLOCK
from memest.timeline.events import EMPTY_CACHE, FOLLOW_THE_BATCH, SAME_AT_EVERY_BATCH, Buffer, Timeline
from memest.timeline.expandable_allocator import ExpandableAllocator
from memest.timeline.rising_cap import final_cap, final_cap_of_large_pool
from memest.units import round_up


class Condition(NamedTuple):
    extra: float = 0  # how far the cap starts above the need found so far, as a share of the largest tensor
    newest_first: bool = True  # which of two equal free blocks is taken; the driver's addresses decide that
    scale: float = 1  # for all but the weights and the optimizer's state: it stands for a nearby batch
    leaner: float = 0  # the share of a refused workspace that cuDNN's next plan asks for


AS_PREDICTED = (Condition(), Condition(newest_first=False), Condition(0.3), Condition(0.7, False))
VARIED = (
    Condition(),
    Condition(0, False, 1.013),
    Condition(0, True, 0.97),
    Condition(0.05, False, 1.15),
    Condition(0.25, True, 0.87),
    Condition(0.5, False),
    Condition(1, True),
    Condition(0, leaner=0.67),
    Condition(0.3, leaner=0.75),
    Condition(0.6, leaner=0.75),
)


class Requests:
    """What a timeline asks of the large pools. The small pools lose little, so only their total is kept."""

    def __init__(self, timeline: Timeline) -> None:
        self._order: list[int] = []
        numbers = {Buffer(0, EMPTY_CACHE): 0}
        live: set[Buffer] = set()
        small = most_small = 0
        for events in timeline.parts:
            for allocates, buffer, _, _ in events:
                if allocates == (buffer in live):
                    if buffer.kind == EMPTY_CACHE:
                        self._order.append(0)
                    continue
                live.add(buffer) if allocates else live.remove(buffer)
                if buffer.size > SMALL_REQUEST:
                    self._order.append(numbers.setdefault(buffer, len(numbers)) if allocates else -numbers[buffer])
                elif not allocates:
                    small -= buffer.size
                elif (small := small + buffer.size) > most_small:
                    most_small = small
        self._buffers = list(numbers)
        self._small_pools = round_up(most_small, SMALL_SEGMENT) + SMALL_SEGMENT
        self._tensors = [0 if buffer.optional else buffer.size for buffer in numbers]
        self._varying = [0 if b.optional or b.kind in SAME_AT_EVERY_BATCH else b.size for b in numbers]
        self.largest = max(self._varying)

    def least_cap(self, conditions: Sequence[Condition], at_least: int = 0) -> int:
        """The highest cap that one of these replays had to rise to, or else `at_least`."""
        peak = self._peak(self._tensors)
        has_workspaces = any(buffer.optional for buffer in self._buffers)
        need = max(peak, at_least - self._small_pools)
        for extra, newest_first, scale, leaner in conditions if peak else ():
            if leaner and not has_workspaces:
                continue
            tensors = [size + int(varying * (scale - 1)) for size, varying in zip(self._tensors, self._varying)]
            ratio = 1 if scale == 1 else self._peak(tensors) / peak
            sizes = [size or buffer.size for size, buffer in zip(tensors, self._buffers)]
            sizes = [-(-size // SMALLEST_BLOCK) * SMALLEST_BLOCK for size in sizes]
            start = int((need + extra * self.largest) * ratio)
            if (end := final_cap_of_large_pool(self._order, self._buffers, sizes, start, newest_first, leaner)) > start:
                need = int(end / ratio)
        return need + self._small_pools

    def least_cap_of_expandable_segments(self) -> int:
        """Only parts of pages are lost, wherever the tensors land, so one replay is enough."""
        allocator = ExpandableAllocator(self._peak(self._tensors))
        return final_cap(self._order, self._buffers, [b.size for b in self._buffers], allocator) + self._small_pools

    def peak(self) -> int:
        return self._peak(self._tensors) + self._small_pools

    def peak_at_half_the_batch(self) -> int:
        """A gradient with the size of a weight is taken to be that weight's."""
        weights = {buffer.size for buffer in self._buffers if buffer.kind == "weights"}
        halved = [
            size >> (buffer.kind in FOLLOW_THE_BATCH or (buffer.kind == "gradients" and size not in weights))
            for size, buffer in zip(self._tensors, self._buffers)
        ]
        return self._peak(halved) + self._small_pools

    def _peak(self, sizes: list[int]) -> int:
        changes = sizes + [-size for size in sizes[:0:-1]]  # a negative index counts from the end
        return max(accumulate(map(changes.__getitem__, self._order)), default=0)


def lowest_working_cap(runs_within: Callable[[int], bool], least: int) -> int:
    """For an allocator whose cap the user sets, as ONNX Runtime's arena: the first above `least` that works."""
    failing, cap = least - 1, least
    while not runs_within(cap):
        failing, cap = cap, cap + cap // 10 + 1
    while cap - failing > cap // 64 + 1:
        middle = (failing + cap) // 2
        failing, cap = (failing, middle) if runs_within(middle) else (middle, cap)
    return cap
