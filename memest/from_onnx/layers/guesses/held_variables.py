"""Which tensors have a Python variable of their own, and so outlive their last use."""

from __future__ import annotations

from collections.abc import Iterator

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer

_FEWEST_IN_A_LIST = 3


def mark_variables(draft: Draft, hold_variables: bool | None, training: bool) -> None:
    for attention in draft.each("Attention"):
        attention.variables = attention.inputs[:3]
    guesses = [*_mark_embeddings(draft, hold_variables), *_mark_concatenations(draft, hold_variables)]
    if guesses and hold_variables is None:
        draft.network.guesses.add("variables")
        if not training:  # there backward keeps most of them anyway
            fate = "stay until forward returns; --no-hold-variables frees"
            fate = fate if all(guesses) else "go after their last use; --hold-variables keeps"
            draft.network.assumptions.append(f"Skip connections and embeddings are taken to {fate} them.")


def _mark_embeddings(draft: Draft, hold_variables: bool | None) -> Iterator[bool]:
    """Transformers of text keep their token embeddings in a variable. Others may keep what positions are added to."""
    if not any(draft.each("Attention", "Softmax")):
        return
    for layer in draft.each("Gather", "Add"):
        first, second = (draft.tensors[name].depends_on_input for name in layer.inputs)
        if layer.op == "Gather" and second and draft.roles.get(layer.inputs[0]) == "parameter":
            name, held = layer.outputs[0], hold_variables is not False
        elif layer.op == "Add" and first and not second and _is_position_table(draft, layer):
            name, held = layer.inputs[0], bool(hold_variables)
        else:
            continue
        for reader in draft.readers(name) if held else ():
            reader.variables += (name,)
        if layer.op == "Gather" or not draft.maker(name, "Gather"):
            yield held


def _is_position_table(draft: Draft, add: Layer) -> bool:
    shape = draft.shape(add.outputs[0])
    return len(shape) == 3 and draft.shape(add.inputs[1])[-2:] == shape[-2:]


def _mark_concatenations(draft: Draft, hold_variables: bool | None) -> Iterator[bool]:
    for concat in draft.each("Concat"):
        if not draft.tensors[concat.outputs[0]].depends_on_input or len(draft.shape(concat.outputs[0])) < 3:
            continue
        skips = tuple(name for name in concat.inputs if _is_skip(draft, name, concat))
        consumer = _next_convolution(draft, concat)
        if len(concat.inputs) >= _FEWEST_IN_A_LIST:
            concat.variables = concat.inputs
        elif skips and consumer:
            # A decoder that loops over its stages may pop them from a list; a written-out one names each.
            loops = any(path[-1].isdigit() for path in consumer.scope[len(concat.scope) :][:1])
            yield (held := not loops if hold_variables is None else hold_variables)
            concat.variables = skips if held else ()
            # In `x = stage(cat([skip, enlarge(x)]))` the old x stays until the stage returns.
            makers = (draft.maker(name) for name in concat.inputs if name not in skips)
            consumer.holds = tuple(maker.inputs[0] for maker in makers if maker)
        if consumer:  # conv(relu(norm(joined))) is one expression
            consumer.holds += concat.outputs


def _is_skip(draft: Draft, name: str, concat: Layer) -> bool:
    maker = draft.maker(name)
    return maker is not None and maker.op != "Split" and any(reader is not concat for reader in draft.readers(name))


def _next_convolution(draft: Draft, layer: Layer | None) -> Layer | None:
    while layer and layer.op != "Conv":
        layer = draft.next(layer, "Conv", "BatchNorm", "GroupNorm", "Relu", "Silu", "LeakyRelu")
    return layer
