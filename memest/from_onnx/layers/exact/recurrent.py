"""A stacked nn.LSTM, nn.GRU or nn.RNN, which is exported as one node for each of its layers."""

from __future__ import annotations

from dataclasses import replace

from memest.from_onnx.graph import RECURRENT
from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer


def fuse_recurrent(draft: Draft) -> None:
    stacks: dict[str, tuple[Layer, Layer]] = {}  # a stack's output -> its first node, and the stack so far
    for node in draft.each(*RECURRENT):
        x, weights, recurrence, bias, _, hidden, cell = (*node.inputs, *[""] * 7)[:7]
        # The exporter reorders the gates with slices. Their results stand for the parameters.
        draft.roles.update({name: "parameter" for name in (weights, recurrence, bias) if name})
        states = (name if name and draft.tensors[name].depends_on_input else "" for name in (hidden, cell))
        inputs = (weights, recurrence, bias, *states)
        y, *final = (*node.outputs, "", "")[:3]
        for step in _reshaping(draft, node):
            draft.replace(step)
            y = step.outputs[0]
        dropout = draft.maker(x, "Dropout")
        first, below = stacks.get(dropout.inputs[0] if dropout else x, (node, None))
        if below and _continues(draft, below, node) and not any(inputs[3:]):
            attributes = {**below.attributes, "dropout": dropout.attributes["ratio"] if dropout else 0.0}
            stack = replace(below, inputs=(*below.inputs, *inputs), outputs=(y, *below.outputs[1:], *final))
            stack.attributes = attributes
            draft.replace(node)
        else:
            first, stack = node, replace(node, inputs=(x, *inputs), outputs=(y, *final))
        draft.replace(first, stack)
        stacks[y] = first, stack


def _reshaping(draft: Draft, node: Layer) -> list[Layer]:
    """The views that turn ONNX's [steps, directions, batch, hidden] into PyTorch's output."""
    if not node.outputs[0] or node.attributes.get("layout"):
        return []
    steps, directions, batch, hidden = draft.shape(node.outputs[0])
    flip = draft.next(node, "Transpose")
    if flip and tuple(flip.attributes.get("perm", ())) != (0, 2, 1, 3):
        return []
    merge = draft.next(flip or node, "Reshape", "Squeeze")
    if (
        not merge
        or draft.shape(merge.outputs[0]) != (steps, batch, directions * hidden)
        or not (flip or directions == 1)
    ):
        return []
    return [flip, merge] if flip else [merge]


def _continues(draft: Draft, below: Layer, node: Layer) -> bool:
    same_kind = below.op == node.op and draft.shape(below.inputs[2]) == draft.shape(node.inputs[2])
    return same_kind and below.scope == node.scope and len(draft.readers(below.outputs[0])) == 1
