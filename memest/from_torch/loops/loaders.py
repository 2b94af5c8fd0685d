"""Stands between a script and its DataLoaders: it skips batches without loading them, and serves the largest ones."""

from __future__ import annotations

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from itertools import count, islice, repeat, tee
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, finalize

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from memest.from_torch.gpu.private import LOADER_ITERATOR, without_dispatch_modes
from memest.from_torch.gpu.record.source_lines import innermost_line, shown_line
from memest.from_torch.loops.batching import (
    is_batched_plainly,
    length_of_a_pass,
    refuses_other_shapes,
    rest_of,
    spread_over,
    stacks_samples,
)
from memest.from_torch.loops.doubts import unread_batches
from memest.from_torch.loops.headers import Headers
from memest.from_torch.loops.large_batches import FewIndices, FewSamples, collate_lazily, read_samples
from memest.from_torch.loops.largest import KnownLargest, LargestSamples
from memest.from_torch.loops.one_shape import Shaping
from memest.from_torch.loops.progress import Progress, ReadingLimits
from memest.from_torch.loops.sizes import sizes_in
from memest.from_torch.loops.sources import length_of
from memest.from_torch.loops.stand_ins import StandIns
from memest.from_torch.loops.survey import Found, Survey
from memest.from_torch.loops.text_files import counting_text
from memest.patching.patches import TracePatches

_ELEMENTS_PER_EFFORT = 10_000


class Loaders:
    def __init__(self, progress: Progress, needs_values: bool, known: KnownLargest) -> None:
        self.progress, self.known = progress, dict(known)
        self.surveys = WeakKeyDictionary[DataLoader[Any], Survey]()
        self.iterators = WeakSet[_Batches]()
        self.stand_ins = StandIns()
        self.on_batch: list[Callable[[DataLoader[Any]], None]] = []
        self._inherited: list[Any] = []
        self._numbers: dict[int, int] = {}  # of the data sets, by id
        self._next_number = count()
        self._needs_values = needs_values
        self._plain_iter = getattr(*LOADER_ITERATOR)

    def install(self, patches: TracePatches) -> None:
        def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
            if self.progress.thread.is_busy:
                return self.open(loader)
            if loader not in self.surveys:
                place, length = innermost_line(), length_of_a_pass(loader) or length_of(loader)
                self.surveys[loader] = Survey(place, f"{place} {self._number_of(loader.dataset)}", length)
                with self.progress.busy():
                    self.stand_ins.try_guesses(loader)
            return _Batches(self, loader)

        patches.answer(DataLoader, "__iter__", iterate)
        patches.answer(*LOADER_ITERATOR, iterate)

    def _number_of(self, dataset: Any) -> int:
        """Unlike its id, it is the same in each run."""
        if id(dataset) not in self._numbers:
            self._numbers[id(dataset)] = next(self._next_number)
            with suppress(TypeError):  # a list can't be referred to weakly
                finalize(dataset, self._numbers.pop, id(dataset))
        return self._numbers[id(dataset)]

    def open(
        self, loader: DataLoader[Any], indices: Iterable[Any] | None = None, is_whole: bool = False
    ) -> Iterator[Any]:
        """Workers would prepare batches that are never used. One is kept where the data may depend on being in one."""
        needs_worker = loader.num_workers and (loader.worker_init_fn or isinstance(loader.dataset, IterableDataset))
        plain = object.__new__(DataLoader)  # a copy of a subclass might end the original's workers when it is freed
        vars(plain).update(vars(loader))
        vars(plain).update(num_workers=int(bool(needs_worker)), timeout=0, pin_memory=False, persistent_workers=False)
        vars(plain).update(prefetch_factor=1 if needs_worker else None)
        if indices is not None:
            vars(plain).update(batch_sampler=indices)
        if stacks_samples(loader) and not (needs_worker or is_whole or self._needs_values):
            vars(plain).update(dataset=FewSamples(loader.dataset), collate_fn=collate_lazily)
        elif not (is_whole or self._needs_values) and (elements := self._elements_in_each_batch(loader)):
            few = FewIndices(plain.batch_sampler, loader.batch_size or 1, elements, rest_of(loader))
            vars(plain).update(batch_sampler=few, collate_fn=few.filling(loader.collate_fn))
        return self._plain_iter(plain)  # type: ignore[no-any-return]

    def _elements_in_each_batch(self, loader: DataLoader[Any]) -> int:
        """0 unless the full batches are known to be alike."""
        survey = self.surveys.get(loader)
        if not (survey and is_batched_plainly(loader)) or hasattr(loader.dataset, "__getitems__"):
            return 0  # such a data set may make the batch itself
        is_known = survey.has_one_shape or (survey.is_done and not survey.doubt)
        return sum(survey.first_sizes or ()) if is_known and not (survey.differs or survey.may_go_by_values) else 0

    def leave_workers(self) -> None:
        """In a fork, which must not take the batches of the script's workers, nor end them by freeing an iterator."""
        self._inherited += [each.leave_worker() for each in self.iterators]

    def read(self, loader: DataLoader[Any], survey: Survey, order: Iterable[Any] | None, served: int) -> None:
        """Finds the largest batches, or makes them from the samples that an earlier run found."""
        if order is not None and self._read_stand_ins(loader, survey, order):
            return
        key, place = (survey.key, length_of(loader.dataset)), shown_line(survey.place)
        known = self.known.get(key)
        batches = known and is_batched_plainly(loader) and known.batches_of(loader.batch_size or 1, survey.by_values)
        length, shaping = survey.length, Shaping(self.progress.forks, loader.batch_size)

        def keeps_its_sizes() -> bool:
            return sizes_in(next(self.open(loader, is_whole=True))) == survey.first_sizes

        @cache
        def keeps_its_shape() -> bool:
            if (is_refused := refuses_other_shapes(loader)) is not None:
                return is_refused
            return shaping.holds(max(survey.first_sizes or [0]), keeps_its_sizes)

        if known and batches:
            survey.length, survey.varies = None, known.varies
        with self._reading(survey):
            with shaping.watch(), counting_text() as bytes_parsed:
                found, size = self._found(loader, batches or order, survey), loader.batch_size or 1
                survey.read(
                    found, size, self.progress.reading_limits, 0 if batches else served, keeps_its_shape, bytes_parsed
                )
            if known and batches:
                survey.length, survey.reached_the_end, survey.batches_read = length, known.are_all, known.batches_read
                del survey.totals[:]
            elif is_batched_plainly(loader) and survey.largest:
                self.known[key] = _largest_samples(loader, survey)
            may_differ = survey.differs or not (survey.reached_the_end or keeps_its_shape())
        read = f"{survey.batches_read:,}" + ("" if length is None else f" of {length:,}")
        if may_differ and not survey.reached_the_end:
            self.progress.doubts[survey.key] = survey.doubt = unread_batches(place, read)
            self.progress.unread_loaders.add(survey.key)
        elif may_differ:
            what = "hold values that decide sizes" if survey.by_values else "differ in shape"
            self.progress.remarks[survey.place] = (
                f"The batches at {place} {what}, so memest read all {survey.batches_read:,} and ran the largest."
            )
        elif not survey.reached_the_end:
            self.progress.remarks[survey.place] = f"memest read {read} batches at {place}, and all had one shape."

    def _read_stand_ins(self, loader: DataLoader[Any], survey: Survey, order: Iterable[Any]) -> bool:
        """False unless all the samples stand in for missing data, so that their shapes are known."""
        with self._reading(survey):
            if not (batches := self.stand_ins.largest_batches(loader, order)):
                return False
            length, survey.length = survey.length, None
            found = map(Found, self.open(loader, batches, is_whole=True), batches)
            every = sys.maxsize  # as the number served too, since their order isn't one that a run would have
            survey.read(found, 1, ReadingLimits(every, every), every, lambda: False, lambda: 0)
        survey.length, survey.batches_read = length, length or survey.batches_read
        del survey.totals[:]
        if survey.differs:
            self.progress.has_uneven_stand_ins = True
            self.progress.remarks[survey.place] = (
                f"The stand-ins at {shown_line(survey.place)} differ in size, so memest ran their largest batches."
            )
        return True

    @contextmanager
    def _reading(self, survey: Survey) -> Iterator[None]:
        # The pretend GPU has nothing to record here, and would slow each operator down.
        with (
            self.progress.busy(),
            _own_random_numbers(),
            nullcontext() if survey.is_on_gpu else without_dispatch_modes(),
        ):
            yield

    def _found(self, loader: DataLoader[Any], indices: Iterable[Any] | None, survey: Survey) -> Iterator[Found]:
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            return map(Found, self.open(loader), repeat(None))
        handed_out, is_whole = deque[Any](), survey.by_values or survey.may_go_by_values

        def noted() -> Iterator[Any]:
            for each in indices or loader.batch_sampler or ():
                handed_out.append(each)
                yield each

        batches = self.open(loader, noted(), is_whole)
        batches = Headers().skim(batches) if loader.batch_size == 1 and not is_whole else batches
        return (Found(batch, handed_out.popleft()) for batch in batches)


class _Order:
    """The indices of the batches of one pass, which are the same each time that they are read."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._start: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        self._start = self._start or tee(self._sampler, 1)[0]
        return copy.copy(self._start)


class _Batches:
    def __init__(self, loaders: Loaders, loader: DataLoader[Any]) -> None:
        self._loader, self._loaders, self._progress = loader, loaders, loaders.progress
        self._survey = loaders.surveys[loader]
        self.identity = self._survey.identity
        is_indexed = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
        self._order = _Order(loader.batch_sampler) if is_indexed else None
        with _own_random_numbers():
            self._batches = loaders.open(loader, self._order)
        loaders.iterators.add(self)
        self._waiting: deque[Any] = deque()
        self._served, self.last_size, self._has_lost_its_worker = 0, 0, False
        self._is_ahead = self._has_looked = False  # of the iterator, which has given fewer batches than were served
        self._length = length_of_a_pass(loader)

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __next__(self) -> Any:
        progress, survey = self._progress, self._survey
        if self._is_ahead and self.remaining == 0:
            raise StopIteration
        if self._waiting and self.remaining != 1:
            batch, self._is_ahead = copy.deepcopy(self._waiting.popleft()), True  # the script may change it in place
        else:
            batch = self._load()
        self._served += 1
        for listener in self._loaders.on_batch:
            listener(self._loader)
        progress.thread.fetches += 1
        progress.thread.fetched[self] = self._served
        is_last = self._served == survey.length  # it is often a part of a batch
        self.last_size = sum(sizes_in(batch) if is_last else survey.note(batch))
        if not is_last:
            progress.other_effort += self.last_size // _ELEMENTS_PER_EFFORT
        elif rest_of(self._loader):
            progress.short_batches += 1
        if survey.differs:
            progress.last_varying_batch = progress.observed.tick
        return batch

    @property
    def remaining(self) -> int | None:
        if self._length is None and self._survey.reached_the_end and self._survey.length is None:
            self._length = self._survey.batches_read
        return None if self._length is None else max(0, self._length - self._served)

    @property
    def has_waiting_batches(self) -> bool:
        return bool(self._waiting) and (self.remaining is None or self.remaining > 1)

    def look_ahead(self, values_matter: bool, values_may_matter: bool) -> None:
        """Serves the largest batches next. It does so in each epoch, because a later one may hold more memory."""
        survey, loader = self._survey, self._loader
        if values_matter and not survey.by_values:
            survey.by_values, survey.is_done, self._has_looked = True, False, False
        elif values_may_matter and not (survey.by_values or survey.may_go_by_values):
            survey.may_go_by_values, survey.is_done, self._has_looked = True, False, False
        may_differ = survey.differs or survey.may_go_by_values or loader.batch_size == 1 or not self._has_one_shape()
        if may_differ and not self._has_looked:
            self._has_looked = True
            if not survey.is_done:
                self._progress.is_reading_ahead = True
                self._loaders.read(loader, survey, self._order, self._served)
                self._progress.is_reading_ahead = False
            self._waiting.extend(
                map(self._made, {id(each): each for each in (*survey.rising, *survey.largest)}.values())
            )
            survey.rising.clear()
            if survey.is_on_gpu:  # they would take memory for the rest of the run
                survey.largest = [each._replace(batch=None) for each in survey.largest if each.indices is not None]

    def next_sizes(self, count: int) -> Sequence[int]:
        """As far as they were read ahead. A later pass over shuffled data is taken to be like that one."""
        sizes = self._survey.totals[self._served : self._served + count]
        return sizes if self._survey.varies and all(sizes) else ()

    def note_steps(self, are_alike: bool) -> None:
        """Shuffled samples that are stacked have one shape. Texts beside them that change no step are only labels."""
        survey, loader = self._survey, self._loader
        is_shuffled = loader.batch_size != 1 and isinstance(_sampler_of(loader), RandomSampler)
        if survey.doubt and is_shuffled and not (survey.by_values or self._waiting):
            self._progress.doubts[survey.key] = survey.doubt
            if are_alike and stacks_samples(loader):
                del self._progress.doubts[survey.key]

    def serve_largest(self) -> None:
        if not self._waiting:
            self._waiting.extend(self._made(each) for each in self._survey.largest[:1])

    def leave_worker(self) -> Any:
        self._has_lost_its_worker = bool(self._loader.num_workers)
        return self._batches

    def drop(self, count: int) -> None:
        self._served += count
        self._progress.thread.fetched[self] = self._served  # or the next iteration would seem to take these too
        self._is_ahead |= bool(count)

    def resume(self) -> None:
        """The next batch is the one that the loop would have come to, had none been skipped."""
        if self._order is not None:
            self._batches = self._loaders.open(self._loader, islice(self._order, self._served, None))
            self._is_ahead = self._has_lost_its_worker = False

    def _has_one_shape(self) -> bool:
        """Samples that are shuffled must all have one shape to be stacked. In order, only those of a batch must."""
        survey, loader = self._survey, self._loader
        if survey.has_one_shape is None:
            survey.has_one_shape = stacks_samples(loader)
            if survey.has_one_shape and isinstance(loader.sampler, SequentialSampler):
                with self._progress.busy(), _own_random_numbers(), suppress(Exception):  # it may load only in a worker
                    samples = (read_samples(loader.dataset, [at]) for at in spread_over(loader.dataset))
                    survey.varies |= len({tuple(sizes_in(each)) for each in samples}) > 1
        return survey.has_one_shape and not survey.varies

    def _made(self, found: Found) -> Any:
        if found.batch is not None:
            return found.batch
        with self._progress.busy():
            return next(self._loaders.open(self._loader, [found.indices], is_whole=True))

    def _load(self) -> Any:
        meter, loader = self._progress.activity.meter, self._loader
        position, selections = meter.position(), meter.read().selections
        with self._progress.busy(), _own_random_numbers():
            if self._has_lost_its_worker:
                self._batches, self._has_lost_its_worker = self._loaders.open(loader), False
            if self._is_ahead and self.remaining == 1 and (rest := rest_of(loader)):
                self._batches = self._loaders.open(loader, [list(islice(loader.sampler, rest))])
            batch = next(self._batches)
        self._progress.selections_in_loading += meter.read().selections - selections
        self._survey.is_on_gpu |= meter.position() != position
        return batch


_states = [random.Random(1).getstate(), np.random.RandomState(1).get_state()]


@contextmanager
def _own_random_numbers() -> Iterator[None]:
    """Loading draws from generators of its own, as a worker does, so that the loop's own draws can be foreseen."""

    def swap() -> None:
        mine, _states[:] = tuple(_states), (random.getstate(), np.random.get_state())
        random.setstate(mine[0])  # type: ignore[arg-type]
        np.random.set_state(mine[1])  # type: ignore[arg-type]

    swap()
    try:
        yield
    finally:
        swap()


def _sampler_of(loader: DataLoader[Any]) -> Any:
    return loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else None


def _largest_samples(loader: DataLoader[Any], survey: Survey) -> LargestSamples:
    batches, is_padded = [], False
    with suppress(Exception):  # the data may load only in a worker
        for found in survey.largest:
            samples = read_samples(loader.dataset, found.indices)
            ranked = sorted(zip(samples, found.indices), key=lambda pair: -sum(sizes_in(pair[0])))
            batches.append(tuple(index for _, index in ranked))
            if len(batches) == 1:
                alone = sum(sizes_in(loader.collate_fn([ranked[0][0]] * len(samples))))
                is_padded = len(survey.largest) == 1 and alone <= sum(sizes_in(found.batch))
    facts = survey.reached_the_end, survey.batches_read, survey.varies, survey.by_values
    return LargestSamples(tuple(batches), loader.batch_size or 1, is_padded, *facts)
