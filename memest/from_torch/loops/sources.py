"""What a `for` loop runs over, in a form that can be read ahead and skipped in."""

from __future__ import annotations

import copy
import gc
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from memest.from_torch.loops.dry.values import Pattern
from memest.from_torch.loops.outlines import outline_of, pattern_of
from memest.from_torch.loops.progress import Progress
from memest.from_torch.loops.streams import Stream
from memest.patching.frames import variables_of

_RANGES = tuple(type(iter(each)) for each in (range(1), range(1 << 70)))
_SEQUENCES = tuple(type(iter(each)) for each in ([0], (0,), reversed([0]), reversed((0,)), np.zeros(1), "a"))
_VIEWS = tuple(type(iter(each)) for each in ({0: 0}, {0: 0}.items(), {0: 0}.values(), {0}))
_ITEMS_INSPECTED = 8


def length_of(items: Any) -> int | None:
    """Looks through enumerate, zip and progress bars, and takes no item."""
    if isinstance(items, enumerate | zip):
        return min((length for part in _parts_of(items) if (length := length_of(part)) is not None), default=None)
    if isinstance(items, GeneratorType) and items.gi_frame and items.gi_code.co_name == "__iter__":
        return length_of(variables_of(items.gi_frame).get("self"))
    if _is_progress_bar(items):
        return length_of(items.iterable) or getattr(items, "total", None)
    with suppress(TypeError, NotImplementedError, OverflowError):  # a DataLoader over a stream has no length
        return len(items) if isinstance(items, Sized) else operator.length_hint(items, 0) or None
    return None


def holds_layers(item: Any) -> bool:
    """Each layer and each parameter of a model needs its turn, so a loop over them is never cut."""
    parts = item if type(item) is tuple else (item,)
    return any(
        isinstance(x, torch.nn.Module | torch.nn.Parameter) or (type(x) is tuple and holds_layers(x)) for x in parts
    )


def source_of(items: Iterator[Any], outlines: Sequence[Any], remaining: int | None, progress: Progress) -> Source:
    """Takes over a running iterator. `outlines` are those of its last items."""
    if isinstance(items, enumerate | zip):
        first = int(isinstance(items, enumerate))
        parts = [
            source_of(part, [each[at] for each in outlines], remaining, progress)
            for at, part in enumerate(_parts_of(items), first)
        ]
        return Zipped([_Counted(int(items.__reduce__()[1][1])), *parts] if first else parts)
    frame = items.gi_frame if isinstance(items, GeneratorType) else None
    is_bar = frame is not None and _is_progress_bar(variables_of(frame).get("self"))
    if is_bar and (inner := [each for each in gc.get_referents(items) if isinstance(each, Iterator)]):
        return source_of(inner[-1], outlines, remaining, progress)
    if isinstance(items, _RANGES):
        whole: Any = items.__reduce__()[1][0]
        return _Counted(whole.start + (len(whole) - operator.length_hint(items)) * whole.step, whole.step, whole.stop)
    if isinstance(items, (*_SEQUENCES, *_VIEWS)):
        return _Listed(items, progress)
    return Stream(items, outlines, remaining, progress)


class _Counted:
    pattern: Pattern = pattern_of([0])
    streams: Sequence[Stream] = ()

    def __init__(self, start: int, step: int = 1, stop: int | None = None) -> None:
        self._next, self._step, self._stop = start, step, stop

    def ahead(self) -> Iterator[Any]:
        if self._stop is None:
            return itertools.count(self._next, self._step)
        return iter(range(self._next, self._stop, self._step))

    def skip(self, count: int) -> None:
        self._next += count * self._step

    def __next__(self) -> int:
        item: int = next(self.ahead())
        self.skip(1)
        return item


class _Listed:
    streams: Sequence[Stream] = ()

    def __init__(self, items: Iterator[Any], progress: Progress) -> None:
        self._items, self._number_in = items, progress.number_in
        self.pattern = pattern_of(
            [outline_of(x, self._number_in) for x in itertools.islice(copy.copy(items), _ITEMS_INSPECTED)]
        )

    def ahead(self) -> Iterator[Any]:
        return (outline_of(each, self._number_in) for each in copy.copy(self._items))

    def skip(self, count: int) -> None:
        deque(itertools.islice(self._items, count), maxlen=0)

    def __next__(self) -> Any:
        return next(self._items)


class Zipped:
    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts = parts
        self.streams: Sequence[Stream] = [stream for part in parts for stream in part.streams]

    @property
    def pattern(self) -> Pattern:
        return tuple(part.pattern for part in self._parts)

    def ahead(self) -> Iterator[Any]:
        return zip(*(part.ahead() for part in self._parts))

    def skip(self, count: int) -> None:
        for part in self._parts:
            part.skip(count)

    def __next__(self) -> Any:
        return tuple([next(part) for part in self._parts])  # a generator would turn StopIteration into an error


Source = _Counted | _Listed | Zipped | Stream


def endless() -> Source:
    """For a `while` loop."""
    return _Counted(0)


def is_counter(source: Source) -> bool:
    return isinstance(source, _Counted)


def _parts_of(items: Any) -> Iterable[Any]:
    return [each for each in items.__reduce__()[1] if not isinstance(each, int)]


def _is_progress_bar(items: Any) -> bool:
    """tqdm, or one that is made after it."""
    return {"iterable", "total"} <= getattr(items, "__dict__", {}).keys()
