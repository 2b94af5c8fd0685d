"""Copies that the TorchScript exporter drops without a trace. They are put back for the longest lifetimes."""

from __future__ import annotations

from dataclasses import replace

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer

_TO_CHANNELS_FIRST = ((0, 3, 1, 2), (0, 4, 1, 2, 3))


def restore_possible_copies(draft: Draft) -> None:
    if draft.network.graph.producer != "pytorch" or any(layer.recorded_call for layer in draft.network.layers):
        return
    for transpose in draft.each("Transpose"):
        if tuple(transpose.attributes.get("perm", ())) in _TO_CHANNELS_FIRST:
            _make_contiguous(draft, transpose)
    for concat in draft.each("Concat"):
        _join_arguments_first(draft, concat)
    draft.commit_replacements()


def _make_contiguous(draft: Draft, transpose: Layer) -> None:
    """Without `.contiguous()`, the convolutions that follow run channels-last, and need hardly any workspace."""
    strided = draft.add_tensor(transpose.outputs[0], "strided")
    copy = replace(transpose, name=f"{transpose.name}_contiguous", op="Contiguous", inputs=(strided,))
    draft.replace(transpose, replace(transpose, outputs=(strided,)), copy)


def _join_arguments_first(draft: Draft, concat: Layer) -> None:
    """`cat([x, cat(skips)])` is exported as one Concat, even if the caller made the inner one."""
    given = tuple(name for name in concat.inputs if (maker := draft.maker(name)) and concat.module not in maker.scope)
    shape = list(draft.shape(concat.outputs[0]))
    if concat.module and len(shape) > 2 and 1 < len(given) < len(concat.inputs):
        axis = concat.attributes["axis"]
        shape[axis] = sum(draft.shape(name)[axis] for name in given)
        joined = draft.add_tensor(concat.outputs[0], "inner", tuple(shape))
        inner = replace(concat, name=f"{concat.name}_inner", inputs=given, outputs=(joined,))
        rest = (name for name in concat.inputs if name not in given)
        draft.replace(concat, inner, replace(concat, inputs=(*rest, joined)))
