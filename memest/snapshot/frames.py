"""The stack that a snapshot shows for an action, innermost first: tensor, layer, modules, lines of code and step."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from memest.report.names import names_of
from memest.report.text import printable, shape_text
from memest.timeline.events import Origin
from memest.timeline.front_end import Simulation
from memest.timeline.history import Action

Frame = dict[str, str | int]

_LINE = re.compile(r"(?:^| \(from )(.+?):(\d+)")  # a source is "train.py:42" or "trainer.py:9 (from train.py:42)"


class Frames:
    """Equal frames and equal stacks are shared, so the pickle holds each only once."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._running = ""  # the last line that made a tensor
        self._allocating: dict[int, list[Frame]] = {}  # by the action, since the final state asks again
        self._stack, self._frame = cache(self._new_stack), cache(_new_frame)
        self._rows, self._names = cache(simulation.layers_of), cache(lambda step: names_of(self._rows(step)))

    def of(self, action: Action) -> list[Frame]:
        """Call it for the actions in their order. A free names the layer that was running, and no tensor."""
        allocates, buffer, layer, phase = action.event
        if not allocates:
            return self._stack(action.step, phase, layer, "", Origin(""))
        if id(action) not in self._allocating:
            origin = buffer.origin or Origin("")
            if buffer.optional:  # such a workspace serves all calls of one shape, and names the line of the first
                origin = origin._replace(source=self._running)
            self._running = origin.source
            self._allocating[id(action)] = self._stack(action.step, phase, layer, buffer.kind, origin)
        return self._allocating[id(action)]

    def _new_stack(self, step: int, phase: str, layer: int, kind: str, origin: Origin) -> list[Frame]:
        kinds = self._simulation.timeline.kinds
        when = "set-up" if step < 0 else f"{kinds[step]}, {phase}" if kinds else phase
        tensor = [kind, f"{shape_text(origin.shape)} {origin.dtype}" * bool(origin.dtype), origin.operator]
        frames = [("tensor", 0, ", ".join(filter(None, tensor)))] if kind else []
        frames += [*self._layer(step, layer), *self._lines(origin.source), ("step", step + 1, when)]
        return [self._frame(*frame) for frame in frames]

    def _layer(self, step: int, index: int) -> Iterator[tuple[str, int, str]]:
        if not 0 <= index < len(rows := self._rows(step)):
            return
        row, name = rows[index], self._names(step)[index].full
        yield "layer", index + 1, f"{name} ({row.type})"
        module = row.module.rpartition(".")[0] if row.module == name else row.module
        while module:
            yield "module", 0, module
            module = module.rpartition(".")[0]

    def _lines(self, source: str) -> Iterator[tuple[str, int, str]]:
        code, lines = self._simulation.source_lines, _LINE.findall(source)
        for index, (file, number) in enumerate(lines):
            yield file, int(number), code.get(f"{file}:{number}" if index else source, "")
        if source and not lines:  # the name of another process
            yield "process", 0, source


def _new_frame(filename: str, line: int, name: str) -> Frame:
    # The viewer hides any frame with "_start" in its name as one of libc's. An invisible word joiner keeps `x_start`.
    return {"filename": printable(filename), "line": line, "name": printable(name).replace("_start", "_\u2060start")}
