"""Operators that rearrange a tensor: views where the strides allow, copies where they don't."""

from __future__ import annotations

from memest.from_onnx.graph import Shape
from memest.from_onnx.pytorch import methods
from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record, record_many
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import packed, pointwise, promoted
from memest.from_onnx.pytorch.ops.activations import formula
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.layout import Layout, dense, formatted, is_channels_last


def into_zeros(wanted: Wanted, grad: Tensor) -> Gradients:
    """The gradient of a part is a zero tensor the size of the whole, with that part filled."""
    return [layout and grad.new(dense(layout.shape, layout.dtype)) for layout in wanted]


@rule("Identity")
def identity(call: Call, x: Tensor) -> Tensor:
    return x


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(call: Call, x: Tensor, *, any_strides: bool = False) -> Tensor:
    return methods.reshape(x.view(dense(x.shape, x.dtype)) if any_strides else x, call.shape)


@rule("Contiguous")
def contiguous(call: Call, x: Tensor) -> Tensor:
    return methods.contiguous(x)


@rule("Transpose")
def transpose(call: Call, x: Tensor, *, perm: Shape | None = None) -> Tensor:
    return methods.permute(x, tuple(reversed(range(len(x.shape))) if perm is None else perm))


@rule("Expand")
def expand(call: Call, x: Tensor) -> Tensor:
    """An expanded number is how the exporter writes torch.zeros."""
    return x.new(dense(call.shape, call.dtype)) if x.on_host else methods.expand(x, call.shape)


@rule("Slice")
def slice_(call: Call, x: Tensor) -> Tensor:
    if call.shape == x.shape and min(call.values(4) or (1,)) > 0:
        return x
    rank = len(x.shape)
    steps = {axis % rank: step for axis, step in zip(call.values(3) or range(rank), call.values(4) or ())}
    if any(step < 0 for step in steps.values()):  # torch.flip copies
        return record(x.new(dense(call.shape, x.dtype)), (x,))
    strides = tuple(stride * steps.get(axis, 1) for axis, stride in enumerate(x.layout.strides))
    return record(x.view(Layout(call.shape, strides, x.dtype)), (x,), into_zeros)


@rule("Split")
def split(call: Call, x: Tensor) -> list[Tensor]:
    layouts = [x.layout._replace(shape=call.network.tensors[name].shape) for name in call.layer.outputs]
    whole, device = x.layout, call.device

    def backward(_: Wanted, *grads: Tensor | None) -> Gradients:
        parts = [grad or device.empty(dense(part.shape, part.dtype)) for grad, part in zip(grads, layouts)]
        return [_joined(whole.shape, whole.dtype, parts)]

    views = [x.view(layout) for layout in layouts]
    record_many(views, (x,), backward, ())
    return views


def _joined(shape: Shape, dtype: str, parts: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return parts[0].new(formatted(shape, dtype, all(is_channels_last(part.layout) for part in parts)))


@rule("Concat")
def concat(call: Call, *parts: Tensor, axis: int = 0) -> Tensor:
    shape = call.shape

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        # A part stored at the file's batch is broadcast, so its gradient has the whole batch.
        def part(own: Shape) -> Shape:
            return tuple(own[a] if a == axis % len(shape) else size for a, size in enumerate(shape))

        return [layout and grad.view(grad.layout._replace(shape=part(layout.shape))) for layout in wanted]

    return record(_joined(shape, promoted(call.dtype, *parts), parts), parts, backward)


@rule("Pad")
def pad(call: Call, x: Tensor, *, mode: str = "constant") -> Tensor:
    if x.shape == call.shape:
        return record(pointwise(x), (x,), formula(0))
    if mode == "constant":
        return pad_with_constant(x, call.shape)
    return record(packed(x).new(dense(call.shape, x.dtype)), (x,), into_zeros, saved=(x,))


def pad_with_constant(x: Tensor, shape: Shape) -> Tensor:
    return record(x.new(formatted(shape, x.dtype, is_channels_last(x.layout))), (x,))


@rule("Tile", "DepthToSpace", "SpaceToDepth", "Roll", "ReverseSequence", "Col2Im", "CenterCropPad")
def copy(call: Call, x: Tensor) -> Tensor:
    return record(x.new(dense(call.shape, x.dtype)), (x,), into_zeros)
