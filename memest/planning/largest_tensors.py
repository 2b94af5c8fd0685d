"""The tensors that take the most of the peak. Those that are alike count together, so that many small ones show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from heapq import nlargest

from memest.result import LiveTensor
from memest.timeline.events import Buffer, Origin

_MOST_GROUPS = 10


def largest_tensors(alive: Sequence[Buffer]) -> tuple[LiveTensor, ...]:
    """One operator at one line gets a group for each shape, unless it has more shapes than could ever be listed."""
    families = defaultdict[tuple[str, ...], list[LiveTensor]](list)
    for each in _by_shape(alive):
        families[each.kind, each.source, each.operator, each.dtype].append(each)
    groups = (x for family in families.values() for x in (family if len(family) <= _MOST_GROUPS else [_merged(family)]))
    return tuple(nlargest(_MOST_GROUPS, groups, key=lambda group: group.total))


def _by_shape(alive: Sequence[Buffer]) -> Iterator[LiveTensor]:
    """One stand-in may hold what many skipped steps would have kept, so it counts as that many real tensors."""
    real_sizes = {buffer.origin: buffer.size for buffer in alive if not buffer.is_stand_in}
    alike = defaultdict[tuple[str, Origin, int], list[int]](list)
    for buffer in alive:
        real = real_sizes.get(buffer.origin, 0) if buffer.is_stand_in else 0
        size = real if 0 < 2 * real <= buffer.size else buffer.size
        alike[buffer.kind, buffer.origin or Origin(""), size].append(buffer.size)
    for (kind, origin, size), sizes in alike.items():
        if size:
            yield LiveTensor(size, kind, *origin, count=round(sum(sizes) / size), total=sum(sizes))


def _merged(family: Sequence[LiveTensor]) -> LiveTensor:
    largest = max(family, key=lambda each: each.size)
    return replace(largest, count=sum(each.count for each in family), total=sum(each.total for each in family))
