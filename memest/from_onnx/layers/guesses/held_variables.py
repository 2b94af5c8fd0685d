"""Guesses which tensors have a Python variable of their own, and so outlive their last use."""

from __future__ import annotations

from math import prod

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.guesses.attention_variables import mark_attention_variables
from memest.from_onnx.layers.guesses.block_variables import mark_block_variables
from memest.from_onnx.layers.kinds import is_from_transformers, token_lookups, vocabulary_head
from memest.from_onnx.layers.network import Layer
from memest.notes import Setting

_FEWEST_IN_A_LIST = 3


def mark_variables(draft: Draft, hold_variables: bool | None, training: bool) -> None:
    """The marks count only where the file doesn't show the source."""
    for attention in draft.each("Attention"):
        attention.variables += attention.inputs[:3]
    for norm in draft.each("LayerNorm"):
        _mark_post_norm(draft, norm)
    _mark_embeddings(draft, hold_variables)
    _mark_concatenations(draft, hold_variables)
    if not training:  # there, backward keeps most of these anyway
        _mark_unpacked(draft)
        if hold_variables is not False:
            mark_attention_variables(draft, bool(hold_variables))
            mark_block_variables(draft)
    if hold_variables is None:
        draft.network.guesses.add("variables")
    if not training and not draft.network.shows_modules:
        draft.network.guesses.add("modules")
    if hold_variables is None and not training and not any(layer.stack_trace for layer in draft.network.layers):
        draft.assume(
            "The file has no source lines, so it doesn't show how long Python variables keep tensors alive, and "
            "common ways of writing each layer are assumed. {} keeps tensors as long as variables can, and {} frees "
            "them sooner. PyTorch's default exporter records those lines.",
            Setting("hold_variables", True),
            Setting("hold_variables", False),
            size=max(draft.output_sizes(draft.network.layers), default=0),
        )


def _mark_embeddings(draft: Draft, hold_variables: bool | None) -> None:
    """Transformers of text keep their token embeddings in a variable."""
    if hold_variables is False or not any(draft.each("Attention", "Softmax")):
        return
    for lookup in token_lookups(draft):
        scaling = draft.next(lookup, "Mul")
        draft.give_variable((scaling if scaling and scaling.scope == lookup.scope else lookup).outputs[0])
    if (head := vocabulary_head(draft)) and is_from_transformers(draft):
        head.variables += head.inputs[:1]  # the base model's output object has it


def _mark_post_norm(draft: Draft, norm: Layer) -> None:
    """A module that is given the residual as an argument ends with `norm(hidden + residual)`, which keeps `hidden`."""
    add = draft.maker(norm.inputs[0], "Add")
    if add and add.scope and add.scope == norm.calling_scope and draft.next(add, "LayerNorm"):
        own = [maker for maker in _makers(draft, add.inputs) if add.module in maker.scope]
        if len(own) == 1 and len(own[0].scope) <= len(norm.scope):
            norm.holds += own[0].outputs[:1]


def _mark_unpacked(draft: Draft) -> None:
    """`a, b = x.split(...)` names each part, and a part keeps the whole alive."""
    for split in draft.each("Split"):
        for name in split.outputs:
            draft.give_variable(name)


def _mark_concatenations(draft: Draft, hold_variables: bool | None) -> None:
    for concat in draft.each("Concat"):
        if not draft.tensors[concat.outputs[0]].depends_on_input or len(draft.shape(concat.outputs[0])) < 3:
            continue
        consumer = _next_convolution(draft, concat)
        if len(concat.inputs) >= _FEWEST_IN_A_LIST:
            concat.variables += concat.inputs
            makers = (maker for maker in _makers(draft, concat.inputs) if maker.op != "Split")
            starts_outside = any(concat.module not in maker.scope for maker in makers)
            if consumer and starts_outside and consumer.block == concat.block != "":
                consumer.holds += concat.inputs  # the block passed the list in, and still has it
        elif consumer and (skips := _skips(draft, concat)):
            # A decoder that loops over its stages may pop them from a list; a written-out one names each.
            loops = any(path[-1].isdigit() for path in consumer.scope[len(concat.scope) :][:1])
            held = not loops if hold_variables is None else hold_variables
            concat.variables += skips if held else ()
            # In `x = stage(cat([skip, enlarge(x)]))` the old x stays until the stage returns.
            consumer.holds += tuple(
                maker.inputs[0] for maker in _makers(draft, concat.inputs) if maker.outputs[0] not in skips
            )
        if consumer:  # conv(relu(norm(joined))) is one expression
            consumer.holds += concat.outputs


def _makers(draft: Draft, names: tuple[str, ...]) -> list[Layer]:
    return [maker for name in names if (maker := draft.maker(name))]


def _skips(draft: Draft, concat: Layer) -> tuple[str, ...]:
    """The parts that went round a smaller feature map, as in a U-Net, or that were made in the same function."""
    return tuple(
        maker.outputs[0]
        for maker in _makers(draft, concat.inputs)
        if maker.op != "Split"
        and any(reader is not concat for reader in draft.readers(maker.outputs[0]))
        and (not concat.module or concat.module in maker.scope or _shrinks_between(draft, maker, concat))
    )


def _shrinks_between(draft: Draft, first: Layer, last: Layer) -> bool:
    layers, pixels = draft.network.layers, prod(draft.shape(last.outputs[0])[2:])
    between = layers[layers.index(first) : layers.index(last)]
    return any(layer.op == "Conv" and 1 < prod(draft.shape(layer.outputs[0])[2:]) < pixels for layer in between)


def _next_convolution(draft: Draft, layer: Layer | None) -> Layer | None:
    while layer and layer.op != "Conv":
        layer = draft.next(layer, "Conv", "BatchNorm", "GroupNorm", "Relu", "Silu", "LeakyRelu")
    return layer
