"""What batch norm allocates, as recorded on an H100 with torch 2.11 and cuDNN 9.19.

cuDNN's reserve was empty in every recorded case, so only the input and two statistics are saved for backward.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from memest.kernels.layout import Layout, dense, formatted, is_contiguous, like, size_of, viewed
from memest.kernels.memory import Memory, Result, briefly, holding
from memest.kernels.reduction import run_reduction

_MOST_INDEXED = 2**31 - 1
_MOST_CUDNN_BATCH = {True: 880_801, False: 65_535}  # in training, and in eval mode
_WELFORD_BYTES = 16  # a running mean, sum of squares and two counts


class BatchNorm(NamedTuple):
    shape: tuple[int, ...]  # batch, channels, ...
    dtype: str
    weight_dtype: str | None = "float32"  # None without weight and bias
    channels_last: bool = False
    training: bool = True

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def rows(self) -> int:
        return self.shape[0] * math.prod(self.shape[2:])


def uses_cudnn_batch_norm(norm: BatchNorm) -> bool:
    if norm.shape[0] > _MOST_CUDNN_BATCH[norm.training] or math.prod(norm.shape) >= _MOST_INDEXED:
        return False
    return len(norm.shape) >= 3 and norm.dtype != "bfloat16" and norm.weight_dtype == "float32"


def batch_norm_forward(memory: Memory[Result], norm: BatchNorm, x: Layout, cudnn: bool) -> list[Result]:
    """The output, then the means and inverse deviations, which cuDNN doesn't make in eval mode."""
    if cudnn:
        memory.use_library("cudnn")
    results = [memory.empty(formatted(x.shape, x.dtype, norm.channels_last) if cudnn else like(x))]
    if norm.training or not cudnn:
        results += [memory.empty(dense((norm.channels,), "float32")) for _ in range(2)]
    has_kernel = is_contiguous(x) or (len(x.shape) == 4 and is_contiguous(x, channels_last=True))
    if cudnn or has_kernel:
        briefly(memory, *batch_norm_forward_scratch(norm, cudnn))
    elif norm.training:  # var_mean stands in, on an fp32 copy of bf16
        with holding(memory, 4 * math.prod(x.shape) * (x.dtype == "bfloat16")):
            run_reduction(memory, x, (0, *range(2, len(x.shape))), _WELFORD_BYTES, vector=2)
    return results


def batch_norm_backward(
    memory: Memory[Result], norm: BatchNorm, dy: Layout, x: Layout, wanted: tuple[bool, ...], cudnn: bool
) -> list[Result | None]:
    """The gradients of the input, the weight and the bias. `cudnn`: it ran the forward pass.

    cuDNN serves only training, and makes all three.
    """
    per_channel = dense((norm.channels,), norm.weight_dtype or x.dtype)
    dx = formatted(x.shape, x.dtype, norm.channels_last and norm.training)
    if norm.training and cudnn:
        memory.use_library("cudnn")
        results: list[Result | None] = [memory.empty(layout) for layout in (dx, per_channel, per_channel)]
        briefly(memory, *batch_norm_backward_scratch(norm, cudnn))
        return results

    flat = (*x.shape[:2], math.prod(x.shape[2:]))
    reshaped = [size_of(layout) for layout in (x, dy) if not viewed(layout, flat)]
    reduces = norm.training or wanted[1] or wanted[2]
    if reduces and wanted[0] and not _has_channels_innermost(x):  # one kernel does everything
        with holding(memory, *reshaped):
            layouts = (dense(x.shape, x.dtype), per_channel, per_channel)
            return [memory.empty(layout) if wants else None for layout, wants in zip(layouts, wanted)]

    # Two sums for each channel; after a cuDNN forward in eval mode, the inverse deviations as well.
    statistics = 2 * reduces + cudnn
    innermost = _has_channels_innermost(x) and _has_channels_innermost(dy)
    with holding(memory, *[4 * norm.channels] * statistics):
        with holding(memory, *(reshaped if reduces and not innermost else ())):
            results = [memory.empty(per_channel) if wants else None for wants in wanted[1:]]
            if reduces and innermost:
                briefly(memory, *batch_norm_backward_scratch(norm, cudnn))
        return [memory.empty(dx) if wanted[0] else None, *results]


def _has_channels_innermost(x: Layout) -> bool:
    return is_contiguous(x, channels_last=True) and (len(x.shape) > 3 or x.strides[1] == 1)


def batch_norm_forward_scratch(norm: BatchNorm, cudnn: bool) -> tuple[int, ...]:
    if not norm.training:
        return ()
    if cudnn:
        return _cudnn_partial_sums(norm, 64 if norm.dtype == "float32" else 160, tile_bytes=516, header=1072)
    return _native_partial_sums(norm, values=4)


def batch_norm_backward_scratch(norm: BatchNorm, cudnn: bool) -> tuple[int, ...]:
    if norm.training and cudnn:
        return _cudnn_partial_sums(norm, 96, tile_bytes=512, header=1056)
    return _native_partial_sums(norm, values=2)


def _cudnn_partial_sums(norm: BatchNorm, tile_rows: int, tile_bytes: int, header: int) -> tuple[int, ...]:
    if not norm.channels_last:
        return ()
    return (header + math.ceil(norm.channels / 64) * (4 + tile_bytes * math.ceil(norm.rows / tile_rows)),)


def _native_partial_sums(norm: BatchNorm, values: int) -> tuple[int, ...]:
    """Staging buffer and semaphores of the channels-last kernels (flexible_launch_configs in Normalization.cuh)."""
    if not norm.channels_last and norm.rows > norm.shape[0]:
        return ()
    widest = _power_of_two_within(norm.channels)
    height = min(_power_of_two_within(math.ceil(norm.rows / 16)), 512 // min(widest, 32))
    blocks = min(math.ceil(norm.rows / (16 * height)), 128)
    if blocks < 8:
        return ()
    return 4 * values * norm.channels * blocks, 4 * math.ceil(norm.channels / min(widest, 512 // height))


def _power_of_two_within(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
