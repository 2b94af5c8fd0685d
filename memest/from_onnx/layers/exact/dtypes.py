"""Dtypes that an fp32 file doesn't show, but that matter in half precision and under autocast."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer


def mark_dtypes(draft: Draft) -> None:
    for softmax in draft.each("Softmax"):
        if softmax.outputs[0] in draft.cast_to_own_dtype or "torch.float32" in softmax.recorded_call:
            softmax.attributes = {**softmax.attributes, "through_float32": True}
    for noise in draft.each("RandomUniformLike", "RandomUniform", "Bernoulli"):
        last: Layer = noise
        while step := draft.next(last, "Less", "Cast", "Div", "Add", "Floor"):
            last = step
        if product := draft.next(last, "Mul"):  # stochastic depth makes its mask with x.new_empty
            product.attributes = {"random_mask": product.inputs.index(last.outputs[0])}
