"""The windows of traced convolution and pooling layers, and their receptive fields."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from memest.result import Window
from memest.timeline import receptive_field
from memest.timeline.receptive_field import Field

if TYPE_CHECKING:
    from memest.from_torch.gpu.record.rows import Row

_FAMILIES = {
    "convolution": r"convolution",
    "max pool": r"max_pool\dd(_with_indices)?",
    "average pool": r"avg_pool\dd",
    "adaptive": r"_?adaptive_(avg|max)_pool\dd|mean",
    "resize": r"_?upsample_[a-z_]+\dd(_aa)?",
}


class Geometry(NamedTuple):
    """A call of an operator that has a window."""

    family: str
    before: tuple[int, ...]  # the input's shape
    arguments: tuple[Any, ...]  # those after the input, with tensors as their shapes


@cache
def family_of(operator: str) -> str | None:
    return next((family for family, pattern in _FAMILIES.items() if re.fullmatch(pattern, operator)), None)


def windows_of(rows: Sequence[Row]) -> list[Window | None]:
    fields: dict[object, Field] = {}
    windows: list[Window | None] = []
    for row in rows:
        shape = row.outputs[0][0] if row.outputs else ()
        sources = (
            receptive_field.of_input(each) if isinstance(each, int) else fields.get(each) for each in row.sources
        )
        arriving = [field for field in sources if field and len(field) == len(shape) - 2]
        if not arriving or 0 in shape:
            windows.append(None)
            continue
        window, fields[row.key] = _through(row.geometry, shape, receptive_field.joined(arriving))
        windows.append(receptive_field.with_field(window, fields[row.key]))
    return windows


def _through(geometry: Geometry | None, shape: tuple[int, ...], field: Field) -> tuple[Window, Field]:
    rank = len(field)
    window = receptive_field.pointwise(rank)
    if geometry is None:
        return window, field
    family, before, arguments = geometry.family, geometry.before[-rank:], geometry.arguments
    if family == "resize":
        return window, receptive_field.resized(field, before, shape[2:])
    if family == "adaptive":
        window = receptive_field.adaptive(before, shape[2:])
    elif family == "convolution":
        weight, _, stride, padding, dilation, transposed = arguments[:6]
        window = _sliding(rank, weight[2:], stride, padding, dilation)
        window = replace(window, filter_depth=weight[0 if transposed else 1], filters=shape[1])
        return window, receptive_field.through(field, window, transposed)
    else:
        defaults: tuple[Any, ...] = (1, (), 0, 1)
        kernel, stride, padding, dilation = (*arguments, *defaults[len(arguments) :])[:4]
        window = _sliding(rank, kernel, stride or kernel, padding, dilation if family == "max pool" else 1)
    return window, receptive_field.through(field, window)


def _sliding(rank: int, *settings: int | Sequence[int]) -> Window:
    """A setting is one number for all axes, or one for each. A 1-D pool runs as a 2-D one, with a leading axis."""
    kernel, stride, padding, dilation = (
        tuple([each] * rank if isinstance(each, int) else list(each) * rank)[-rank:] for each in settings
    )
    support = tuple((width - 1) * spacing + 1 for width, spacing in zip(kernel, dilation))
    return Window(support, stride, dilation, padding * 2)
