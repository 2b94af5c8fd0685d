"""Tells the user what to pass when a model doesn't take the input shapes, by trying other shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Protocol

from memest.errors import MemestError, ShapeError
from memest.from_onnx.graph import Declared, Graph, Shape
from memest.from_onnx.reading.facts import text
from memest.from_onnx.shapes import size_axes
from memest.from_onnx.shapes.inputs import describe, input_setting
from memest.from_onnx.shapes.notes import upper_bounds
from memest.from_onnx.shapes.walk import Walk
from memest.notes import Note, Setting, Text
from memest.options import Options
from memest.units import round_up

_SEARCH_NODES = 12_000  # how many nodes the search for a working size may walk, to answer within a second


class Refusal(ShapeError):
    """Finding sizes that work takes many walks, so the search runs only when the message is read."""

    def __init__(self, cause: Text, cure: Callable[[], Text]) -> None:
        super().__init__(cause)
        self._cause, self._cure = cause, cache(cure)

    @property
    def text(self) -> Text:
        return Note("{} {}", self._cause, self._cure())

    def __reduce__(self) -> tuple[type, tuple[Text], dict[str, bool]]:
        return ShapeError, (self.text,), {"keywords": self.keywords}


class Resizable(Protocol):
    inputs: tuple[Declared, ...]
    baked_batch: int | None

    def graph(self, options: Options) -> Graph: ...

    def input_shapes(self, options: Options) -> dict[str, Shape]: ...

    def size_axes(self, options: Options) -> tuple[Declared, list[int]]: ...

    def size(self, options: Options) -> int: ...

    def with_size(self, options: Options, size: int) -> Options: ...

    def sides(self, options: Options) -> list[int]: ...

    def grid(self, options: Options) -> int: ...

    def with_sides(self, options: Options, sides: Sequence[int]) -> Options: ...


def cure(model: Resizable, options: Options, failed: Walk) -> Text:
    def works(other: Options) -> bool:
        try:
            model.graph(other)
        except MemestError:
            return False
        return True

    shapes = model.input_shapes(options)
    if failed.batch > 1 and not model.baked_batch and works(replace(options, batch=1)):
        fixed = "The file declares a free batch, but its constants fit only batch 1. Export it again, or give {}."
        return Note(fixed, Setting("batch", 1))
    as_declared = all(each.dims == shapes[each.name] for each in model.inputs)
    if not as_declared and (advice := _other_sizes(model, options, works, len(failed.program.main.steps))):
        return advice
    if failed.bounded:
        return upper_bounds(failed)
    if options.dims or options.shapes or options.values:
        return f"The file declares {describe(model.inputs)}. Check the sizes and values that you gave."
    if as_declared:
        return "These are the file's own input shapes, so the model is damaged. Export it again."
    return f"The file declares {describe(model.inputs)}. Check the shapes, or export the model at this size."


def _other_sizes(model: Resizable, options: Options, works: Callable[[Options], bool], nodes: int) -> Note | None:
    try:
        lead, axes = model.size_axes(options)
    except ShapeError:
        return None
    shape = model.input_shapes(options)[lead.name]
    own = tuple(
        dim if isinstance(dim, int) and axis else size
        for axis, (dim, size) in enumerate(zip(lead.dims or shape, shape))
    )
    if any(own[axis] != shape[axis] for axis in range(len(shape)) if axis not in axes):
        declared = input_setting(lead.name, text(own))
        return Note("The input '{}' is declared as {}. Try {}.", lead.name, text(lead.dims or ()), declared)
    if len(shape) > 3:
        for moved in ((shape[0], shape[-1], *shape[1:-1]), (shape[0], *shape[2:], shape[1])):
            if min(shape[1], shape[-1]) <= 4 and works(replace(options, inputs={lead.name: moved})):
                return Note(
                    "The channels seem to be on the wrong axis. Give {}.", input_setting(lead.name, text(moved))
                )
    candidates = _on_the_grid(model, options, works, lead.name) if len(axes) > 1 else []
    if not candidates:
        tries = max(8, _SEARCH_NODES // (nodes + 1))
        found = size_axes.nearest(model.size(options), lambda size: works(model.with_size(options, size)), tries)
        candidates = [model.with_size(options, size).inputs[lead.name] for size in found]
    if not candidates and own != shape and works(model.with_size(options, max(own[axis] for axis in axes))):
        candidates = [own]
    if not candidates:
        return None
    listed = ", ".join(text([each[axis] for axis in axes]) for each in candidates)
    export = ", or export the model at the size you want" if candidates == [own] else ""
    nearest = input_setting(lead.name, text(candidates[-1]))
    return Note("The nearest sizes that work: {}. Try {}{}.", listed, nearest, export)


def _on_the_grid(model: Resizable, options: Options, works: Callable[[Options], bool], name: str) -> list[Shape]:
    """The image with each side rounded down, and with each rounded up."""
    sides, step = model.sides(options), model.grid(options)
    rounded = ([side // step * step for side in sides], [round_up(side, step) for side in sides])
    others = (model.with_sides(options, each) for each in rounded if min(each) and each != sides)
    return [other.inputs[name] for other in others if works(other)]
