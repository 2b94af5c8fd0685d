"""Stands between a script and its DataLoaders: it finds the largest batches, and ends loops that are in a library."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from memest.from_torch.gpu.record.source_lines import running_line
from memest.from_torch.loops.large_batches import FewSamples, collate_without_copying
from memest.from_torch.loops.loop import Loop
from memest.from_torch.loops.sources import Source, describe
from memest.from_torch.loops.survey import Survey
from memest.from_torch.loops.watcher import Watcher
from memest.patching.patches import TracePatches

_ELEMENTS_PER_EFFORT = 10_000
_FEW_BATCHES = 3  # running these costs no more than running the largest ones


class Loaders:
    def __init__(self, watcher: Watcher, needs_values: bool) -> None:
        self.watcher = watcher
        self._needs_values = needs_values
        self.surveys = WeakKeyDictionary[DataLoader[Any], Survey]()
        self._plain_iter = DataLoader.__iter__

    def install(self, patches: TracePatches) -> None:
        def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
            if self.watcher.is_fetching or not self.watcher.progress.activity.is_scripts_thread:
                return self.open(loader)
            if loader not in self.surveys:
                self.surveys[loader] = Survey(running_line(), describe(loader).length)
            return _Batches(self, loader)

        patches.answer(DataLoader, "__iter__", iterate)

    def open(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Workers would prepare batches that are never used. One is kept where the data may depend on being in one."""
        needs_worker = loader.num_workers and (loader.worker_init_fn or isinstance(loader.dataset, IterableDataset))
        plain = copy.copy(loader)
        vars(plain).update(num_workers=int(bool(needs_worker)), timeout=0, pin_memory=False, persistent_workers=False)
        if _stacks_samples(loader) and not (needs_worker or self._needs_values):
            vars(plain).update(dataset=FewSamples(loader.dataset), collate_fn=collate_without_copying)
        return self._plain_iter(plain)


class _Batches:
    def __init__(self, loaders: Loaders, loader: DataLoader[Any]) -> None:
        survey = loaders.surveys[loader]
        self._loader = loader
        self._loaders, self._survey, self._progress = loaders, survey, loaders.watcher.progress
        self._batches = loaders.open(loader)
        self._waiting: deque[Any] = deque()
        self._served = self._replaced = 0
        self._has_looked = False
        self._asked_in: tuple[Loop | None, int] | None = None
        self._own_loop = Loop(self._progress, survey.place)

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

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
        batch = self._loaders.watcher.fetch(self._batches)
        self._survey.is_on_gpu |= meter.position() != position
        if self._served != self._survey.length:  # the last batch is often a part of one
            self._progress.other_effort += sum(self._survey.note(batch)) // _ELEMENTS_PER_EFFORT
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
            self._loaders.watcher.read_ahead(self._loaders.open(self._loader), survey)
        self._waiting.extend(map(copy.deepcopy, survey.largest))  # the script may change a batch in place

    def _is_nearly_over(self) -> bool:
        return self._survey.length is not None and 0 < self._survey.length - self._served <= _FEW_BATCHES

    def _shapes_may_differ(self) -> bool:
        return self._survey.varies or not _stacks_samples(self._loader) or self._loader.batch_size == 1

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


def _stacks_samples(loader: DataLoader[Any]) -> bool:
    """The default collation only stacks samples of one shape, so all full batches are alike."""
    is_indexed = not isinstance(loader.dataset, IterableDataset)
    return is_indexed and loader.collate_fn is default_collate and type(loader.batch_sampler) is BatchSampler
