"""Runs the dry loop on the script's variables: on copies of them to look ahead, and on themselves to skip."""

from __future__ import annotations

import copy
import inspect
import operator
import pickle
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from memest.from_torch.loops.dry.builder import NumberIn
from memest.from_torch.loops.dry.code import If, Line, Size, repeated, sizes_that_move, walk
from memest.from_torch.loops.dry.counting import Rewindable
from memest.from_torch.loops.dry.functions import set_state, state_of
from memest.from_torch.loops.dry.points import Visitor
from memest.from_torch.loops.dry.program import Ending, Kind, Numbering, Pass, Program, Range
from memest.from_torch.loops.dry.reading import Result
from memest.from_torch.loops.dry.values import CONTAINERS, NUMBERS, Cause
from memest.from_torch.loops.dry.variables import MISSING, Variable


class Length(NamedTuple):
    """Of a container. The slots of a list that hold None are not filled."""

    items: int
    filled: int
    can_lengthen: bool
    is_filled: bool  # by the loop


class Identity(NamedTuple):
    of: int


class Reading(NamedTuple):
    """What a variable holds at the start of an iteration, in a form that keeps no object alive."""

    role: Hashable  # None if the loop doesn't read it
    value: Any
    unknown: Cause | None = None  # why the dry loop can't say what an iteration leaves in it
    counter: tuple[int, str] | None = None  # the object and the attribute, if one of its methods is called unread
    is_counted: bool = False  # the dry loop moves that attribute on


State = dict[Hashable, Reading]
_Seen = Mapping[Kind, Mapping[int, Range]]


class DryLoop:
    def __init__(self, read: Result, number_in: NumberIn, numbering: Numbering) -> None:
        self.read, self._number_in, self._numbering = read, number_in, numbering
        self.program, self.changes = self._compile(keeps_marks=True)  # with the variables that skipping moves on
        nodes = list(walk(read.loop.body))
        self.may_end_itself = any(isinstance(each, Line) and each.code.startswith("raise") for each in nodes)
        self.is_uniform = not (self.may_end_itself or any(isinstance(each, If | Size) for each in nodes))

    @property
    def draws_at_random(self) -> bool:
        return not all(isinstance(each, Rewindable) for each in self.read.generators.values())

    @cached_property
    def moving_sizes(self) -> set[int]:
        identities = sizes_that_move(self.read.loop)
        return {number for (identity, _), number in self._numbering.sizes.items() if identity in identities}

    def size_of_length(self, key: Hashable) -> int:
        return self._numbering.sizes[key, 0]

    def state(self) -> State:
        found: State = {key: _drawn(key, each) for key, each in self.read.generators.items()}
        for key, each in self.read.variables.items():
            if (value := self._summary(each.variable.read(), each.is_filled)) is not MISSING:
                found[key] = Reading(each.variable.role, value, each.unknown)
        for key, probed in self.read.probed.items():
            reading = found.get(key) or Reading(None, self._summary(probed.read()))
            found[key] = reading._replace(counter=(id(probed.owner), probed.name), is_counted=key in self.changes)
        return found

    def containers(self) -> dict[Hashable, Any]:
        """Those that the loop changes, each once."""
        values = {key: each.variable.read() for key, each in self.read.variables.items() if each.is_filled}
        return dict({id(each): (key, each) for key, each in values.items() if isinstance(each, CONTAINERS)}.values())

    def lengths(self) -> dict[Hashable, int]:
        """Of the containers whose items take memory."""
        return {key: len(self.read.variables[key].variable.read() or ()) for key in self.read.containers}

    def cpu_arrays(self) -> dict[Hashable, Variable]:
        """The variables that the loop sets to a tensor on the CPU, or to an array."""
        unknown = {key: each.variable for key, each in self.read.variables.items() if each.unknown is not None}
        return {key: each for key, each in unknown.items() if _is_cpu_array(each.read())}

    def predict(self, items: Iterable[Any], budget: int, visitor: Visitor | None) -> tuple[Pass, State]:
        """What the next iteration does, and the state that it leaves."""
        expected = self.state()
        with self._drawing_on_trial():
            result = self._run_on_copies(islice(items, 1), budget, None, visitor)
            expected |= {key: _drawn(key, each) for key, each in self.read.generators.items()}
        after = dict(zip(self.changes, result.state))
        for key, each in self.read.variables.items():
            if each.is_computed and key in expected and key in after:
                expected[key] = expected[key]._replace(value=self._summary(after[key], each.is_filled))
            elif each.is_computed:
                expected.pop(key, None)
        return result, expected

    def look_ahead(self, items: Iterable[Any], budget: int, seen: _Seen | None, visitor: Visitor | None = None) -> Pass:
        with self._drawing_on_trial():
            return self._run_on_copies(items, budget, seen, visitor)

    def _run_on_copies(self, items: Iterable[Any], budget: int, seen: _Seen | None, visitor: Visitor | None) -> Pass:
        per_item = [visitor.per_item.get(key, 0) for key in self.read.containers] if visitor else []
        return self.program.run(items, self._copies(), budget, seen, visitor.visit if visitor else None, per_item)

    def lengths_after(self, result: Pass) -> dict[Hashable, int]:
        pairs = zip(self.changes, result.state)
        return {key: self._summary(value, True).filled for key, value in pairs if isinstance(value, CONTAINERS)}

    def skip(self, items: Iterator[Any], count: int, budget: int, counts_kinds: bool) -> tuple[Pass, float]:
        """Moves the script's variables on. Also returns how many times more it skipped than it ran."""
        program, keys = (self.program, self.changes) if counts_kinds else self._bare
        start = [self._input(key) for key in keys]
        result = program.run(islice(items, count), start, budget, None)
        values = result.state
        if result.ending is Ending.TOO_LONG and result.iterations:
            values = self._extrapolated(program, items, start, result, count)
        for key, before, after in zip(keys, start, values):
            if after is not before and self.read.variables[key].is_computed:
                _write(self.read.variables[key].variable, after)
        return result, count / max(1, result.iterations) if result.ending is Ending.TOO_LONG else 1

    def _extrapolated(
        self, program: Program, items: Iterator[Any], start: Sequence[Any], result: Pass, count: int
    ) -> list[Any]:
        """A number that has risen at a steady rate goes on so through the iterations that there is no time for."""
        done, copies = result.iterations, [copy.copy(x) if isinstance(x, CONTAINERS) else x for x in result.state]
        with self._drawing_on_trial():
            later = program.run(islice(items, 1), copies, result.work, None).state
        values = list(result.state)
        for at, (first, now, after) in enumerate(zip(start, result.state, later)):
            if all(type(each) is int for each in (first, now, after)) and now - first == (after - now) * done:
                values[at] = now + (after - now) * (count - done)
        return values

    @cached_property
    def _bare(self) -> tuple[Program, list[Hashable]]:
        return self._compile(keeps_marks=False)

    def _compile(self, keeps_marks: bool) -> tuple[Program, list[Hashable]]:
        body, live = repeated(self.read.loop.body, self.read.live, keeps_marks)
        homes = {key: each.home for key, each in self.read.variables.items() if each.home in live}
        loop = replace(self.read.loop, body=body)
        containers = list(self.read.containers.values())
        return Program(loop, list(homes.values()), containers, self.read.constants, self._numbering), list(homes)

    def _input(self, key: Hashable) -> Any:
        value = self.read.variables[key].variable.read()
        if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.size == 1):
            return self._number_in(value)
        return None if value is MISSING else value

    def _copies(self) -> list[Any]:
        values = [self._input(key) for key in self.changes]
        copies = {id(each): copy.copy(each) for each in values if isinstance(each, CONTAINERS)}
        return [copies.get(id(each), each) for each in values]

    @contextmanager
    def _drawing_on_trial(self) -> Iterator[None]:
        states = [(each, state_of(each)) for each in self.read.generators.values()]
        try:
            yield
        finally:
            for generator, state in states:
                set_state(generator, state)

    def _summary(self, value: Any, is_filled: bool = False) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            number = self._number_in(value)
            return MISSING if number is None else number
        if isinstance(value, CONTAINERS):
            empty = sum(map(operator.is_, value, repeat(None))) if is_filled and isinstance(value, list) else 0
            return Length(len(value), len(value) - empty, not isinstance(value, dict | set), is_filled)
        if value is MISSING or value is None or isinstance(value, (*NUMBERS, str)):
            return value
        return MISSING if isinstance(value, tuple) or inspect.isroutine(value) else Identity(id(value))


def _is_cpu_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return not value.is_cuda and value.layout == torch.strided and not value.is_nested and value.ndim > 0
    return type(value) is np.ndarray and value.ndim > 0


def _drawn(key: Hashable, generator: Any) -> Reading:
    state = generator.taken if isinstance(generator, Rewindable) else hash(pickle.dumps(state_of(generator)))
    return Reading(key, Identity(state))


def _write(variable: Variable, value: Any) -> None:
    """A number that stands for a tensor with one element is written into that."""
    before = variable.read()
    if isinstance(value, NUMBERS) and isinstance(before, torch.Tensor):
        before.detach().fill_(value)  # type: ignore[arg-type]
    elif isinstance(value, NUMBERS) and isinstance(before, np.ndarray):
        before.fill(value)
    else:
        variable.write(value)
