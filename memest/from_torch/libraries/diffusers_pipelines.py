"""Spares a traced pipeline the work on the CPU that can't change its memory on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from torch import Tensor

from memest.from_torch.libraries.diffusers import DIFFUSERS
from memest.patching.patches import TracePatches

_SMALL_SIDE = 8
_BLENDS = ("blend_v", "blend_h", "blend_t")
_BLENDED_ROWS = 2


def keep_images_small(patches: TracePatches) -> list[tuple[int, int]]:
    """What leaves the GPU as an array gets few pixels. The list gathers the height and width that each really has."""
    sides: list[tuple[int, int]] = []

    def to_array(images: Tensor) -> Any:
        sides.append((images.shape[-2], images.shape[-1]))
        return np.zeros((len(images), _SMALL_SIDE, _SMALL_SIDE, images.shape[1]), np.float32)

    with DIFFUSERS.adapting():
        patches.set(import_module("diffusers.image_processor").VaeImageProcessor, "pt_to_numpy", staticmethod(to_array))
    return sides


def blend_few_rows(patches: TracePatches, autoencoder: type) -> None:
    """Most autoencoders blend two tiles in place, row by row, and each row takes the same memory."""

    def blend(original: Callable[..., Tensor], model: Any, first: Tensor, second: Tensor, blend_extent: int) -> Tensor:
        return original(model, first, second, min(blend_extent, _BLENDED_ROWS))

    for name in _BLENDS:
        code = getattr(vars(autoencoder).get(name), "__code__", None)
        if code and "range" in code.co_names and code.co_varnames[3 : code.co_argcount] == ("blend_extent",):
            patches.wrap(autoencoder, name, blend)


def note_padding(patches: TracePatches) -> dict[int, bool]:
    """Gathers, for each tokenizer that is called, whether it pads a prompt to a fixed length."""
    padded: dict[int, bool] = {}

    def tokenize(original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        padded[id(tokenizer)] = padded.get(id(tokenizer), False) or kwargs.get("padding") == "max_length"
        return original(tokenizer, *args, **kwargs)

    patches.wrap(import_module("transformers").PreTrainedTokenizerBase, "__call__", tokenize)
    return padded
