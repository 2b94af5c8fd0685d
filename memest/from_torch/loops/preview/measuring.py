"""The fork's side of a preview. It runs the rest of the loop, and measures what each iteration puts on the GPU."""

from __future__ import annotations

import builtins
import errno
import math
import os
import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from memest.from_torch.gpu.private import MODULE_CALL
from memest.from_torch.gpu.tensors import tensors_in
from memest.from_torch.loops.activity import ENGINE_METHODS
from memest.from_torch.loops.dry.functions import state_of
from memest.from_torch.loops.observed import Side
from memest.from_torch.loops.one_shape import Shaping
from memest.from_torch.loops.preview.arguments import sizes_of_arguments
from memest.from_torch.loops.preview.body import rest_of
from memest.from_torch.loops.preview.placeholder import PLACEHOLDER
from memest.from_torch.loops.recurrence import READS_PER_SAMPLE, Recurrence
from memest.from_torch.loops.stretching import ITEMS_TRIED
from memest.from_torch.loops.survey import WORK_OF_AN_ALLOCATION, work_of
from memest.from_torch.loops.syntax import index_of, path_of
from memest.from_torch.loops.tally import Maker, largest_by_maker
from memest.patching.patches import Patches
from memest.running.files.native_files import NATIVE_READ

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop
    from memest.from_torch.loops.sources import Source

TOTAL = "total"

_SHARE_IF_CUT_OFF = 0.005  # of the limit on samples
_MAX_BLIND_ITERATIONS = 50
_ITERATIONS_COMPARED = 64


class Extent(NamedTuple):
    """The least and greatest value of one size."""

    least: float
    most: float
    at: int  # the last iteration that has the greatest, counted from the start of the preview
    random_states: dict[int, Any]  # at the start of that iteration, by the generator's id


class Limit(NamedTuple):
    """How much is read of data that is too long to read whole."""

    harmless_rise: float = math.inf  # data whose sizes rise no further than this counts as alike
    share_if_alike: float = 1  # of the limit on samples
    samples: float = 0  # how many the loop can look up
    opens_files: bool = False
    follows_iterators: bool = False
    # What each real iteration copied to the GPU, for a loop with no known end whose code shows no load.
    usual_copies: Counter[Maker] | None = None
    earlier_totals: Mapping[int, float] = {}  # by iteration, from an earlier run of the loop


@dataclass
class Findings:
    extents: dict[Hashable, Extent] = field(default_factory=dict)  # a maker's is that of its largest tensor, in bytes
    taken: dict[int, list[int]] = field(default_factory=dict)  # by id, the items of an iterator in each iteration
    # For each side of a condition that no real iteration has taken, the first iteration that does, as an extent of 1.
    new_sides: dict[Side, Extent] = field(default_factory=dict)
    totals: list[float] = field(default_factory=list)  # the bytes of each iteration
    iterations: int = 0
    repeats_an_earlier_run: bool = False
    reached_the_end: bool = True
    keeps_its_shape: bool = True  # in the iterations that were not read
    loads_after_a_model: bool = False
    lacks_a_channel: bool = False  # it read from a pipe or a connection, which the preview is cut off from
    is_blind: bool = False  # the loop feeds on its model's results, as decoding does, so it shows nothing more
    # These compare iterations that call models at the same lines, so an evaluation now and then is no difference.
    varies: bool = False
    greatest_rise: float = 1  # the ratio of a size to the first of its kind


class Measuring:
    def __init__(
        self, loop: Loop, sources: Mapping[int, Any], by_values: bool, limit: Limit, copied: Counter[Maker]
    ) -> None:
        """`sources` are the iterators and the generators of random numbers that the loop takes from, by id.

        `copied` is what the real iterations put on the GPU.
        """
        self._copied = copied
        self._last_failure, self._blind_iterations = -1, 0
        self._cut_off: set[int] = set()  # the iterations that read from a pipe or a connection
        self._loop, self._events, self._by_values = loop, loop.progress.tally.events or [], by_values
        self._generators = {key: each for key, each in sources.items() if not isinstance(each, Iterator)}
        self._found = Findings(taken={key: [] for key in sources.keys() - self._generators.keys()})
        self._sizes: dict[Hashable, float] = {}
        self._sides = loop.progress.observed.sides
        self._first_sizes: dict[tuple[frozenset[int], Hashable], float] = {}
        self._lines: set[int] = set()  # of the loop's body, at which this iteration has called a model
        self._patches, self._limit = Patches(), limit
        self._states: dict[int, Any] = {}
        self._position, self._work, self._in_next = len(self._events), 0.0, False
        self._shaping, self._largest_input = Shaping(loop.progress.forks), 0
        self._in_every_iteration: set[Hashable] | None = None  # the sizes
        self._turns_left: int | None = None  # while stretched samples are tried
        self._recurrences = {key: Recurrence(sources[key]) for key in self._found.taken if limit.follows_iterators}
        self._first_opened: dict[object, int] = {}  # the iteration, for each file

    def run(self, items: Source) -> NoReturn:
        patches, self._items = self._patches, items
        patches.wrap(*MODULE_CALL, self._call_module)
        patches.enter_context(self._shaping.watch())
        if self._limit.opens_files:
            sys.addaudithook(self._audit)
        patches.wrap(builtins, "next", self._next)
        updates = [(each, name) for each in torch.optim.Optimizer.__subclasses__() for name in ("step", "zero_grad")]
        for slow in ((time, "sleep"), (torch, "save"), *updates, *ENGINE_METHODS):
            patches.answer(*slow, lambda *_, **__: None)
        self._run_the_rest()
        self._end()

    def _run_the_rest(self) -> None:
        node = index_of(path_of(self._loop.site)).loops[self._loop.site]
        self._rest = rest_of(node, self._loop.scope, self._measured(self._items), self._note_failure)
        with suppress(SystemExit):
            self._rest()

    def _note_failure(self) -> None:
        error, self._last_failure = sys.exc_info()[1], self._found.iterations
        while error and not (isinstance(error, EOFError) or getattr(error, "errno", 0) == errno.ENOTSOCK):
            error = error.__context__
        if error is not None:
            self._found.lacks_a_channel = True
            self._cut_off.add(self._found.iterations)

    def _keeps_its_sizes(self) -> bool | None:
        """None if a size is missing from an iteration, since a statement failed."""
        known, expected = dict(self._found.extents), set(self._in_every_iteration or ())
        self._sizes, self._lines, self._turns_left = {}, set(), ITEMS_TRIED
        self._run_the_rest()
        self._note_events()
        sizes = [*self._sizes.items(), *((key, x) for key, each in self._found.extents.items() for x in each[:2])]
        if any(key in known and not known[key].least <= x <= known[key].most for key, x in sizes if key != TOTAL):
            return False
        return True if expected == self._in_every_iteration else None

    def _measured(self, items: Source) -> Iterator[Any]:
        while True:
            self._states = {key: state_of(each) for key, each in self._generators.items()}
            for counts in self._found.taken.values():
                counts.append(0)
            try:
                yield next(items)
            except StopIteration:
                return
            self._close_iteration()
            if self._found.iterations != self._loop.remaining:
                self._end_at_the_limit()

    def _call_module(self, call: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if next(module.parameters(), None) is None:  # a transform of the data, or a loss
            return call(module, *args, **kwargs)
        for at, size in enumerate(sizes_of_arguments((args, kwargs), self._by_values)):
            self._note((id(module), torch.is_grad_enabled(), at), size)  # a validation must not hide a training batch
        self._note_events()
        self._lines.update(line for frame, line in walk_stack(sys._getframe()) if frame.f_code is self._rest.__code__)
        on_the_cpu = [each.numel() for each in tensors_in([*args, *kwargs.values()]) if each.is_cpu]
        self._largest_input = max([self._largest_input, *on_the_cpu])  # the model would have moved them itself
        self._work += work_of(on_the_cpu, 1)
        self._end_at_the_limit()
        return PLACEHOLDER

    def _next(self, take: Callable[..., Any], items: Any, *default: Any) -> Any:
        if self._in_next or id(items) not in self._found.taken:
            return take(items, *default)
        self._found.taken[id(items)][-1] += 1
        self._in_next = True  # what one iterator takes from another will be taken again with it
        try:
            return take(items, *default)
        finally:
            self._in_next = False
            if id(items) in self._recurrences:
                self._recurrences[id(items)].note_read()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == NATIVE_READ or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_CREAT)):
            if not isinstance(arguments[0], int):  # a descriptor's file was opened by name, and its number is chance
                self._first_opened.setdefault(arguments[0], self._found.iterations)
            self._work += 1  # a sample, however little of the file reaches the GPU

    def _has_come_round(self) -> bool:
        """Whether the loop goes on with samples that have been read. Not every library's files are noticed."""
        found, limit = self._found, self._limit
        newest_file = next(reversed(self._first_opened.values()), math.inf) if limit.opens_files else 0
        if found.iterations < READS_PER_SAMPLE * max(limit.samples, newest_file):
            return False
        return all(each.has_come_round or not any(found.taken[key]) for key, each in self._recurrences.items())

    def _note(self, key: Hashable, size: float) -> None:
        self._sizes[key] = max(size, self._sizes.get(key, size))

    def _note_events(self) -> None:
        events, self._position = self._events[self._position :], len(self._events)
        made = [buffer for allocates, buffer, _, _ in events if allocates and buffer.origin]
        for maker, size in largest_by_maker(events).items():
            self._note(maker, size)
        inputs = [buffer.origin for buffer in made if buffer.kind == "inputs" and buffer.origin]
        self._found.loads_after_a_model |= bool(inputs and self._lines)
        self._work += work_of([*{math.prod(origin.shape) for origin in inputs if origin.operator == "_to_copy"}], 0)
        for origin in inputs:
            if origin.operator == "_to_copy":
                self._largest_input = max(self._largest_input, math.prod(origin.shape))
            for axis, length in enumerate(origin.shape):
                self._note((*origin[:2], axis), length)
        self._sizes[TOTAL] = self._sizes.get(TOTAL, 0) + sum(buffer.size for buffer in made)
        self._work += len(made) * WORK_OF_AN_ALLOCATION

    def _close_iteration(self) -> None:
        self._note_events()
        found, lines = self._found, frozenset(self._lines)
        for key, size in self._sizes.items():
            known = found.extents.get(key)
            if known is None or size >= known.most:
                found.extents[key] = Extent(known.least if known else size, size, found.iterations, self._states)
            elif size < known.least:
                found.extents[key] = known._replace(least=size)
            if key != TOTAL and size != (first := self._first_sizes.setdefault((lines, key), size)):
                found.varies, found.greatest_rise = True, max(found.greatest_rise, size / max(1, first))
        self._note_new_sides()
        found.totals.append(self._sizes[TOTAL])
        copies = self._limit.usual_copies if self._last_failure == found.iterations else None
        self._blind_iterations = self._blind_iterations + 1 if copies and not has_most_of(copies, self._sizes) else 0
        self._in_every_iteration = self._sizes.keys() & (self._in_every_iteration or self._sizes)
        self._sizes, self._lines = {}, set()
        found.iterations, self._work = found.iterations + 1, self._work + 1

    def _note_new_sides(self) -> None:
        observed, found = self._loop.progress.observed, self._found
        if observed.sides_taken > len(self._sides):
            sides = observed.sides
            found.new_sides |= dict.fromkeys(sides - self._sides, Extent(1, 1, found.iterations, self._states))
            self._sides = sides

    def _end_at_the_limit(self) -> None:
        if self._turns_left is not None:
            self._turns_left -= 1
            if self._turns_left <= 0:
                raise SystemExit
            return
        found, limit, remaining = self._found, self._loop.progress.data_work, self._loop.remaining
        # Data that another process sends for each iteration is a doubt, however many more of them run.
        is_cut_off = len(self._cut_off) >= found.iterations > 0 and self._work > limit * _SHARE_IF_CUT_OFF
        found.is_blind = self._blind_iterations >= _MAX_BLIND_ITERATIONS
        if found.is_blind or (is_cut_off and not has_most_of(self._copied, found.extents)):
            found.reached_the_end = False
            self._end()
        if found.iterations == _ITERATIONS_COMPARED and self._repeats_an_earlier_run():
            found.repeats_an_earlier_run = True
            self._end()
        whole = math.inf if remaining is None else self._work / max(1, found.iterations) * remaining
        is_too_long, most = whole > limit, self._loop.progress.reading_limits.for_data_of(whole)
        is_alike = found.greatest_rise <= self._limit.harmless_rise
        if self._work > (limit * self._limit.share_if_alike if is_too_long and is_alike else most):
            found.keeps_its_shape = self._has_come_round() or self._shaping.holds(
                self._largest_input, self._keeps_its_sizes
            )
            if found.keeps_its_shape or self._work > most:
                found.reached_the_end = False
                self._end()

    def _repeats_an_earlier_run(self) -> bool:
        """Only many different sizes in the same order show that the data is the same."""
        earlier = self._limit.earlier_totals
        pairs = [(total, earlier[at]) for at, total in enumerate(self._found.totals) if at in earlier]
        return len(set(pairs)) > _ITERATIONS_COMPARED // 4 and all(now == before for now, before in pairs)

    def _end(self) -> NoReturn:
        if self._sizes or self._position < len(self._events):
            self._close_iteration()
        self._patches.close()  # a tensor is pickled with torch.save
        self._loop.progress.forks.answer(lambda: pickle.dumps(self._found))


def has_most_of(copied: Counter[Maker], reached: Container[Hashable]) -> bool:
    """Whether most of these bytes, which went to the GPU, come from lines that a preview reached."""
    return 2 * sum(size for maker, size in copied.items() if maker in reached) >= copied.total()
