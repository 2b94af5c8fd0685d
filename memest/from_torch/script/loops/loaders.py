"""Stands between a script and its DataLoaders: it finds the largest batches, and ends loops that are in a library."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from memest.from_torch.patches import Patches
from memest.from_torch.script.loops.loop import Loop
from memest.from_torch.script.loops.sources import Largest, Source, describe, sizes_in
from memest.from_torch.script.loops.watcher import Watcher

_SECONDS_IF_SHAPES_DIFFER = 10.0
_SECONDS_IF_SHAPES_AGREE = 1.5
_SECONDS_IN_ALL = 30.0
_FEW_BATCHES = 3  # running these costs no more than running the largest ones


@dataclass
class Survey:
    """What is known of one DataLoader's batches."""

    loader: DataLoader[Any]
    place: str
    length: int | None
    first_sizes: list[int] | None = None
    varies: bool = False
    largest: list[Any] = field(default_factory=list)  # the batches that looking ahead found
    is_done: bool = False
    is_on_gpu: bool = False
    batches_read: int = 0  # by looking ahead
    reached_the_end: bool = False

    def note(self, batch: Any) -> list[int]:
        sizes = sizes_in(batch)
        self.first_sizes = sizes if self.first_sizes is None else self.first_sizes
        self.varies |= sizes != self.first_sizes
        return sizes


class Loaders:
    def __init__(self, watcher: Watcher, user_line: Callable[[], str]) -> None:
        self.watcher = watcher
        self.surveys: dict[int, Survey] = {}
        self.seconds_left = _SECONDS_IN_ALL
        self._user_line = user_line
        self._plain_iter = DataLoader.__iter__

    def install(self, patches: Patches) -> None:
        def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
            if self.watcher.is_fetching or not self.watcher.progress.activity.is_scripts_thread:
                return self.open(loader)
            if id(loader) not in self.surveys:
                self.surveys[id(loader)] = Survey(loader, self._user_line(), describe(loader).length)
            return _Batches(self, self.surveys[id(loader)])

        patches.set(DataLoader, "__iter__", iterate)

    def open(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Workers would prepare batches that are never used. One is kept where the data may depend on being in one."""
        needs_worker = loader.num_workers and (loader.worker_init_fn or isinstance(loader.dataset, IterableDataset))
        plain = copy.copy(loader)
        vars(plain).update(num_workers=int(bool(needs_worker)), timeout=0, pin_memory=False, persistent_workers=False)
        return self._plain_iter(plain)

    def read_ahead(self, survey: Survey) -> None:
        """Reads the loader from its start, within a time limit, and keeps its largest batches."""
        survey.is_done, start, batches, largest = True, time.thread_time(), self.open(survey.loader), Largest()
        deadline = time.monotonic() + 3 * _SECONDS_IF_SHAPES_DIFFER  # for a loader that waits on a disk or a worker
        try:
            while time.monotonic() < deadline:
                limit = _SECONDS_IF_SHAPES_DIFFER if survey.varies else _SECONDS_IF_SHAPES_AGREE
                if time.thread_time() - start > min(limit, self.seconds_left):
                    break
                batch = self.fetch(batches)
                largest.note(survey.note(batch), batch)
                survey.batches_read += 1
        except StopIteration:
            survey.reached_the_end = True
        self.seconds_left -= time.thread_time() - start
        survey.largest = largest.batches() if survey.varies else []

    def fetch(self, batches: Iterator[Any]) -> Any:
        self.watcher.is_fetching = True
        try:
            return next(batches)
        finally:
            self.watcher.is_fetching = False


class _Batches:
    def __init__(self, loaders: Loaders, survey: Survey) -> None:
        self._loaders, self._survey, self._progress = loaders, survey, loaders.watcher.progress
        self._batches = loaders.open(survey.loader)
        self._waiting: deque[Any] = deque()
        self._served = self._replaced = 0
        self._has_looked = False
        self._asked_in: tuple[Loop | None, int] | None = None
        self._own_loop = Loop(self._progress, survey.place)

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._survey.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __next__(self) -> Any:
        if not self._consumer_goes_on() or (self._replaced and self._served == self._survey.length):
            raise StopIteration
        self._progress.uses += 1
        self._progress.last_fetch[self] = self._progress.uses
        self._served += 1
        if self._waiting:
            self._replaced += 1
            return self._waiting.popleft()
        meter = self._progress.activity.meter
        position = meter.position()
        batch = self._loaders.fetch(self._batches)
        self._survey.is_on_gpu |= meter.position() != position
        self._survey.note(batch)
        return batch

    @property
    def has_waiting_batches(self) -> bool:
        return bool(self._waiting) or (self._survey.varies and self._is_nearly_over())

    def look_ahead(self) -> None:
        """Serves the largest batches next. It does so in each epoch, because a later one may hold more memory."""
        survey = self._survey
        if self._has_looked or survey.is_on_gpu or self._is_nearly_over() or not self._shapes_may_differ():
            return
        self._has_looked = True
        if not survey.is_done:
            self._loaders.read_ahead(survey)
        self._waiting.extend(map(copy.deepcopy, survey.largest))  # the script may change a batch in place

    def _is_nearly_over(self) -> bool:
        return self._survey.length is not None and 0 < self._survey.length - self._served <= _FEW_BATCHES

    def _shapes_may_differ(self) -> bool:
        """The default collation only stacks samples of one shape, so with full batches all are alike."""
        loader = self._survey.loader
        stacks = loader.collate_fn is default_collate and type(loader.batch_sampler) is BatchSampler
        return self._survey.varies or not stacks or loader.batch_size == 1

    def _consumer_goes_on(self) -> bool:
        """A loop that memest can't see, in a library or a comprehension, ends when its loader does."""
        loop = self._loaders.watcher.innermost
        asked_in = loop, loop.index if loop else 0
        if asked_in != self._asked_in:
            self._asked_in, length = asked_in, self._survey.length
            self._own_loop = Loop(self._progress, self._survey.place, Source(length and length - self._served))
            self._own_loop.is_over_loader = True
            if loop:
                loop.is_over_loader = True
        return not self._own_loop.was_cut and self._own_loop.advance() is not None
