"""Exports an nn.Module for ONNX Runtime and keep-all, which need a graph. It keeps what an ordinary export loses."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

from memest.errors import ModelError, OptionError
from memest.from_onnx.front_end import OnnxFrontEnd
from memest.from_onnx.layers import Network, lift
from memest.from_torch.module.source import ModelSource
from memest.measure.exported import Exported
from memest.measure.request import Arguments
from memest.options import Options, Settings
from memest.parsing import parse_inputs


def open_export(model: Any, inputs: Any, settings: Settings) -> tuple[OnnxFrontEnd, Options]:
    return export_model(model, inputs, settings).opened()


def export_model(model: Any, inputs: Any, settings: Settings) -> Exported:
    """Takes an nn.Module or a factory. Leaves a module as it is, and reads none of its weights."""
    try:
        from memest.measure.torch_export import trace
    except ModuleNotFoundError as error:
        raise ModelError(f"Exporting an nn.Module needs {error.name}. Run: pip install onnxscript") from error
    options = Options.of(None, **settings)
    source = ModelSource.of(model, options)
    module = source.module
    example = _example(module, inputs)
    shapes = {_name(path): tuple(x.shape) for path, x in tree_leaves_with_path(example) if isinstance(x, Tensor)}
    training = options.mode != "infer" and options.runtime != "onnxruntime"
    with source.running():
        proto, notes = trace(module, example, list(shapes), training, marks_inplace=options.inplace is None)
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


def _example(module: nn.Module, inputs: Any) -> Arguments:
    """Tensors stay as they are given; shapes become tensors without storage."""
    if inputs is None:
        raise OptionError("An nn.Module needs example inputs: a tensor, a tuple or dict of them, or a shape.")
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs  # a tokenizer's output is no plain dict
    if any(isinstance(leaf, Tensor) for leaf in tree_leaves(inputs)):
        if isinstance(inputs, dict):
            return Arguments((), inputs)
        return Arguments((inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {})
    floats = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    embeds = any(isinstance(part, nn.Embedding) for part in module.modules())
    tensors = {
        key: torch.empty(shape, dtype=torch.int64 if embeds and len(shape) <= 2 else floats, device="meta")
        for key, shape in parse_inputs(inputs).items()
    }
    keywords = {key: x for key, x in tensors.items() if isinstance(key, str)}
    return Arguments(tuple(x for key, x in tensors.items() if key not in keywords), keywords)


def _name(path: tuple[Any, ...]) -> str:
    """A keyword names its tensor; the others are `input`, `input_1` and so on."""
    _, place, *inner = path
    name = place.key if hasattr(place, "key") else f"input_{place.idx}".removesuffix("_0")
    return str(name) + keystr(tuple(inner))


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
