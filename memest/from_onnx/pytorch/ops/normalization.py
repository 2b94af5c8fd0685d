"""Batch, instance, layer, group and RMS norm."""

from __future__ import annotations

from math import prod

from memest.from_onnx.graph import Shape
from memest.from_onnx.pytorch.autograd import Backward, Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.layout import Layout, dense, formatted, is_channels_last, is_contiguous, like
from memest.from_onnx.pytorch.libraries import use_cudnn
from memest.from_onnx.pytorch.methods import (
    cast,
    contiguous,
    packed,
    pass_through,
    pointwise,
    reshape,
    to_full_precision,
)
from memest.from_onnx.pytorch.ops.activations import formula
from memest.from_onnx.pytorch.ops.arithmetic import multiply, power
from memest.from_onnx.pytorch.ops.reductions import summed
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.normalization import (
    BatchNorm,
    batch_norm_backward_scratch,
    batch_norm_forward_scratch,
    uses_cudnn_batch_norm,
)


def _statistics(x: Tensor, count: int, how_many: int = 2) -> list[Tensor]:
    """Means and inverse deviations."""
    return [x.new(dense((count,), "float32")) for _ in range(how_many)]


@rule("BatchNorm")
def batch_norm(call: Call, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    channels_last, training = is_channels_last(x.layout), call.device.training
    norm = BatchNorm(x.shape, x.dtype, weight.dtype, channels_last, training)
    cudnn = uses_cudnn_batch_norm(norm)
    if cudnn:
        use_cudnn(call.device)
        x = contiguous(x, channels_last)

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        if cudnn:
            use_cudnn(grad.device)
            grad = packed(grad, channels_last)
        results = [layout and grad.new(like(layout)) for layout in wanted]
        grad.device.scratches(batch_norm_backward_scratch(norm))
        return results

    y = pointwise(x)
    statistics = _statistics(x, x.shape[1], 2 if training or not cudnn else 0)
    call.device.scratches(batch_norm_forward_scratch(norm))
    return record(y, (x, weight, bias), backward, saved=(x, *statistics))


def _on_contiguous(source: Layout) -> Backward:
    """The kernel copies its saved input and the incoming gradient, unless they are contiguous."""

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        copies = [None if is_contiguous(source) else grad.new(dense(source.shape, source.dtype)), packed(grad)]
        results = [layout and grad.new(dense(layout.shape, layout.dtype)) for layout in wanted]
        copies.clear()
        return results

    return backward


def _normalised(x: Tensor, affine: tuple[Tensor | None, ...], rows: int, statistics: int = 2) -> Tensor:
    source = packed(x)
    y = source.new(formatted(x.shape, x.dtype))
    return record(y, (x, *affine), _on_contiguous(x.layout), saved=(x, *_statistics(x, rows, statistics)))


@rule("InstanceNormalization")
def instance_norm(call: Call, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Batch norm on a contiguous view that has a channel for every sample and channel."""
    use_cudnn(call.device)
    return reshape(_normalised(contiguous(x), (weight, bias), prod(x.shape[:2])), x.shape)


@rule("LayerNorm")
def layer_norm(call: Call, x: Tensor, *affine: Tensor | None, axis: int = -1) -> Tensor:
    return _normalised(to_full_precision(x), affine, prod(x.shape[:axis]))


@rule("GroupNorm")
def group_norm(call: Call, x: Tensor, *affine: Tensor | None, groups: int = 1) -> Tensor:
    return _normalised(contiguous(to_full_precision(x)), affine, x.shape[0] * groups)


@rule("RMSNorm")
def rms_norm(call: Call, x: Tensor, weight: Tensor | None = None, *, axis: int = -1, fused: bool = True) -> Tensor:
    if fused:
        return _normalised(to_full_precision(x), (weight,), prod(x.shape[:axis]), statistics=1)
    # As it is usually written: weight * (x * rsqrt(x.pow(2).mean() + eps)).to(dtype), with x raised to fp32.
    shape, dtype, axes = x.shape, x.dtype, tuple(range(len(x.shape))[axis:])
    row_shape: Shape = (*shape[:axis], *(1,) * len(axes))
    x = cast(x, "float64" if dtype == "float64" else "float32")
    variance = summed(power(x), axes, row_shape, mean=True)
    padded = record(pointwise(variance), (variance,), pass_through)
    scale = pointwise(padded)
    x = multiply(x, record(scale, (padded,), formula(2), saved=(scale,)), shape, x.dtype)
    return multiply(weight, cast(x, dtype), shape, dtype) if weight else cast(x, dtype)
