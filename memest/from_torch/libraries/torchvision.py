"""Autocast for torchvision's operators, which register their own: they run in fp32 and return the input's dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.private import tree_map_only
from memest.patching.import_hooks import when_imported
from memest.patching.patches import Patches

_OPERATORS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d", "nms")


class _InFullPrecision:
    def __init__(self, operator: Callable[..., Any]) -> None:
        self._operator = operator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._operator, name)

    def __call__(self, first: Tensor, *args: Any) -> Any:
        if not (first.is_cuda and torch.is_autocast_enabled("cuda")):
            return self._operator(first, *args)
        with torch.autocast("cuda", enabled=False):
            result = self._operator(*tree_map_only(Tensor, _floats_as(torch.float32), (first, *args)))
        return tree_map_only(Tensor, _floats_as(first.dtype), result)


def _floats_as(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor


def autocast_vision_operators(patches: Patches) -> None:
    def patch(_: object) -> None:
        for name in _OPERATORS:
            if operator := getattr(torch.ops.torchvision, name, None):
                patches.set(torch.ops.torchvision, name, _InFullPrecision(operator))

    patches.enter_context(when_imported("torchvision", patch))
