"""Checks a finished walk for mistakes that no single node shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul

from memest.errors import ShapeError
from memest.from_onnx.graph import Declared
from memest.from_onnx.reading.facts import NodeError, text
from memest.from_onnx.shapes.trace import Trace
from memest.from_onnx.shapes.walk import Walk
from memest.notes import Note, Setting


def check_batch(
    trace: Trace, batch: int, inputs: Sequence[Declared], outputs: Sequence[Declared], axes: Mapping[str, int | None]
) -> None:
    """A Reshape to [-1, features] accepts an image of the wrong size, and silently changes the batch."""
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
        others = Note("It has no named sizes, so use {} or {}.", Setting("inputs"), Setting("batch"))
        cure = f"It has {names}." if names else others
        raise ShapeError(Note("{} names '{}', but the model has no such size. {}", Setting("dims"), min(unused), cure))
    if unused := walk.shapes.keys() - walk.used:
        needless = "{} names '{}', which is not an output of unknown shape. Leave it out."
        raise ShapeError(Note(needless, Setting("shapes"), min(unused)))
