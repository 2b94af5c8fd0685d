"""Tries a change that advice names, such as mixed precision, on a script that doesn't make it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memest.from_torch.loops.activity import Activity
from memest.options import Options

_AUTOCAST = {"amp-bf16": torch.bfloat16, "amp-fp16": torch.float16}


def apply_changes(options: Options, activity: Activity) -> None:
    if options.precision in _AUTOCAST:
        activity.around_forward = partial(torch.autocast, "cuda", _AUTOCAST[options.precision])
    if options.checkpoint:
        activity.on_forward.append(partial(_checkpoint, options.checkpoint, WeakSet()))


def _checkpoint(patterns: tuple[str, ...], done: WeakSet[nn.Module], model: Any, _: object) -> None:
    if model in done or not (model.training and torch.is_grad_enabled()):
        return
    done.add(model)
    if patterns != ("auto",):
        blocks = [each for name, each in model.named_modules() if any(fnmatchcase(name, glob) for glob in patterns)]
    elif getattr(model, "supports_gradient_checkpointing", False) and hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return
    else:
        blocks = list(_repeated_blocks(model))
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules of one class that stand together in a list, and are more than a single layer."""
    kinds = Counter(type(child) for child in module.children())
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList) or (
            type(child) is nn.Sequential and len({type(each) for each in child}) == 1
        )
        is_repeated = isinstance(module, nn.Sequential | nn.ModuleList) and kinds[type(child)] > 1
        if is_repeated and not is_list and next(child.children(), None) is not None:
            yield child
        else:
            yield from _repeated_blocks(child)
