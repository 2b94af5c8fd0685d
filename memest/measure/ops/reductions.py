"""Sums, means and extremes over axes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from memest.measure.ops.registry import Call, operator


def _product(x: Tensor, axes: list[int]) -> Tensor:
    return x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1).prod(0)


_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "Mean": lambda x, axes: (x if x.is_floating_point() else x.double()).mean(axes),
    "Sum": torch.sum,
    "Max": lambda x, axes: x.max(axes[0]).values if len(axes) == 1 else x.amax(axes),
    "Min": lambda x, axes: x.min(axes[0]).values if len(axes) == 1 else x.amin(axes),
    "Prod": _product,
    "L1": lambda x, axes: torch.linalg.vector_norm(x, 1, axes),
    "L2": lambda x, axes: torch.linalg.vector_norm(x, 2, axes),
    "LogSum": lambda x, axes: x.sum(axes).log(),
    "LogSumExp": torch.logsumexp,
    "SumSquare": lambda x, axes: x.square().sum(axes),
}


@operator(*(f"Reduce{kind}" for kind in _REDUCTIONS))
def reduction(call: Call, x: Tensor, *, noop_with_empty_axes: int = 0) -> Tensor:
    axes = list(call.values(1, "axes"))
    if not x.dim() or (noop_with_empty_axes and not axes):
        x, axes = x.unsqueeze(0), [0]
    kind = call.layer.op.removeprefix("Reduce")
    function = getattr(torch, call.layer.origin) if call.layer.origin in ("amax", "amin") else _REDUCTIONS[kind]
    y: Tensor = function(x, axes or list(range(x.dim()))).reshape(call.shape)
    return y if x.is_floating_point() else y.to(x.dtype)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call, x: Tensor) -> Tensor:
    if call.layer.op == "GlobalMaxPool":
        return x.flatten(2).max(2).values.reshape(call.shape)
    return x.mean(tuple(range(2, x.dim())), keepdim=True)


@operator("ArgMax", "ArgMin")
def position(call: Call, x: Tensor, *, axis: int = 0, select_last_index: int = 0) -> Tensor:
    find = torch.argmax if call.layer.op == "ArgMax" else torch.argmin
    return (x.shape[axis] - 1 - find(x.flip(axis), axis) if select_last_index else find(x, axis)).reshape(call.shape)
