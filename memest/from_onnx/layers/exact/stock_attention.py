"""What nn.MultiheadAttention and nn.TransformerEncoderLayer do that their export doesn't show."""

from __future__ import annotations

from dataclasses import replace

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer

_VIEWS = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Gather")


def mark_stock_attention(draft: Draft, fast_path: bool) -> None:
    """Its packed projection is made contiguous. The fast path of inference copies nothing and fuses the activation."""
    for squeeze in draft.each("Squeeze"):
        projection = _packed_projection(draft, squeeze)
        if projection is None:
            continue
        # With batch_first the module transposes its input itself. A caller's transpose gets no fast path.
        transpose = draft.maker(projection.inputs[0], "Transpose")
        if fast_path and transpose and transpose.scope == projection.scope:
            _mark_fused(draft, projection)
        else:
            packed = draft.add_tensor(squeeze.outputs[0], "strided")
            copy = replace(squeeze, name=f"{squeeze.name}_contiguous", op="Contiguous", inputs=(packed,))
            draft.replace(squeeze, replace(squeeze, outputs=(packed,)), copy)


def _packed_projection(draft: Draft, squeeze: Layer) -> Layer | None:
    """F._in_projection_packed: linear, unflatten, unsqueeze, transpose, squeeze, then q, k and v by index."""
    layer: Layer | None = squeeze
    for op in ("Transpose", "Unsqueeze", "Reshape", "Linear"):
        layer = layer and draft.maker(layer.inputs[0], op)
    return layer if [reader.op for reader in draft.readers(squeeze.outputs[0])] == ["Gather"] * 3 else None


def _mark_fused(draft: Draft, projection: Layer) -> None:
    pending = [projection]
    while pending:
        layer = pending.pop()
        layer.attributes = {**layer.attributes, "any_strides": True}
        pending += [reader for reader in draft.readers(layer.outputs[0]) if reader.op in (*_VIEWS, "Attention")]
    # The encoder layer calls its activation as a function, where other blocks have a module for it.
    for activation in draft.each("Relu", "Gelu"):
        if (
            projection.scope
            and activation.scope == projection.scope[:-1]
            and draft.maker(activation.inputs[0], "Linear")
        ):
            activation.inplace = True
