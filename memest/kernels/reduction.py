"""The buffers that ATen/native/cuda/Reduce.cuh takes for a long sum, mean, norm or extreme."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from memest.hardware.context import resident_threads
from memest.kernels.dtypes import Shape, element_size
from memest.kernels.layout import Layout
from memest.kernels.memory import Memory, briefly

_BLOCK_THREADS = 512
_WARP = 32
_FEWEST_PER_THREAD, _MOST_PER_THREAD = 16, 256
_LARGEST_OFFSET = 2**31 - 1


def run_reduction(memory: Memory[object], x: Layout, axes: Shape, accumulator: int = 0, vector: int = 0) -> None:
    """Call it once the result exists. `accumulator` is the bytes of a partial result, where that isn't one float."""
    accumulator = accumulator or max(4, element_size(x.dtype))
    part = _indexable_part(x)
    briefly(memory, *staging_buffers(part, axes, resident_threads(memory.gpu), accumulator, vector))


def _indexable_part(x: Layout) -> Layout:
    """A tensor past 32-bit byte offsets is halved along its widest axis until a part fits. The parts run in turn."""
    shape = list(x.shape)
    while True:
        extents = [(size - 1) * stride * element_size(x.dtype) for size, stride in zip(shape, x.strides)]
        if sum(extents) < _LARGEST_OFFSET:
            return x._replace(shape=tuple(shape))
        widest = extents.index(max(extents))
        shape[widest] -= shape[widest] // 2


@lru_cache(maxsize=1024)
def staging_buffers(
    layout: Layout, axes: Shape, card_threads: int, accumulator: int = 4, vector: int = 0
) -> tuple[int, ...]:
    """When several blocks share an output: global memory for their partial results, and semaphores.

    `vector` is how many inputs a thread loads at once, where that isn't a sum's 16 bytes.
    """
    reduced, kept = _runs(layout, axes, True), _runs(layout, axes, False)
    if not reduced or 0 in layout.shape:
        return ()
    inputs, outputs = prod(size for _, size in reduced), prod(size for _, size in kept)
    along_fastest = not kept or reduced[0][0] < kept[0][0]
    across, down = (inputs, outputs) if along_fastest else (outputs, inputs)
    per_thread_outputs = 1
    if along_fastest and reduced[0][0] == 1 and len(reduced) == 1 and inputs >= 128:
        across //= vector or (8 if element_size(layout.dtype) == 2 else 4)
    elif not along_fastest and kept[0][0] == 1:
        sizes = (kept[0][1], *(stride for stride, _ in reduced + kept[1:]))
        per_thread_outputs = next(width for width in (4, 2, 1) if all(size % width == 0 for size in sizes))
        across //= per_thread_outputs

    threads = _BLOCK_THREADS // per_thread_outputs
    across, down = (min(threads, 1 << (max(n, 1).bit_length() - 1)) for n in (across, down))
    height = min(down, threads // min(across, _WARP))
    width = min(across, threads // height)
    if _ceil(inputs, width if along_fastest else 1) < min(height * _FEWEST_PER_THREAD, _MOST_PER_THREAD):
        return ()
    per_thread = _ceil(inputs, height * (width if along_fastest else 1))
    grid = _ceil(outputs // per_thread_outputs, 1 if along_fastest else width)
    full_grid = card_threads // (width * height)
    if per_thread < _MOST_PER_THREAD or grid > full_grid:
        return ()
    blocks = max(
        min(_ceil(full_grid, grid), _ceil(per_thread, _FEWEST_PER_THREAD)), _ceil(per_thread, _MOST_PER_THREAD)
    )
    staging = accumulator * outputs * blocks * (1 if along_fastest else width * per_thread_outputs)
    return (staging, 4 * grid) if blocks > 1 else ()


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
