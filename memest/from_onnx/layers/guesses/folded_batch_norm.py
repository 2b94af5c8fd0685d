"""Puts back the BatchNorm that an export in eval mode folds into its convolution."""

from __future__ import annotations

import re
from dataclasses import replace

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import NORMS, Layer
from memest.from_onnx.layers.source.frames import recorded_stack
from memest.notes import Setting

_BATCH_NORM_NAME = re.compile(r"batch_?norm|(^|[^a-z])bn([^a-z]|$)", re.IGNORECASE)
_FUSED_NAME = re.compile(r"fuse|reparam", re.IGNORECASE)
_TOO_DEEP_WITHOUT_NORM = 16
_CONVOLUTIONS_PER_NORM = 8  # with more, the norms belong to another part of the network


def unfold_batch_norm(draft: Draft, folded: bool | None) -> None:
    if folded is False:
        return
    candidates = [layer for layer in draft.each("Conv", "ConvTranspose", "Linear") if layer.inputs[1] in draft.roles]
    marked = [layer for layer in candidates if _shows_folding(draft, layer)]
    if marked:
        draft.assume(
            "{} BatchNorm layers were folded into their neighbours by the export, and are counted again.",
            len(marked),
            size=sum(draft.output_sizes(marked)),
        )
    elif unmarked := _unnormalised(draft, candidates):
        needs_norm, likely = (False, False) if _source_has_no_norm(unmarked) else _signs_of_a_norm(draft)
        if folded or likely:
            marked = unmarked
            draft.assume(
                "{} convolutions have no normalisation, so a folded BatchNorm is assumed after each. {} leaves it out.",
                len(marked),
                Setting("folded_batch_norm", False),
                size=sum(draft.output_sizes(marked)),
            )
        elif needs_norm:
            draft.assume(
                "The convolutions have no normalisation. If BatchNorm was fused into them before the export, "
                "training needs much more: pass {}.",
                Setting("folded_batch_norm", True),
                size=sum(draft.output_sizes(unmarked)),
                guess="batch norm",
            )
    for layer in marked:
        _unfold(draft, layer)


def _unnormalised(draft: Draft, candidates: list[Layer]) -> list[Layer]:
    """The hidden convolutions, if almost none has a norm. Heads and squeeze-and-excite gates are left out."""
    hidden = [
        layer
        for layer in candidates
        if layer.op != "Linear"
        and layer.outputs[0] not in draft.network.graph.outputs
        and not draft.next(layer, "Sigmoid", "Softmax")
        and max(draft.shape(layer.outputs[0])[2:]) > 1
    ]
    return hidden if len(hidden) > _CONVOLUTIONS_PER_NORM * len(list(draft.each(*NORMS, "Standardize"))) else []


def _source_has_no_norm(convolutions: list[Layer]) -> bool:
    """A fused model still calls its emptied norm, has "fuse" in a weight's name, or has unrecorded source lines."""
    callers = [recorded_stack(layer.stack_trace, layer.scope)[-2:] for layer in convolutions]
    statements = [frame.statement for frames in callers for frame in frames]
    is_recorded = all(statements) and not any(_FUSED_NAME.search(layer.inputs[1]) for layer in convolutions)
    return is_recorded and not any(_BATCH_NORM_NAME.search(name) for each in statements if each for name in each.calls)


def _signs_of_a_norm(draft: Draft) -> tuple[bool, bool]:
    """Whether an image network of this kind is usually trained with BatchNorm, and whether this one likely was."""
    images = [layer for layer in draft.each("Conv", "Add", "Sum") if len(draft.shape(layer.outputs[0])) > 3]
    depthwise = any(layer.attributes.get("group", 1) > 1 for layer in images)
    residual = any(
        layer.op != "Conv" and all(draft.tensors[x].depends_on_input for x in layer.inputs) for layer in images
    )
    # PyTorch's exporters mark what they fold, so its files need more evidence: super-resolution networks have no norm.
    modern = depthwise or any(draft.each("Silu", "HardSwish"))
    needs_norm = (depthwise or residual) and sum(layer.op == "Conv" for layer in images) >= _TOO_DEEP_WITHOUT_NORM
    return needs_norm, needs_norm and (modern or draft.network.graph.producer != "pytorch")


def _shows_folding(draft: Draft, layer: Layer) -> bool:
    if layer.origin:
        return "batch_norm" in layer.origin
    if draft.network.graph.producer == "pytorch":
        return len(layer.inputs) == 3 and all(name.startswith("onnx::Conv_") for name in layer.inputs[1:])
    named = layer.op != "Linear" and _BATCH_NORM_NAME.search(f"{layer.name} {layer.outputs[0]} {layer.inputs[1]}")
    return bool(named) and not draft.next(layer, "BatchNorm")


def _scope_of_weight(draft: Draft, layer: Layer) -> tuple[str, ...]:
    """The modules that run the convolution: those around the norm, and any that the layer before it was in too."""
    module, before = layer.inputs[1].rpartition(".")[0], draft.maker(layer.inputs[0])
    if not module:
        return layer.scope[:-1]
    if module.split(".")[-2:-1] == layer.module.split(".")[-2:-1]:  # siblings, whatever the paths above them are called
        return (*layer.scope[:-1], module)
    earlier = before.scope if before else ()
    shared = {path for path in layer.scope[:-1] if path in earlier}
    around = dict.fromkeys((*layer.scope[:-1], *earlier))
    return (*(path for path in around if path in shared or module.startswith(f"{path}.")), module)


def _unfold(draft: Draft, layer: Layer) -> None:
    """Splits a layer into itself and a BatchNorm, which gets the bias: a layer before a norm seldom has one."""
    output = draft.tensors[layer.outputs[0]]
    between = draft.add_tensor(layer.outputs[0], "unnormalised")
    first = replace(layer, inputs=layer.inputs[:2], outputs=(between,))
    norm_scope = (*layer.scope[:-1], f"{layer.module}_bn")
    activation = draft.next(layer, "Relu", "Gelu", "Silu", "HardSwish", "LeakyRelu", "Clip")
    if activation and activation.scope[:-2] == layer.scope[:-1] and len(activation.scope) > len(layer.scope):
        norm_scope = activation.scope[:-1]  # one module holds the norm and the activation
    if "batch_norm" in layer.origin:  # the node has the norm's module
        norm_scope, first.scope = layer.scope, _scope_of_weight(draft, layer)
    weights = [
        draft.add_weight(f"{layer.outputs[0]}.{name}", output.shape[1:2], output.dtype, name in ("weight", "bias"))
        for name in ("weight", "bias", "running_mean", "running_var")
    ]
    weights[1] = layer.inputs[2] if any(layer.inputs[2:]) else weights[1]
    norm = Layer(f"{layer.name}_bn", "BatchNorm", (between, *weights), layer.outputs, {"folded": True})
    norm.scope = norm_scope if layer.scope else ()
    if "batch_norm" in layer.origin:
        first.stack_trace, norm.stack_trace = "", layer.stack_trace
    draft.replace(layer, first, norm)
