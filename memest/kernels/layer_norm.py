"""What layer, group and RMS norm allocate, after ATen/native/cuda/{layer,group}_norm_kernel.cu."""

from __future__ import annotations

from math import prod

from memest.kernels.layout import Layout, dense, size_of
from memest.kernels.memory import Memory, Result, briefly, copy_size, holding
from memest.kernels.reduction import run_reduction

_ROWS_PER_PARTIAL_SUM = 32


def layer_norm_forward(memory: Memory[Result], x: Layout, statistics: list[Layout]) -> list[Result]:
    """The output, then the means and inverse deviations. The kernel reads a contiguous copy, which is not saved."""
    with holding(memory, copy_size(x)):
        return [memory.empty(layout) for layout in (dense(x.shape, x.dtype), *statistics)]


def layer_norm_backward(
    memory: Memory[Result], dy: Layout, x: Layout, width: int, wanted: list[Layout | None]
) -> list[Result | None]:
    """The gradients of the input, the weight and the bias. `width` is the number of values in one normalised row."""
    rows = prod(x.shape) // max(width, 1)
    with holding(memory, copy_size(x)):
        results = [layout and memory.empty(dense(layout.shape, layout.dtype)) for layout in wanted]
        with holding(memory, copy_size(dy)):
            _sum_in_blocks(memory, dense((rows, width), x.dtype), sum(layout is not None for layout in wanted[1:]))
    return results


def _sum_in_blocks(memory: Memory[object], x: Layout, gradients: int) -> None:
    """Many narrow rows would leave most of the GPU idle, so blocks of rows are summed apart and then added up."""
    rows, width = x.shape
    if rows <= 64 * 1024 or width // 32 >= (memory.gpu.multiprocessors or 132) // 2:
        return
    blocks = min(-(-rows // _ROWS_PER_PARTIAL_SUM), 32 * 1024 // -(-width // 32))
    partial = dense((blocks, width), x.dtype)
    with holding(memory, *[size_of(partial)] * gradients):
        for _ in range(gradients):
            run_reduction(memory, partial, (0,))


def group_norm_backward(
    memory: Memory[Result], dy: Layout, x: Layout, groups: int, wanted: list[Layout | None]
) -> list[Result | None]:
    """Its scratch is fp32 sums for each sample and channel, and coefficients for each group."""
    batch, channels = x.shape[:2]
    with holding(memory, copy_size(x), copy_size(dy)):
        results = [layout and memory.empty(dense(layout.shape, layout.dtype)) for layout in wanted]
        per_channel, per_group = 4 * batch * channels, 4 * batch * groups
        briefly(memory, per_channel, per_channel, *((per_channel, per_group, per_group) if wanted[0] else ()))
    return results
