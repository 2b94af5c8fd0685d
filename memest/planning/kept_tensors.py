"""The room that is lost beside the tensors which skipped iterations keep. See docs/loops.md.

In a real run, each lands in a block that its step has just freed. The rest of that block may be too small for anything,
so the next step needs a new segment. In the timeline they are made all at once, and show none of that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, chain

from memest.planning.fragmentation import Condition, Requests
from memest.timeline.allocator_settings import AllocatorSettings
from memest.timeline.caching_allocator import SMALL_REQUEST, SMALL_SEGMENT
from memest.timeline.events import Buffer, Event, Timeline
from memest.timeline.keeping_steps import KeepingStep, maker_of

_EVENTS = 60_000  # in one replay; the loss of any further iterations is taken to be in proportion
_FEWEST_REPEATS = 32
_SCALES = 6  # where the steps differ in size
_REAL_STEPS = 2  # a timeline has these before it skips any
_SHARE_THAT_MATTERS = 0.005  # of the peak


def lost_beside_kept_tensors(
    timeline: Timeline, cut_loops: Sequence[Sequence[list[Event]]], settings: AllocatorSettings
) -> int:
    """How far that raises the peak. `cut_loops` has the events of each loop's real iterations."""
    stand_ins = defaultdict[Hashable, list[Buffer]](list)
    for allocates, buffer, _, _ in chain(*timeline.parts) if cut_loops and not settings.maps_pages else ():
        if allocates and buffer.is_stand_in:
            stand_ins[maker_of(buffer)].append(buffer)
    if not stand_ins:
        return 0
    peak = _peak(timeline, {})
    most = {maker: _most_alive(timeline, set(buffers)) for maker, buffers in stand_ins.items()}
    if sum(most.values()) < _SHARE_THAT_MATTERS * peak:
        return 0
    shares: dict[Hashable, float] = defaultdict(float)
    for step, scale in _steps_to_replay(cut_loops, stand_ins):
        large = {maker_of(each) for each in step.kept if each.size > SMALL_REQUEST}
        at_once = [buffer for maker in large for buffer in stand_ins[maker]]
        share = _share_lost(step, scale, at_once, sum(most[maker] for maker in large), settings) if large else 0
        for each in step.kept:
            lost = share if each.size > SMALL_REQUEST else _share_lost_in_small_pool(settings.rounded(each.size))
            shares[maker_of(each)] = max(shares[maker_of(each)], lost)
    return _peak(timeline, shares) - peak


def _steps_to_replay(
    cut_loops: Sequence[Sequence[list[Event]]], stand_ins: Mapping[Hashable, object]
) -> Iterator[tuple[KeepingStep, float]]:
    """Each loop's largest step, at scales that reach down to its smallest, since the loss depends on near ties."""
    seen = set[Hashable]()
    for iterations in cut_loops:
        steps = [step for events in iterations if (step := KeepingStep(events, stand_ins)).kept]
        for makers in {frozenset(map(maker_of, step.kept)): None for step in steps}:
            alike = [step for step in reversed(steps) if set(map(maker_of, step.kept)) == makers]
            top = max(alike, key=lambda step: step.largest_passing)
            smallest = max(min(step.largest_passing for step in alike), min(each.size for each in top.kept))
            least = min(1, smallest / max(1, top.largest_passing))
            for scale in {least ** (at / _SCALES) for at in range(_SCALES)}:
                if (key := (makers, top.sizes, scale)) not in seen:
                    seen.add(key)
                    yield top, scale


def _share_lost(
    step: KeepingStep, scale: float, at_once: Sequence[Buffer], most_alive: int, settings: AllocatorSettings
) -> float:
    """Of the kept bytes: what the repeated step loses, beyond what the timeline's way of making them does."""
    kept = sum(each.size for each in step.kept if each.size > SMALL_REQUEST)
    times = max(1, min(most_alive // kept, max(_EVENTS // len(step.events), _FEWEST_REPEATS)))
    repeats = list(step.repeated(_REAL_STEPS + times, scale))
    count = sum(total <= times * kept for total in accumulate(each.size for each in at_once))
    made_at_once: list[Event] = [(True, each, -1, "") for each in at_once[:count]]
    more = _lost(repeats, settings) - _lost([*repeats[:_REAL_STEPS], made_at_once], settings)
    return max(0, more) / (times * kept)


def _lost(steps: list[list[Event]], settings: AllocatorSettings) -> int:
    requests = Requests(Timeline([], steps), settings)
    return requests.least_cap([Condition(), Condition(newest_first=False)], 0) - requests.peak()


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
