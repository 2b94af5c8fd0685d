"""Operators that rearrange a tensor: views wherever torch has one."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from memest.from_onnx.graph import Shape
from memest.measure.ops.registry import Call, fitted, operator

_PAD_MODES = {"edge": "replicate", "wrap": "circular"}


@operator("Identity")
def identity(call: Call, x: Tensor) -> Tensor:
    return x


@operator("Contiguous")
def contiguous(call: Call, x: Tensor) -> Tensor:
    return x.contiguous()


@operator("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(call: Call, x: Tensor) -> Tensor:
    return x.reshape(call.shape)


@operator("Transpose")
def transpose(call: Call, x: Tensor, *, perm: Shape | None = None) -> Tensor:
    return x.permute(tuple(reversed(range(x.dim()))) if perm is None else perm)


@operator("Expand")
def expand(call: Call, x: Tensor) -> Tensor:
    """An expanded number is how the exporter writes torch.zeros."""
    y = fitted(x, call.shape)
    return y.contiguous() if call.network.roles.get(call.layer.inputs[0]) == "host" else y


@operator("Slice")
def slice_(call: Call, x: Tensor) -> Tensor:
    axes = call.values(3, "axes") or range(x.dim())
    starts = dict(zip((axis % x.dim() for axis in axes), call.values(1, "starts")))
    steps = dict(zip((axis % x.dim() for axis in axes), call.values(4)))
    for axis, (size, count) in enumerate(zip(x.shape, call.shape)):
        step = steps.get(axis, 1)
        start = slice(starts.get(axis), None, step).indices(size)[0]
        if step < 0:
            x, start, step = x.flip(axis), size - 1 - max(start, 0), -step
        if count < size:
            x = x[(*[slice(None)] * axis, slice(start, start + count * step, step))]
    return x


@operator("Split")
def split(call: Call, x: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    return torch.split(x, [call.network.tensors[name].shape[axis] for name in call.layer.outputs], axis)


@operator("Concat")
def concat(call: Call, *parts: Tensor, axis: int = 0) -> Tensor:
    axis %= len(call.shape)
    return torch.cat([fitted(x, (*call.shape[:axis], x.shape[axis], *call.shape[axis + 1 :])) for x in parts], axis)


@operator("Pad")
def pad(call: Call, x: Tensor, *, mode: str = "constant") -> Tensor:
    axes = [axis % x.dim() for axis in call.values(3) or range(x.dim())]
    before = dict(zip(axes, call.values(1, "pads")))
    sides = [
        (before.get(axis, 0), new - old - before.get(axis, 0))
        for axis, (old, new) in enumerate(zip(x.shape, call.shape))
    ]
    if mode == "constant":
        return F.pad(x, [side for both in reversed(sides) for side in both], value=call.scalar(2, "value"))
    padded = [axis for axis, both in enumerate(sides) if any(both)] or [x.dim() - 1]
    last = list(range(x.dim() - len(padded), x.dim()))
    x = x.movedim(padded, last)
    # These modes pad the last axes, and want a batch and channels before them.
    rows = x if x.dim() == len(padded) + 2 else x.reshape(1, -1, *x.shape[last[0] :])
    y = F.pad(rows, [side for axis in reversed(padded) for side in sides[axis]], _PAD_MODES.get(mode, mode))
    return y.reshape(*x.shape[: last[0]], *y.shape[2:]).movedim(last, padded)


@operator("Tile")
def tile(call: Call, x: Tensor) -> Tensor:
    return x.repeat([new // max(old, 1) for old, new in zip(x.shape, call.shape)])


@operator("Roll")
def roll(call: Call, x: Tensor, *, shift: int, axis: int) -> Tensor:
    return x.roll(shift, axis)


@operator("DepthToSpace")
def depth_to_space(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "CRD":
        return F.pixel_shuffle(x, blocksize)
    return x.reshape(x.shape[0], blocksize, blocksize, -1, *x.shape[2:]).permute(0, 3, 4, 1, 5, 2).reshape(call.shape)


@operator("SpaceToDepth")
def space_to_depth(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "CRD":
        return F.pixel_unshuffle(x, blocksize)
    blocks = x.reshape(*x.shape[:2], call.shape[2], blocksize, call.shape[3], blocksize)
    return blocks.permute(0, 3, 5, 1, 2, 4).reshape(call.shape)
