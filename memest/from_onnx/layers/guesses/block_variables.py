"""Guesses the Python variables of residual blocks, from the common ways of writing them."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer

_RECTIFIERS = ("Relu", "Max")


def mark_block_variables(draft: Draft, longest: bool) -> None:
    first_layers = {layer.block: layer for layer in reversed(draft.network.layers)}
    for layer in draft.each(*_RECTIFIERS, "Silu", "Gelu", "LeakyRelu", "Concat"):
        _mark_branch_point(draft, layer)
    for norm in draft.each("BatchNorm", "GroupNorm"):
        if norm.block and first_layers[norm.block].op == norm.op:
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
    """In a block that starts with a norm, `x = conv(relu(norm(x)))` is one statement, so the old x outlives the norm."""
    convolution = draft.next(draft.next(norm, *_RECTIFIERS), "Conv")
    if convolution and convolution.block == norm.block:
        convolution.holds += norm.inputs[:1]


def _mark_scaled_branch(draft: Draft, add: Layer) -> None:
    """In `out = out * 0.2 + shortcut`, the old `out` stays until the sum is made."""
    for term in add.inputs if all(map(draft.is_activation, add.inputs)) else ():
        product = draft.maker(term)
        if product and (scaled := draft.scaled(product)) and product.scope == add.scope:
            add.holds += scaled[:1]


def _mark_branch_results(draft: Draft) -> None:
    """The longer-lived way to write a residual block names each branch's result, and its normalised input."""
    for norm in draft.each("LayerNorm", "RMSNorm"):
        if norm.block:
            draft.give_variable(norm.outputs[0])
    for add in draft.each("Add"):
        if add.block and all(map(draft.is_activation, add.inputs)):
            makers = (draft.maker(name) for name in add.inputs)
            add.variables += tuple(maker.outputs[0] for maker in makers if maker and maker.block == add.block)
