"""The tensor methods that operators are built from: views, copies and casts, each with its backward."""

from __future__ import annotations

from typing import TypeVar

from memest.from_onnx.graph import Shape, is_float
from memest.from_onnx.pytorch.autograd import Backward, Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.kernels.layout import (
    dense,
    expanded,
    formatted,
    is_contiguous,
    like,
    permuted,
    viewed,
)

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


def pass_through(wanted: Wanted, grad: Tensor) -> Gradients:
    """The engine then sums over broadcast axes and casts, where an input needs it."""
    return [grad] * len(wanted)


def pointwise(x: Tensor) -> Tensor:
    """An elementwise result, not yet on the tape."""
    return x.new(like(x.layout))


def in_place(x: Tensor, others: tuple[Tensor, ...], backward: Backward, saved: Tensor | None = None) -> Tensor:
    """Overwriting a view rewrites its base's history: backward then goes through as_strided and CopySlices."""

    def through_base(wanted: Wanted, grad: Tensor) -> Gradients:
        copies = [pointwise(grad) for _ in range(2)]  # the base's gradient, and a clone of the view's part of it
        return [copies[0], *backward(wanted, copies[1])[1:]]

    result = Tensor(x.storage, x.layout, x.is_view)
    record(result, (x, *others), through_base if x.is_view else backward, saved=(saved,))
    # The view is made anew, and its backward scatters into zeros the size of the base.
    return record(result.view(x.layout), (result,)) if x.is_view else result


def contiguous(x: Tensor, channels_last: bool = False) -> Tensor:
    if is_contiguous(x.layout, channels_last):
        return x
    return record(x.new(formatted(x.shape, x.dtype, channels_last)), (x,), pass_through)


def packed(x: Tensor, channels_last: bool = False) -> Tensor:
    """`contiguous` inside a kernel, where autograd doesn't see it."""
    return x if is_contiguous(x.layout, channels_last) else x.new(formatted(x.shape, x.dtype, channels_last))


def reshape(x: Tensor, shape: Shape) -> Tensor:
    layout = viewed(x.layout, shape)
    return record(x.view(layout) if layout else x.new(dense(shape, x.dtype)), (x,), _reshape_backward)


def _reshape_backward(wanted: Wanted, grad: Tensor) -> Gradients:
    return [layout and reshape(grad, layout.shape) for layout in wanted]


def permute(x: Tensor, order: Shape) -> Tensor:
    def backward(_: Wanted, grad: Tensor) -> Gradients:
        return [permute(grad, tuple(sorted(range(len(order)), key=order.__getitem__)))]

    return record(x.view(permuted(x.layout, order)), (x,), backward)


def swap_last_two(x: Tensor) -> Tensor:
    rank = len(x.shape)
    return permute(x, (*range(rank - 2), rank - 1, rank - 2))


def expand(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else record(x.view(expanded(x.layout, shape)), (x,), pass_through)


def cast(x: Tensor, dtype: str) -> Tensor:
    if x.dtype == dtype:
        return x
    result = x.new(like(x.layout, dtype))
    return record(result, (x,), pass_through) if is_float(dtype) else result


def to_low_precision(x: MaybeTensor) -> MaybeTensor:
    """What autocast does to the arguments of products. A trained weight is cast once a step."""
    if x is None or not (dtype := x.device.autocast) or not is_float(x.dtype) or x.dtype == "float64":
        return x
    if not x.edge or x.edge[0].backward:
        return cast(x, dtype)
    cache = x.device.cast_weights
    if x not in cache:
        cache[x] = cast(x, dtype)
    return cache[x]


def to_full_precision(x: Tensor) -> Tensor:
    """What autocast does to the arguments of operators that need range."""
    return cast(x, "float32") if x.device.autocast and x.dtype in ("float16", "bfloat16") else x


def to_widest(*operands: Tensor) -> list[Tensor]:
    """What autocast does to the arguments of operators that need them all in one dtype."""
    return [to_full_precision(x) if any(y.dtype == "float32" for y in operands) else x for x in operands]


def promoted(default: str, *operands: Tensor) -> str:
    """The dtype of arithmetic on these operands; `default` where it isn't floating-point, or none of them is."""
    tensors = [x for x in operands if is_float(x.dtype) and not x.on_host]
    floats = {x.dtype for x in tensors if x.shape} or {x.dtype for x in tensors}  # a scalar tensor promotes nothing
    if not floats or not is_float(default):
        return default
    return floats.pop() if len(floats) == 1 else "float64" if "float64" in floats else "float32"
