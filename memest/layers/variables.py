"""Which tensors around a concatenation have a Python variable of their own, and so outlive their last use."""

from __future__ import annotations

from memest.layers.draft import Draft
from memest.layers.types import Layer

_FEWEST_IN_A_LIST = 3


def mark_variables(draft: Draft, hold_skips: bool | None, training: bool) -> None:
    for attention in draft.each("Attention"):
        attention.variables = attention.inputs[:3]
    guessed = []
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
            guessed.append(held := not loops if hold_skips is None else hold_skips)
            concat.variables = skips if held else ()
            # In `x = stage(cat([skip, enlarge(x)]))` the old x stays until the stage returns.
            makers = (draft.maker(name) for name in concat.inputs if name not in skips)
            consumer.holds = tuple(maker.inputs[0] for maker in makers if maker)
        if consumer:  # conv(relu(norm(joined))) is one expression
            consumer.holds += concat.outputs
    if guessed and hold_skips is None and not training:
        draft.network.guesses.add("skip connections")
        draft.network.assumptions.append(
            "Skip connections are taken to stay until forward returns; --no-hold-skips frees each once it is used."
            if all(guessed)
            else "Skip connections are taken to be freed once they are used; --hold-skips keeps them to the end."
        )


def _is_skip(draft: Draft, name: str, concat: Layer) -> bool:
    maker = draft.maker(name)
    return maker is not None and maker.op != "Split" and any(reader is not concat for reader in draft.readers(name))


def _next_convolution(draft: Draft, layer: Layer | None) -> Layer | None:
    while layer and layer.op != "Conv":
        layer = draft.next(layer, "Conv", "BatchNorm", "GroupNorm", "Relu", "Silu", "LeakyRelu")
    return layer
