"""Where a convolutional network may drop feature maps. No exporter leaves a trace of Dropout2d or Dropout3d."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import ACTIVATIONS, NORMS, Layer

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_ACTIVATIONS = (*ACTIVATIONS, "PRelu", "Gelu")
_LINE_WITH_DROPOUT = re.compile(r"\bdrop(?:out)?(?:_?\d+d?)?\(.*")


def feature_map_sites(draft: Draft) -> Iterator[Layer]:
    """The layers whose results may be dropped."""
    if not any(draft.each(*_CONVOLUTIONS)):
        return
    norms = set(_wrapped_norms(draft))  # a block that has a place for Dropout there has none at its end
    ends = (last for last in _ends_of_blocks(draft) if draft.maker(last.inputs[0]) not in norms)
    customary = {*_before_heads(draft), *norms, *ends}
    for layer in draft.each(*_ACTIVATIONS, *_CONVOLUTIONS, *NORMS, "MaxPool", "Concat", "Add"):
        result, readers = layer.outputs[0], draft.readers(layer.outputs[0])
        is_map = len(draft.shape(result)) > 3 or any(reader.op in _CONVOLUTIONS for reader in readers)
        is_site = is_map and (layer in customary or any(_leaves_room(layer, reader) for reader in readers))
        if is_site and draft.is_activation(result) and not draft.has_side_outputs(layer):
            yield layer


def skips_a_number(layer: Layer, following: Layer) -> bool:
    """Whether a module of a Sequential left no node between the two."""
    for first, second in zip(layer.scope, following.scope):
        if first != second:
            (parent, _, before), (other, _, after) = first.rpartition("."), second.rpartition(".")
            return parent == other and before.isdecimal() and after.isdecimal() and int(after) == int(before) + 2
    return False


def _leaves_room(layer: Layer, reader: Layer) -> bool:
    """A Sequential skips a number there, or a line that calls a Dropout starts or ends there."""
    if layer.op in (*_ACTIVATIONS, "MaxPool") and skips_a_number(layer, reader):
        return True
    lines = [_LINE_WITH_DROPOUT.findall(x.stack_trace) if "drop" in x.stack_trace else [] for x in (layer, reader)]
    return lines[0] != lines[1]


def _before_heads(draft: Draft) -> Iterator[Layer]:
    """A head is a convolution after which no layer has weights."""
    wanted = set(draft.network.graph.outputs)
    for layer in reversed(draft.network.layers):
        if wanted.isdisjoint(layer.outputs):
            continue
        if layer.op in _CONVOLUTIONS:
            yield from filter(None, [draft.maker(layer.inputs[0])])
        elif not any(draft.roles.get(name) == "parameter" for name in layer.inputs):
            wanted.update(layer.inputs)


def _ends_of_blocks(draft: Draft) -> Iterator[Layer]:
    """In a U-Net, the activation that ends a module of two convolutions. A residual block doesn't end in Dropout."""
    layers = draft.network.layers
    if not any(len(draft.shape(name)) > 3 for name in draft.network.graph.outputs) or not any(draft.each("Concat")):
        return
    convolutions = Counter(module for layer in draft.each(*_CONVOLUTIONS) for module in layer.scope)
    for module, last in {module: layer for layer in layers for module in layer.scope}.items():
        if convolutions[module] == 2 and last.op in _ACTIVATIONS and not draft.maker(last.inputs[0], "Add"):
            yield last


def _wrapped_norms(draft: Draft) -> Iterator[Layer]:
    """A module of only a norm and an activation may have Dropout between them, as in MONAI. Names leave no gap."""
    with_more = {module for layer in draft.each(*_CONVOLUTIONS) for module in layer.scope}
    for norm in draft.each(*NORMS):
        activation, wrapper = draft.next(norm, *_ACTIVATIONS), norm.scope[:-1]
        is_named = not norm.module.rpartition(".")[2].isdecimal()
        if activation and is_named and wrapper and wrapper[-1] not in with_more and activation.scope[:-1] == wrapper:
            yield norm
