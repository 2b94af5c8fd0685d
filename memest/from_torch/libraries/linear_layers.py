"""Finds the layers that LoRA adapts and that bitsandbytes quantizes."""

from __future__ import annotations

from typing import Any

from torch import nn


def linear_layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: layer for name, layer in modules if isinstance(layer, nn.Linear) or is_conv1d(type(layer))}


def is_conv1d(kind: type) -> bool:
    """GPT-2 and its relatives use a Linear whose weight is stored transposed."""
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_from_transformers(model: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def all_but_the_head(model: Any) -> dict[str, Any]:
    """The head is what a transformers model adds to its base model. In any other module, it is the last Linear."""
    layers = linear_layers(model)
    if not is_from_transformers(model):
        return dict(list(layers.items())[:-1])
    body, output = set(model.base_model.modules()), model.get_output_embeddings()
    return {name: layer for name, layer in layers.items() if layer in body and layer is not output}
