"""Follows the local variables of one call through its statements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from memest.from_onnx.layers.source.calls import Call, Step


@dataclass(slots=True, eq=False)
class Value:
    """A tensor, with the layers that make it and read it, and the last one that it outlives."""

    name: str
    maker: int
    readers: list[int]
    end: int

    def keep_until(self, index: int) -> None:
        self.end = max(self.end, index)


class Names:
    """A line without tensor arithmetic, such as `residual = x`, is not recorded. It shows in the lines that follow:
    they read a tensor without naming any of its variables.

    With `longest`, a variable loses its tensor only where that is certain.
    """

    def __init__(self, call: Call, results: dict[Step, list[Value]], longest: bool) -> None:
        self._call, self._results, self._longest = call, results, longest
        self._values: dict[str, set[Value]] = defaultdict(set)
        self._names: dict[Value, set[str]] = defaultdict(set)
        self._made_by: dict[Value, Step] = {}
        self._read_by: dict[Step, dict[Value, None]] = defaultdict(dict)

    def follow(self, last_layer: int) -> None:
        for step in self._call.steps:
            self._explain(step, list(self._read_by.pop(step, ())))
            statement = step.statement
            for name in statement.binds:
                self._unbind(name, step.end)
            for value in self._results.get(step, ()):
                readers = list(self._later_readers(value, step))
                self._made_by[value] = step
                self._bind(value, _targets(step, readers))
                for reader in readers:
                    self._read_by[reader][value] = None
                if statement.sets_an_attribute:
                    value.keep_until(last_layer)
        for name in list(self._values):
            self._unbind(name, self._call.end)

    def _later_readers(self, value: Value, step: Step) -> Iterator[Step]:
        return (self._call.step_at(index) for index in value.readers if step.end < index <= self._call.end)

    def _bind(self, value: Value, names: Iterable[str]) -> None:
        for name in names:
            self._values[name].add(value)
            self._names[value].add(name)

    def _unbind(self, name: str, index: int) -> None:
        for value in self._values.pop(name, ()):
            self._names[value].discard(name)
            value.keep_until(index)

    def _explain(self, step: Step, read: list[Value]) -> None:
        """Finds variables for the tensors that a statement reads, where the lines so far show none."""
        statement = step.statement
        if "pop" in statement.calls:
            for value in read:
                for name in self._names[value] & statement.containers:
                    self._values[name].discard(value)
                    self._names[value].discard(name)
            return
        if statement.is_complete:
            unexplained = [value for value in read if self._mentions(value, step) < _uses(value, step)]
        else:
            unexplained = [value for value in read if not self._names[value] and not self._is_operand(value, step)]
        if not unexplained:
            return
        explaining = statement.reads & {name for value in read for name in self._names[value]}
        names = (statement.reads - explaining or explaining) if statement.is_complete else frozenset()
        if not names:
            for value in unexplained:
                value.keep_until(self._call.end)
        outdated = {name for name in names - explaining - statement.containers if self._values.get(name)}
        if outdated and (len(names) == 1 or not self._longest):
            names = frozenset(outdated)
            for name in outdated:
                self._unbind(name, step.start - 1 if self._longest else self._made_by[unexplained[0]].end)
        for value in unexplained:
            self._bind(value, names)

    def _mentions(self, value: Value, step: Step) -> int:
        return sum(step.statement.mentions[name] for name in self._names[value])

    def _is_operand(self, value: Value, step: Step) -> bool:
        """The inner lines of a long statement run before its first line."""
        maker = self._made_by[value]
        return not maker.statement.binds and (step.line <= maker.line or not step.statement.binds)


def _uses(value: Value, step: Step) -> int:
    """In `shortcut + block(x)` it is 2. One mention may serve many calls in a helper or a comprehension."""
    if step.hides_code or step.statement.has_comprehension or len(step.parts) > step.statement.operations:
        return 1
    return sum(any(part.start <= index <= part.end for index in value.readers) for part in step.parts)


def _targets(step: Step, readers: list[Step]) -> Iterable[str]:
    """Of `a, b = f(x)`, the next line that reads a tensor tells which name it got."""
    names = {*step.statement.binds, *step.statement.adds_to}
    return (names & readers[0].statement.reads or names) if readers and readers[0].statement.is_complete else names
