"""Guesses the Python variables of residual blocks, from the common ways of writing them."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer

_RECTIFIERS = ("Relu", "Max")


def mark_block_variables(draft: Draft, longest: bool) -> None:
    first_ops = {
        path: layer.op
        for layer in reversed(draft.network.layers)
        if layer.op != "Concat"
        for path in layer.scope[-2:-1]
    }
    for layer in draft.each(*_RECTIFIERS, "Silu", "Gelu", "LeakyRelu", "Concat"):
        _mark_branch_point(draft, layer)
    for norm in draft.each("BatchNorm", "GroupNorm"):
        if len(norm.scope) > 1 and first_ops[norm.scope[-2]] == norm.op:
            _mark_pre_activation(draft, norm)
    for add in draft.each("Add"):
        _mark_scaled_branch(draft, add)
    if longest:
        _mark_branch_results(draft)


def _mark_branch_point(draft: Draft, layer: Layer) -> None:
    """A feature map that two modules of a block read has a name of its own."""
    readers = draft.readers(layer.outputs[0])
    branches = {reader.module for reader in readers if reader.op in ("Conv", "BatchNorm", "AveragePool")}
    if len(branches) > 1 and layer.block and all(reader.block == layer.block for reader in readers):
        draft.give_variable(layer.outputs[0])


def _mark_pre_activation(draft: Draft, norm: Layer) -> None:
    """Where a block starts with a norm, `x = conv(relu(norm(x)))` is one statement, which keeps the old x."""
    convolution = draft.next(draft.next(norm, *_RECTIFIERS), "Conv")
    if convolution and convolution.scope[:-1] == norm.scope[:-1]:
        convolution.holds += norm.inputs[:1]


def _mark_scaled_branch(draft: Draft, add: Layer) -> None:
    """In `out = out * 0.2 + shortcut`, the old `out` stays until the sum is made."""
    for term in add.inputs if all(map(draft.is_activation, add.inputs)) else ():
        scaled = draft.scaled(draft.maker(term))
        branch = draft.maker(scaled[0]) if scaled else None
        if branch and (len(branch.scope) > len(add.scope) or len(draft.shape(term)) > 3):
            add.holds += branch.outputs[:1]


def _mark_branch_results(draft: Draft) -> None:
    """The longer-lived way to write a residual block names each branch's input and result."""
    for norm in draft.each("LayerNorm", "RMSNorm"):
        if norm.block:
            draft.give_variable(norm.outputs[0])
    attending = {layer.block for layer in draft.each("Attention", "Softmax")} - {""}
    for layer in draft.each("Reshape", "Contiguous", "Roll", "Pad"):  # such as the windows of local attention
        if layer.module in attending:
            maker = draft.maker(layer.inputs[0])
            layer.variables += layer.inputs[:1] if maker and layer.module in maker.scope else ()
            draft.give_variable(layer.outputs[0])
    for add in draft.each("Add"):
        if add.block and all(map(draft.is_activation, add.inputs)):
            makers = (draft.maker(name) for name in add.inputs)
            add.variables += tuple(maker.outputs[0] for maker in makers if maker and maker.block == add.block)
