"""Counts or doubts the parts of the model that its export left out."""

from __future__ import annotations

import re
from collections.abc import Sequence

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import Layer
from memest.from_onnx.reading.signature import folded_from
from memest.notes import Note

_MODULES_NAMED = 3
_EXPORT_IT_ALL = "Export every output, or give memest the module itself."
_FOR_EVAL_ONLY = re.compile(r"(^|_)(eval|reparam|deploy)(_|$)")


def account_for_omissions(draft: Draft, upper_bound: bool) -> None:
    network, omissions = draft.network, draft.network.graph.omissions
    if omissions.modules:
        text = (
            "The model has modules that left no node in the file: {}. Their weights are not counted, nor is what they "
            "compute for other outputs or in training. Export every output and delete the modules that never run, or "
            "give memest the module itself."
        )
        network.doubts.append(Note(text, _some_of(omissions.modules)))
    elif omissions.convolutions:
        text = "The exporter dropped {} of the model's convolutions, because no exported output needs them. {}"
        network.doubts.append(Note(text, omissions.convolutions, _EXPORT_IT_ALL))
    if omissions.aliases:
        draft.assume(
            "These modules left no node, and are taken to be other names of modules that the file has: {}.",
            _some_of(omissions.aliases),
        )
    if omissions.idle_layers:
        draft.assume(
            "These layers left no node, and are taken to hold only their weights: {}. The verdict counts each at the "
            "size of the file's largest layer.",
            _some_of(omissions.idle_layers),
        )
    if omissions.idle_layers and upper_bound:
        layers = draft.each("Conv", "ConvTranspose", "Linear")
        if weights := [draft.tensors[layer.inputs[1]] for layer in layers if layer.inputs[1] in draft.roles]:
            network.unseen_weights = [max(weights, key=lambda weight: weight.bytes)] * len(omissions.idle_layers)


def doubt_merged_convolutions(draft: Draft) -> None:
    """Such a model trains its branches apart, and each has activations of its own."""
    merged = [layer.module or layer.name for layer in draft.each("Conv") if _is_merged(draft, layer)]
    if merged:
        text = (
            "The file has convolutions that the model merges from several for inference: {}. Training runs each of "
            "them, which takes more memory. Export the model in training mode, or give memest the module itself."
        )
        draft.network.doubts.append(Note(text, _some_of(list(dict.fromkeys(merged)))))


def _is_merged(draft: Draft, convolution: Layer) -> bool:
    """Its kernel is computed from those of several modules. If that was done before the export, only its name tells."""
    kernel = draft.tensors[convolution.inputs[1]]
    if _FOR_EVAL_ONLY.search(convolution.module.rpartition(".")[2]):
        return True
    if kernel.depends_on_input:
        return False
    owners, seen, pending = set(), set(), [kernel.name]
    while pending:
        if (name := pending.pop()) in draft.roles and len(draft.shape(name)) == len(kernel.shape):
            sources = folded_from(draft.tensors[name].metadata) or [name]
            owners |= {source.removesuffix(".weight") for source in sources if source.endswith(".weight")}
        elif name not in seen and (maker := draft.maker(name)):
            seen.add(name)
            pending += maker.inputs
    return len(owners) > 1


def _some_of(modules: Sequence[str]) -> str:
    more = f" and {len(modules) - _MODULES_NAMED} more" if len(modules) > _MODULES_NAMED else ""
    return ", ".join(modules[:_MODULES_NAMED]) + more
