"""The tensors that take the most of the peak. Those that are alike count together, so that many small ones show."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from heapq import nlargest

from memest.result import LiveTensor
from memest.timeline.allocator_settings import SMALLEST_BLOCK
from memest.timeline.events import Buffer, Origin
from memest.units import round_up

_MOST_GROUPS = 10


def largest_tensors(alive: Sequence[Buffer]) -> tuple[LiveTensor, ...]:
    real_sizes = {buffer.origin: buffer.size for buffer in alive if not buffer.is_stand_in}
    families = defaultdict[tuple[str, Origin], Counter[tuple[int, tuple[int, ...]]]](Counter)
    for buffer in alive:
        origin = buffer.origin or Origin("")
        size, count = _tensors_in(buffer, real_sizes.get(buffer.origin, 0))
        families[buffer.kind, origin._replace(shape=())][size, origin.shape] += count
    groups = (group for (kind, origin), forms in families.items() for group in _groups(kind, origin, forms))
    return tuple(nlargest(_MOST_GROUPS, groups, key=lambda group: group.total))


def _tensors_in(buffer: Buffer, real_size: int) -> tuple[int, int]:
    """Their size and their number. One stand-in may hold what many skipped steps would have kept."""
    if buffer.is_stand_in and real_size:
        for each in (round_up(real_size, SMALLEST_BLOCK), real_size):
            if buffer.size % each == 0:
                return real_size, buffer.size // each
    return buffer.size, 1


def _groups(kind: str, origin: Origin, forms: Counter[tuple[int, tuple[int, ...]]]) -> Iterator[LiveTensor]:
    """One operator at one line gets a group for each shape, unless it has more shapes than could ever be listed."""
    if len(forms) <= _MOST_GROUPS:
        for (size, shape), count in forms.items():
            yield LiveTensor(size, kind, *origin._replace(shape=shape), count=count, total=count * size)
        return
    size, shape = max(forms)
    total = sum(size * count for (size, _), count in forms.items())
    yield LiveTensor(size, kind, *origin._replace(shape=shape), count=forms.total(), total=total)
