"""Exports an nn.Module for ONNX Runtime and keep-all, which need a graph. It keeps what an ordinary export loses."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from memest.errors import ModelError
from memest.from_onnx.layers import Network, lift
from memest.from_torch.module.example import Example
from memest.from_torch.module.source import ModelSource
from memest.measure.exported import Exported
from memest.options import Options, Settings


def export_model(model: Any, inputs: Any, settings: Settings) -> Exported:
    """Takes an nn.Module or a factory. Leaves a module as it is, and reads none of its weights."""
    try:
        from memest.measure.torch_export import trace
    except ModuleNotFoundError as error:
        raise ModelError(f"Exporting an nn.Module needs {error.name}. Run: pip install onnxscript") from error
    options = Options.of(None, **settings)
    source = ModelSource.of(model, options)
    module = source.module
    example = Example.of(module, inputs)
    shapes = {slot.name: slot.shape for slot in example.slots}
    training = options.mode != "infer" and options.runtime != "onnxruntime"
    with source.running():
        proto, notes = trace(module, example, training, marks_inplace=options.inplace is None)
    exported = Exported(type(module).__name__, proto.SerializeToString(), tuple(notes), options)
    front_end, _ = exported.opened()

    # The module has settled these, so nothing is to be guessed unless the user asks.
    hidden = ("dropout", "tied_embeddings", "folded_batch_norm")
    settled: dict[str, Any] = {name: False for name in hidden if getattr(options, name) is None}
    options = replace(options, inputs={each.name: shapes[each.name] for each in front_end.model.inputs}, **settled)
    if training and not all(parameter.requires_grad for parameter in module.parameters()):
        frozen = _frozen(module, "", lift(front_end.graph(options), options))
        options = replace(options, freeze=(*options.freeze, *map(glob.escape, frozen)))
    return replace(exported, options=options)


def _frozen(module: nn.Module, path: str, network: Network) -> Iterator[str]:
    """The fewest names that cover the frozen parameters which the network uses."""
    parameters = list(module.parameters())
    whole = path and parameters and not any(parameter.requires_grad for parameter in parameters)
    if whole and any(path in layer.paths() for layer in network.layers):
        yield path
        yield from _read_elsewhere(module, path, network)
        return
    for name, parameter in module.named_parameters(path, recurse=False):
        if not parameter.requires_grad and name in network.roles:
            yield name
    for name, child in module.named_children():
        yield from _frozen(child, f"{path}.{name}".lstrip("."), network)


def _read_elsewhere(module: nn.Module, path: str, network: Network) -> list[str]:
    """Parameters that only layers outside their module read, as a parent does with `self.table.weight`."""
    inside = {name for layer in network.layers if path in layer.paths() for name in layer.inputs}
    return [name for name, _ in module.named_parameters(path) if name in network.roles and name not in inside]
