"""Compiles the statements of a dry loop into a Python function, and runs it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from itertools import count, repeat
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch

from memest.from_torch.loops.dry.code import If, Line, Mark, Node, Repeat, Size, variables_in, walk
from memest.from_torch.loops.dry.values import StandIn
from memest.from_torch.loops.observed import Side
from memest.from_torch.loops.sizes import Measured, form_of, sizes_in

_ITEMS_MEASURED = 1024  # a longer list is no batch
_MAX_NAMES = 8  # a value that takes more strings than this is data, such as a text, and only its length matters
_SETTINGS = (int, float, bool, str, type(None))

_Description = tuple[float, tuple[Hashable, ...]]


class Kind(NamedTuple):
    """Iterations of one kind do the same work, on tensors that may differ in size."""

    loop: int
    marks: int  # a bit for each
    names: tuple[Hashable, ...]  # what goes into the work and is no number, such as a module or the name of a phase


class Range(NamedTuple):
    """The least and greatest value of a size, with the first iteration that has each. That is -1 if it was known."""

    least: float = math.inf
    least_at: int = -1
    most: float = -math.inf
    most_at: int = -1
    last_most_at: int = -1  # the last iteration of this pass that has the greatest


_SLOTS = len(Range())  # for each size in a row of the table of kinds, after the count and the last iteration


class Occurrence(NamedTuple):
    times: int
    last: int
    ranges: dict[int, Range]  # by the size's number


class Ending(Enum):
    FINISHED = auto()  # it ran out of items, or its condition was false
    MUST_RUN = auto()  # an iteration is of a new kind, leaves the loop, or can't be worked out
    TOO_LONG = auto()


class Stretch(NamedTuple):
    """Iterations of which only the last may pass certain marks."""

    length: int
    end: int  # the index after it


class Pass(NamedTuple):
    ending: Ending
    iterations: int  # that it completed
    work: int
    kinds: dict[Kind, Occurrence]
    state: list[Any]
    longest: Stretch


@dataclass
class Numbering:
    """Keeps the numbers of loops, marks and sizes the same from one reading of a loop to the next."""

    loops: dict[Hashable, int] = field(default_factory=lambda: defaultdict(count().__next__))
    marks: dict[Hashable, int] = field(default_factory=lambda: defaultdict(count().__next__))
    sizes: dict[tuple[Hashable, Hashable], int] = field(default_factory=lambda: defaultdict(count().__next__))
    names: dict[int, set[Hashable]] = field(default_factory=lambda: defaultdict(set))

    light_marks_run: int = 0  # a bit for each
    found_heavy: int = 0  # the marks in a library under which a real iteration took more memory than usual
    ending_marks: int = 0  # those that end a stretch
    counters: dict[Any, Any] = field(default_factory=dict)  # the variables that the last reading found to change
    objects: dict[Hashable, tuple[Any, _Description]] = field(default_factory=dict)  # those described in this pass

    def describe(self, number: int, value: Any) -> _Description:
        """The size and the name of a value that is no int or float."""
        if isinstance(value, Measured):
            return value.size, self._named(number, value.form)
        if isinstance(value, np.number):
            return float(value), ()
        if isinstance(value, slice):
            with suppress(TypeError):
                return value.stop - (value.start or 0), ()
            return -(value.start or 0), ()
        if callable(value):
            return math.nan, ((number, id(value)),)
        if isinstance(value, Sized | Enum) or not hasattr(value, "__dict__"):
            return self._describe(number, value)
        if (number, id(value)) not in self.objects:
            is_record = all(type(each) in _SETTINGS for each in vars(value).values())
            name = "" if isinstance(value, StandIn) else str(id(value))
            self.objects[number, id(value)] = value, self._describe(number, vars(value) if is_record else value, name)
        return self.objects[number, id(value)][1]

    def _describe(self, number: int, value: Any, name: str = "") -> _Description:
        numbers = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
        if numbers and all(type(each) in _SETTINGS for each in numbers):  # a shape or a configuration
            size, name = math.prod(each for each in numbers if type(each) is int and each > 0), repr(value)
        elif value is None or isinstance(value, bool | np.bool_ | str | Enum):
            size, name = len(value) if isinstance(value, str) else 0, repr(value)
        elif isinstance(value, Sized) and not isinstance(value, torch.Tensor | np.ndarray | list | tuple | Mapping):
            size, name = _length(value, 0), str(id(value))
        else:
            size, name = _size_of_data(value), name or (form_of(value) if isinstance(value, Mapping) else "")
        return size, self._named(number, name)

    def _named(self, number: int, name: str) -> tuple[Hashable, ...]:
        if name and len(known := self.names[number]) <= _MAX_NAMES:
            known.add(name)
        return ((number, name),) if name and len(self.names[number]) <= _MAX_NAMES else ()


class MustRun(Exception):
    pass


class Ended(Exception):
    pass


class TooLong(Exception):
    pass


class Program:
    """`state` names the variables that go in and come out, and `containers` those whose items take memory."""

    def __init__(
        self,
        loop: Repeat,
        state: Sequence[str],
        containers: Sequence[str],
        constants: Mapping[str, Any],
        numbering: Numbering,
    ) -> None:
        self._numbering, self._lines, self._containers = numbering, list[str](), containers
        self.sizes: dict[int, list[int]] = {}  # by loop
        self.marks: dict[int, Side | None] = {}  # the branch of each bit, if it is heavy
        self.only_growing: set[int] = set()
        self.light = 0  # the bits of the marks that aren't heavy
        self.loop = numbering.loops[loop.identity]
        self._write_loop(loop, 3, is_outermost=True)
        others = sorted(variables_in("\n".join(self._lines)) - set(state))
        listed = "".join(f"{each}, " for each in state)
        source = _FUNCTION.format(
            state=listed, others=" = ".join([*others, "None"]), loop="\n".join(self._lines).replace("{state}", listed)
        )
        names = {**_HELPERS, **constants, "describe": numbering.describe}
        exec(_compiled(source), names)
        self._function: Callable[..., Any] = names.pop("run")  # so that no cycle keeps the script's objects alive

    def run(
        self,
        items: Iterable[Any],
        state: Sequence[Any],
        budget: int,
        seen: Mapping[Kind, Mapping[int, Range]] | None,
        visit: Callable[..., None] | None = None,
        per_item: Sequence[float] = (),
    ) -> Pass:
        """With `seen`, it stops at the first iteration of another kind. `per_item` has each container's bytes."""
        table: dict[Any, list[Any]] = {}
        present = sum(1 << bit for bit in self.marks)
        for kind, ranges in (seen or {}).items():
            if kind.loop in self.sizes:
                row = table.setdefault((kind.loop, kind.marks & present, kind.names), self._row(kind.loop))
                for at, size in enumerate(self.sizes[kind.loop]):
                    known = ranges.get(size, Range())
                    row[2 + _SLOTS * at] = min(row[2 + _SLOTS * at], known.least)
                    row[4 + _SLOTS * at] = max(row[4 + _SLOTS * at], known.most)

        def add(key: tuple[int, int, tuple[Hashable, ...]]) -> list[Any]:
            if seen is None:
                return table.setdefault(key, self._row(key[0]))
            # The bookkeeping of a library has to run once, but not in each of its combinations.
            if key[1] & self.light & ~self._numbering.light_marks_run:
                raise MustRun
            alike = [
                row
                for (loop, marks, names), row in table.items()
                if (loop, (marks ^ key[1]) & ~self.light, names) == (key[0], 0, key[2])
            ]
            if not alike:
                raise MustRun
            return table.setdefault(key, [0, -1, *alike[0][2:]])

        ends = self._numbering.ending_marks
        arguments = items, state, table.get, add, budget, ends, visit, per_item
        ending, iterations, work, state, longest = self._function(*arguments)
        self._numbering.objects.clear()
        kinds = {
            Kind(*key): Occurrence(
                row[0],
                row[1],
                {size: Range(*row[2 + _SLOTS * at :][:_SLOTS]) for at, size in enumerate(self.sizes[key[0]])},
            )
            for key, row in table.items()
            if row[0]
        }
        return Pass(ending, iterations, work, kinds, state, Stretch(*longest))

    def _row(self, loop: int) -> list[Any]:
        return [0, -1, *Range() * len(self.sizes[loop])]

    def _write(self, depth: int, *lines: str) -> None:
        self._lines += [" " * depth + line for line in lines]

    def _write_loop(self, loop: Repeat, depth: int, is_outermost: bool = False) -> None:
        number = self._numbering.loops[loop.identity]
        sizes = self.sizes.setdefault(number, [])
        self._write(depth, f"for {loop.target} in {loop.items}:")
        start = len(self._lines)
        self._write_block(loop.body, depth + 1, number)
        has_marks = is_outermost or any(isinstance(each, Mark | Size) for each in walk(loop.body))
        if has_marks:
            held = " + ".join(f"len({x} or ()) * per_item[{at}]" for at, x in enumerate(self._containers)) or "0"
            resets = [f"p{number} = 0", f"n{number} = ()", *(f"s{size} = nan" for size in sizes)]
            resets.append(f"h{number} = visit and {held}")
            self._lines.insert(start, " " * (depth + 1) + "; ".join(resets))
            key = f"({number}, p{number}, n{number})"
            self._write(depth + 1, f"row = get({key}) or add({key})", "row[0] += 1; row[1] = index")
            for at, size in enumerate(sizes):
                least, most, value = 2 + _SLOTS * at, 4 + _SLOTS * at, f"s{size}"
                self._write(
                    depth + 1,
                    f"if {value} < row[{least}]: row[{least}] = {value}; row[{least + 1}] = index",
                    f"if {value} >= row[{most}]:",
                    f" row[{most + 2}] = index",
                    f" if {value} > row[{most}]: row[{most}] = {value}; row[{most + 1}] = index",
                )
            values = "".join(f"s{size}, " for size in sizes)
            self._write(depth + 1, f"if visit: visit({key}, index, (h{number}, {held}), {tuple(sizes)}, ({values}))")
        ends_a_stretch = f"if p{number} & ends: longest = max(longest, (index - start, index)); start = index"
        self._write(
            depth + 1, *["index += 1", ends_a_stretch] * is_outermost, f"work += {_work(loop.body) + 6 * has_marks + 1}"
        )
        self._write(depth + 1, *["if not index & 63 and is_huge({state}): raise TooLong"] * is_outermost)
        self._write(depth + 1, "if work > budget: raise TooLong", *[f"if {loop.until}: break"] * bool(loop.until))

    def _write_block(self, nodes: Sequence[Node], depth: int, loop: int) -> None:
        for node in nodes:
            if isinstance(node, Line):
                self._write(depth, f"{node.target} = {node.code}" if node.target else node.code)
            elif isinstance(node, If):
                heads = ("try:", f"except {node.catches}:") if node.catches else (f"if {node.test}:", "else:")
                for head, body in zip(heads, (node.body, node.orelse)):
                    self._write(depth, head, " pass")
                    self._write_block(body, depth + 1, loop)
            elif isinstance(node, Repeat):
                self._write_loop(node, depth)
            elif isinstance(node, Mark):
                self.marks[bit := self._numbering.marks[node.identity]] = node.side if node.is_heavy else None
                self.light |= 0 if node.is_heavy or node.is_waiting else 1 << bit & ~self._numbering.found_heavy
                self._write(depth, f"p{loop} |= {1 << bit}")
            else:
                self._write_size(node, depth, loop)

    def _write_size(self, node: Size, depth: int, loop: int) -> None:
        """Several sizes of one call are also multiplied, since the largest tensor may have neither at its largest."""
        numbers = [self._numbering.sizes[node.identity, at] for at in range(len(node.codes))]
        for number, code in zip(numbers, node.codes):
            described = f"s{number}, name = describe({number}, {code}); n{loop} += name; work += cost({code})"
            self._write(depth, f"s{number} = {code}", f"if {code}.__class__ not in NUMBERS: {described}")
        self.only_growing.update(numbers if node.only_grows else ())
        if len(numbers) > 1:
            product = self._numbering.sizes[node.identity, "product"]
            self._write(depth, f"s{product} = {' * '.join(f's{each}' for each in numbers)}")
            numbers.append(product)
        self.sizes[loop] += [each for each in numbers if each not in self.sizes[loop]]


def _work(nodes: Sequence[Node]) -> int:
    """About the number of simple statements in one iteration, without those of the loops inside."""
    costs = {Mark: 1, Size: 5, Repeat: 3}
    return sum(
        1 + max(_work(node.body), _work(node.orelse))
        if isinstance(node, If)
        else node.work
        if isinstance(node, Line)
        else costs[type(node)]
        for node in nodes
    )


_FUNCTION = """\
def run(items, state, get, add, budget, ends, visit, per_item):
  [{state}] = state
  {others}
  index, work, ending, start, longest = 0, 0, Ending.FINISHED, 0, (0, 0)
  try:
{loop}
  except Ended: pass
  except TooLong: ending = Ending.TOO_LONG
  except Exception: ending = Ending.MUST_RUN
  return ending, index, work, [{state}], max(longest, (index - start, index))
"""


@lru_cache(maxsize=32)
def _compiled(source: str) -> CodeType:
    return compile(source, "<string>", "exec")


def _length(value: Any, otherwise: int) -> int:
    with suppress(Exception):  # a DataLoader over a stream has none
        return len(value)
    return otherwise


def _cost(value: Any) -> int:
    """Of measuring the items of a list, in simple statements."""
    is_measured = type(value) is list and 0 < len(value) <= _ITEMS_MEASURED and type(value[-1]) not in (int, float)
    return len(value) * (3 if type(value[-1]) is str else 30) if is_measured else 0


def _size_of_data(value: Any) -> int:
    """The items of a list may be joined, or padded to the longest, so both count."""
    if not isinstance(value, list):
        return sum(sizes_in(value))
    if not value or isinstance(value[-1], int | float) or len(value) > _ITEMS_MEASURED:
        return len(value)
    sizes = [len(each) if type(each) is str else sum(sizes_in(_real(each))) for each in value]
    return sum(sizes) + max(sizes) * len(sizes) + len(value)


def _real(item: Any) -> Any:
    return item.item if type(item) is StandIn else item


def _as_many(items: Any, otherwise: int) -> Iterator[None]:
    return repeat(None, _length(items, otherwise))


def _lengthen(container: Any, more: int) -> None:
    if more > 0 and container:
        container.extend(repeat(container[-1] if type(container[-1]) is StandIn else StandIn(container[-1]), more))


def _appended(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _pick(container: Any, index: Any) -> Any:
    """Indexing a number stands for indexing a tensor with one element."""
    return container if container.__class__ in (int, float) else container[index]


def _is_huge(*values: Any) -> bool:
    """A number that doubles each time would soon take all the time there is."""
    return any(type(each) is int and each.bit_length() > 256 for each in values)


def _is_flag(value: Any, flag: bool) -> bool:
    return isinstance(value, bool | np.bool_) and value == flag


def _is_true(value: Any) -> bool:
    return value is not None and (isinstance(value, torch.Tensor | np.ndarray) or bool(value))


_HELPERS = {
    **{each.__name__: each for each in (MustRun, Ended, TooLong, Ending, repeat)},
    **{
        each.__name__.lstrip("_"): each
        for each in (_appended, _as_many, _cost, _length, _lengthen, _pick, _is_huge, _is_flag, _is_true)
    },
    "NUMBERS": frozenset((int, float)),
    "nan": math.nan,
}
