"""Tensors that the model may make though the export shows no sign of them. They count for the upper bound."""

from __future__ import annotations

from dataclasses import replace

from memest.from_onnx.layers.draft import Draft, other_input
from memest.from_onnx.layers.kinds import attention_products, takes_images
from memest.from_onnx.layers.network import VIEWS, Layer

_TO_CHANNELS_FIRST = ((0, 3, 1, 2), (0, 4, 1, 2, 3))


def add_unseen_tensors(draft: Draft, is_half: bool, training: bool) -> None:
    if draft.network.shows_modules and is_half and not takes_images(draft):
        for softmax in draft.each("Softmax"):
            _softmax_in_float32(draft, softmax)
    if training:
        return
    if draft.network.shows_modules and is_half:
        for softmax in draft.each("Softmax"):
            _mask_in_float32(draft, softmax)
        draft.commit_replacements()
    if draft.network.shows_modules and not any(layer.recorded_call for layer in draft.network.layers):
        _restore_copies(draft)


def _softmax_in_float32(draft: Draft, softmax: Layer) -> None:
    """Text models often do so only `if scores.dtype == torch.float16`, a branch that an fp32 export didn't take."""
    if attention_products(draft, softmax):
        softmax.attributes = {**softmax.attributes, "through_float32": True}


def _mask_in_float32(draft: Draft, softmax: Layer) -> None:
    """A mask that is built from `torch.zeros` is fp32 in a half-precision model, and so are the masked scores."""
    add = draft.maker_before(softmax.inputs[0], *VIEWS)
    masks = [x for x in add.inputs if not draft.tensors[x].depends_on_input] if add and add.op == "Add" else []
    if not add or len(masks) != 1 or not _is_built(draft, masks[0]):
        return
    wide, weights = draft.add_tensor(masks[0], "float32"), draft.add_tensor(softmax.outputs[0], "float32")
    cast = replace(add, name=f"{add.name}_mask", op="Cast", inputs=(masks[0],), outputs=(wide,))
    cast.attributes = {"to_float32": True}
    draft.replace(add, cast, replace(add, inputs=(other_input(add, masks[0]), wide), inplace=False))
    back = replace(softmax, name=f"{softmax.name}_cast", op="Cast", inputs=(weights,), attributes={})
    draft.replace(softmax, replace(softmax, outputs=(weights,)), back)


def _is_built(draft: Draft, mask: str) -> bool:
    """It is filled in as the model runs. A learned bias or a buffer has the model's own dtype."""
    maker = draft.maker_before(mask, *VIEWS, "Cast")
    return maker is not None and maker.op == "Where"


def _restore_copies(draft: Draft) -> None:
    """The TorchScript exporter drops these."""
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
