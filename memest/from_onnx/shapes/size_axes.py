"""The image side or sequence length of a model's inputs: which axes hold it, and which sizes near it work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from memest.from_onnx.graph import Declared, Shape, is_float
from memest.timeline.front_end import GRID_PROBES, GRIDS

_MAX_CHANNELS = 4  # of an image whose axes have no names: grey, RGB or RGBA
_REACH = 64  # how far from a refused size to look for one that works, one by one


def size_axes(each: Declared, shape: Shape, batch_axis: int | None, is_convolved: bool) -> list[int]:
    """The axes of an input that hold its sides or its length."""
    axes = [axis for axis in range(len(shape)) if axis != batch_axis]
    free = [axis for axis in axes if each.dims and not isinstance(each.dims[axis], int)]
    if len(axes) < 2 or (not is_float(each.dtype) and len(axes) == 2):
        return free or axes[-1:]
    if 0 < len(free) < len(axes):
        sides = free
    elif is_convolved or (len(axes) > 2 and not shape[axes[-1]] <= _MAX_CHANNELS < shape[axes[0]]):
        sides = axes[1:]
    else:
        sides = axes[:-1]  # channels or features last
    # A clip's frames are not a side of its images; a cube's depth is.
    return sides[1:] if len(sides) == 3 and shape[sides[0]] != shape[sides[1]] else sides


def with_sides(
    inputs: Sequence[Declared], shapes: Mapping[str, Shape], lead: Declared, axes: Sequence[int], new: Sequence[int],
    batch_axes: Mapping[str, int | None],
) -> dict[str, Shape]:  # fmt: skip
    """The sides change on every input that shares them."""
    old = shapes[lead.name]
    longest, size = max(old[axis] for axis in axes), max(new)
    sides = {old[axis]: side for axis, side in zip(axes, new)}
    symbols = {lead.dims[axis] for axis in axes if lead.dims}

    def changed(each: Declared, axis: int, current: int) -> int:
        dim = each.dims[axis] if each.dims else None
        if each is lead:
            return sides[current] if axis in axes else current
        if isinstance(dim, str) and ("total" in dim.lower() or "+" in dim):  # a mask over the past and the new tokens
            return current + size - longest
        if isinstance(dim, str):
            shared = dim in symbols
        else:
            # A mask or a depth map has all of the sides, with or without channels.
            theirs = [size for at, size in enumerate(shapes[each.name]) if at != batch_axes[each.name]]
            has_all = Counter(old[at] for at in axes) <= Counter(theirs) and len(shapes[each.name]) <= len(old)
            shared = has_all and axis - len(shapes[each.name]) + len(old) in axes and axis != batch_axes[each.name]
        return sides.get(current, current) if shared else current

    return {
        each.name: tuple(changed(each, axis, current) for axis, current in enumerate(shapes[each.name]))
        for each in inputs
    }


def grid(side: int, works: Callable[[int], bool]) -> int:
    """The finest step whose multiples work, from this side on. It is 1 if there is none."""
    steps = (step for step in GRIDS if all(works((side // step + 1 + count) * step) for count in GRID_PROBES))
    return next(steps, 1)


def nearest(size: int, works: Callable[[int], bool], tries: int) -> list[int]:
    """Working sizes below and above, found with at most `tries` calls. Round sizes are tried first."""
    verdicts: dict[int, bool] = {}

    def first(candidates: Sequence[int]) -> int | None:
        for candidate in candidates:
            if candidate not in verdicts and candidate > 0 and len(verdicts) < tries:
                verdicts[candidate] = works(candidate)
            if verdicts.get(candidate):
                return candidate
        return None

    powers = [1 << bits for bits in range((size - 1).bit_length() - 1, 4, -1)]  # where position tables end
    below = first([(size - 1) // step * step for step in (8, 16, 32, 64, 128)] + powers)
    above = first([(size // step + 1) * step for step in (8, 16, 32, 64, 128, 256)])
    closer_below = first(range(size - 1, max(below or 0, size - _REACH), -1))
    closer_above = first(range(size + 1, min(above or size + _REACH, size + _REACH)))
    return sorted({each for each in (below, closer_below, closer_above, above) if each})
