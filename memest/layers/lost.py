"""Puts back what exports lose: BatchNorm folded into its convolution, and inplace=True."""

from __future__ import annotations

import re
from dataclasses import replace

from memest.layers.draft import Draft
from memest.layers.types import Layer

_NORMS = ("BatchNorm", "LayerNorm", "GroupNorm", "RMSNorm", "InstanceNormalization", "LRN")
_BATCH_NORM_NAME = re.compile(r"batch_?norm|(^|[^a-z])bn([^a-z]|$)", re.IGNORECASE)
# What convolutional networks customarily build with inplace=True.
_USUALLY_IN_PLACE = ("Relu", "Clip", "Silu", "HardSwish", "LeakyRelu")


def unfold_batch_norm(draft: Draft, folded: bool | None) -> None:
    if folded is False:
        return
    candidates = [layer for layer in draft.each("Conv", "ConvTranspose", "Linear") if layer.inputs[1] in draft.roles]
    marked = [layer for layer in candidates if _shows_folding(draft, layer)]
    assumptions = draft.network.assumptions
    if marked:
        assumptions.append(f"{len(marked)} BatchNorm layers that the export folded away are put back.")
    elif not any(draft.each(*_NORMS)) and (unmarked := [c for c in candidates if _may_be_folded(draft, c)]):
        # PyTorch's exporters leave a mark. Others don't, but a branching network hardly trains without a norm.
        branches = any(len(draft.readers(name)) > 1 for layer in draft.network.layers for name in layer.outputs)
        if folded or (branches and draft.network.graph.producer != "pytorch"):
            marked = unmarked
            assumptions.append(
                f"The file has no normalisation, so a folded BatchNorm is assumed after {len(marked)} convolutions; "
                "--no-folded-batch-norm leaves them out."
            )
        elif branches:
            draft.network.guesses.add("batch norm")
            assumptions.append(
                "The file has no normalisation. If BatchNorm was fused before the export, training needs "
                "much more: pass --folded-batch-norm."
            )
    for layer in marked:
        _unfold(draft, layer)


def _shows_folding(draft: Draft, layer: Layer) -> bool:
    if layer.origin:
        return "batch_norm" in layer.origin
    if draft.network.graph.producer == "pytorch":
        return len(layer.inputs) == 3 and all(name.startswith("onnx::Conv_") for name in layer.inputs[1:])
    named = layer.op != "Linear" and _BATCH_NORM_NAME.search(f"{layer.name} {layer.outputs[0]} {layer.inputs[1]}")
    return bool(named) and not draft.next(layer, "BatchNorm")


def _may_be_folded(draft: Draft, layer: Layer) -> bool:
    """Heads and squeeze-and-excite gates have no norm."""
    hidden = layer.outputs[0] not in draft.network.graph.outputs and not draft.next(layer, "Sigmoid", "Softmax")
    return layer.op != "Linear" and hidden and max(draft.shape(layer.outputs[0])[2:]) > 1


def _unfold(draft: Draft, layer: Layer) -> None:
    """The folded bias stays on the convolution, so that the pair computes what the file does."""
    output = draft.tensors[layer.outputs[0]]
    between = draft.add_tensor(layer.outputs[0], "unnormalised")
    first, norm_scope = replace(layer, outputs=(between,)), (*layer.scope[:-1], f"{layer.module}_bn")
    if layer.origin:  # the node has the norm's module; the weight's name has the convolution's
        norm_scope, first.scope = layer.scope, (*layer.scope[:-1], layer.inputs[1].rpartition(".")[0])
    first.attributes = {**layer.attributes, "folded_bias": True}
    weights = [
        draft.add_weight(f"{layer.outputs[0]}.{name}", output.shape[1:2], output.dtype, name in ("weight", "bias"))
        for name in ("weight", "bias", "running_mean", "running_var")
    ]
    norm = Layer(f"{layer.name}_bn", "BatchNorm", (between, *weights), layer.outputs, {"folded": True})
    norm.scope = norm_scope if layer.scope else ()
    draft.replace(layer, first, norm)


def mark_in_place(draft: Draft, inplace: bool | None) -> None:
    """An activation may overwrite a fresh result that nothing else reads; so may the sum before a ReLU."""
    if inplace is False:
        return
    marked = 0
    for layer in draft.each("Add", *_USUALLY_IN_PLACE, *(("Elu", "Selu", "HardSigmoid") if inplace else ())):
        source = draft.maker(layer.inputs[0], "Conv", "ConvTranspose", "Linear", "Add", *_NORMS)
        if layer.inplace is not None or not source or draft.next(source, layer.op) is not layer:
            continue
        shape = draft.shape(layer.outputs[0])
        if shape != draft.shape(source.outputs[0]) or (layer.op == "Add" and not draft.next(layer, "Relu")):
            continue
        in_transformer = source.op in ("Linear", "LayerNorm", "RMSNorm") and len(shape) > 2
        layer.inplace = bool(inplace) or not in_transformer
        marked += layer.inplace
    if marked and inplace is None:
        draft.network.guesses.add("inplace")
        draft.network.assumptions.append(
            f"{marked} activations and sums are taken to work in place, which no export records; "
            "--no-inplace says otherwise."
        )
