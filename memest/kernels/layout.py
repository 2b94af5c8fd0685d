"""Shapes with strides: what decides whether PyTorch returns a view or copies, and how a result is laid out."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

from memest.kernels.dtypes import Shape, byte_size

_cached = lru_cache(maxsize=8192)


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: str


@_cached
def dense(shape: Shape, dtype: str, order: Shape | None = None) -> Layout:
    """`order` lists the axes from the fastest to the slowest; the default is row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape))) if order is None else order:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Layout(shape, tuple(strides), dtype)


@_cached
def size_of(layout: Layout) -> int:
    return byte_size(layout.shape, layout.dtype)


@_cached
def formatted(shape: Shape, dtype: str, channels_last: bool = False) -> Layout:
    rank = len(shape)
    return dense(shape, dtype, (1, *range(rank - 1, 1, -1), 0) if channels_last and rank > 3 else None)


def same_strides(a: Layout, b: Layout) -> bool:
    return a.strides == b.strides or all(n <= 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides))


@_cached
def is_contiguous(layout: Layout, channels_last: bool = False) -> bool:
    return same_strides(layout, formatted(layout.shape, layout.dtype, channels_last))


@_cached
def is_dense(layout: Layout) -> bool:
    """Without gaps or overlaps, in any order of the axes."""
    order = tuple(sorted(range(len(layout.shape)), key=layout.strides.__getitem__))
    return same_strides(layout, dense(layout.shape, layout.dtype, order))


@_cached
def is_channels_last(layout: Layout) -> bool:
    """Tensor::suggest_memory_format: the strides rise from the channels through the width to the batch."""
    shape, strides, _ = layout
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * max(shape[axis], 1)
    return True


@_cached
def expanded(layout: Layout, shape: Shape) -> Layout:
    lead = len(shape) - len(layout.shape)
    strides = (stride if old == new else 0 for old, new, stride in zip(layout.shape, shape[lead:], layout.strides))
    return Layout(shape, (*[0] * lead, *strides), layout.dtype)


@_cached
def permuted(layout: Layout, order: Shape) -> Layout:
    return Layout(tuple(layout.shape[a] for a in order), tuple(layout.strides[a] for a in order), layout.dtype)


@_cached
def elementwise(shape: Shape, dtype: str, *operands: Layout) -> Layout:
    """TensorIterator lays a result out like its operands; the first to tell two axes apart decides."""
    strides = [expanded(operand, shape).strides for operand in operands if len(operand.shape) <= len(shape)]

    def slower(a: int, b: int) -> bool | None:
        for steps in strides:
            if steps[a] and steps[b] and (steps[a] != steps[b] or shape[a] > shape[b]):
                return steps[a] >= steps[b]
        return None

    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            verdict = slower(order[earlier], order[moving])
            if verdict is False:
                break
            if verdict:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
    return dense(shape, dtype, tuple(order))


@_cached
def like(layout: Layout, dtype: str | None = None) -> Layout:
    return elementwise(layout.shape, dtype or layout.dtype, layout)


@_cached
def viewed(layout: Layout, shape: Shape) -> Layout | None:
    """The same memory under a new shape, or None if that needs a copy.

    Axes that are contiguous with each other form a run; a view may split and merge within runs only.
    """
    if is_contiguous(layout) or prod(shape) != prod(layout.shape) or 0 in shape:
        return dense(shape, layout.dtype)
    runs: list[tuple[int, int]] = []  # (elements, stride), the fastest first
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides)):
        if runs and (size == 1 or stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    strides, remaining, left, step = [], iter(runs), 1, 1
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, step = next(remaining)
        if left % size:
            return None
        strides.append(step)
        left, step = left // size, step * size
    return Layout(shape, tuple(reversed(strides)), layout.dtype)
