"""Lets compressed-tensors unpack weights that have no values."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch

from memest.patching.library import Library, Names
from memest.patching.patches import TracePatches

_MODULE = "compressed_tensors.compressors.base"
COMPRESSED_TENSORS = Library("compressed_tensors", "0.21", Names(_MODULE, "get_direct_state_dict"))


def give_packed_weights_their_shapes(patches: TracePatches, *_: object) -> None:
    """A checkpoint holds each packed weight's shape as a parameter, and one without data has no values for it."""

    def with_shape(original: Any, layer: Any) -> Any:
        tensors = original(layer)
        if "weight_shape" in tensors:
            is_linear = isinstance(layer, torch.nn.Linear)
            shape = (
                (layer.out_features, layer.in_features) if is_linear else (layer.num_embeddings, layer.embedding_dim)
            )
            tensors["weight_shape"] = torch.tensor(shape, device="cpu")
        return tensors

    COMPRESSED_TENSORS.check()
    patches.wrap(import_module(_MODULE), "get_direct_state_dict", with_shape)
