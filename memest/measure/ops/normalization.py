"""Batch, instance, layer, group and RMS norm."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from memest.measure.ops.registry import Call, operator

EPSILON = 1e-5


def _shaped(weight: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    if weight is None or weight.shape == tuple(shape):
        return weight
    return weight.reshape(shape) if weight.numel() == torch.Size(shape).numel() else weight.expand(*shape)


@operator("BatchNorm")
def batch_norm(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = EPSILON
) -> Tensor:
    return F.batch_norm(x, mean.detach(), variance.detach(), weight, bias, call.training, eps=epsilon)


@operator("InstanceNormalization")
def instance_norm(call: Call, x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = EPSILON) -> Tensor:
    return F.instance_norm(x, weight=weight, bias=bias, eps=epsilon)


@operator("LayerNorm")
def layer_norm(call: Call, x: Tensor, *affine: Tensor | None, axis: int = -1, epsilon: float = EPSILON) -> Tensor:
    weight, bias = (_shaped(each, x.shape[axis:]) for each in (*affine, None, None)[:2])
    return F.layer_norm(x, x.shape[axis:], weight, bias, epsilon)


@operator("GroupNorm")
def group_norm(call: Call, x: Tensor, *affine: Tensor | None, groups: int = 1, epsilon: float = EPSILON) -> Tensor:
    weight, bias = (_shaped(each, x.shape[1:2]) for each in (*affine, None, None)[:2])
    return F.group_norm(x, groups, weight, bias, epsilon)


@operator("RMSNorm")
def rms_norm(
    call: Call, x: Tensor, weight: Tensor | None = None, *, axis: int = -1, epsilon: float = EPSILON, fused: bool = True
) -> Tensor:
    if fused:
        return F.rms_norm(x, x.shape[axis:], _shaped(weight, x.shape[axis:]), epsilon)
    dtype = x.dtype
    x = x.to(torch.promote_types(dtype, torch.float32))
    variance = x.pow(2).mean(tuple(range(x.dim())[axis:]), keepdim=True)
    x = x * torch.rsqrt(variance + epsilon)
    return x.to(dtype) if weight is None else weight * x.to(dtype)


@operator("LRN")
def local_response_norm(
    call: Call, x: Tensor, *, size: int = 1, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    return F.local_response_norm(x, size, alpha, beta, bias)


@operator("LpNormalization")
def normalize(call: Call, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis)


@operator("Standardize")
def standardize(call: Call, x: Tensor, weight: Tensor, *, epsilon: float = EPSILON) -> Tensor:
    return F.batch_norm(x, None, None, weight, training=True, eps=epsilon)
