"""Guesses which activations and sums work in place, which no export records."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import NORMS
from memest.notes import Setting

# What convolutional networks customarily build with inplace=True.
_USUALLY_IN_PLACE = ("Relu", "Clip", "Silu", "HardSwish", "LeakyRelu")


def mark_in_place(draft: Draft, inplace: bool | None) -> None:
    """Marks the activations, and the sums before a ReLU, whose input nothing else reads."""
    if inplace is False:
        return
    marked = []
    for layer in draft.each("Add", *_USUALLY_IN_PLACE, "Elu", *(("Selu", "HardSigmoid") if inplace else ())):
        source = draft.maker(layer.inputs[0], "Conv", "ConvTranspose", "Linear", "Add", *NORMS)
        if layer.inplace is not None or not source or draft.next(source, layer.op) is not layer:
            continue
        shape = draft.shape(layer.outputs[0])
        if shape != draft.shape(source.outputs[0]) or (layer.op == "Add" and not draft.next(layer, "Relu")):
            continue
        in_transformer = source.op in ("Linear", "LayerNorm", "RMSNorm") and len(shape) > 2
        is_plain_elu = layer.op == "Elu" and source.op not in ("Add", *NORMS)  # after those it stands in for a ReLU
        layer.inplace = bool(inplace) or not (in_transformer or is_plain_elu)
        marked += [layer] if layer.inplace else []
    if marked and inplace is None:
        draft.assume(
            "{} activations and sums are assumed to work in place, as with inplace=True, which no export "
            "records. If they don't, pass {}.",
            len(marked),
            Setting("inplace", False),
            size=max(draft.output_sizes(marked)),  # each input would be freed before the next is made
            guess="inplace",
        )
