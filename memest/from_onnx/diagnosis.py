"""Checks on a finished walk, and the cure for one that failed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING

from memest.errors import MemestError, ShapeError
from memest.from_onnx.graph import Declared, Shape
from memest.from_onnx.reading.facts import NodeError, text
from memest.from_onnx.shapes import size_axes
from memest.from_onnx.shapes.inputs import describe
from memest.from_onnx.shapes.walk import Trace, Walk
from memest.options import Options

if TYPE_CHECKING:
    from memest.from_onnx.model import Model

_SEARCH_NODES = 12_000  # how many nodes the search for a working size may walk, to answer within a second


class Refusal(ShapeError):
    """Finding sizes that work takes many walks, so it waits until someone reads the message."""

    def __init__(self, cause: str, cure: Callable[[], str]) -> None:
        super().__init__(cause)
        self._cure = cache(cure)

    def __str__(self) -> str:
        return f"{self.args[0]} {self._cure()}"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ShapeError, (str(self),)


def check_batch(
    trace: Trace, batch: int, inputs: Sequence[Declared], outputs: Sequence[Declared], axes: Mapping[str, int | None]
) -> None:
    """A Reshape to [-1, features] takes any image, and cuts each sample into several."""
    batch_dims = {each.dims[0] for each in inputs if each.dims and axes[each.name] == 0}
    changed = {
        fact.shape[:1]
        for output, fact in zip(outputs, trace.results)
        if output.dims and output.dims[0] in batch_dims and fact.shape[:1] not in ((batch,), ())
    }
    for node in trace.nodes if changed else ():
        if node.op == "Reshape" and trace.live.get(node.outputs[0]):
            before, after = trace.facts[node.inputs[0]].shape, trace.facts[node.outputs[0]].shape
            if before[:1] == (batch,) and after[:1] in changed and after[0] not in accumulate(before, mul):
                raise NodeError(
                    f"Node '{node.name}' (Reshape) turns {text(before)} into {text(after)}, which changes the "
                    f"batch from {batch} to {after[0]}."
                )


def check_names(walk: Walk) -> None:
    """A --dim or --shape that meant nothing is a typing mistake."""
    if unused := walk.dims.keys() - walk.used:
        names = ", ".join([*walk.symbols, *walk.bounded])
        cure = f"It has {names}." if names else "It has no named sizes; use --input or --batch."
        raise ShapeError(f"--dim names '{min(unused)}', but the model has no such size. {cure}")
    if unused := walk.shapes.keys() - walk.used:
        raise ShapeError(f"--shape names '{min(unused)}', which is not an output of unknown shape. Leave it out.")


def zero_size_warnings(inputs: Sequence[Declared], shapes: Mapping[str, Shape]) -> list[str]:
    return [
        f"The file declares a size of 0 for the input '{each.name}', so ONNX Runtime will refuse any other. Give that "
        "axis a name, with onnx.tools.update_model_dims. The estimate is for the file after that change."
        for each in inputs
        if any(shapes[each.name][axis] for axis in each.zeros)
    ][:1]


def bound_flags(walk: Walk) -> str:
    names = list(walk.bounded)
    more = f" and {len(names) - 3} more like them" if len(names) > 3 else ""
    return ", ".join(f"--dim {name}=N" for name in names[:3]) + more


def cure(model: Model, options: Options, failed: Walk) -> str:
    def works(other: Options) -> bool:
        try:
            model.graph(other)
        except MemestError:
            return False
        return True

    shapes = model.input_shapes(options)
    if failed.batch > 1 and not model.baked_batch and works(replace(options, batch=1)):
        return "The file declares a free batch, but its constants fit only batch 1. Export it again, or give --batch 1."
    as_declared = all(each.dims == shapes[each.name] for each in model.inputs)
    if not as_declared and (advice := _other_sizes(model, options, works, len(failed.program.main.steps))):
        return advice
    if failed.bounded:
        return f"Sizes that depend on the data were taken at their upper bound; set them: {bound_flags(failed)}."
    if options.dims or options.shapes or options.values:
        return f"The file declares {describe(model.inputs)}; check --input, --dim, --value and --shape."
    if as_declared:
        return "That is at the file's own input shapes, so the model is damaged. Export it again."
    return f"The file declares {describe(model.inputs)}; check --input against that, or export the model at this size."


def _other_sizes(model: Model, options: Options, works: Callable[[Options], bool], nodes: int) -> str | None:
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
        return f"The input '{lead.name}' is declared as {text(lead.dims or ())}. Try --input {lead.name}:{text(own)}."
    if len(shape) > 3:
        for moved in ((shape[0], shape[-1], *shape[1:-1]), (shape[0], *shape[2:], shape[1])):
            if min(shape[1], shape[-1]) <= 4 and works(replace(options, inputs={lead.name: moved})):
                return f"The channels seem to be on the wrong axis. Give --input {lead.name}:{text(moved)}."
    tries = max(8, _SEARCH_NODES // (nodes + 1))
    found = size_axes.nearest(model.size(options), lambda size: works(model.with_size(options, size)), tries)
    candidates = [model.with_size(options, size).inputs[lead.name] for size in found]
    if not candidates and own != shape and works(model.with_size(options, max(own[axis] for axis in axes))):
        candidates = [own]
    if not candidates:  # an oblong image may fit at no scale, where a rounder one does
        rounded = [
            tuple(-(-size // step) * step if axis in axes else size for axis, size in enumerate(shape))
            for step in (8, 16, 32, 64, 128)
        ]
        candidates = [each for each in rounded if works(replace(options, inputs={lead.name: each}))][:1]
    if not candidates:
        return None
    listed, flag = ", ".join(text([each[axis] for axis in axes]) for each in candidates), f"--input {lead.name}:"
    export = ", or export the model at the size you want" if candidates == [own] else ""
    return f"The nearest sizes that work: {listed}. Try {flag}{text(candidates[-1])}{export}."
