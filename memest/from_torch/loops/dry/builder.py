"""The state of one reading of a loop's body: what is known of each variable, and the dry code so far."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from memest.from_torch.loops.dry.code import Line, Mark, Node, Size
from memest.from_torch.loops.dry.findings import Findings
from memest.from_torch.loops.dry.sightings import Sightings
from memest.from_torch.loops.dry.values import (
    CONTAINERS,
    Cause,
    Computed,
    Constant,
    Filling,
    Function,
    Group,
    Number,
    StandIn,
    Unknown,
    Value,
    is_computable,
    is_plain,
    is_random,
    is_same,
    unknown_from,
)
from memest.from_torch.loops.dry.variables import MISSING, Attribute, Item, Variable
from memest.from_torch.loops.observed import Observed, Side
from memest.from_torch.loops.syntax import Definition

Knowledge = dict[Hashable, Value]  # by the variable's key
NumberIn = Callable[[Any], "int | float | None"]  # the true value of a tensor with one element
_MAX_ATTRIBUTES = 64
UNDEFINED = Constant(MISSING)


class Target:
    """Where a `return`, `break`, `continue` or `raise` goes. The dry loop sets `flag`, and skips what lies between."""

    def __init__(self, flag: str, depth: int) -> None:
        self.flag, self.depth = flag, depth  # the number of loops around it
        self.unknown_result: Unknown | None = None  # a `return` that can't be foreseen would give another value


class Exit(NamedTuple):
    target: Target
    knowledge: Knowledge


class OpenLoop(NamedTuple):
    site: str
    identity: Hashable
    leaving: tuple[Target, ...]  # the targets that end it
    counted: set[Hashable]  # the variables whose learned rate has been applied in this iteration
    read: set[Hashable]


class Builder:
    def __init__(self, observed: Observed, findings: Findings, number_in: NumberIn) -> None:
        self.observed, self.findings, self.number_in = observed, findings, number_in
        self.out: list[Node] = []
        self.knowledge: Knowledge | None = {}  # None where no path leads
        self.exits: list[Exit] = []
        self.loops: list[OpenLoop] = []
        self.outermost: Hashable = None  # the identity of that loop
        self.side: Side | None = None
        self.variables: dict[Hashable, Variable] = {}
        self.homes: dict[Hashable, str] = {}  # the dry loop's variable for each of the script's
        self.initial: Knowledge = {}
        self.written: list[Hashable] = []
        self.constants: dict[str, Any] = {}
        self.generators: dict[int, Any] = {}  # of random numbers, and the iterators that are read ahead, by id
        self.sightings = Sightings()
        self.stack: tuple[Definition, ...] = ()  # the functions whose calls are being read
        self.asks_for_a_key: set[str] = set()  # the conditions on what a result holds, in modules that have no tensors
        self.cache_hits: set[Side] = set()  # the sides that find a key which their own function stores
        self.calls = 0  # that do real work
        self.actions = 0  # how often it did more than test a condition
        self.tensor_work = 0  # how often it was seen to run a model, or to make or use a tensor
        self.guessed: list[str] = []  # the conditions that it can't work out
        # The handlers of look-ups that work on tensors may lie behind, with how much of it had been seen before each.
        self.lookups: dict[str, int] = {}
        self.leaves_the_loop: set[Side] = set()  # and does no work
        self.at_end: Knowledge = {}  # of an iteration of the outermost loop
        self.lengths_used: dict[str, int] = {}  # of the inner loops that are taken to be as long as they last were
        self.lacks_a_stand_in = False
        self.is_provisional = False  # a function is watched only from now on, so it has yet to show what it does
        self.is_unvisited = False  # this is a branch that a real iteration will run before any is skipped
        self.ended: set[Hashable] = set()  # the local variables of the calls that have returned
        self.stores = 0  # to variables that last
        self.keeps = 0  # how often something that may be a tensor was put in a container
        self.unread: set[Hashable] = set()  # the variables of the calls that an earlier reading found steady
        self.probed: dict[Hashable, Attribute] = {}  # the integers in objects whose methods were called, and not read
        self.loaded: list[Hashable] = []
        self.loaded_computed: list[Hashable] = []
        self._marks: dict[int, tuple[list[Node], Mark]] = {}  # by the id of the block
        self._numbers = count()
        self._constant_names: dict[int, str] = {}

    @property
    def is_in_library(self) -> bool:
        raise NotImplementedError

    def temporary(self) -> str:
        return f"t{next(self._numbers)}"

    def name_of(self, value: Any) -> str:
        """The code for an object."""
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 1 << 63):
            return f"({value})" if value and value < 0 else str(value)
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.constants[name] = value
        return name

    def code_of(self, value: Value) -> str:
        """An unknown value is None in the dry loop."""
        if isinstance(value, Group) and value.changed is None:
            if value.kind is dict:
                return f"{{{', '.join(f'{self.name_of(k)}: {self.code_of(v)}' for k, v in value.members.items())}}}"
            members = "".join(f"{self.code_of(each)}, " for each in value.members.values())
            return f"[{members}]" if value.kind is list else f"({members})"
        if isinstance(value, Constant):
            return self.name_of(value.value)
        return value.code if isinstance(value, Computed) else "None"

    def compute(self, code: str, operands: Iterable[Value] = (), work: int = 1, **facts: Any) -> Computed:
        self.out.append(Line(name := self.temporary(), code, work))
        return Computed(name, **{"is_random": is_random(operands), **facts})

    def mark(self, identity: Hashable, is_heavy: bool = False) -> None:
        self.actions += 1
        self.mark_block(identity, is_heavy)

    def mark_block(self, identity: Hashable, is_heavy: bool = False) -> None:
        """One mark stands for all the work of its block."""
        if id(self.out) not in self._marks:
            self._marks[id(self.out)] = self.out, Mark(identity, self.side)
            self.out.append(self._marks[id(self.out)][1])
        mark = self._marks[id(self.out)][1]
        mark.is_heavy |= is_heavy or not self.is_in_library

    def work(
        self, identity: Hashable, operands: Sequence[Value], takes_sizes: bool = False, only_stores: bool = False
    ) -> None:
        """Notes real work on these values. `takes_sizes` is for work that is known to take a number as a size."""
        self.mark(identity)
        inputs = unknown_from(operands)
        self.tensor_work += any(isinstance(x, Constant) and isinstance(x.value, torch.Tensor) for x in operands)
        least = Number.ANY if takes_sizes else Number.WHOLE
        self.sightings.takes_sizes_from_values |= inputs.number >= least and not self.is_in_library
        if inputs.is_element and not self.is_in_library:  # it may be a size, or say which sample to load
            self.sightings.takes_data, self.sightings.samples = True, math.inf
        if inputs.inputs and (not self.is_in_library or takes_sizes or any(map(_is_tensor, operands))):
            self.out.append(Size(identity, tuple(sorted(inputs.inputs, key=lambda code: (len(code), code)))))
        self.findings.is_stale |= not inputs.sides <= self.findings.reach_work
        self.findings.reach_work |= inputs.sides
        if not only_stores:
            self.findings.is_stale |= not inputs.sides <= self.findings.reach_tensors
            self.findings.reach_tensors |= inputs.sides

    def stop(self, has_ended: bool = False) -> None:
        """The iteration that gets here has to be run for real, unless the loop has ended before it."""
        self.out.append(Line(None, "raise Ended" if has_ended else "raise MustRun"))

    @contextmanager
    def writing(self, out: list[Node], side: Side | None = None) -> Iterator[None]:
        before = self.out, self.side
        self.out, self.side = out, side or self.side
        try:
            yield
        finally:
            self.out, self.side = before

    def home(self, variable: Variable) -> str:
        self.variables.setdefault(variable.key, variable)
        return self.homes.get(variable.key) or self.homes.setdefault(variable.key, f"v{len(self.homes)}")

    def value_of(self, value: Any) -> Value:
        """For an object that exists now."""
        if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.size == 1):
            number = self.number_in(value)
            if number is not None:
                return Constant(number)
        is_changing = isinstance(value, torch.Tensor | np.ndarray) and id(value) in self.findings.changing
        return Unknown(Cause.HIDDEN) if is_changing else Constant(value)

    def known(self, variable: Variable, knowledge: Knowledge | None = None) -> Value:
        knowledge = (self.knowledge or {}) if knowledge is None else knowledge
        if variable.key in knowledge:
            return knowledge[variable.key]
        if variable.key not in self.initial:
            self.initial[variable.key] = self._initial(variable)
        return self.initial[variable.key]

    def load(self, variable: Variable) -> Value:
        home, value = self.home(variable), self.known(variable)
        self.loaded += [variable.key] * variable.is_kept
        self.loaded_computed += [variable.key] * isinstance(value, Computed)
        for loop in self.loops:
            loop.read.add(variable.key)
        if self._is_counted_only_outside(variable) or (isinstance(value, Constant) and self._may_be_set(variable)):
            return Unknown(Cause.HIDDEN)
        if isinstance(value, Computed) and value.code == home:  # a later write must not change the copy
            length = frozenset([self.compute(f"len({home})").code] if value.filling else [])
            return self.compute(home, [value], is_plain=value.is_plain, filling=value.filling, made_of=length)
        return value

    def store(self, variable: Variable, value: Value) -> None:
        if self.knowledge is None:
            return
        home, before = self.home(variable), self.known(variable)
        self.stores += variable.is_kept
        if isinstance(value, Unknown) and value.cause <= Cause.HIDDEN and self._apply_rate(variable):
            return
        if self.is_in_library and self._is_measured_again(variable, value):
            value = Constant(variable.read())
        if isinstance(before, Computed) and before.filling and isinstance(value, Group) and not value.members:
            value = self.compute(self.code_of(value), is_plain=before.is_plain, filling=before.filling)
        if not is_same(before, value):
            self.written.append(variable.key)
        if not isinstance(value, Unknown | Function):
            self.out.append(Line(home, self.code_of(value)))
        self.knowledge[variable.key] = value

    def count_call(self, owner: Any) -> None:
        """A method that was not read may count its calls, as a scheduler's `step` does."""
        if not (self.is_in_library or isinstance(owner, torch.nn.Module)):
            self.findings.note_changing(owner)
        for name, value in islice(getattr(owner, "__dict__", {}).items(), _MAX_ATTRIBUTES):
            if type(value) is int:
                self.probed.setdefault((variable := Attribute(owner, name)).key, variable)
        for name in self.observed.call_counters.get(id(owner), ()):
            before = self.load(variable := Attribute(owner, name))
            if is_computable(before):
                self.store(variable, self.compute(f"{self.code_of(before)} + 1"))

    def is_assumed_count(self, key: Hashable) -> bool:
        variable = self.variables.get(key)
        counters = self.observed.call_counters
        return isinstance(variable, Attribute) and variable.name in counters.get(id(variable.owner), ())

    def count_hidden(self) -> None:
        """Ends an iteration by moving on the counts that code out of sight keeps."""
        loop = self.loops[-1]
        for key in [*loop.read]:
            if key not in loop.counted:
                self._apply_rate(self.variables[key])

    def join(self, paths: Iterable[Knowledge | None]) -> Knowledge | None:
        """What is known where these paths meet."""
        alive = [each for each in paths if each is not None]
        if not alive:
            return None
        joined = dict(alive[0])
        for other in alive[1:]:
            for key in joined.keys() | other.keys():
                if joined.get(key) is not other.get(key):
                    variable = self.variables[key]
                    joined[key] = self.either(variable, self.known(variable, joined), self.known(variable, other))
        return joined

    def either(self, variable: Variable, first: Value, second: Value) -> Value:
        if is_same(first, second):
            return first
        sides = [each for each in (first, second) if not is_same(each, UNDEFINED)]
        if len(sides) == 1 and not (variable.is_kept and isinstance(sides[0], Constant | Computed)):
            return sides[0]
        if any(isinstance(each, Unknown | Function) or _is_data(each) for each in sides):
            least = Cause.TENSOR if any(map(_is_data, sides)) else Cause.SHAPE
            if any(isinstance(each, Computed) and each.is_plain for each in sides):
                least = Cause.HIDDEN
            return unknown_from(sides, least)
        filling = next((each.filling for each in sides if isinstance(each, Computed) and each.filling), None)
        return Computed(self.home(variable), all(map(is_computable, sides)), is_random(sides), filling)

    def _initial(self, variable: Variable) -> Value:
        value = self._as_it_is(variable)
        carried = self.findings.carried.get((self.outermost, variable.key))
        return self.carried_on(variable, value, carried) if carried and variable.is_kept else value

    def carried_on(self, variable: Variable, first: Value, carried: Computed | Unknown) -> Computed | Unknown:
        """What a variable holds at the start of any iteration."""
        if isinstance(carried, Computed):
            filling = first.filling if isinstance(first, Computed) else None
            carried = replace(carried, code=self.home(variable), filling=filling)
        joined = self.either(variable, first, carried)
        return joined if isinstance(joined, Computed | Unknown) else carried

    def _as_it_is(self, variable: Variable) -> Value:
        value = variable.read()
        if any(self.observed.rates.get((loop.site, variable.role), 0) is None for loop in self.loops):
            is_count = is_plain(value) and not isinstance(value, CONTAINERS)
            return Unknown(Cause.HIDDEN if is_count else Cause.TENSOR, has_hidden_length=isinstance(value, CONTAINERS))
        if isinstance(value, CONTAINERS) and id(value) in self.findings.filled:
            stays_plain = self.findings.filled[id(value)] and is_plain(value)
            newest = _newest(value)
            stand_in = None if newest is None else self.name_of(StandIn(newest))
            filling = Filling(id(value), type(value), stand_in, stays_plain)
            return Computed(self.home(variable), stays_plain, filling=filling)
        return UNDEFINED if value is MISSING else self.value_of(value)

    def _is_measured_again(self, variable: Variable, value: Value) -> bool:
        """As the length of a loader, which a trainer stores in each epoch. A real iteration will show if it changes."""
        is_steady = isinstance(value, Unknown) and value.cause <= Cause.RESULT and not value.inputs
        is_refuted = any((loop.site, variable.role) in self.observed.rates for loop in self.loops)
        return is_steady and not is_refuted and isinstance(variable, Attribute) and type(variable.read()) is int

    def _apply_rate(self, variable: Variable) -> bool:
        loop, before = self.loops[-1], self.known(variable)
        rate = self.observed.rates.get((loop.site, variable.role))
        if rate is None or self.knowledge is None or not isinstance(before, Constant | Computed):
            return False
        real, home = variable.read(), self.home(variable)
        for each in self.loops:
            each.read.add(variable.key)
        if variable.key not in loop.counted and rate:
            if isinstance(real, CONTAINERS):
                self.findings.note_filled(id(real), stays_plain=False)
                self.out.append(Line(None, f"lengthen({home}, {rate})", 4))
            elif is_computable(before) and not is_same(before, UNDEFINED):
                self.out.append(Line(home, f"{self.code_of(before)} + {rate}"))
                self.knowledge[variable.key] = self.compute(home)
            else:
                return False
        loop.counted.add(variable.key)
        return not is_same(before, UNDEFINED)

    def _may_be_set(self, variable: Variable) -> bool:
        """Code out of sight may change it at any step, as a scheduler does a learning rate or its patience."""
        if self.is_in_library or not variable.is_kept or variable.key in (self.knowledge or ()):
            return False
        if variable.name in self.findings.set_at_any_time and type(variable.read()) is bool:
            return True
        if not isinstance(variable, Item):
            return False
        value, owner = variable.read(), variable.owner
        is_group = type(owner) is dict and "params" in owner and "lr" in owner
        is_state = isinstance(value, float | bool) or (type(value) is int and value == 0)
        return is_state and (is_group or id(owner) in self.findings.changing)

    def _is_counted_only_outside(self, variable: Variable) -> bool:
        """A count that is only known for each epoch has no known value in the steps of one."""
        rates = self.observed.rates
        if len(self.loops) < 2 or not rates.get((self.loops[0].site, variable.role)):
            return False
        is_number = not isinstance(variable.read(), CONTAINERS)
        return is_number and all((each.site, variable.role) not in rates for each in self.loops[1:])


def _is_tensor(value: Value) -> bool:
    return value.cause == Cause.TENSOR if isinstance(value, Unknown) else _is_data(value)


def _is_data(value: Value) -> bool:
    if isinstance(value, Group):
        return not is_computable(value)
    return isinstance(value, Constant) and isinstance(value.value, torch.Tensor | np.ndarray)


def _newest(container: Any) -> Any:
    """The last item but one, since a variable may hold the last, and that may come from a partial batch."""
    if isinstance(container, set):
        return None
    items = reversed(container.values() if isinstance(container, dict) else container)
    return [None, *islice((each for each in items if each is not None), 2)][-1]
