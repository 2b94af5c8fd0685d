"""Puts Dropout back where networks customarily have it. An export in eval mode has none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from memest.from_onnx.graph import RECURRENT
from memest.from_onnx.layers.draft import Draft, other_input
from memest.from_onnx.layers.network import Layer

_USUAL_RATIO = 0.1
_ACTIVATIONS = ("Relu", "Gelu", "Tanh", "HardSwish")


class _Site(NamedTuple):
    layer: Layer  # whose output is dropped
    reader: Layer
    customary: bool  # most networks that use dropout have it here


def restore_dropout(draft: Draft, dropout: bool | None) -> None:
    kept = any(draft.each("Dropout", "RandomUniformLike", "Bernoulli"))
    kept |= any(layer.attributes.get("dropout") for layer in draft.each("Attention", *RECURRENT))
    if dropout is False or kept or not (sites := list(_possible_sites(draft))):
        return
    if dropout is None and _exported_for_training(draft):
        draft.network.assumptions.append(
            "The file looks exported in training mode and has no Dropout, so none is assumed; --dropout adds it."
        )
        return
    sites = _where_it_was(draft, sites)
    if dropout is None:
        sites = [site for site in sites if site.customary] if _usually_has_dropout(draft) else []
        guess = f"assumed after {len(sites)} layers; --no-dropout removes" if sites else "left out; --dropout adds"
        draft.network.guesses.add("dropout")
        draft.network.assumptions.append(
            f"The file has no Dropout, which exports in eval mode lose. It is {guess} it, "
            "and an export in training mode settles it."
        )
    for layer in draft.each("Attention") if sites else ():
        layer.attributes = {**layer.attributes, "dropout": _USUAL_RATIO}
    for layer, _, _ in sites:
        whole = draft.add_tensor(layer.outputs[0], "before_dropout")
        drop = Layer(f"{layer.name}_dropout", "Dropout", (whole,), layer.outputs, {"ratio": _USUAL_RATIO})
        drop.scope = (*layer.scope[:-1], f"{layer.module}_dropout") if layer.scope else ()
        draft.replace(layer, replace(layer, outputs=(whole,)), drop)


def _exported_for_training(draft: Draft) -> bool:
    """BatchNorm says so. Without one, the sign is that TorchScript left a weight's Transpose unfolded."""
    graph = draft.network.graph
    return graph.producer == "pytorch" and any(
        node.attributes.get("training_mode")
        or (node.op == "Transpose" and not node.metadata and node.inputs[0].endswith(".weight"))
        for node in graph.nodes
    )


def _usually_has_dropout(draft: Draft) -> bool:
    """Transformers of text or sound do, except the newer kind with RMSNorm and gated layers. Those of images don't."""
    takes_images = any(len(draft.shape(name)) > 3 for name in draft.network.graph.inputs)
    return not takes_images and any(draft.each("LayerNorm", "Relu")) and any(draft.each("Attention", "Softmax"))


def _possible_sites(draft: Draft) -> Iterator[_Site]:
    """Hand-written attention weights, projections into a residual sum, activations before a Linear or a head."""
    for head in list(draft.each("Conv", "Linear"))[-1:]:
        hidden = draft.maker(head.inputs[0], *_ACTIVATIONS)
        if hidden and draft.next(hidden, "Conv") and draft.shape(head.inputs[1])[2:] == (1, 1):
            yield _Site(hidden, head, False)
    for softmax in draft.each("Softmax"):
        if product := draft.next(softmax, "MatMul"):
            yield _Site(softmax, product, True)
    for linear in draft.each("Linear"):
        last = linear
        while view := draft.next(last, "Reshape", "Transpose"):
            last = view
        total, activation = draft.next(last, "Add"), draft.next(linear, *_ACTIVATIONS)
        if total and draft.tensors[other_input(total, last)].depends_on_input:
            yield _Site(last, total, True)
        elif activation and (following := draft.next(activation, "Linear")):
            yield _Site(activation, following, activation.op == "Relu")


def _where_it_was(draft: Draft, sites: list[_Site]) -> list[_Site]:
    """torch.export 2.11 leaves a trace of a Dropout, though not of its ratio: the next call's argument is a clone."""
    calls = {node.name: node.metadata.get("pkg.torch.onnx.fx_node", "") for node in draft.network.graph.nodes}
    return [site._replace(customary=True) for site in sites if "%clone" in calls.get(site.reader.name, "")] or sites
