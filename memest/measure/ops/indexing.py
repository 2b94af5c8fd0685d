"""Lookups and writes by index."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from memest.measure.ops.registry import Call, fitted, operator

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _from_start(call: Call, indices: Tensor, size: int) -> Tensor:
    """Known indices may count from the end, which only `x[indices]` understands."""
    return indices.long() % size if min(call.values(1), default=0) < 0 else indices.long()


@operator("Gather")
def gather(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    if not indices.dim() and (index := call.scalar(1)) is not None:
        return x.select(axis, min(index, x.shape[axis] - 1))
    if axis == 0 and x.dim() == 2 and call.network.roles.get(call.layer.inputs[0]) == "parameter":
        return F.embedding(_from_start(call, indices, x.shape[0]), x)
    key: list[slice | Tensor] = [*[slice(None)] * axis, indices.long()]
    return x[tuple(key)]


@operator("GatherElements")
def gather_elements(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    others = [
        max(own, size) if place != axis % x.dim() else own for place, (own, size) in enumerate(zip(x.shape, call.shape))
    ]
    return fitted(x, others).gather(axis, fitted(_from_start(call, indices, x.shape[axis]), call.shape))


@operator("GatherND")
def gather_nd(call: Call, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    samples = [
        torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (indices.dim() - 2 - axis))
        for axis in range(batch_dims)
    ]
    return x[(*samples, *indices.unbind(-1))]


@operator("ScatterElements", "Scatter")
def scatter(
    call: Call, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    x, updates = fitted(x, call.shape), updates.to(x.dtype)
    indices = fitted(_from_start(call, indices, x.shape[axis]), updates.shape)
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS.get(reduction, reduction))


@operator("ScatterND")
def scatter_nd(call: Call, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    places = fitted(indices, (*updates.shape[: indices.dim() - 1], indices.shape[-1])).unbind(-1)
    return fitted(x, call.shape).index_put(places, updates.to(x.dtype), accumulate=reduction != "none")


@operator("TopK")
def top_k(call: Call, x: Tensor, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    return x.topk(call.shape[axis], axis, bool(largest))


@operator("AssignSlice")
def assign_slice(call: Call, x: Tensor, values: Tensor) -> Tensor:
    """The slice is put at the start, since its place changes no allocation."""
    x[tuple(slice(size) for size in values.shape)] = values
    return x
