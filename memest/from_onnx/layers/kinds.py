"""What kind of network a file holds, as far as its structure and its module classes show."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import VIEWS, Layer

_NODES_SAMPLED = 16
_ASSIGNMENTS = ("ScatterND", "AssignSlice")


def takes_images(draft: Draft) -> bool:
    return any(len(draft.shape(name)) > 3 for name in draft.network.graph.inputs)


def token_lookups(draft: Draft) -> list[Layer]:
    """The lookups in a learned table whose indices come from the input."""
    return [
        layer
        for layer in draft.each("Gather")
        if draft.roles.get(layer.inputs[0]) == "parameter" and draft.tensors[layer.inputs[1]].depends_on_input
    ]


def vocabulary_head(draft: Draft) -> Layer | None:
    """The last Linear, if it has an output for each row of a token table, as in a language model."""
    sizes = {draft.shape(lookup.inputs[0])[0] for lookup in token_lookups(draft)}
    heads = list(draft.each("Linear"))[-1:]
    return next((head for head in heads if draft.shape(head.outputs[0])[-1] in sizes), None)


def is_from_transformers(draft: Draft) -> bool:
    """Whether its modules are from the transformers library. Without recorded classes, any text model counts."""
    nodes = draft.network.graph.nodes
    sample = [node.metadata.get("namespace", "") for node in nodes[:: len(nodes) // _NODES_SAMPLED + 1]]
    return any(": transformers." in names for names in sample) if any(sample) else bool(token_lookups(draft))


def attention_products(draft: Draft, softmax: Layer) -> tuple[Layer, Layer] | None:
    """For attention that is written out: the product that makes the scores, and the product with the values."""
    last = softmax
    while step := draft.next(last, *VIEWS, "Dropout"):
        last = step
    weighted = draft.next(last, "MatMul", "Einsum")
    scores = draft.maker(softmax.inputs[0])
    while scores and scores.op in (*VIEWS, "Add", "Sub", "Mul", "Div", "Where", "Max", "Tanh", "Copy", *_ASSIGNMENTS):
        largest = max(scores.inputs, key=lambda name: draft.is_activation(name) and draft.tensors[name].bytes)
        scores = draft.maker(largest)
    return (
        (scores, weighted) if weighted and scores and scores.op in ("MatMul", "Einsum", "AddBatchedProduct") else None
    )
