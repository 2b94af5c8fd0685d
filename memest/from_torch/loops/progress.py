"""What the loops of one run share."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch

from memest.from_torch.loops.activity import Activity
from memest.from_torch.loops.dry.program import Numbering
from memest.from_torch.loops.forcing import Forcing
from memest.from_torch.loops.observed import Observed
from memest.from_torch.loops.outlines import sizes_of
from memest.from_torch.loops.tally import Maker, Tally


class ReadingLimits(NamedTuple):
    """For each source of batches, in samples, where an image counts as several."""

    usual: int = 150_000
    to_the_end: int = 1_500_000  # for data that it takes to its end, which settles a doubt

    def for_data_of(self, work: float) -> int:
        return self.to_the_end if work <= self.to_the_end else self.usual


class Batches(Protocol):
    """One pass over a DataLoader."""

    identity: object  # the same in each pass
    last_size: int  # the elements of the batch that was served last

    @property
    def remaining(self) -> int | None: ...

    @property
    def has_waiting_batches(self) -> bool: ...

    def look_ahead(self, values_matter: bool, values_may_matter: bool) -> None: ...

    def next_sizes(self, count: int) -> Sequence[int]: ...

    def note_steps(self, are_alike: bool) -> None: ...

    def serve_largest(self) -> None: ...

    def drop(self, count: int) -> None: ...

    def resume(self) -> None: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_busy = False  # memest or a loader is at work, and the code that they call must run as written
        self.running: list[Any] = []  # the innermost loop is last
        self.fetched = WeakKeyDictionary[Batches, int]()  # how many batches each has served
        self.fetches = 0


@dataclass(eq=False)
class Progress:
    activity: Activity
    tally: Tally
    forcing: Forcing
    observed: Observed
    min_steps: int = 0
    cut_only_long_loops: bool = False  # run every loop to its end unless that takes long
    reading_limits: ReadingLimits = field(default_factory=ReadingLimits)
    is_contained: bool = True  # nothing that the script writes or sends reaches the user's files or servers
    loops_to_run_whole: frozenset[str] = frozenset()  # a real GPU has no other way to reach their peaks
    answers_any_key: bool = False  # a dict does that lacks the keys of skipped iterations
    has_skipped_keys: bool = False
    decisive_loops: set[str] = field(default_factory=set)  # by site; a preview or skipped iterations raised their peaks
    even_loops: set[str] = field(default_factory=set)  # by site; a preview found all their iterations alike
    whole_previews: dict[tuple[str, int | None], Any] = field(default_factory=dict)  # by the loop's site and length
    previewed: set[Hashable] = field(default_factory=set)  # the makers that some preview has reached
    unread_loaders: set[str] = field(default_factory=set)  # the keys under which their doubts stand
    has_uneven_stand_ins: bool = False  # some loader's batches stand in for missing data, and differ in size
    runs: Counter[str] = field(default_factory=Counter)  # how often each loop has run, by site
    numberings: dict[str, Numbering] = field(default_factory=lambda: defaultdict(Numbering))  # by site
    makers_in_use: dict[str, set[Maker]] = field(default_factory=lambda: defaultdict(set))  # by site; not garbage
    thread: _Thread = field(default_factory=_Thread)
    first_thread: int = field(default_factory=threading.get_ident)
    other_effort: int = 0  # spent on iterations and on loading data, in units of one allocation
    last_varying_batch: int = 0  # the tick at which one came from data whose batches differ
    short_batches: int = 0  # how many were served that are only the rest of their data
    selections_in_loading: int = 0  # they show in the shapes of the batches
    is_reading_ahead: bool = False
    items_taken: int = 0  # by loops that have an end
    steps_run: int = 0
    steps_covered: int = 0  # with those that were skipped

    def __post_init__(self) -> None:
        self.loops, self.doubts, self.remarks = self.forcing.shared
        self.forks = self.forcing.forks

    @property
    def data_work(self) -> int:
        return self.reading_limits.usual

    @property
    def effort(self) -> int:
        """Stands for the time that the run has taken, and is the same on any machine."""
        return self.activity.meter.read().allocations + self.other_effort

    @property
    def selections(self) -> int:
        return self.activity.meter.read().selections - self.selections_in_loading

    @property
    def is_models_thread(self) -> bool:
        return threading.get_ident() in (self.activity.model_thread, self.first_thread)

    @contextmanager
    def busy(self) -> Iterator[None]:
        before, self.thread.is_busy = self.thread.is_busy, True
        try:
            yield
        finally:
            self.thread.is_busy = before

    def note_sizes(self, outlines: Sequence[Any]) -> None:
        """Of the last items of a loop. A smaller one may be just the rest of the data."""
        if len(outlines) > 1 and sum(sizes_of(outlines[-1])) > sum(sizes_of(outlines[-2])):
            self.last_varying_batch = self.observed.tick

    def number_in(self, array: Any) -> float | None:
        """The value of a tensor or an array with one element, which may be a counter."""
        if isinstance(array, np.ndarray):
            return array.item() if array.size == 1 and array.dtype.kind in "biuf" else None
        is_single = type(array) is torch.Tensor and not array.is_nested and array.numel() == 1
        if not is_single or array.requires_grad or array.is_complex() or array.layout != torch.strided:
            return None
        return array.item() if array.device.type == "cpu" else self.activity.meter.number_in(array)
