"""Layer, RMS and group norm, whether they are single nodes or spelled out."""

from __future__ import annotations

from math import prod

from memest.from_onnx.layers.draft import Draft, other_input
from memest.from_onnx.layers.network import Layer

_SINGLE_NODES = {
    "LayerNormalization": "LayerNorm",
    "RMSNormalization": "RMSNorm",
    "SimplifiedLayerNormalization": "RMSNorm",
    "GroupNormalization": "GroupNorm",
    "BatchNormalization": "BatchNorm",
}
_OPSET_OF_LAYER_NORM = 17


def fuse_normalization(draft: Draft) -> None:
    for layer in draft.each(*_SINGLE_NODES):
        if layer.op == "BatchNormalization" and draft.maker(layer.inputs[3], "ReduceMean"):
            draft.fuse(layer, "Standardize", layer.inputs[:2], epsilon=layer.attributes.get("epsilon", 1e-5))
        elif not draft.has_side_outputs(layer):
            op, attributes = _SINGLE_NODES[layer.op], {"epsilon": layer.attributes.get("epsilon", 1e-5)}
            if op == "GroupNorm":
                attributes["groups"] = layer.attributes["num_groups"]
            elif op != "BatchNorm":
                attributes["axis"] = layer.attributes.get("axis", -1)
            draft.fuse(layer, op, layer.inputs, **attributes)
    for mean in draft.each("ReduceMean"):
        _fuse_by_variance(draft, mean)
    for norm in draft.each("InstanceNormalization"):
        _fuse_group_norm(draft, norm)


def _trailing_axis(draft: Draft, mean: Layer) -> int | None:
    """The first reduced axis, if the mean is over the last axes."""
    rank, axes = len(draft.shape(mean.inputs[0])), draft.integers(mean, "axes", 1)
    if not axes or not mean.attributes.get("keepdims", 1):
        return None
    return -len(axes) if sorted(axis % rank for axis in axes) == list(range(rank - len(axes), rank)) else None


def _affine(draft: Draft, last: Layer, channels: int, *ops: str) -> tuple[Layer, list[str]]:
    """Follows the scale and shift after a normalisation; returns the last of them and their weights."""
    weights = []
    for op in ops:
        step = draft.next(last, op)
        weight = other_input(step, last) if step else ""
        if not step or not draft.per_channel(weight, channels):
            break
        last = step
        weights.append(draft.stored(weight) or weight)
    return last, weights


def _fuse_by_variance(draft: Draft, mean: Layer) -> None:
    """x / sqrt(mean(x²) + eps): an RMS norm, or a layer norm when x was centred first."""
    square, axis = draft.maker(mean.inputs[0], "Pow"), _trailing_axis(draft, mean)
    padded = draft.next(mean, "Add")
    root = draft.next(padded, "Sqrt", "Rsqrt")
    if not square or draft.scalar(square.inputs[1]) != 2 or axis is None or not padded or not root:
        return
    x, epsilon = square.inputs[0], draft.scalar(other_input(padded, mean))
    last = draft.next(root, "Div" if root.op == "Sqrt" else "Mul")
    if not last or epsilon is None or other_input(last, root) != x:
        return
    channels = prod(draft.shape(x)[axis:])
    centred = draft.maker(x, "Sub")
    centre = draft.maker(centred.inputs[1], "ReduceMean") if centred else None
    if centred and centre and centre.inputs[0] == centred.inputs[0] and _trailing_axis(draft, centre) == axis:
        if not _is_layer_norm_written_out(draft, mean, last):
            last, weights = _affine(draft, last, channels, "Mul", "Add")
            draft.fuse(last, "LayerNorm", (centred.inputs[0], *weights), axis=axis, epsilon=epsilon)
        return
    normalised = last
    last, weights = _affine(draft, last, channels, "Mul")
    if not weights and (product := draft.next(last, "Mul")) and _is_shifted_weight(draft, other_input(product, last)):
        last, weights = product, [other_input(product, last)]
    # The cast from fp32 comes before the weight in `weight * x.to(dtype)`, and last in `(x * weight).to(dtype)`.
    casts_last = last.outputs[0] in draft.cast_to_own_dtype or last.inputs[0] == normalised.outputs[0]
    attributes = {"axis": axis, "epsilon": epsilon, "fused": "rms_norm" in mean.origin, "casts_last": casts_last}
    draft.fuse(last, "RMSNorm", (x, *weights), **attributes)


def _is_layer_norm_written_out(draft: Draft, mean: Layer, normalised: Layer) -> bool:
    """PyTorch's exporters write nn.LayerNorm as one node from opset 17, and before that with its weight last."""
    if mean.origin or not draft.network.graph.producer.startswith("pytorch"):
        return mean.origin == "mean"
    scaling = draft.next(normalised, "Mul")
    return draft.network.graph.opset >= _OPSET_OF_LAYER_NORM or bool(scaling and scaling.inputs[0] in draft.roles)


def _is_shifted_weight(draft: Draft, name: str) -> bool:
    """1 + weight."""
    total = draft.maker(name, "Add")
    return total is not None and all(operand in draft.roles for operand in total.inputs)


def _fuse_group_norm(draft: Draft, norm: Layer) -> None:
    """An instance norm between a reshape to [batch, groups, -1] and one back; either may be optimised away."""
    grouped, restored = draft.maker(norm.inputs[0], "Reshape"), draft.next(norm, "Reshape")
    x, last = grouped.inputs[0] if grouped and restored else norm.inputs[0], restored if grouped and restored else norm
    if len(draft.shape(norm.inputs[0])) != 3 or draft.shape(x) != draft.shape(last.outputs[0]):
        return
    scaled, weights = _affine(draft, last, draft.shape(x)[1], "Mul", "Add")
    if weights or last is restored:
        groups = draft.shape(norm.inputs[0])[1]
        draft.fuse(scaled, "GroupNorm", (x, *weights), groups=groups, epsilon=norm.attributes.get("epsilon", 1e-5))
