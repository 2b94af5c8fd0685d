"""Replays of a job that differs a little from the prediction.

Near the cap, fragmentation is chaotic: a tensor that lives one call longer, or a workspace of another size, moves every
later block, and one block in the wrong place pins a segment. So one replay that runs proves little.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from random import Random

from memest.options import Options
from memest.timeline.caching_allocator import SMALL_REQUEST, SMALL_SEGMENT, CachingAllocator
from memest.timeline.events import Buffer, Event, Timeline, demand
from memest.timeline.expandable_allocator import ExpandableAllocator
from memest.timeline.replay import replay

_TRIES = 12
_OTHER_ENGINE = 0.1  # about the share of convolutions whose plan is mispredicted
_PARTIAL_SUMS = 4 << 20  # about how far off the workspace of the right plan can be
_HELD_LONGER = 0.15  # the share of forward's tensors that a variable holds for one or two more allocations
_LOST_MEMORY = 0.03  # the most of the cap that goes to something unforeseen


def survives_surprises(timeline: Timeline, options: Options, cap: int, series: int) -> bool:
    """The small pool keeps to itself, so only its total is set aside."""
    small = _edited(timeline, lambda events: [event for event in events if event[1].size <= SMALL_REQUEST])
    large = _edited(timeline, lambda events: [event for event in events if not 0 < event[1].size <= SMALL_REQUEST])
    cap -= demand(small).full + SMALL_SEGMENT
    for seed in range(series * _TRIES, (series + 1) * _TRIES):
        random = Random(seed)
        room = int(cap * (1 - _LOST_MEMORY * random.random()))
        expandable = options.allocator == "expandable-segments"
        allocator = ExpandableAllocator(room) if expandable else CachingAllocator(room, newest_first=seed % 2 == 0)
        others = {id(step): step for step in large.steps}
        others = {key: list(_held_longer(_other_workspaces(step, random), random)) for key, step in others.items()}
        if replay(Timeline(large.setup, [others[id(step)] for step in large.steps]), allocator, watched=False).refused:
            return False
    return True


def _edited(timeline: Timeline, edit: Callable[[list[Event]], list[Event]]) -> Timeline:
    """Steps that share a list of events still do afterwards."""
    edited = {key: edit(step) for key, step in {id(step): step for step in timeline.steps}.items()}
    return Timeline(edit(timeline.setup), [edited[id(step)] for step in timeline.steps])


def _other_workspaces(step: list[Event], random: Random) -> list[Event]:
    def other(size: int) -> int:
        engine, amount = random.random(), random.random()
        if engine < _OTHER_ENGINE:
            return int(size * (1 + 1.5 * amount)) if engine < _OTHER_ENGINE / 2 else 0
        return size + int((2 * amount - 1) * min(size // 10, _PARTIAL_SUMS))

    others = {
        old: Buffer(other(old.size), old.kind, True) for allocates, old, _, _ in step if allocates and old.optional
    }
    return [(event[0], others[event[1]], *event[2:]) if event[1].optional else event for event in step]


def _held_longer(step: list[Event], random: Random) -> Iterator[Event]:
    """This moves blocks without raising the peak, which is the margin's business."""
    totals = list(accumulate(0 if b.optional else b.size if allocates else -b.size for allocates, b, _, _ in step))
    peak = max(totals, default=0)
    late: list[list[Event]] = [[], []]  # the frees that wait for the next allocation, and for the one after
    for event, total in zip(step, totals):
        allocates, buffer, _, phase = event
        if not allocates and phase == "forward" and buffer.kind == "activations" and random.random() < _HELD_LONGER:
            random.choice(late).append(event)
        elif not allocates or buffer.optional or not any(late):
            yield event
        elif total + sum(waiting[1].size for waiting in chain(*late)) > peak:
            yield from (*chain(*late), event)
            late = [[], []]
        else:
            yield from (event, *late[0])
            late = [late[1], []]
    yield from chain(*late)
