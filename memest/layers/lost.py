"""Puts back what exports lose: BatchNorm folded into its convolution, Dropout, and inplace=True."""

from __future__ import annotations

import re
from dataclasses import replace

from memest.layers.draft import Draft, other_input
from memest.layers.types import Layer

_NORMS = ("BatchNorm", "LayerNorm", "GroupNorm", "RMSNorm", "InstanceNormalization", "LRN")
_BATCH_NORM_NAME = re.compile(r"batch_?norm|(^|[^a-z])bn([^a-z]|$)", re.IGNORECASE)
# What convolutional networks customarily build with inplace=True.
_USUALLY_IN_PLACE = ("Relu", "Clip", "Silu", "HardSwish", "LeakyRelu")
_USUAL_DROPOUT = 0.1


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


def restore_dropout(draft: Draft, dropout: bool | None) -> None:
    """Places Dropout where transformers and classifiers customarily have it, unless the file shows its own."""
    kept = any(draft.each("Dropout", "RandomUniformLike", "Bernoulli"))
    kept |= any(layer.attributes.get("dropout") for layer in draft.each("Attention", "LSTM", "GRU", "RNN"))
    if dropout is False or kept or not (sites := _dropout_sites(draft)):
        return
    # Models of text or sound with LayerNorm train with dropout; those of images or with RMSNorm mostly don't.
    takes_images = any(len(draft.shape(name)) > 3 for name in draft.network.graph.inputs)
    likely = any(draft.each("LayerNorm")) and not takes_images
    if dropout is None:
        draft.network.guesses.add("dropout")
        guess = f"assumed after {len(sites)} layers; --no-dropout removes" if likely else "left out; --dropout adds"
        draft.network.assumptions.append(
            f"The file has no Dropout, which exports in eval mode lose. It is {guess} it, "
            "and an export in training mode settles it."
        )
    if not (dropout or likely):
        return
    for layer in draft.each("Attention"):
        layer.attributes = {**layer.attributes, "dropout": _USUAL_DROPOUT}
    for layer in sites:
        kept_values = draft.add_tensor(layer.outputs[0], "before_dropout")
        drop = Layer(f"{layer.name}_dropout", "Dropout", (kept_values,), layer.outputs, {"ratio": _USUAL_DROPOUT})
        drop.scope = (*layer.scope[:-1], f"{layer.module}_dropout") if layer.scope else ()
        draft.replace(layer, replace(layer, outputs=(kept_values,)), drop)


def _dropout_sites(draft: Draft) -> list[Layer]:
    """Projections into a residual sum, hand-written attention weights, and hidden layers of a classifier."""
    sites = [layer for layer in draft.each("Softmax") if draft.next(layer, "MatMul")]
    for linear in draft.each("Linear"):
        last = linear
        while view := draft.next(last, "Reshape", "Transpose"):
            last = view
        total, activation = draft.next(last, "Add"), draft.next(linear, "Relu", "Tanh", "HardSwish")
        if total and draft.tensors[other_input(total, last)].depends_on_input:
            sites.append(last)
        elif activation and len(draft.shape(linear.outputs[0])) == 2 and draft.next(activation, "Linear"):
            sites.append(activation)
    return sites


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
