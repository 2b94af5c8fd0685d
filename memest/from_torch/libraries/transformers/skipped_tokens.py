"""The events of the decoding steps that were not traced, worked out from the traced steps on either side.

Every decoding step makes the same allocations, and each size is linear in the length of the text. A cache that has
grown no longer fits its old block, so `reserved` depends on the steps in between, and they can't just be left out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from memest.timeline.caching_allocator import SMALL_REQUEST
from memest.timeline.events import Buffer, Event
from memest.units import MIB

# Every skipped step is made while that is cheap to replay. Beyond that, steps are merged. The allocator's segments come
# in multiples of 2 MiB, so steps that each grow by a quarter of that still meet every size.
_CHEAP_EVENTS, _MAX_EVENTS = 60_000, 300_000
_GROWTH_PER_STEP = MIB // 2

Place = tuple[Hashable, int]  # where in a step a buffer is made; equal in every step


class Gap(NamedTuple):
    """Traced events around a jump. `jump` and `landing` are not what the real run does, and get replaced."""

    before: Sequence[Event]  # the last step before the jump
    jump: Sequence[Event]  # the cache grows by all the skipped tokens at once
    landing: Sequence[Event]  # the first step after it
    after: Sequence[Event]  # the next step, which is the pattern for the skipped ones
    tokens: int  # how many were skipped


def events_across(gap: Gap, row_key: Callable[[int], Hashable]) -> Iterator[Event]:
    """They take the place of `jump` and `landing`, and leave the same buffers alive."""
    before, landing, after = (_places(events, row_key) for events in (gap.before, gap.landing, gap.after))
    made = {buffer for allocates, buffer, _, _ in (*gap.jump, *gap.landing) if allocates}
    freed = {buffer for allocates, buffer, _, _ in (*gap.jump, *gap.landing) if not allocates}
    first = {place: buffer.size for buffer, place in before.items()}
    last = {place: buffer for buffer, place in landing.items()}
    pattern = _pattern(gap.after, after, landing)
    growth = max((last[place].size - first.get(place, last[place].size) for _, place, *_ in pattern), default=0)
    cheap, most = (events // (len(pattern) or 1) + 1 for events in (_CHEAP_EVENTS, _MAX_EVENTS))
    count = min(gap.tokens + 1, max(cheap, ceil(growth / _GROWTH_PER_STEP)), most)

    held = {place: buffer for buffer, place in before.items() if buffer in freed}
    alive = freed - made
    for step in range(1, count + 1):
        previous, held = held, {}
        for allocates, place, is_carried, row, phase in pattern:
            if allocates:
                buffer = last[place]
                if step < count or buffer in freed:
                    start = first.get(place, buffer.size)
                    buffer = replace(buffer, size=start + (buffer.size - start) * step // count)
                held[place] = buffer
                alive.add(buffer)
                yield True, buffer, row, phase
            elif dead := (previous if is_carried else held).pop(place, None):
                alive.remove(dead)
                yield False, dead, row, phase
    phase = gap.after[-1][3] if gap.after else "forward"
    ordered = [buffer for _, buffer, _, _ in (*gap.jump, *gap.landing)]
    yield from ((False, buffer, -1, phase) for buffer in alive if buffer not in made or buffer in freed)
    yield from ((True, buffer, -1, phase) for buffer in ordered if buffer not in freed and buffer not in alive)


def _places(events: Sequence[Event], row_key: Callable[[int], Hashable]) -> dict[Buffer, Place]:
    seen: Counter[Hashable] = Counter()
    places: dict[Buffer, Place] = {}
    for allocates, buffer, row, _ in events:
        if allocates:
            seen[maker := (row_key(row), buffer.origin and buffer.origin.operator)] += 1
            places[buffer] = (maker, seen[maker])
    return places


def _pattern(
    events: Sequence[Event], own: dict[Buffer, Place], earlier: dict[Buffer, Place]
) -> list[tuple[bool, Place, bool, int, str]]:
    """One step without its small temporaries, as (allocates, place, whether it is from the step before, row, phase)."""
    freed = [buffer for allocates, buffer, _, _ in events if not allocates]
    carried = {earlier[buffer] for buffer in freed if buffer in earlier}
    large = {own[buffer] for buffer in freed if buffer in own and buffer.size > SMALL_REQUEST}
    kept = carried | (large & set(earlier.values()))
    return [
        (allocates, place, buffer in earlier, row, phase)
        for allocates, buffer, row, phase in events
        if (place := own.get(buffer) or earlier.get(buffer)) and place in kept
    ]
