"""Checks a finished walk for mistakes that no single node shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul

from memest.errors import ShapeError
from memest.from_onnx.graph import Declared, Shape
from memest.from_onnx.reading.facts import NodeError, text
from memest.from_onnx.shapes.trace import Trace
from memest.from_onnx.shapes.walk import Walk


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
