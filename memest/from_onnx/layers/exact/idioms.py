"""Nodes that do nothing in PyTorch, and groups of nodes that stand for one simple call."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer


def remove_no_ops(draft: Draft) -> None:
    """Identity, a cast to the same type, and Dropout that drops nothing return their input."""
    same: dict[str, str] = {}
    for layer in draft.network.layers:
        if same:
            layer.inputs = tuple(same.get(name, name) for name in layer.inputs)
        if layer.op == "Dropout" and draft.has_side_outputs(layer):
            layer.op = "ai.onnx.Dropout"
        elif layer.op == "Dropout":
            ratio = draft.scalar(layer.inputs[1]) if len(layer.inputs) > 1 else layer.attributes.get("ratio")
            layer.attributes = {"ratio": 0.5 if ratio is None else ratio}
            layer.op, layer.inputs = "Dropout" if layer.attributes["ratio"] else "Identity", layer.inputs[:1]
        elif layer.op in ("Cast", "CastLike"):
            unchanged = draft.tensors[layer.inputs[0]].dtype == draft.tensors[layer.outputs[0]].dtype
            layer.op, layer.inputs = "Identity" if unchanged else "Cast", layer.inputs[:1]
            draft.cast_to_own_dtype.update(layer.inputs if unchanged else ())
        if layer.op == "Identity" and layer.outputs[0] not in draft.network.graph.outputs:
            same[layer.outputs[0]] = layer.inputs[0]


def fuse_idioms(draft: Draft) -> None:
    for gather in draft.each("Gather"):
        flat = draft.maker(gather.inputs[0], "Reshape")
        # as_strided that only restates the strides is exported as a lookup of every element.
        if gather.origin == "as_strided" and flat and draft.shape(flat.inputs[0]) == draft.shape(gather.outputs[0]):
            draft.fuse(gather, "Identity", flat.inputs[:1])
    for concat in draft.each("Concat"):
        _fuse_roll(draft, concat)


def _fuse_roll(draft: Draft, concat: Layer) -> None:
    """A tensor's tail joined to its head."""
    slices = [cut for name in concat.inputs if (cut := draft.maker(name, "Slice"))]
    if len(slices) != 2 or len(concat.inputs) != 2 or concat.origin not in ("", "roll"):
        return
    tail, head = slices
    x, axis = head.inputs[0], concat.attributes["axis"]
    shift = draft.shape(tail.outputs[0])[axis]
    length = draft.shape(x)[axis]
    if tail.inputs[0] != x or draft.shape(x) != draft.shape(concat.outputs[0]):
        return
    if draft.integers(head, "starts", 1) == (0,) and draft.integers(tail, "starts", 1) in (
        (-shift,),
        (length - shift,),
    ):
        draft.fuse(concat, "Roll", (x,), shift=shift, axis=axis)
