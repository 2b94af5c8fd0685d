"""Guesses the Python variables of residual blocks, from the common ways of writing them."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer

_RECTIFIERS = ("Relu", "Max")


def mark_block_variables(draft: Draft) -> None:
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
