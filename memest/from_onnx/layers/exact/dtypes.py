"""Dtypes that an fp32 file doesn't show, but that matter in half precision and under autocast."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer
from memest.from_onnx.layers.source.frames import recorded_stack


def mark_dtypes(draft: Draft) -> None:
    for softmax in draft.each("Softmax"):
        if _is_cast_in_its_line(softmax):
            softmax.attributes = {**softmax.attributes, "through_float32": True, "cast_first": True}
        elif softmax.outputs[0] in draft.cast_to_own_dtype or "torch.float32" in softmax.recorded_call:
            softmax.attributes = {**softmax.attributes, "through_float32": True}
    for noise in draft.each("RandomUniformLike", "RandomUniform", "Bernoulli"):
        last: Layer = noise
        while step := draft.next(last, "Less", "Cast", "Div", "Add", "Floor"):
            last = step
        if product := draft.next(last, "Mul"):  # stochastic depth makes its mask with x.new_empty
            product.attributes = {"random_mask": product.inputs.index(last.outputs[0])}


def _is_cast_in_its_line(softmax: Layer) -> bool:
    """As in `softmax(scores.float()).type_as(x)`. In an fp32 export, neither cast leaves a node."""
    statement = recorded_stack(softmax.stack_trace, softmax.scope)[-1].statement
    has_cast = statement is not None and not statement.calls.keys().isdisjoint(("float", "type_as"))
    return has_cast and "torch.float32" not in softmax.recorded_call
