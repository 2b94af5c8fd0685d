"""Measures and extends the key/value caches of transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from memest.from_torch.gpu.private import tree_leaves

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")
# The layers whose `update` takes any number of new tokens, and that hold nothing else that grows.
_PLAIN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


def cache_in(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in _CACHE_NAMES if arguments.get(name) is not None), None)


def cache_bytes(cache: Any) -> int:
    """Keys and values, of cross-attention too, and the states of recurrent layers."""
    if hasattr(cache, "self_attention_cache"):
        return cache_bytes(cache.self_attention_cache) + cache_bytes(cache.cross_attention_cache)
    held = [getattr(part, "__dict__", part) for part in getattr(cache, "layers", [cache])]
    tensors = {id(each): each for each in tree_leaves(held) if isinstance(each, torch.Tensor) and each.dim() > 1}
    return sum(each.nbytes for each in tensors.values() if each.is_cuda)


def can_extend(cache: Any) -> bool:
    return cache is None or (
        bool(layers := _layers(cache)) and {type(each).__name__ for each in layers} <= _PLAIN_LAYERS
    )


def windows_of(cache: Any) -> set[int]:
    """The lengths at which some layers stop growing."""
    return {layer.sliding_window for layer in _layers(cache) if getattr(layer, "sliding_window", None)}


def lengths_of(cache: Any) -> list[int | None]:
    """Of the layers that get longer with each update."""
    layers = ((each, getattr(each, "keys", None)) for each in _layers(cache))
    return [
        keys.shape[-2] if type(layer).__name__ == "DynamicLayer" and keys is not None and keys.dim() > 1 else None
        for layer, keys in layers
    ]


def extend_cache(cache: Any, tokens: int, lengths_a_step_ago: list[int | None]) -> None:
    """A layer that didn't grow in the last step attends to an image, and not to the text."""
    for layer, length, before in zip(_layers(cache), lengths_of(cache), lengths_a_step_ago):
        if getattr(layer, "keys", None) is not None and layer.keys.dim() > 1 and (length is None or length != before):
            layer.update(*(old.new_empty(*old.shape[:-2], tokens, old.shape[-1]) for old in (layer.keys, layer.values)))


def _layers(cache: Any) -> list[Any]:
    return list(getattr(getattr(cache, "self_attention_cache", cache), "layers", ()))
