"""Convolution, pooling and resampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from memest.from_onnx.graph import Shape
from memest.from_onnx.layers.geometry import padding_of
from memest.measure.ops.registry import Call, operator

_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _by_rank(name: str, x: Tensor) -> Any:
    return getattr(F, f"{name}{x.dim() - 2}d")


def _pad(x: Tensor, starts: Sequence[int], ends: Sequence[int], value: float = 0.0) -> Tensor:
    return F.pad(x, [side for both in reversed(list(zip(starts, ends))) for side in both], value=value)


def _padded(call: Call, x: Tensor, value: float = 0.0, kernel: Shape = ()) -> tuple[Tensor, Shape]:
    """The input and the padding left to the kernel. Those pad both sides alike, a pooling by at most half a window."""
    pads, rank = padding_of(call.layer, call.network), x.dim() - 2
    starts, ends = pads[:rank], pads[rank:]
    if starts == ends and all(2 * pad <= width for pad, width in zip(starts, kernel)):
        return x, starts
    return _pad(x, starts, ends, value), (0,) * rank


@operator("Conv")
def convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Shape = (),
    dilations: Shape = (),
    group: int = 1,
) -> Any:
    x, padding = _padded(call, x)
    return _by_rank("conv", x)(x, weight, bias, strides or 1, padding, dilations or 1, group)


@operator("ConvTranspose")
def transposed_convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Shape = (),
    dilations: Shape = (),
    group: int = 1,
) -> Any:
    rank, convolve = x.dim() - 2, _by_rank("conv_transpose", x)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    starts = padding_of(call.layer, call.network)[:rank]
    axes = zip(x.shape[2:], call.shape[2:], weight.shape[2:], strides, dilations, starts)
    ends = [(size - 1) * step + (width - 1) * gap + 1 - start - new for size, new, width, step, gap, start in axes]
    extra = [start - end for start, end in zip(starts, ends)]
    if all(0 <= more < step for more, step in zip(extra, strides)):
        return convolve(x, weight, bias, strides, starts, extra, group, dilations)
    y = convolve(x, weight, bias, strides, 0, 0, group, dilations)
    return _pad(y, [-start for start in starts], [-end for end in ends])


def _is_adaptive(call: Call) -> bool:
    return bool(call.layer.attributes.get("adaptive")) or "adaptive" in call.layer.origin


@operator("MaxPool")
def max_pool(
    call: Call, x: Tensor, *, kernel_shape: Shape, strides: Shape = (), dilations: Shape = (), ceil_mode: int = 0
) -> Any:
    """The indices, where the graph reads them, count within each channel as torch's do."""
    indexed = any(call.layer.outputs[1:])
    if _is_adaptive(call):
        return _by_rank("adaptive_max_pool", x)(x, call.shape[2:], return_indices=indexed)
    x, padding = _padded(call, x, -torch.inf, kernel_shape)
    pool = _by_rank("max_pool", x)
    return pool(
        x, kernel_shape, strides or 1, padding, dilations or 1, ceil_mode=bool(ceil_mode), return_indices=indexed
    )


@operator("AveragePool")
def average_pool(
    call: Call, x: Tensor, *, kernel_shape: Shape, strides: Shape = (), ceil_mode: int = 0, count_include_pad: int = 0
) -> Any:
    if _is_adaptive(call):
        return _by_rank("adaptive_avg_pool", x)(x, call.shape[2:])

    def pool(values: Tensor) -> Any:
        values, padding = _padded(call, values, kernel=kernel_shape)
        settings = (kernel_shape, strides or 1, padding, bool(ceil_mode), bool(count_include_pad))
        return _by_rank("avg_pool", x)(values, *settings)

    ones = x.new_ones(1, 1, *x.shape[2:], device="meta")
    if count_include_pad or _padded(call, ones, kernel=kernel_shape)[0] is ones:
        return pool(x)
    return pool(x) / pool(x.new_ones(ones.shape))  # the kernel counts padding that it didn't add itself


@operator("LpPool")
def power_pool(
    call: Call, x: Tensor, *, kernel_shape: Shape, strides: Shape = (), ceil_mode: int = 0, p: int = 2
) -> Any:
    pads, rank = padding_of(call.layer, call.network), x.dim() - 2
    x = _pad(x, pads[:rank], pads[rank:]) if any(pads) else x
    window = kernel_shape[0] if rank == 1 else kernel_shape
    return _by_rank("lp_pool", x)(x.abs() if p % 2 else x, p, window, strides or 1, bool(ceil_mode))


@operator("Resize", "Upsample")
def resize(
    call: Call, x: Tensor, *, mode: str = "nearest", coordinate_transformation_mode: str = "", antialias: int = 0
) -> Tensor:
    rank = x.dim() - 2
    if x.shape[1] != call.shape[1] and x.shape[-1] == call.shape[-1]:  # channels last
        x, sizes, channels = x.movedim(-1, 1), call.shape[1:-1], -1
    else:
        sizes, channels = call.shape[2:], 1
    if mode == "nearest":
        centred = "half_pixel" in coordinate_transformation_mode
        return F.interpolate(x, sizes, mode="nearest-exact" if centred else "nearest").movedim(1, channels)
    corners = coordinate_transformation_mode == "align_corners"
    mode = "bicubic" if mode == "cubic" else _LINEAR[rank]
    return F.interpolate(x, sizes, mode=mode, align_corners=corners, antialias=bool(antialias)).movedim(1, channels)


@operator("GridSample")
def grid_sample(
    call: Call, x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
