"""The iterator that a watched `for` loop runs over."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from memest.from_torch.loops.loop import Loop
from memest.from_torch.loops.survey import Survey

if TYPE_CHECKING:
    from memest.from_torch.loops.watcher import Watcher

_MAX_ITEMS_SKIPPED = 5_000_000  # beyond this, only the comparisons see the skip


class Items:
    """Not a generator, which would keep each item alive until the next one is made."""

    def __init__(self, loop: Loop, items: Iterator[Any], watcher: Watcher) -> None:
        self._loop, self._items, self._watcher = loop, items, watcher
        self._survey = Survey(loop.place, loop.source.length)
        self._waiting: list[Any] = []

    def __iter__(self) -> Items:
        return self

    def __next__(self) -> Any:
        loop = self._loop
        skip = loop.advance(self._has_larger_batches)
        if skip is None:
            raise StopIteration
        if self._waiting:
            return self._waiting.pop(0)
        if loop.source.can_skip:
            if skip:
                deque(islice(self._items, min(skip, _MAX_ITEMS_SKIPPED)), maxlen=0)
            return next(self._items)
        activity = self._watcher.progress.activity
        clock, item = activity.clock, next(self._items)
        self._survey.is_on_gpu |= activity.clock != clock
        if loop.history.iterations and not loop.loaders:
            self._survey.note(item)
        return item

    def _has_larger_batches(self) -> bool:
        """Reads the rest of a generator whose batches differ in shape. The loop would be cut here anyway."""
        survey = self._survey
        if survey.varies and not (survey.is_done or survey.is_on_gpu or self._loop.loaders):
            survey.batches_read = len(self._loop.history.iterations)
            self._watcher.read_ahead(self._items, survey)
            self._waiting, survey.largest = survey.largest, []
        return bool(self._waiting)
