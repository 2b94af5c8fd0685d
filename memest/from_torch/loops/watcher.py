"""What the rewritten code calls at each loop and comparison."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from memest.from_torch.loops.counters import OPERATORS, Counter
from memest.from_torch.loops.items import Items
from memest.from_torch.loops.loop import Loop, Progress
from memest.from_torch.loops.rewriting import Unwatched
from memest.from_torch.loops.sources import describe
from memest.from_torch.loops.survey import Survey

_LONG_INSIDE_A_MODULE = 64  # a shorter loop in a forward pass walks through layers; a longer one may be a sampler
_SECONDS_TO_LOOK_AHEAD = 30.0  # in the whole run
_IDLE_RUNS = 20  # after this many, a loop is taken to prepare data, and runs at its full speed
_UNWATCHED = nullcontext()
_COLLECTIONS = (list, tuple, set, frozenset, dict)


class Watcher:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.is_fetching = False  # a loader is preparing data, and its code must run as written
        self.running: list[Loop | None] = []  # the innermost is last; None is a loop that is left alone
        self.idle_runs: dict[str, int] = {}  # how often in a row each loop has run without using the GPU
        self.seconds_to_look_ahead = _SECONDS_TO_LOOK_AHEAD
        self.surveys: list[Survey] = []  # those that read ahead
        self._left_alone = _LeftAlone(self.running)
        self._activity = progress.activity
        self._counters: dict[str, Counter] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A function that the script sends to another process takes its globals along."""
        return Unwatched, ()

    @property
    def innermost(self) -> Loop | None:
        return next((loop for loop in reversed(self.running) if loop), None)

    def loop(self, place: str) -> AbstractContextManager[None]:
        if self.is_fetching or not self._activity.is_scripts_thread:
            return _UNWATCHED
        return self._left_alone if self.idle_runs.get(place, 0) > _IDLE_RUNS else _Running(self, place)

    def items(self, items: Any) -> Iterable[Any]:
        if (loop := self._current()) is None:
            return items  # type: ignore[no-any-return]
        loop.source = source = describe(items)
        if self.progress.cut_only_long_loops:  # the script may index its results by the loop's variable
            loop.source = source._replace(can_skip=False)
        is_sampler = (source.length or 0) > _LONG_INSIDE_A_MODULE and not torch.is_grad_enabled()
        if source.holds_layers or (self._activity.depth and not is_sampler):
            self.running[-1] = None
            return items  # type: ignore[no-any-return]
        self._activity.loop_depth = self._activity.depth
        return Items(loop, iter(items), self)

    def goes_on(self) -> bool:
        if (loop := self._current()) is None or self._activity.depth:
            return True
        loop.is_while = True
        return loop.advance() is not None

    def compare(self, place: str, left: Any, period: Any, symbol: str, right: Any) -> Any:
        """`left % period` compared with `right`. A period of `...` stands for none."""
        if type(left) is not int or not (self.running and self.running[-1]):
            return OPERATORS[symbol](left if period is ... else left % period, right)
        is_milestone = symbol == "in" and period is ... and type(right) in _COLLECTIONS and len(right) < 100
        is_count = symbol != "in" and type(right) is int and (period is ... or (type(period) is int and period > 0))
        if not (is_count or is_milestone) or not self._follows_counters():
            return OPERATORS[symbol](left if period is ... else left % period, right)
        if period is ... and not is_milestone:
            left, right = left - right, 0  # either side may be the one that counts
        if place not in self._counters:
            self._counters[place] = Counter(symbol, left)
        counter = self._counters[place]
        self.progress.uses += 1
        self.progress.last_use[counter] = self.progress.uses
        return counter.evaluate(left, None if period is ... else period, right)

    def fetch(self, batches: Iterator[Any]) -> Any:
        self.is_fetching = True
        try:
            return next(batches)
        finally:
            self.is_fetching = False

    def read_ahead(self, batches: Iterator[Any], survey: Survey) -> None:
        self.surveys.append(survey)
        self.seconds_to_look_ahead -= survey.read(lambda: self.fetch(batches), self.seconds_to_look_ahead)

    def _follows_counters(self) -> bool:
        activity = self._activity
        return not self.is_fetching and activity.depth <= activity.loop_depth and activity.is_scripts_thread

    def _current(self) -> Loop | None:
        return self.running[-1] if not self.is_fetching and self._activity.is_scripts_thread else None


class _Running:
    def __init__(self, watcher: Watcher, place: str) -> None:
        self._watcher, self._place = watcher, place

    def __enter__(self) -> None:
        self._outer_depth = self._watcher.progress.activity.loop_depth
        self._position = self._watcher.progress.activity.meter.position()
        self._clock = self._watcher.progress.activity.clock
        self._watcher.running.append(Loop(self._watcher.progress, self._place))

    def __exit__(self, *_: object) -> None:
        if loop := self._watcher.running.pop():
            loop.finish()
        activity, idle_runs = self._watcher.progress.activity, self._watcher.idle_runs
        activity.loop_depth = self._outer_depth
        is_idle = (activity.meter.position(), activity.clock) == (self._position, self._clock)
        idle_runs[self._place] = idle_runs.get(self._place, 0) + 1 if is_idle else 0


class _LeftAlone:
    def __init__(self, running: list[Loop | None]) -> None:
        self._running = running

    def __enter__(self) -> None:
        self._running.append(None)

    def __exit__(self, *_: object) -> None:
        self._running.pop()
