"""The least memory in which an allocator serves a timeline, with the room that it loses between blocks.

PyTorch can return a segment to the driver only when all of it is free, so one small tensor can keep a large segment
reserved. Where the tensors land depends on the cap and on near ties between sizes. One replay that runs therefore
proves little, and the timeline is replayed under a fixed list of conditions. The worst result counts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from memest.timeline.caching_allocator import SMALL_REQUEST, SMALL_SEGMENT, CachingAllocator, MemoryBlock
from memest.timeline.events import EMPTY_CACHE, FOLLOW_THE_BATCH, Buffer, Timeline
from memest.timeline.expandable_allocator import ExpandableAllocator
from memest.units import round_up

_FIXED_KINDS = ("weights", "optimizer")


class Condition(NamedTuple):
    extra: float = 0  # how far the cap starts above the need found so far, as a share of the largest tensor
    newest_first: bool = True  # which of two equal free blocks is taken; the driver's addresses decide that
    scale: float = 1  # for all but the weights and the optimizer's state: it stands for a nearby batch
    workspaces: bool = True  # whether cuDNN takes its optional workspaces


AS_PREDICTED = (Condition(), Condition(newest_first=False), Condition(0.3), Condition(0.7, False))
VARIED = (
    Condition(),
    Condition(0, False, 1.013),
    Condition(0, True, 0.97),
    Condition(0.05, False, 1.15),
    Condition(0.1, True, workspaces=False),
    Condition(0.25, True, 0.87),
    Condition(0.5, False),
    Condition(1, True),
)


class Requests:
    """What a timeline asks of the large pools. The small pools lose little, so only their total is kept."""

    def __init__(self, timeline: Timeline) -> None:
        self._events: list[tuple[bool, int, Buffer]] = []  # (whether it allocates, a serial number, the buffer)
        serials: dict[Buffer, int] = {}
        live: set[Buffer] = set()
        small = most_small = 0
        for events in timeline.parts:
            for allocates, buffer, _, _ in events:
                if allocates == (buffer in live):
                    if buffer.kind == EMPTY_CACHE:
                        self._events.append((False, -1, buffer))
                    continue
                live.add(buffer) if allocates else live.remove(buffer)
                if buffer.size > SMALL_REQUEST:
                    self._events.append((allocates, serials.setdefault(buffer, len(serials)), buffer))
                elif not allocates:
                    small -= buffer.size
                elif (small := small + buffer.size) > most_small:
                    most_small = small
        self._buffers = list(serials)
        self._small_pools = round_up(most_small, SMALL_SEGMENT) + SMALL_SEGMENT
        self.largest = max((b.size for b in serials if not b.optional and b.kind not in _FIXED_KINDS), default=0)

    def least_cap(self, conditions: Sequence[Condition], expandable: bool, at_least: int = 0) -> int:
        """The highest cap at which one of these replays would have run out of memory, or else `at_least`."""
        peak = self._peak(self._sizes(Condition()))
        need = max(peak, at_least - self._small_pools)
        for condition in conditions if peak else ():
            sizes = self._sizes(condition)
            ratio = 1 if condition.scale == 1 else self._peak(sizes) / peak
            start = int((need + condition.extra * self.largest) * ratio)
            allocator = ExpandableAllocator(start) if expandable else CachingAllocator(start, condition.newest_first)
            if (end := self._replay_raising_the_cap(sizes, allocator)) > start:
                need = int(end / ratio)
        return need + self._small_pools

    def peak_at_half_the_batch(self) -> int:
        """An upper bound, since gradients count in full."""
        sizes = [b.size // 2 if b.kind in FOLLOW_THE_BATCH else b.size for b in self._buffers]
        return self._peak(sizes) + self._small_pools

    def _sizes(self, condition: Condition) -> list[int]:
        scale, workspaces = condition.scale, condition.workspaces
        return [
            b.size * workspaces if b.optional else b.size if b.kind in _FIXED_KINDS else int(b.size * scale)
            for b in self._buffers
        ]

    def _peak(self, sizes: list[int]) -> int:
        needed = (event for event in self._events if event[1] >= 0 and not event[2].optional)
        return max(
            accumulate(sizes[serial] if allocates else -sizes[serial] for allocates, serial, _ in needed), default=0
        )

    def _replay_raising_the_cap(self, sizes: list[int], allocator: CachingAllocator) -> int:
        """Wherever a tensor can't be had, the cap rises just enough. Returns the cap at the end."""
        blocks: list[MemoryBlock | None] = [None] * len(sizes)
        allocate, free = allocator.allocate, allocator.free
        for allocates, serial, buffer in self._events:
            if serial < 0:
                allocator.empty_cache()
            elif not allocates:
                if block := blocks[serial]:
                    free(block)
            elif size := sizes[serial]:
                blocks[serial] = block = allocate(size, buffer.stream)
                if block is None and buffer.optional:
                    sizes[serial] = 0  # cuDNN keeps the plan that needs no workspace
                elif block is None:
                    allocator.cap = None
                    blocks[serial] = allocate(size, buffer.stream)
                    allocator.cap = allocator.reserved
        return allocator.cap or 0


def lowest_working_cap(runs_within: Callable[[int], bool], least: int) -> int:
    """For an allocator whose cap the user sets, as ONNX Runtime's arena: the first that works, going up from `least`."""
    failing, cap = least - 1, least
    while not runs_within(cap):
        failing, cap = cap, cap + cap // 10 + 1
    while cap - failing > cap // 64 + 1:
        middle = (failing + cap) // 2
        failing, cap = (failing, middle) if runs_within(middle) else (middle, cap)
    return cap
