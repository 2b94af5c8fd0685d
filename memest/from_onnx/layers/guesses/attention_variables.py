"""Guesses the Python variables of attention that is written out, whose score matrices are its largest tensors."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.kinds import attention_products, is_from_transformers, token_lookups, vocabulary_head
from memest.from_onnx.layers.network import VIEWS, Layer

_SCORE_ARITHMETIC = (*VIEWS, "Add", "Sub", "Mul", "Div", "Where", "Copy")


def mark_attention_variables(draft: Draft, longest: bool) -> None:
    found = {softmax: pair for softmax in draft.each("Softmax") if (pair := attention_products(draft, softmax))}
    if not found:
        return
    returns_weights = is_from_transformers(draft) and (longest or bool(token_lookups(draft)))
    loop_keeps_weights = returns_weights and (longest or vocabulary_head(draft) is not None)
    layers = draft.network.layers
    block_ends = {layer.block: index for index, layer in enumerate(layers)}
    for softmax, (scores, weighted) in found.items():
        keys = draft.maker(scores.inputs[1], "Mul", "Div") or scores
        scores.variables += (scores.inputs[0], keys.inputs[keys is scores])
        weighted.variables += weighted.inputs
        softmax.variables += _packed_projection(draft, weighted)
        _mark_score_terms(draft, softmax, scores)
        if returns_weights and softmax.block:
            # The attention module returns its weights, and a decoder's block passes them on to the loop that calls it.
            end = block_ends[softmax.block]
            layers[end].variables += softmax.outputs
            for following in layers[end + 1 : end + 2] if loop_keeps_weights else ():
                following.holds += softmax.outputs


def _packed_projection(draft: Draft, weighted: Layer) -> tuple[str, ...]:
    """`qkv`, if queries, keys and values are cut from one tensor."""
    layer = draft.maker_before(weighted.inputs[1], *VIEWS, "Contiguous")
    return layer.inputs[:1] if layer and layer.op in ("Split", "Gather") else ()


def _mark_score_terms(draft: Draft, softmax: Layer, scores: Layer) -> None:
    """Further terms of the scores, such as those for relative positions, are each named before they are summed."""
    size, pending = draft.tensors[softmax.inputs[0]].bytes, [softmax]
    terms: list[str] = []
    last_sum = None
    while pending:
        layer = pending.pop()
        large = [name for name in layer.inputs if name and draft.tensors[name].bytes == size]
        if layer.op == "Add" and len(large) == 2 and not last_sum:
            last_sum = layer
        for maker in filter(None, map(draft.maker, large)):
            if maker.op in _SCORE_ARITHMETIC and maker.block == softmax.block:
                pending.append(maker)
            elif maker is not scores:
                terms.append(maker.outputs[0])
    if last_sum:
        last_sum.variables += last_sum.inputs[1:]
        for summed in filter(None, map(draft.maker, last_sum.inputs)):
            summed.holds += tuple(terms)
