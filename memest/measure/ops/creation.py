"""Tensors made from sizes and numbers."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor

from memest.measure.ops.registry import Call, operator


def _empty(call: Call) -> Tensor:
    return torch.empty(call.shape, dtype=call.dtype, device=call.device)


@operator("ConstantOfShape")
def full(call: Call, *, value: Any = None) -> Tensor:
    number = 0 if value is None else value.item()
    if call.dtype.is_floating_point and abs(number) != float("inf"):  # a mask's lowest float32 overflows in half
        limits = torch.finfo(call.dtype)
        number = max(min(number, limits.max), limits.min)
    return _empty(call).fill_(number)


@operator("Range")
def arange(call: Call) -> Tensor:
    steps = torch.arange(call.shape[0], device=call.device).to(call.dtype)
    return steps.mul_(call.scalar(2, default=1)).add_(call.scalar(0, default=0))


@operator("EyeLike")
def eye(call: Call, *, k: int = 0) -> Tensor:
    return _empty(call).fill_(1).triu_(k).tril_(k)


@operator("Shape", "Size")
def sizes(call: Call, *, start: int = 0, end: int | None = None) -> Tensor:
    shape = call.network.tensors[call.layer.inputs[0]].shape
    return torch.tensor(shape[start:end] if call.layer.op == "Shape" else prod(shape), device=call.device).long()


@operator("RandomUniform", "RandomUniformLike")
def uniform(call: Call, *, low: float = 0.0, high: float = 1.0) -> Tensor:
    return _empty(call).uniform_(low, high)


@operator("RandomNormal", "RandomNormalLike")
def normal(call: Call, *, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    return _empty(call).normal_(mean, scale)


@operator("Bernoulli")
def bernoulli(call: Call, chances: Tensor) -> Tensor:
    return torch.bernoulli(chances.detach().nan_to_num().clamp(0, 1)).to(call.dtype)


@operator("OneHot")
def one_hot(call: Call, indices: Tensor, _: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    depth = call.shape[axis]
    indices = torch.where(indices < 0, indices + depth, indices).long()
    hot = indices.unsqueeze(-1) == torch.arange(depth, device=indices.device)
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)
