"""Weights that an export merges although they are separate, or separates although they are tied."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from memest.from_onnx.graph import RECURRENT
from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.kinds import token_lookups
from memest.from_onnx.layers.network import Layer
from memest.notes import Setting

_SAMPLES = 16


def split_merged_vectors(draft: Draft) -> None:
    """Exporters store equal biases and norm weights once. This gives each module its own again."""
    owners: dict[str, str] = {}
    copies: dict[tuple[str, str, int], str] = {}

    def own(name: str, layer: Layer, position: int) -> str:
        if draft.roles.get(name, "host") == "host" or len(draft.shape(name)) != 1:
            return name
        module = layer.module or layer.name
        if owners.setdefault(name, f"{module}/{position}") == f"{module}/{position}":
            return name
        if (name, module, position) not in copies:
            copies[name, module, position] = draft.add_tensor(name, f"{module}/{position}")
        return copies[name, module, position]

    for layer in draft.each("Conv", "ConvTranspose", "Linear", "LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm"):
        inputs = tuple(own(name, layer, position) for position, name in enumerate(layer.inputs))
        for position, (old, new) in enumerate(zip(layer.inputs, inputs)):
            # A variance of ones is merged with a weight of ones, so the position decides.
            if layer.op == "BatchNorm" and old in draft.roles:
                draft.roles[new] = "buffer" if position > 2 else "parameter"
            elif new != old:
                draft.roles[new] = draft.roles[old]
        layer.inputs = inputs


def tie_embeddings(draft: Draft, tied: bool | None) -> None:
    """Ties the output head to the embedding table, if it is that table's transpose."""
    tables = {draft.shape(lookup.inputs[0]): lookup.inputs[0] for lookup in token_lookups(draft)}
    head = max(draft.each("Linear"), key=lambda layer: prod(draft.shape(layer.inputs[1])), default=None)
    if tied is False or head is None or not head.attributes["transposed"]:
        return
    x, weight, bias = head.inputs
    table = tables.get(draft.shape(weight)[::-1])
    if table is None:
        return
    equal = tied or _same_values(draft, table, weight)
    # torch.export stores a tied weight once, so there a second tensor is a second parameter.
    if equal is None and not head.origin:
        equal = not any(draft.each(*RECURRENT))  # transformers mostly tie; RNNs seldom do
        draft.assume(
            "The output head is assumed to {} the embedding's weight, because the file has no values to compare. "
            "If that is wrong, pass {}.",
            "share" if equal else "be separate from",
            Setting("tied_embeddings", not equal),
            size=draft.tensors[table].bytes,
            guess="tied embeddings",
        )
    if equal:
        draft.replace(head, replace(head, inputs=(x, table, bias), attributes={"transposed": False}))


def _same_values(draft: Draft, table: str, head: str) -> bool | None:
    rows, columns = draft.shape(table)
    spots = [divmod(index * (rows * columns - 1) // (_SAMPLES - 1), columns) for index in range(_SAMPLES)]
    if (stored := draft.network.graph.stored) is None:
        return None
    ours = stored.sample(table, [row * columns + column for row, column in spots])
    theirs = stored.sample(head, [column * rows + row for row, column in spots])
    return None if ours is None or theirs is None else bool((ours == theirs).all())
