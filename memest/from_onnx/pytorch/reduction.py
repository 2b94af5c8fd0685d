"""Sums and means, with the staging buffer that ATen/native/cuda/Reduce.cuh takes for a long reduction."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from memest.from_onnx.graph import DTYPE_BITS, Shape
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.layout import Layout, dense
from memest.hardware.context import resident_threads

_BLOCK_THREADS = 512
_WARP = 32
_FEWEST_PER_THREAD, _MOST_PER_THREAD = 16, 256
_ACCUMULATOR_BYTES = 4


def reduce(x: Tensor, axes: Shape, shape: Shape, dtype: str | None = None) -> Tensor:
    result = x.new(dense(shape, dtype or x.dtype))
    x.device.scratch(staging_bytes(x.layout, axes, resident_threads(x.device.gpu)))
    return result


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undoes a broadcast."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    return reduce(x, tuple(axis for axis, (old, new) in enumerate(zip(x.shape, padded)) if old != new), shape)


@lru_cache(maxsize=1024)
def staging_bytes(layout: Layout, axes: Shape, card_threads: int) -> int:
    """When several blocks share an output, each writes its partial sum to global memory."""
    reduced, kept = _runs(layout, axes, True), _runs(layout, axes, False)
    if not reduced or 0 in layout.shape:
        return 0
    inputs, outputs = prod(size for _, size in reduced), prod(size for _, size in kept)
    along_fastest = not kept or reduced[0][0] < kept[0][0]
    across, down = (inputs, outputs) if along_fastest else (outputs, inputs)
    vector = 1  # outputs a thread
    if along_fastest and reduced[0][0] == 1 and len(reduced) == 1 and inputs >= 128:
        across //= 128 // DTYPE_BITS[layout.dtype] if DTYPE_BITS[layout.dtype] == 16 else 4
    elif not along_fastest and kept[0][0] == 1:
        sizes = (kept[0][1], *(stride for stride, _ in reduced + kept[1:]))
        vector = next(width for width in (4, 2, 1) if all(size % width == 0 for size in sizes))
        across //= vector

    threads = _BLOCK_THREADS // vector
    across, down = (min(threads, 1 << (max(n, 1).bit_length() - 1)) for n in (across, down))
    height = min(down, threads // min(across, _WARP))
    width = min(across, threads // height)
    if _ceil(inputs, width if along_fastest else 1) < min(height * _FEWEST_PER_THREAD, _MOST_PER_THREAD):
        return 0
    per_thread = _ceil(inputs, height * (width if along_fastest else 1))
    grid = _ceil(outputs // vector, 1 if along_fastest else width)
    full_grid = card_threads // (width * height)
    if per_thread < _MOST_PER_THREAD or grid > full_grid:
        return 0
    blocks = max(
        min(_ceil(full_grid, grid), _ceil(per_thread, _FEWEST_PER_THREAD)), _ceil(per_thread, _MOST_PER_THREAD)
    )
    return _ACCUMULATOR_BYTES * outputs * blocks * (1 if along_fastest else width * vector) if blocks > 1 else 0


def _runs(layout: Layout, axes: Shape, reduced: bool) -> list[tuple[int, int]]:
    """(stride, size) of the reduced or the kept axes, the fastest first, with contiguous ones merged."""
    chosen = (axis for axis, size in enumerate(layout.shape) if size > 1 and (axis in axes) == reduced)
    runs: list[tuple[int, int]] = []
    for stride, size in sorted((layout.strides[axis], layout.shape[axis]) for axis in chosen):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0], runs[-1][1] * size)
        else:
            runs.append((stride, size))
    return runs


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
