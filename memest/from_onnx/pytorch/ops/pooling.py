"""Pooling and resampling."""

from __future__ import annotations

from memest.from_onnx.graph import Shape
from memest.from_onnx.pytorch.autograd import Backward, Gradients, Wanted, fresh_gradients, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import packed, pointwise, to_full_precision, to_widest
from memest.from_onnx.pytorch.ops.reductions import pooled
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.layout import dense, formatted, is_channels_last


def _in_format(channels_last: bool) -> Backward:
    """These kernels want the incoming gradient in their own memory format."""

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        grad = packed(grad, channels_last)
        return [layout and grad.new(formatted(layout.shape, layout.dtype, channels_last)) for layout in wanted]

    return backward


def _windowed(x: Tensor, shape: Shape, *dtypes: str) -> tuple[list[Tensor], Backward]:
    channels_last = is_channels_last(x.layout)
    source = packed(x, channels_last)
    return [source.new(formatted(shape, dtype, channels_last)) for dtype in dtypes], _in_format(channels_last)


@rule("MaxPool")
def max_pool(call: Call, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The indices are made in inference too."""
    (y, indices), backward = _windowed(x, call.shape, x.dtype, "int64")
    return record(y, (x,), backward, saved=(x, indices)), indices if any(call.layer.outputs[1:]) else None


@rule("AveragePool", "LpPool")
def average_pool(call: Call, x: Tensor, *, adaptive: bool = False) -> Tensor:
    if (adaptive or "adaptive" in call.layer.origin) and max(call.shape[2:]) == 1:
        return pooled(x, call.shape)
    (y,), backward = _windowed(x, call.shape, x.dtype)
    return record(y, (x,), backward, saved=(x,))


@rule("Resize", "Upsample")
def resize(call: Call, x: Tensor) -> Tensor:
    x = to_full_precision(x)
    (y,), backward = _windowed(x, call.shape, x.dtype)
    return record(y, (x,), backward)


@rule("GridSample", "RoiAlign", "MaxUnpool")
def sample(call: Call, x: Tensor, positions: Tensor) -> Tensor:
    if call.layer.op == "GridSample":
        positions, x = to_widest(positions, x)
    source = x if call.layer.op == "GridSample" else None
    return record(x.new(dense(call.shape, x.dtype)), (x, positions), saved=(source, positions))


@rule("LRN")
def local_response_norm(call: Call, x: Tensor, *, size: int = 1) -> Tensor:
    """F.local_response_norm: x / (k + alpha * avg_pool(pad(x * x))) ** beta, step by step."""
    padded = x.new(dense((x.shape[0], x.shape[1] + size - 1, *x.shape[2:]), x.dtype))
    base, divisor = pointwise(x), pointwise(x)

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        return [fresh_gradients(wanted, grad) for _ in range(4)][-1]

    return record(pointwise(x), (x,), backward, saved=(x, padded, base, divisor))
