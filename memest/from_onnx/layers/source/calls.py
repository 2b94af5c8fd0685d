"""The tree of function calls and statements that ran the layers. Each covers a range of layers, both ends included."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from memest.from_onnx.layers.network import VIEWS, Layer
from memest.from_onnx.layers.source.frames import Frame, Stack, attribute_of, stacks_of
from memest.from_onnx.layers.source.statements import UNREADABLE, Statement


class Part(NamedTuple):
    """What a statement runs: a function with a frame of its own, or else one layer."""

    start: int
    end: int
    module: str | None


@dataclass(slots=True, eq=False)
class Call:
    module: str
    start: int
    end: int
    caller: Step | None
    steps: list[Step] = field(default_factory=list)

    def step_at(self, index: int) -> Step:
        return self.steps[bisect_right(self.steps, index, key=lambda step: step.start) - 1]


@dataclass(slots=True, eq=False)
class Step:
    """One run of a statement. Without source, it is all of a call."""

    call: Call
    start: int
    end: int
    line: int
    statement: Statement
    parts: list[Part]
    hides_code: bool  # it runs more than its line shows, so the variables inside it are unknown

    def outwards(self) -> Iterator[Step]:
        step: Step | None = self
        while step:
            yield step
            step = step.call.caller


class CallTree:
    def __init__(self, layers: list[Layer]) -> None:
        self._layers, self._stacks = layers, stacks_of(layers)
        self._innermost: dict[int, Step] = {}
        self.calls = [Call("", 0, len(layers) - 1, None)] if layers else []
        depths = [0]
        for call, depth in zip(self.calls, depths):  # both grow on the way
            for step in self._steps(call, depth):
                call.steps.append(step)
                for start, end, module in step.parts:
                    if module is None:
                        self._innermost[start] = step
                    else:
                        self.calls.append(Call(module, start, end, step))
                        depths.append(depth + 1)

    def step_of(self, index: int) -> Step:
        return self._innermost[index]

    def shared_step(self, maker: int, reader: int) -> Step:
        """The maker's statement in the innermost call that runs both layers."""
        step = self._innermost[maker]
        while step.call.end < reader and step.call.caller:
            step = step.call.caller
        return step

    def end_as_argument(self, maker: int, reader: int) -> int:
        """A module's arguments stay until it returns, since `__call__` has them too."""
        step, end = self._innermost[reader], reader
        while step.call.start > maker and step.call.caller:
            step, end = step.call.caller, step.call.end
        return end

    def _steps(self, call: Call, depth: int) -> Iterator[Step]:
        stacks = self._stacks
        for frame, indices in groupby(range(call.start, call.end + 1), lambda index: stacks[index][depth]):
            parts = list(_parts(stacks, indices, depth + 1))
            for own in _iterations(frame.statement, parts) if frame.statement and len(parts) > 1 else [parts]:
                statement = frame.statement or UNREADABLE
                yield Step(call, own[0].start, own[-1].end, frame.line, statement, own, self._hides_code(frame, own))

    def _hides_code(self, frame: Frame, parts: list[Part]) -> bool:
        statement = frame.statement
        if statement is None or len(parts) == 1:
            return statement is None
        if _calls_modules_in_a_helper(statement, parts) or statement is UNREADABLE:
            return True
        layers = (self._layers[part.start] for part in parts if part.module is None)
        operations = {layer.recorded_call for layer in layers if layer.op not in VIEWS}
        return statement.may_call_helpers and len(operations) > statement.operations


def _parts(stacks: list[Stack], indices: Iterator[int], depth: int) -> Iterator[Part]:
    def callee(index: int) -> tuple[str | None, str | int]:
        return stacks[index][depth][:2] if len(stacks[index]) > depth else (None, index)

    for (module, _), group in groupby(indices, callee):
        run = list(group)
        yield Part(run[0], run[-1], module)


def _calls_modules_in_a_helper(statement: Statement, parts: list[Part]) -> bool:
    unnamed = (part for part in parts if part.module and attribute_of(part.module) not in statement.calls)
    return not statement.calls_of_variables and any(unnamed)


def _iterations(statement: Statement, parts: list[Part]) -> Iterator[list[Part]]:
    """A loop's body may be one line, such as `x = block(x)`. It has come round when it calls one module too many."""
    if statement.has_comprehension or _calls_modules_in_a_helper(statement, parts):
        yield parts
        return
    lead = next((position for position, part in enumerate(parts) if part.module), 0)
    start, called = 0, Counter[str | None]()
    for position, part in enumerate(parts):
        if not part.module:
            continue
        name = attribute_of(part.module) if attribute_of(part.module) in statement.calls else None
        if called[name] >= (statement.calls[name] if name else statement.calls_of_variables):
            restart = max(position - lead, start + 1)
            yield parts[start:restart]
            start = restart
            called.clear()
        called[name] += 1
    yield parts[start:]
