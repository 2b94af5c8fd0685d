"""How windows add up to a receptive field, counted from 1 as MatConvNet does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from memest.result import Window

# For each spatial axis: how many input pixels an output sees, where the first one's centre is, and their spacing.
Field = tuple[tuple[float, float, float], ...]


def of_input(rank: int) -> Field:
    """The field of an input with this many axes, of which the first two are the batch and the channels."""
    return ((1, 1, 1),) * (rank - 2)


@cache
def pointwise(rank: int) -> Window:
    ones = (1,) * rank
    return Window(ones, ones, ones, (0,) * 2 * rank)


def adaptive(before: Sequence[int], after: Sequence[int]) -> Window:
    """The window of a pooling layer that is given its output's size."""
    support = tuple(-(-a // b) for a, b in zip(before, after))
    return replace(pointwise(len(after)), support=support, stride=tuple(max(1, a // b) for a, b in zip(before, after)))


def joined(branches: Sequence[Field]) -> Field:
    """Where branches meet, an output sees all that any of them does."""
    if len(branches) == 1:
        return branches[0]
    axes = []
    for axis in zip(*branches):
        start = min(centre - (size - 1) / 2 for size, centre, _ in axis)
        end = max(centre + (size - 1) / 2 for size, centre, _ in axis)
        axes.append((end - start + 1, (start + end) / 2, min(stride for _, _, stride in axis)))
    return tuple(axes)


def resized(field: Field, before: Sequence[int], after: Sequence[int]) -> Field:
    return tuple((size, at, step * a / b) for (size, at, step), a, b in zip(field, before, after))


def through(field: Field, window: Window, transposed: bool = False) -> Field:
    axes = zip(field, window.support, window.stride, window.padding)
    if transposed:  # an output is reached by ceil(support / stride) inputs
        return tuple(
            (size + (-(-width // stride) - 1) * step, at - ((width - 1) / 2 - pad) * step / stride, step / stride)
            for (size, at, step), width, stride, pad in axes
        )
    return tuple(
        (size + (width - 1) * step, at + ((width - 1) / 2 - pad) * step, step * stride)
        for (size, at, step), width, stride, pad in axes
    )


def with_field(window: Window, field: Field) -> Window:
    geometry = window.support, window.stride, window.dilation, window.padding, window.filter_depth, window.filters
    return Window(*geometry, *zip(*field))
